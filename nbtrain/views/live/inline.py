"""The view in a notebook: a live display that becomes the report, in the cell that began the run."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Any

from nbtrain.errors import NbtrainWarning
from nbtrain.record.model import Record
from nbtrain.views.charts import assets
from nbtrain.views.live.displays import Display, ImageDisplay, TextDisplay, WidgetDisplay
from nbtrain.views.live.embedding import finish_embedded, refresh_embedded
from nbtrain.views.live.frontend import CellWatch, cell_id, execution_id, is_watched
from nbtrain.views.live.pacing import Pace

# A loop of profiles would otherwise add megabytes to the notebook, so its later reports are text.
FULL_REPORTS_PER_CELL = 8
_reports: Counter[object] = Counter()


class InlineView:
    """Nothing is imported or shown until `wait_s` has passed, or the cell ends with the run still going."""

    def __init__(self, record: Record, shell: Any, mode: str | None, *, report: bool, wait_s: float) -> None:
        self._record, self._report = record, report
        self._mode = None if mode == "auto" and not is_watched(shell) else mode
        self._cell, self._execution = cell_id(shell), execution_id(shell)
        self._wait = Pace(0, wait_s=wait_s)
        self._display: Display | None = None
        self._closed = False
        self._watch = CellWatch(shell, on_end=self._place, on_clear=self._forget_outputs)

    def refresh(self) -> None:
        if not self._closed:
            refresh_embedded(self._record)
            if self._display is not None or self._wait.due():
                self._open().refresh()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._watch.stop()
        display, self._display = self._display or Display(self._record), None
        report = None
        try:
            if self._report:
                report = self._bundle()
        finally:
            display.end(report)
            finish_embedded(self._record)

    def _open(self) -> Display:
        if self._display is None:
            # If the chosen display cannot be made, this one still holds the report.
            self._display = Display(self._record)
            self._display = self._choose()
        return self._display

    def _choose(self) -> Display:
        if self._mode is None:
            return Display(self._record)
        if self._mode == "text":
            return TextDisplay(self._record)
        if self._mode != "image":
            try:
                if assets.built():
                    return WidgetDisplay(self._record, self._cell)
                reason = assets.MISSING
            except ImportError as error:
                reason = f"{error}; run `pip install anywidget`"
            if self._mode == "widget":
                warnings.warn(f"nbtrain: showing pictures, because {reason}", NbtrainWarning, stacklevel=2)
        return ImageDisplay(self._record)

    def _place(self) -> None:
        # From here on, a new output would land in whichever cell ran last.
        if self._mode is not None or self._report:
            self._open().place()

    def _forget_outputs(self) -> None:
        if self._display is not None:
            self._display.forget_outputs()

    def _bundle(self) -> dict[str, Any]:
        count = _reports[self._execution] + 1
        _reports.clear()
        _reports[self._execution] = count
        if count <= FULL_REPORTS_PER_CELL:
            from nbtrain.views.report.bundle import report_bundle

            return report_bundle(self._record)

        from nbtrain.views.report.text import render_text

        text = render_text(self._record)
        if count == FULL_REPORTS_PER_CELL + 1:
            text = f"This cell's further reports are text; display(run) shows one in full.\n\n{text}"
        return {"text/plain": text}
