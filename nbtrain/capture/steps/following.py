"""Tells the deep dives at once what each batch was. The run's own detector waits for the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from nbtrain.capture.log import KEY, WIDTH, Key
from nbtrain.capture.source.lines import Stack
from nbtrain.capture.steps.detector import StepDetector
from nbtrain.capture.steps.events import Events
from nbtrain.capture.steps.rows import StepRows
from nbtrain.capture.steps.segment import BACKWARD_PASS, EXPLICIT, FETCH, UPDATE, Segment
from nbtrain.devices import clock
from nbtrain.record.model import RankRecord


class Batch(NamedTuple):
    """What a segment that has just ended means for the loop."""

    new_steps: int  # that it completed
    trains: bool
    idle: bool  # it fetched or ran a model without training, in a run that trains
    counts: bool  # it is a part of a step: not validation, and not what came before the loop
    explicit: bool  # the user's code says where steps end
    settled: bool  # an optimizer has stepped, so the loop has shown its shape
    restarted: bool  # what passed for steps was preloading, a first validation, or gradient accumulation
    preloaded: bool  # it was the first of these


class StepFollower:
    """The same rules as the run's, with no numbers and no record."""

    def __init__(self, flush: Callable[[], None], started: float, loop: Stack) -> None:
        self._flush, self._events = flush, Events(started)
        self._detector = StepDetector(StepRows(RankRecord(), started), started, loop)
        self._detector.on_segment = self._note
        self._ended: Segment | None = None
        self._read_early: Key | None = None
        self._completed = self._retractions = self._rule = 0

    def read(self, entries: list[Any]) -> None:
        """Entries as they leave the log."""
        if self._read_early is not None and self._read_early in entries[KEY::WIDTH]:
            at = entries[KEY::WIDTH].index(self._read_early) * WIDTH
            entries, self._read_early = entries[:at] + entries[at + WIDTH :], None
        self._events.extend(entries, None, arrived=False)
        self._events.asides.clear()
        self._detector.segmenter.read_all(self._events)
        self._events.forget(self._events.at)

    def ended_by(self, key: Key) -> Batch | None:
        """The batch that the event which is about to be logged ends, if any."""
        self._flush()
        self._ended = None
        self.read([(None, clock.now()), key, None])
        self._read_early = key
        return self._describe()

    def last(self) -> Batch | None:
        """The batch that the end of the profile ends."""
        self._flush()
        segmenter = self._detector.segmenter
        # A `break` leaves the last item of `steps()` open.
        segmenter.segment.ends_item = segmenter.in_steps
        segmenter.cut()
        return self._describe()

    def _note(self, segment: Segment) -> None:
        self._ended = segment.copy(rows=False)

    def _describe(self) -> Batch | None:
        detector, segment, rule = self._detector, self._ended, self._rule
        if segment is None:
            return None
        if restarted := detector.rows.retractions > self._retractions:
            self._retractions, self._completed = detector.rows.retractions, 0
        new_steps = max(detector.completed - self._completed, 0)
        self._completed, self._rule = detector.completed, detector.rule
        detector.rows.discard()
        trained = detector.segmenter.shown >= BACKWARD_PASS
        evaluates = trained and segment.inference and not segment.trains
        return Batch(
            new_steps=new_steps,
            trains=segment.trains,
            idle=trained and bool(segment.forwards or segment.fetches),
            counts=bool(new_steps) or not (evaluates or segment.first),
            explicit=detector.rule == EXPLICIT,
            settled=detector.rule >= UPDATE,
            restarted=restarted,
            preloaded=rule == FETCH and detector.rule > FETCH,
        )
