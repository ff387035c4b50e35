"""The ways to show a live run in a notebook: the widget, a picture, or a line of text."""

from __future__ import annotations

import base64
from typing import TYPE_CHECKING, Any

from nbtrain.record.model import Record
from nbtrain.views.charts.progress import progress_line
from nbtrain.views.live.frontend import Output
from nbtrain.views.live.pacing import Pace

if TYPE_CHECKING:
    from nbtrain.views.live.widget import DashboardWidget

# A page that was reloaded during a run gets the history and the report only from a widget that is still
# open. So the last widget of each cell stays, for the latest few cells.
_KEPT_WIDGETS = 4
_kept: dict[str | None, DashboardWidget] = {}

_SNAPSHOT_EVERY_S = 2.0
_SNAPSHOT_SLOWEST_S = 20.0
_IMAGE_SHARE = 0.03


class Display:
    """Shows nothing while the run goes. `output` is where the report will be."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.output = Output()

    def refresh(self) -> None:
        """Bring the outputs up to date, if it is time to."""

    def place(self) -> None:
        """Take a place in the cell that is running, for whatever comes later."""
        if not self.output.shown:
            self.output.show({"text/plain": ""})

    def forget_outputs(self) -> None:
        """The cell was cleared, so the outputs must be made anew."""
        self.output = Output()

    def end(self, report: dict[str, Any] | None) -> None:
        if report is None:
            self.output.empty()
        else:
            self.output.show(report)


class TextDisplay(Display):
    def __init__(self, record: Record) -> None:
        super().__init__(record)
        self._pace = Pace(0.5)

    def refresh(self) -> None:
        if self._pace.due():
            with self._pace:
                self.output.show({"text/plain": progress_line(self.record)})

    def place(self) -> None:
        self.output.show({"text/plain": progress_line(self.record)})


class ImageDisplay(TextDisplay):
    """Drawing takes a good part of a second, so it sets the pace."""

    def __init__(self, record: Record) -> None:
        super().__init__(record)
        self._drawing = Pace(1.0, share=_IMAGE_SHARE)
        self._drawn = False

    def refresh(self) -> None:
        from nbtrain.views.charts.html import has_charts
        from nbtrain.views.charts.picture import png_of

        if not self._drawing.due():
            return
        if not self._drawn and not has_charts(self.record):
            super().refresh()
            return
        self._drawn = True
        with self._drawing:
            line = progress_line(self.record)
            png = base64.b64encode(png_of(self.record, heading=line)).decode()
            self.output.show({"image/png": png, "text/plain": line})


class WidgetDisplay(Display):
    """The widget, and under it a snapshot that the widget hides once it has drawn.

    A busy kernel cannot learn whether the widget loaded, so the snapshot is always kept fresh. It is plain
    HTML, drawn by the same script, and is also what a notebook that is saved in mid-run holds.
    """

    def __init__(self, record: Record, cell: str | None) -> None:
        from nbtrain.views.live.widget import Feed

        super().__init__(record)
        self._cell = cell
        if (earlier := _kept.pop(cell, None)) is not None:
            earlier.close()
        self._feed = Feed(record)
        self._widget_output = Output()
        self._snapshots = Pace(_SNAPSHOT_EVERY_S, wait_s=_SNAPSHOT_EVERY_S / 2)

    def refresh(self) -> None:
        self.place()
        self._feed.refresh(self.record)
        if self._snapshots.due():
            # Each one carries the script, so a long run sends them less often.
            elapsed_s = (self._feed.progress.elapsed_ms or 0) / 1e3
            self._snapshots.every_s = min(max(elapsed_s / 20, _SNAPSHOT_EVERY_S), _SNAPSHOT_SLOWEST_S)
            with self._snapshots:
                self._snapshot(charts=True)

    def place(self) -> None:
        if not self._widget_output.shown:
            self._widget_output.show(self._feed.widget.bundle())
            # Only text at first, so that the charts do not flash up twice while the widget loads.
            self._snapshot(charts=False)

    def forget_outputs(self) -> None:
        super().forget_outputs()
        self._widget_output = Output()

    def _snapshot(self, *, charts: bool) -> None:
        from nbtrain.views.charts.html import snapshot_html

        feed, line = self._feed, progress_line(self.record)
        html = snapshot_html(feed.widget.key, line, feed.frame if charts else None, feed.status)
        self.output.show({"text/html": html, "text/plain": line})

    def end(self, report: dict[str, Any] | None) -> None:
        widget = self._feed.widget
        try:
            super().end(report)
        finally:
            self._widget_output.empty()
            if report is None or "text/html" not in report:
                widget.close()
            else:
                widget.end(report["text/html"])
                _keep(self._cell, widget)


def _keep(cell: str | None, widget: DashboardWidget) -> None:
    if (earlier := _kept.pop(cell, None)) is not None:
        earlier.close()
    _kept[cell] = widget
    while len(_kept) > _KEPT_WIDGETS:
        _kept.pop(next(iter(_kept))).close()
