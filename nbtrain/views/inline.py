"""The view in a notebook: a live output that becomes the report."""

from __future__ import annotations

from typing import Any

from nbtrain.record.model import Record
from nbtrain.views.frontend import Output
from nbtrain.views.pacing import Pace
from nbtrain.views.progress import progress_of


class InlineView:
    def __init__(self, record: Record, shell: Any, mode: Any, *, report: bool, wait_s: float) -> None:
        self._record, self._mode, self._report = record, mode, report
        self._output = Output()
        self._pace = Pace(0.5, wait_s=wait_s)

    def refresh(self) -> None:
        if self._mode and self._pace.due():
            with self._pace:
                self._output.show({"text/plain": progress_of(self._record).line()})

    def close(self) -> None:
        self._mode = False
        if self._report:
            from nbtrain.views.bundle import report_bundle

            self._report = False
            self._output.show(report_bundle(self._record))
