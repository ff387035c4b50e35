"""Tells, at each cut, whether the loop has gone round.

The labeller knows better, but only later: on CUDA it waits for the device to catch up.
"""

from __future__ import annotations

from collections import Counter

from nbtrain.capture.boundaries import Boundaries
from nbtrain.capture.labelling import BACKWARD, BATCH, EXPLICIT, FETCH, NOTHING, UPDATE
from nbtrain.capture.source_lines import Line
from nbtrain.capture.stretch import Stretch


class Trips:
    """After `take`, the attributes describe the stretch that was taken."""

    def __init__(self, boundaries: Boundaries) -> None:
        self._boundaries = boundaries
        self.rule = NOTHING  # what makes a step
        self.revised = False  # the rule has just changed, so the earlier trips were not steps
        self.steps = 0  # those that the stretch completed
        self.evaluates = False  # it is a batch of validation in a run that trains
        self.strays = 0  # batches in a row that did not train, in a run that does
        self.looping = False  # a trip has ended where an earlier one began
        self._lines: set[Line] = set()
        self._updates: Counter[int] = Counter()
        self._last_slot = 0
        self._worked = False

    def take(self, stretch: Stretch, line: Line) -> None:
        explicit = self.rule == EXPLICIT or stretch.closes or stretch.ends_item
        rule = EXPLICIT if explicit else self._boundaries.shown
        self.revised, self.rule = rule > self.rule, rule
        trains = self._boundaries.shown >= BACKWARD
        self.evaluates = trains and bool(stretch.forwards) and stretch.cold and not stretch.trains
        self.steps = self._count(stretch)
        if stretch.trains or self.steps:
            self.strays = 0
        elif trains and (stretch.forwards or stretch.fetches) and not stretch.unfinished:
            self.strays += 1
        if not self.looping:
            self.looping = bool(self.steps) and (explicit or line in self._lines)
            self._lines.add(line)

    def _count(self, stretch: Stretch) -> int:
        if self.rule == EXPLICIT:
            self._worked |= stretch.opens
            ended = stretch.closes or (stretch.ends_item and self._worked)
            self._worked &= not ended
            return int(ended)
        if self.rule == UPDATE:
            return self._count_updates(stretch.optimizers)
        made = {BACKWARD: stretch.backwards, BATCH: stretch.forwards, FETCH: stretch.fetches}
        return int(bool(made.get(self.rule)))

    def _count_updates(self, mask: int) -> int:
        """A trip ends with the last optimizer's update, or else when another one has come round again."""
        slots = [slot for slot in range(mask.bit_length()) if mask >> slot & 1]
        if not slots:
            return 0
        self._updates.update(slots)
        steps = max(self._updates.values())
        if slots[-1] < self._last_slot and steps == 1:
            return 0
        self._last_slot = slots[-1]
        self._updates.clear()
        return steps
