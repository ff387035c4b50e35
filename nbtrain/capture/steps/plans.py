"""Runs the rules once on a sequence of calls, and keeps the result as sums over that sequence's numbers.

The rules only add the numbers up and scale them. So they are given numbers that remember where they came
from, and each figure of the step comes out as a formula which serves every repeat of the sequence.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Iterable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtrain.capture.log import Key, Kind
from nbtrain.capture.steps.detector import StepDetector
from nbtrain.capture.steps.events import Events
from nbtrain.capture.steps.segment import UPDATE, Segment
from nbtrain.capture.steps.totals import Means, Totals
from nbtrain.record.schema import STEPS

Matrix = NDArray[np.float64]  # a row for each repeat

COLUMN = {name: at for at, name in enumerate(STEPS)}
_NEED_NUMBERS = (Kind.LOSS, Kind.GRAD_NORM, Kind.RATE, Kind.SKIPPED, Kind.MEMORY, Kind.LOG, Kind.UNMASKED)
# The columns that are no sums but the highest of the memory readings, and their place in a reading.
_PEAKS = {"peak_bytes": 0, "reserved_bytes": 2}
_ONE = 0  # the input that is always 1, for a formula's constant


class Formula(float):
    """A number, and the weight that each input has in it."""

    weights: dict[int, float]

    @classmethod
    def of(cls, value: float, weights: dict[int, float]) -> Formula:
        formula = cls(value)
        formula.weights = weights
        return formula

    def __add__(self, other: float) -> Formula:
        weights = dict(self.weights)
        for at, weight in _weights(other).items():
            weights[at] = weights.get(at, 0.0) + weight
        return Formula.of(float(self) + float(other), weights)

    def __mul__(self, factor: float) -> Formula:
        if isinstance(factor, Formula):
            raise TypeError("a product of two measurements is no sum")
        return Formula.of(float(self) * factor, {at: each * factor for at, each in self.weights.items()})

    def __sub__(self, other: float) -> Formula:
        return self + other * -1

    def __rsub__(self, other: float) -> Formula:
        return self * -1 + other

    def __truediv__(self, divisor: float) -> Formula:
        return self * (divisor if isinstance(divisor, Formula) else 1 / divisor)

    __radd__, __rmul__ = __add__, __mul__


def _weights(number: float) -> dict[int, float]:
    return number.weights if isinstance(number, Formula) else {_ONE: number} if number else {}


def _picker(key: Key, index: int) -> Callable[[list[Any]], Iterable[float]]:
    """It takes one number from each of many events with this key."""
    return key[3].totals if key[0] == Kind.GRAD_NORM else partial(map, itemgetter(index))


def _input_of(number: Any) -> int:
    (at,) = number.weights
    return int(at)


class Plan:
    """How to make the rows of steps whose events have these keys. The last key opens the next step."""

    def __init__(
        self, events: Events, numbers: list[tuple[int, int]], step: Segment, twin: StepDetector
    ) -> None:
        self.keys, self.length, self.step = events.keys, len(events.keys), step
        self._on_device = step.totals.device is not None
        self._numbers = [(at, _picker(self.keys[at], index)) for at, index in numbers]
        self._first_number = 1 + self.length * (1 + self._on_device)
        kinds = [key[0] for key in self.keys]
        # Once these events have come, the step before this one is complete.
        certain = kinds.index(Kind.UPDATE) + 1 if twin.rule == UPDATE else self.length
        self.opening_keys = self.keys[:certain]
        self.opening = Segment(0.0)
        self.opening.fetches = kinds[:certain].count(Kind.FETCHED)
        self.opening.optimizers = 1 << self.keys[certain - 1][3][0] if twin.rule == UPDATE else 0

        totals, row = step.totals, twin.rows.row(step.totals)
        logs = [] if totals.rare is None else totals.rare.logs
        self.log_names = [name for name, _ in logs]
        figures = [_weights(math.nan if each is None else each) or {_ONE: 0.0} for each in row]
        figures += [_weights(value) or {_ONE: 0.0} for _, value in logs]
        self._inputs = np.array([at for figure in figures for at in figure])
        self._weights = np.array([weight for figure in figures for weight in figure.values()], float)
        self._starts = np.cumsum([0, *map(len, figures[:-1])])
        self._peaks = [
            (COLUMN[name], inputs)
            for name, wanted in _PEAKS.items()
            if (
                inputs := [
                    self._first_number + number
                    for number, (at, index) in enumerate(numbers)
                    if kinds[at] == Kind.MEMORY and index == wanted
                ]
            )
        ]
        self.gap_lines = [gap[:2] for gap in totals.gaps]
        self.gap_inputs = np.array([_input_of(gap[2]) for gap in totals.gaps], int)
        self._host_gap_inputs = np.array([_input_of(gap[3]) for gap in totals.gaps], int)
        self.gap_ends: list[int] = (self._host_gap_inputs - 1).tolist()  # places among the events
        spans: Any = twin.segmenter.spans or []
        self._span_phases, self._span_inputs = spans[::4], np.array([*map(_input_of, spans[2::4])], int)

    def inputs(self, events: Events, count: int) -> Matrix:
        """The numbers of the next `count` repeats, up to the first with one that is missing or not finite."""
        start, length = events.at, self.length
        end, after = start + count * length, self._first_number
        inputs = np.ones((count, after + len(self._numbers)))
        inputs[:, 1 : 1 + length] = np.frombuffer(events.host_ms[start:end]).reshape(count, length)
        if self._on_device:
            inputs[:, 1 + length : after] = np.array(events.device_ms[start:end], float).reshape(
                count, length
            )
        try:
            columns = [[*pick(events.numbers[start + at : end : length])] for at, pick in self._numbers]
        except (TypeError, IndexError, ValueError):
            return inputs[:0]
        inputs[:, after:] = np.array(columns, float).reshape(-1, count).T
        finite = np.isfinite(inputs).all(1)
        return inputs if finite.all() else inputs[: finite.argmin()]

    def figures(self, inputs: Matrix) -> Matrix:
        """The columns of `steps`, less the step's number and start, and then the logged values."""
        # Not a matrix product, which would start BLAS's threads in the user's process.
        figures = np.add.reduceat(inputs[:, self._inputs] * self._weights, self._starts, axis=1)
        for column, readings in self._peaks:
            figures[:, column] = inputs[:, readings].max(1)
        if self._on_device:
            behind = inputs[:, self.gap_inputs] - inputs[:, self._host_gap_inputs]
            figures[:, COLUMN["other_gpu_ms"]] = np.maximum(behind, 0).sum(1)
        return figures

    def spans(self, inputs: Matrix, events: Events) -> Any:
        """As in `Segmenter.spans`."""
        count, places = len(inputs), self._span_inputs
        spans = np.full((count, len(places), 4), math.nan)
        before = np.frombuffer(events.times[events.at - 1 : events.at - 1 + count * self.length])
        spans[..., 0], spans[..., 1] = self._span_phases, before.reshape(count, -1)[:, places - 1]
        spans[..., 2] = inputs[:, places]
        if self._on_device:
            spans[..., 3] = inputs[:, places + self.length]
        return array("d", spans.tobytes())

    def summed(self, sums: Matrix, highest: Matrix) -> Totals:
        """Many repeats as one span of the run, from the sums and the maxima of their inputs."""

        def total(number: Any) -> Any:
            return number if number is None else sum(sums[at] * each for at, each in _weights(number).items())

        whole, count = self.step.totals.copy(rows=False), int(sums[_ONE])
        whole.gaps, whole.host = [], [float(total(ms)) for ms in whole.host]
        whole.device = whole.device and [float(total(ms)) for ms in whole.device]
        for name in ("samples", "inputs", "loss", "functional_loss", "retries"):
            setattr(whole, name, total(getattr(whole, name)))
        whole.grad_norm = whole.grad_norm and total(whole.grad_norm) / count
        whole.end = whole.end and total(whole.end) / count
        for (_, readings), name in zip(self._peaks, ("peak", "reserved"), strict=False):
            setattr(whole, name, highest[readings].max())
        whole.fold_updates()
        rare = whole.more
        rare.counts = {name: total(amount) for name, amount in rare.counts.items()}
        rare.updated, rare.logged = (
            Means({name: (total(value), seen * count) for name, (value, seen) in means.items()})
            for means in (rare.updated, rare.logged)
        )
        return whole


def make_plan(detector: StepDetector, events: Events) -> Plan | None:
    """The detector is at a cut, and `events` lead from one such cut to the next.

    None unless they make one plain step, and leave the detector as they found it.
    """
    length, on_device = len(events.keys), events.device_ms[0] is not None
    events.host_ms = [Formula.of(ms, {1 + at: 1.0}) for at, ms in enumerate(events.host_ms)]
    if on_device:
        events.device_ms = [Formula.of(1.0, {1 + length + at: 1.0}) for at in range(length)]
    numbers: list[tuple[int, int]] = []  # the event and the place among its numbers, for each further input
    for at, found in enumerate(events.numbers):
        if not found and events.keys[at][0] in _NEED_NUMBERS:
            return None
        is_norm = events.keys[at][0] == Kind.GRAD_NORM
        traced = []
        for index, number in enumerate((1.0,) if is_norm else found or ()):
            if number is not None:
                if not (isinstance(number, int | float) and math.isfinite(number)):
                    return None
                number = Formula.of(number, {1 + length * (1 + on_device) + len(numbers): 1.0})
                numbers.append((at, index))
            traced.append(number)
        events.numbers[at] = traced[0] if is_norm else traced
    twin = detector.fork()
    twin.take_step()
    twin.segmenter.spans, written = [], twin.rows.count
    while events.at < length:
        twin.segmenter.read(events)
    same = twin.state_at_cut() == detector.state_at_cut() and twin.rows.count == written
    if not same or (step := twin.take_step()) is None or not step.totals.is_plain:
        return None
    timed = sum(key[1] is not None for key in events.keys)
    if len(_weights(sum(step.totals.host))) != timed:  # some of its time went to another step
        return None
    return Plan(events, numbers, step, twin)
