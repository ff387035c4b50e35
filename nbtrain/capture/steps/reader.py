"""Reads the log into the record: new sequences of calls by the rules, and their repeats in bulk."""

from __future__ import annotations

import math
from array import array
from typing import Any

from nbtrain.capture.log import WIDTH
from nbtrain.capture.source.lines import Stack
from nbtrain.capture.steps.detector import StepDetector
from nbtrain.capture.steps.events import Events
from nbtrain.capture.steps.repeats import Repeats
from nbtrain.capture.steps.rows import StepRows
from nbtrain.devices import clock
from nbtrain.record.model import RankRecord


class LogReader:
    """It is for one thread at a time."""

    def __init__(self, rank: RankRecord, started: float, first_step: int, loop: Stack = ()) -> None:
        self._rank, self._events = rank, Events(started)
        self._detector = StepDetector(StepRows(rank, started, first_step), started, loop)
        self._detector.segmenter.spans = array("d")
        self._repeats = Repeats(self._detector, self._events)

    def read(self, entries: list[Any], device_ms: list[float] | None, *, hold: bool = True) -> None:
        """With `hold`, events that may turn out to be one more repeat wait for those that follow."""
        events, detector = self._events, self._detector
        events.extend(entries, device_ms)
        while not (self._repeats.skip() and hold):
            detector.segmenter.read(events)
            if events.at == len(events.keys) and not events.asides:
                detector.end_step_before(detector.segmenter.segment)
                break
        detector.keep_up()
        self._repeats.forget_read_events()

    def finish(self, end: float) -> None:
        self.read([], None, hold=False)
        self._detector.finish(end)

    def write_totals(self) -> None:
        self._detector.write_totals()

    def check_total(self, *, ended: bool) -> None:
        """An estimate that the run has passed was wrong, unless by an accumulation's last, short step."""
        steps, state = self._detector.rows.count, self._rank.state
        if steps > (total := state.get("total_steps", steps)):
            if ended and steps == total + 1:
                state["total_steps"] = steps
            else:
                del state["total_steps"]

    def publish(self, *, saving: bool) -> None:
        """Say what the loop is doing now."""
        state = self._rank.state
        if (activity := "checkpoint" if saving else self._detector.activity) is None:
            state.pop("activity", None)
        else:
            state["activity"] = activity
        if (epoch := self._detector.epoch) is not None:
            state["epoch"] = epoch

    def step_after(self, entries: list[Any]) -> int | None:
        """The number of the step that is under way after these further entries."""
        detector = self._preview(entries, None)
        begun, counted = detector.segmenter.has_begun, detector.segmenter.is_a_step_already
        detector.finish(clock.now())
        return max(detector.rows.next_step - counted, detector.rows.first_step) if begun else None

    def rows_after(self, entries: list[Any], *, on_device: bool) -> dict[str, list[tuple[Any, ...]]]:
        """The rows that `steps` and `metrics` would gain if the run ended after these further entries."""
        # Only the training thread may ask the device.
        detector = self._preview(entries, [math.nan] * (len(entries) // WIDTH) if on_device else None)
        detector.finish(clock.now())
        tables = {name: detector.rows.rank[name].columns() for name in ("steps", "metrics")}
        return {
            name: list(zip(*(column.tolist() for column in columns.values()), strict=True))
            for name, columns in tables.items()
        }

    def _preview(self, entries: list[Any], device_ms: list[float] | None) -> StepDetector:
        detector, events = self._detector.fork(), self._events.unread()
        events.extend(entries, device_ms, arrived=False)
        detector.segmenter.read_all(events)
        return detector
