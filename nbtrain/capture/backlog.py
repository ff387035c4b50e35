"""Holds stretches until the device has caught up with them, then works out their times."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from nbtrain.capture.labelling import Labeller
from nbtrain.capture.source_lines import NOWHERE
from nbtrain.capture.stretch import OTHER, OVERHEAD, Mark, Stretch
from nbtrain.devices.base import Timeline
from nbtrain.record.schema import PHASES

# Phases and region calls that are kept one by one, for traces.
MOST_SPANS = 10_000
# Device marks that may be unread at once. A real queue holds far fewer kernels than this.
MOST_MARKS = 8192


def spans_ms(marks: list[Mark], timeline: Timeline | None = None) -> list[float]:
    """The time from each mark to the next: the device's where both are on its timeline, else the host's."""
    return [
        (end[1] - start[1]) * 1e3
        if timeline is None or start[2] is None or end[2] is None
        else timeline.between(start[2], end[2])
        for start, end in pairwise(marks)
    ]


def by_phase(marks: list[Mark], spans: Iterable[float]) -> list[float]:
    times = [0.0] * len(PHASES)
    for mark, ms in zip(marks, spans, strict=False):
        times[mark[0]] += ms
    return times


class Backlog:
    """Stretches leave in the order that they came, and never by waiting."""

    def __init__(self, labeller: Labeller) -> None:
        self.labeller = labeller
        self.timeline: Timeline | None = None
        self.unread_marks = 0
        self.awaited = 0  # callbacks that have not run yet
        self.stretches: deque[Stretch] = deque()
        self._rank = labeller.rows.rank
        self._spans_left = MOST_SPANS
        self._last_line = NOWHERE
        self._behind_ms = 0.0

    def release(self, mark: Any) -> None:
        if mark is not None and self.timeline is not None:
            self.unread_marks -= 1
            self.timeline.release(mark)

    def advance(self, *, give_up: bool = False) -> None:
        """Label every stretch that is ready. With `give_up`, the others follow without their timings."""
        while self.stretches:
            stretch = self.stretches[0]
            if (stretch.waiting or self.timeline is not None) and not self._is_ready(stretch):
                if not give_up:
                    return
                stretch.dropped |= self.timeline is not None
                if any(later.values is None for later in stretch.waiting):
                    self.awaited -= len(stretch.callbacks)
                    stretch.callbacks = []
            # Taken off first: measured twice after an interrupt, its marks would be pooled twice.
            self._measure(self.stretches.popleft())
            for callback in stretch.callbacks:
                self.awaited -= 1
                callback(stretch)
            self.labeller.take(stretch)

    def _is_ready(self, stretch: Stretch) -> bool:
        if stretch.waiting and any(later.values is None for later in stretch.waiting):
            return False
        timeline = self.timeline
        return timeline is None or all(
            mark[2] is None or timeline.reached(mark[2]) for mark in reversed(stretch.marks)
        )

    def _measure(self, stretch: Stretch) -> None:
        marks = stretch.marks
        spans = None
        if self.timeline is not None:
            if not stretch.dropped:
                spans = self._in_order(spans_ms(marks, self.timeline))
                stretch.device = by_phase(marks, spans)
            # The last mark is also the next stretch's first.
            for mark in marks[:-1]:
                self.release(mark[2])
        host, gaps, line = [0.0] * len(PHASES), stretch.gaps, self._last_line
        for index, ((phase, began, _, here), end) in enumerate(pairwise(marks)):
            ms = (end[1] - began) * 1e3
            host[phase] += ms
            if here is not NOWHERE:
                line = here
            if phase == OTHER:
                gaps.append((line, end[3], ms if spans is None else spans[index]))
        stretch.host, self._last_line = host, line
        if self._spans_left > 0:
            self._keep_spans(marks, spans)

    def _in_order(self, spans: list[float]) -> list[float]:
        """A mark on an idle side stream is reached early. Time that has been counted is not counted again."""
        for index, ms in enumerate(spans):
            spans[index], self._behind_ms = max(ms - self._behind_ms, 0.0), max(self._behind_ms - ms, 0.0)
        return spans

    def _keep_spans(self, marks: list[Mark], device: list[float] | None) -> None:
        started, keep = self.labeller.rows.started, self._rank["spans"].append
        for index, ((phase, began, _, _), end) in enumerate(pairwise(marks)):
            if phase < OVERHEAD:
                keep(
                    (
                        PHASES[phase],
                        "phase",
                        "",
                        began - started,
                        (end[1] - began) * 1e3,
                        device and device[index],
                    )
                )
                self._spans_left -= 1
