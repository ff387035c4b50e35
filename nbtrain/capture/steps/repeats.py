"""Finds the sequences of calls that repeat, and writes their steps in bulk, without the rules.

Taking whole repeats out of the events changes nothing for the rules, since each leaves them as it found them.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from itertools import compress
from operator import itemgetter
from typing import Any

import numpy as np

from nbtrain.capture.log import Key, Kind
from nbtrain.capture.source.lines import Stack
from nbtrain.capture.steps.detector import StepDetector, joins
from nbtrain.capture.steps.events import Events
from nbtrain.capture.steps.plans import COLUMN, Matrix, Plan, make_plan
from nbtrain.capture.steps.totals import ENOUGH_SAMPLES

MAX_EVENTS = 2000  # in a step that gets a plan
_MAX_PLANS = 16  # at one kind of cut
_MAX_CUTS = 16
_MAX_SEEN = 256
_FORGET_FROM = 256  # events; kept for longer, their tuples would set off the garbage collector
# A sequence gets its plan when it has come so often. That costs as much as reading it thrice.
SIGHTINGS = 6
# With one of these, a step is left to the rules.
_ODD_ASIDES = frozenset(range(Kind.LATER)) - {Kind.COUNT, Kind.ROWS, Kind.SAMPLE}
_kind_of = itemgetter(1)
_CAPTURED = [COLUMN[name] for name in ("loss", "grad_norm", "lr")]


class Repeats:
    def __init__(self, detector: StepDetector, events: Events) -> None:
        self._detector, self._events = detector, events
        # These go by the kind of cut: the event that made it, and the detector's state there.
        self._plans: dict[Any, list[Plan]] = {}
        self._last_cuts: dict[Any, int] = {}  # places among the events
        self._seen: dict[int, int] = {}  # by the hash of a cut and its sequence

    def forget_read_events(self) -> None:
        """Keep only those that a plan may be made from."""
        oldest = self._events.at - MAX_EVENTS
        # The event that made a cut stays too.
        if (
            count := min([self._events.at, *filter(oldest.__lt__, self._last_cuts.values())]) - 1
        ) > _FORGET_FROM:
            self._events.forget(count)
            self._last_cuts = {cut: at - count for cut, at in self._last_cuts.items() if at > count}

    def skip(self) -> bool:
        """At a cut, write the repeats that follow. Says whether the rest may be one more."""
        events = self._events
        if (state := self._detector.state_at_cut()) is None:
            return False
        cut = events.keys[events.at - 1], state
        if (last := self._last_cuts.get(cut)) != events.at:
            self._note(cut, last)
        if not (plans := self._plans.get(cut)):
            return False
        keys = events.keys
        odd_asides = compress(events.asides, map(_ODD_ASIDES.__contains__, map(_kind_of, events.asides)))
        odd = next(odd_asides, (math.inf,))[0]
        while True:
            start = end = events.at
            for plan in plans:
                sequence, length = plan.keys, plan.length
                most = int(min(len(keys), odd) - start) // length
                if keys[start : start + most * length] == sequence * most:
                    end += most * length
                while end < start + most * length and keys[end : end + length] == sequence:
                    end += length
                if end > start:
                    break
            else:
                break
            # Validation or a save joins the step before it, so that one is left to the rules.
            count = (end - start) // length - (not self._is_followed(plan, plans, end, odd))
            if not count:
                break
            written = self._write(plan, count)
            self._last_cuts[cut] = events.at
            if written < count:
                return False
        rest = keys[end:]
        return odd == math.inf and any(plan.keys[: len(rest)] == rest for plan in plans)

    def _is_followed(self, plan: Plan, plans: list[Plan], end: int, odd: float) -> bool:
        for other in plans:
            certain = end + len(other.opening_keys)
            if self._events.keys[end:certain] == other.opening_keys:
                return certain <= odd and not joins(plan.step, other.opening)
        return False

    def _note(self, cut: tuple[Key, Any], last: int | None) -> None:
        """Count the sequence that the rules have read since the last cut of this kind."""
        events = self._events
        if last is None and len(self._last_cuts) >= _MAX_CUTS:
            self._plans.pop(oldest := next(iter(self._last_cuts)), None)
            del self._last_cuts[oldest]
        self._last_cuts[cut] = events.at
        if last is None or events.at - last > MAX_EVENTS:
            return
        if len(self._seen) >= _MAX_SEEN:
            self._seen.clear()
        keys, plans = events.keys[last : events.at], self._plans.get(cut, [])
        sequence = hash((cut, *keys))
        seen = self._seen[sequence] = self._seen.get(sequence, 0) + 1
        if seen == SIGHTINGS and all(plan.keys != keys for plan in plans):
            plan = make_plan(self._detector, events.between(last, events.at))
            if plan is not None:
                self._plans = {each: self._plans[each] for each in self._last_cuts if each in self._plans}
                self._plans[cut] = [*plans[1 - _MAX_PLANS :], plan]

    def _write(self, plan: Plan, count: int) -> int:
        """Write the next `count` steps, up to the first that needs the rules. Returns how many that was."""
        events, detector = self._events, self._detector
        inputs = plan.inputs(events, count)
        sampled: dict[tuple[int, int], list[Stack]] = {}
        if Kind.SAMPLE in map(_kind_of, events.asides):
            inputs, sampled = self._sort_samples(plan, inputs)
        if not (count := len(inputs)) or not detector.end_step_before(plan.opening):
            return 0
        rows, figures = detector.rows, plan.figures(inputs)
        start, first = events.at, rows.next_step
        end = start + count * plan.length
        figures[:, 0] = range(first, first + count)
        figures[:, 1] = np.subtract(events.times[start - 1 : end - 1 : plan.length], rows.started)
        for _ in range(bisect_left(events.asides, (end,))):
            at, kind, (name, data) = events.asides.popleft()
            if kind == Kind.COUNT:
                figures[(at - start) // plan.length, COLUMN[name]] += data
            elif kind == Kind.ROWS:
                rows.write_rows(name, data, first + (at - start) // plan.length)
        if plan.log_names:
            for step, values in enumerate(figures.tolist(), first):
                logs = list(zip(plan.log_names, values[len(COLUMN) :], strict=True))
                rows.write_logs(logs, step, [values[column] for column in _CAPTURED])
        if detector.segmenter.spans is not None:
            detector.segmenter.spans.extend(plan.spans(inputs, events))
        gaps, sums = inputs[:, plan.gap_inputs], figures[:, : len(COLUMN)]
        events.at = end
        detector.skip_to(events.times[end - 1])
        rows.write_many(sums, plan.gap_lines, gaps, sampled)
        detector.provisional.add_repeats(plan, inputs)
        return count

    def _sort_samples(self, plan: Plan, inputs: Matrix) -> tuple[Matrix, dict[tuple[int, int], list[Stack]]]:
        """The stacks by step and gap. The steps end before a gap whose samples give it a row of its own."""
        events, count = self._events, len(inputs)
        sampled: dict[tuple[int, int], list[Stack]] = {}
        for at, kind, details in events.asides:
            if kind == Kind.SAMPLE and (step := (at - events.at) // plan.length) < count:
                (time, stack), start = details, events.at + step * plan.length
                if (gap := bisect_left(plan.gap_ends, at - start)) == len(plan.gap_ends):
                    continue
                # A device idles at the end of the host's gap. Earlier samples show the host waiting for it.
                if (
                    time
                    >= events.times[start + plan.gap_ends[gap]] - inputs[step, plan.gap_inputs[gap]] / 1e3
                ):
                    (stacks := sampled.setdefault((step, gap), [])).append(stack)
                    if len(stacks) >= ENOUGH_SAMPLES or self._detector.rows.namer.proven_place(stack):
                        count = step
        return inputs[:count], {place: stacks for place, stacks in sampled.items() if place[0] < count}
