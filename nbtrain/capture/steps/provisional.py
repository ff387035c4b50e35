"""The sum of the rows so far, kept in case they turn out not to be steps."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from nbtrain.capture.log import OTHER
from nbtrain.capture.source.lines import NOWHERE, Stack
from nbtrain.capture.steps.segment import Segment
from nbtrain.capture.steps.totals import Totals

_MAX_FUNCTIONS = 64
_MAX_SAMPLES = 1000
_MAX_PLANS = 32


class _Plan(Protocol):
    def summed(self, sums: Any, highest: Any) -> Totals: ...


class Provisional:
    """What has been written to other tables, such as logged values, is no part of it."""

    def __init__(self) -> None:
        self._sums: list[Segment] = []  # one for each run of passes from the same function
        self._repeats: dict[_Plan, tuple[Any, Any]] = {}  # not in the sum yet: their inputs' sums and maxima
        self._samples: list[tuple[int, Stack]] = []  # from between passes, each with its place in the sums

    def fork(self) -> Provisional:
        twin = Provisional()
        twin._sums, twin._repeats = [each.copy() for each in self._sums], dict(self._repeats)
        twin._samples = self._samples[:]
        return twin

    def add_step(self, step: Segment) -> None:
        """A row that trained."""
        if self._sums:
            self._sums[0].totals.add(step.totals, rows=False)
        else:
            self._sums = [step.copy(rows=False)]
            self._sums[0].totals.gaps = []

    def add_repeats(self, plan: _Plan, inputs: Any) -> None:
        """Rows that were written in bulk. The steps that the user sets are never taken back."""
        if self._sums:
            sums, highest = self._repeats.get(plan, (0.0, 0.0))
            self._repeats[plan] = sums + inputs.sum(0), np.maximum(highest, inputs.max(0))
            if len(self._repeats) > _MAX_PLANS:
                self._sum_up()

    def add_batch(self, segment: Segment) -> None:
        """A segment of a run that has not trained so far. It may be a first validation."""
        sums, totals = self._sums, segment.totals
        last = sums[-1] if sums else None
        same = last is not None and [code for code, _ in last.stack] == [code for code, _ in segment.stack]
        if last is not None and (same or not segment.forwards or len(sums) >= _MAX_FUNCTIONS):
            tail = [] if segment.forwards or segment.exhausted else last.totals.gaps
            for gap in () if tail or len(self._samples) >= _MAX_SAMPLES else last.totals.gaps:
                if gap[4] is not None:
                    self._samples += [(len(sums) - 1, stack) for stack in gap[4]]
            last.add(segment, rows=False)
        else:
            tail, last = [], segment.copy(rows=False)
            sums.append(last)
        # Only the gaps after the last pass may be something else.
        last.totals.gaps, last.tail = tail + totals.gaps[segment.tail :], 0
        for place, spent in totals.rare.places.items() if totals.rare else ():
            last.totals.more.spend(place, *spent)

    def _sum_up(self) -> None:
        while self._repeats:
            plan, inputs = self._repeats.popitem()
            self._sums[0].totals.add(plan.summed(*inputs), rows=False)

    def take(self) -> list[Segment]:
        self._sum_up()
        sums, samples, self._sums, self._samples = self._sums, self._samples, [], []
        for index, each in enumerate(sums):
            if stacks := [stack for owner, stack in samples if owner == index]:
                # One gap stands for all those between its passes.
                totals = each.totals
                ms = totals.times[OTHER] - sum(gap[2] for gap in totals.gaps)
                host_ms = totals.host[OTHER] - sum(gap[3] for gap in totals.gaps)
                totals.gaps, each.tail = [(NOWHERE, NOWHERE, ms, host_ms, stacks), *totals.gaps], 1
        return sums
