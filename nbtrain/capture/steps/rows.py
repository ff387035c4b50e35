"""Turns finished steps into the rows of a rank's tables."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, MutableSequence, Sequence
from itertools import repeat
from operator import add, itemgetter
from typing import Any

import numpy as np

from nbtrain.capture.log import BACKWARD, COMM, DATA, FORWARD, OPTIMIZER, OTHER, OVERHEAD, Kind
from nbtrain.capture.source.lines import NOWHERE, Line, Stack
from nbtrain.capture.steps.first_nan import FirstNan
from nbtrain.capture.steps.naming import Namer
from nbtrain.capture.steps.places import Places
from nbtrain.capture.steps.reported import Duplicates
from nbtrain.capture.steps.totals import Rare, Totals
from nbtrain.record.model import RankRecord
from nbtrain.record.schema import (
    MAX_LOGGED_COLUMNS,
    MAX_SPANS,
    OVERRIDABLE,
    PHASE_COLUMNS,
    PHASES,
    STEPS,
    TABLES,
)

NAN = math.nan

_UNTIMED = [NAN] * (1 + len(PHASES))
_PHASE_NAMES = np.array(PHASES, object)
_NOTHING_RARE = Rare()
_STEP_MS = list(STEPS).index("step_ms")
_captured = itemgetter(*map(list(STEPS).index, ("loss", "grad_norm", "lr")))
_SHORT_PHASES = (DATA, FORWARD, BACKWARD, OPTIMIZER, COMM, OVERHEAD)


def _unsplit(times: list[float]) -> list[float]:
    """The total and the phases, with all but validation and saves left as `other`."""
    merged = times[:]
    for phase in _SHORT_PHASES:
        if times[phase + 1] == times[phase + 1]:
            merged[OTHER + 1] += times[phase + 1]
        merged[phase + 1] = NAN
    return merged


class StepRows:
    def __init__(self, rank: RankRecord, started: float, first_step: int = 0) -> None:
        self.rank = rank
        self.namer = Namer()
        self.started = started
        self.first_step = self.next_step = first_step
        self.retractions = 0
        self._device: tuple[str, bool] = (
            "",
            False,
        )  # where the measurements moved to, and whether it has a clock
        self._first_nan: FirstNan | None = None
        self._places = Places(rank, self.namer)
        self._unmeasured = {DATA, COMM}  # until a loader or a second rank is seen
        self._counted: dict[str, float] = {}  # columns that read 0, not "missing", where nothing was counted
        self._splits_steps = True  # or else the host's clock says nothing about the device's phases
        self._counts_samples = True  # or else a batch's first dimension may be its sequences' length
        self._before = Totals(started)
        self._first_start: float | None = None
        self._total_ms = 0.0
        self._names: set[str] = set()
        self._spans_left = MAX_SPANS
        self._duplicates = Duplicates()

    @property
    def count(self) -> int:
        return self.next_step - self.first_step

    @property
    def layout(self) -> tuple[Any, ...]:
        """What is measured, and so which columns a row has."""
        return (*self._unmeasured, *self._counted, self._splits_steps, self._counts_samples, self._device)

    def fork(self) -> StepRows:
        """A writer that carries on from here into tables of its own."""
        twin = copy.copy(self)
        twin.rank, twin.namer = RankRecord(), self.namer.fork()
        twin._places = Places(twin.rank, twin.namer)
        twin._unmeasured, twin._counted = set(self._unmeasured), dict(self._counted)
        twin._before, twin._names = Totals(self.started), set()
        twin._duplicates, twin._first_nan = self._duplicates.fork(), None
        return twin

    def discard(self) -> None:
        """For a fork that runs on and on: its rows are never read."""
        for table in self.rank.tables.values():
            table.replace()

    def tell(self, kind: int, data: Any) -> None:
        """Take an event that is about the whole run."""
        if kind == Kind.BATCHES:
            self._first_nan = FirstNan(self.rank, data)
        elif kind == Kind.MEASURES:
            column, measured = data
            if column == "device":
                self._device = self._device[0], measured
            elif column == "phases":
                self._splits_steps = measured
            elif column == "samples":
                self._counts_samples = measured
            elif column in PHASE_COLUMNS:
                (self._unmeasured.discard if measured else self._unmeasured.add)(PHASE_COLUMNS.index(column))
            elif measured:
                self._counted[column] = 0.0
            else:
                self._counted.pop(column, None)
        else:
            self._device = data, self._device[1]
            if self.count:
                self.rank.note(f"The model moved to {data}; the steps before that were measured on the host.")

    def before(self, totals: Totals) -> None:
        """Time that turned out to precede the first step. What it logged belongs to that step."""
        self._write_values(totals)
        self._before.add(totals)

    def write(self, step: Totals) -> None:
        number = self.next_step
        if self._first_start is None:
            self._first_start = step.start
            self._write_before((step.start - self.started) * 1e3)
        rare = step.rare
        if not self._splits_steps:
            step.gaps = []  # The line that waits for the device is not the one that kept it busy.
        self._places.book_step(step, number, instrumented=rare is not None and "instrumented" in rare.flags)
        row = self.row(step)
        if step.rare is not None:
            step.rare.logs += step.rare.peaks.items()
            self._write_values(step, _captured(row))
        self.rank.tables["steps"].append(row)
        self.next_step = number + 1
        if self._first_nan is not None:
            self._first_nan.see(row, step.start, step.start + sum(step.host) / 1e3)
        self._total_ms += row[_STEP_MS] if row[_STEP_MS] == row[_STEP_MS] else sum(step.host)

    def write_many(self, rows: Any, gap_lines: Any, gap_ms: Any, sampled: Any) -> None:
        """Plain steps, as a matrix. The rest is for `Places.book_steps`."""
        first = self.next_step
        self.next_step += len(rows)
        self.rank.tables["steps"].append_all(rows)
        self._total_ms += float(rows[:, _STEP_MS].sum())
        start = self.started + rows[-1, 1]
        if self._first_nan is not None:
            self._first_nan.forget_before(start)
        if self._splits_steps:
            self._places.book_steps(first, start, gap_lines, gap_ms, sampled)

    def row(self, step: Totals) -> tuple[Any, ...]:
        """Its row of `steps`. Captured values with no column join its logs."""
        rare, updates = step.rare or _NOTHING_RARE, step.updates
        samples = (step.inputs or None) if step.samples is None else step.samples
        samples = samples if self._counts_samples else None
        if (
            len(updates) == 1
            and not (updates[0][0] or rare.logs or rare.logged)
            and len(updates[0][3]) == 1
            and not rare.updated
        ):
            _, loss, grad_norm, rates = updates[0]
            rate: float | None = rates[0]
        else:
            values, rare = self._values(step), step.more
            loss, grad_norm, rate = values.get("loss"), values.get("grad_norm"), values.get("lr")
            samples = values.get("samples", samples)
        host = self._times(step.host, rare)
        main, beside = (host, _UNTIMED) if step.device is None else (self._times(step.device, rare), host)
        gpu_in_other = None
        if main[0] != main[0]:
            main = _UNTIMED
        elif step.device is not None:
            # The GPU cannot idle for longer than the host keeps it waiting.
            gpu_in_other = sum([gap[2] - gap[3] for gap in step.gaps if gap[2] > gap[3]])
        elif not self._splits_steps:
            main, beside = _unsplit(host), host
        counts, flags = {**self._counted, **rare.counts} if rare.counts else self._counted, rare.flags
        # In the order of schema.STEPS. None becomes NaN when the rows are packed.
        return (
            *(self.next_step, step.start - self.started, *main, *beside),
            *(step.peak, step.eval_peak, step.end, step.reserved, step.retries),
            *(loss, grad_norm, rate, samples, counts.get("gc_ms"), counts.get("compiles")),
            *(counts.get("skipped", False), loss != loss, grad_norm != grad_norm),
            *("epoch_start" in flags, "instrumented" in flags),
            *(step.epoch, counts.get("tokens"), counts.get("padding_tokens"), step.stage or 0),
            *(counts.get("inference_ms", 0.0), counts.get("skipped_batches", 0.0)),
            *(counts.get("skipped_batches_ms", 0.0), gpu_in_other, "after_prefill" in flags),
        )

    def write_rows(self, table: str, rows: Iterable[Sequence[Any]], step: int) -> None:
        """Each lacks only its step."""
        self.rank[table].append_all(map(add, repeat((step,)), rows))

    def write_logs(self, logs: Sequence[tuple[str, float]], step: int, captured: Sequence[Any] = ()) -> None:
        append, names = self.rank["metrics"].append, self._names
        for name, value in self._duplicates.remove(logs, captured) if logs else ():
            append((step, name, value))
            if len(names) <= MAX_LOGGED_COLUMNS:
                names.add(name)
        if len(names) > MAX_LOGGED_COLUMNS:
            self.rank.note(
                f"Over {MAX_LOGGED_COLUMNS:,} names were logged. run.steps has columns for the first ones, "
                "and run.metrics has them all. Leave the step's number out of a name."
            )

    def write_spans(self, spans: MutableSequence[float]) -> bool:
        """Empty `Segmenter.spans` into the table, and say whether there is room for more."""
        phases, starts, host_ms, device_ms = np.array(spans, float).reshape(-1, 4)[: self._spans_left].T
        del spans[:]
        names = {"name": _PHASE_NAMES[phases.astype(int)], "kind": ["phase"] * len(phases)}
        times = {"start_s": starts - self.started, "host_ms": host_ms, "device_ms": device_ms}
        self.rank["spans"].extend(names | times)
        self._spans_left -= len(phases)
        return self._spans_left > 0

    def write_totals(self) -> None:
        self._places.write_gaps()

    def retract(self, *, keep_places: bool) -> None:
        """Take back every step written so far. What they logged moves to the first step."""
        if not self.count:
            return
        self._places.forget(keep_steps=keep_places, step=self.first_step)
        for name, schema in TABLES.items():
            table = self.rank[name]
            if name not in ("steps", "places") and "step" in schema and len(table):
                columns = table.columns()
                columns["step"][:] = self.first_step
                table.replace(zip(*(column.tolist() for column in columns.values()), strict=True))
        self.rank["steps"].replace()
        self.next_step, self._first_start, self._total_ms = self.first_step, None, 0.0
        self.retractions += 1
        if self._first_nan is not None:
            self._first_nan.found = False

    def finish(self, after: Totals, end: float, line: Line, samples: list[tuple[float, Stack]]) -> None:
        """`after` is the work that made no step, and `samples` are from the gap between it and the end."""
        state, wall_ms = self.rank.state, (end - self.started) * 1e3
        before_ms = 0.0 if self._first_start is None else (self._first_start - self.started) * 1e3
        rest_ms = max(wall_ms - before_ms - self._total_ms, 0.0)
        if not self.count:
            self.before(after)
            after = self._before
        ms = max(rest_ms - sum(after.times), 0.0)
        stacks = [stack for time, stack in samples if time >= samples[-1][0] - ms / 1e3]
        after.gaps.append((line, NOWHERE, ms, ms, stacks or None))
        if self.count:
            state["before_ms"], state["after_ms"] = before_ms, rest_ms
            self._places.write_unnamed(self.next_step - 1)
            self._places.book_outside(after, self.next_step - 1, "after", rest_ms)
        else:
            self._write_before(wall_ms)

    def _write_before(self, ms: float) -> None:
        self._places.book_outside(self._before, self.first_step, "before", ms)

    def _write_values(self, totals: Totals, captured: Sequence[Any] = ()) -> None:
        if (rare := totals.rare) is not None:
            self.write_logs(rare.logs, self.next_step, captured)
            for table, columns in rare.rows:
                if isinstance(columns, dict):
                    self.rank[table].add(step=self.next_step, **columns)
                else:
                    self.write_rows(table, columns, self.next_step)
            rare.logs, rare.rows = [], []

    def _times(self, phases: list[float], rare: Rare) -> list[float]:
        """The total and each phase. One that was not measured is missing, and its time is `other`."""
        times = [sum(phases), *phases]
        for phase in self._unmeasured:
            if phase in (COMM, OPTIMIZER) or not phases[phase]:
                times[OTHER + 1] += phases[phase]
                times[phase + 1] = NAN
        for phase in rare.missed:
            if not phases[phase]:
                times[phase + 1] = NAN
        return times

    def _values(self, step: Totals) -> dict[str, float]:
        """The step's loss, gradient norm and rate. Captured values with no column join its logs."""
        rare = step.more
        if not (step.updates or rare.updated):
            loss = step.functional_loss if step.loss is None else step.loss
            for column in ("tokens", "padding_tokens") if loss is None else ():
                if f"inference_{column}" in rare.counts:
                    rare.counts.setdefault(column, rare.counts[f"inference_{column}"])
            measured = {"loss": loss, "grad_norm": step.grad_norm}
            return {
                name: value for name, value in measured.items() if value is not None
            } | rare.logged.results()
        values = step.fold_updates().results()
        if others := [name for name in values if name not in OVERRIDABLE]:
            taken = {name for name, _ in rare.logs}
            rare.logs += [(name, values[name]) for name in others if name not in taken]
        return values | rare.logged.results()
