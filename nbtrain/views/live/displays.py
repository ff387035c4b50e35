"""The ways to show a live run in a notebook: the widget, a picture, or a line of text."""

from __future__ import annotations

import base64
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nbtrain.record.model import Record
from nbtrain.views.charts.progress import progress_line
from nbtrain.views.live.frontend import Output, kernel_id
from nbtrain.views.live.pacing import Pace

if TYPE_CHECKING:
    from nbtrain.views.live.widget import DashboardWidget, Feed

# A notebook that was last saved in mid-run, and is opened after the run, gets the report from its widget.
# So the last widget of each cell stays open, for the latest few cells.
MAX_KEPT_WIDGETS = 4
_kept: dict[str | None, DashboardWidget] = {}

_SNAPSHOT_MIN_INTERVAL_S = 2.0
_SNAPSHOT_MAX_INTERVAL_S = 20.0
# The most of the training thread's time that each may take.
_SNAPSHOT_SHARE = 0.001
_IMAGE_SHARE = 0.03


class Display:
    """Shows nothing while the run goes."""

    def __init__(self, record: Record, output: Output) -> None:
        self.record, self.output = record, output

    def refresh(self) -> None:
        """Bring the outputs up to date, if it is time to."""

    def place(self) -> None:
        """Take a place in the running cell, for what comes later."""
        self.output.reserve()

    def end(self, report: dict[str, Any] | None, destination: Output) -> None:
        """Take the live view away, and show the report in `destination`, which may be `output`."""
        if report is None or destination is not self.output:
            self.output.empty()
        if report is not None:
            destination.show(report)


class TextDisplay(Display):
    def __init__(self, record: Record, output: Output) -> None:
        super().__init__(record, output)
        self._pace = Pace(0.5)

    def refresh(self) -> None:
        if self._pace.due():
            with self._pace:
                self.output.show({"text/plain": progress_line(self.record)})

    def place(self) -> None:
        self.output.show({"text/plain": progress_line(self.record)})


class ImageDisplay(TextDisplay):
    """Drawing takes a good part of a second, so pictures come seconds apart."""

    def __init__(self, record: Record, output: Output) -> None:
        super().__init__(record, output)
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


class WidgetOutputs:
    """The widget, and under it a snapshot that the widget hides once it has drawn.

    A busy kernel cannot learn whether the widget loaded, so the snapshot is always kept fresh. It is plain
    HTML, drawn by the same script, and is also what a notebook that is saved in mid-run holds.
    """

    def __init__(self, feed: Feed, widget: Output, snapshot: Output) -> None:
        self._feed, self.widget, self.snapshot = feed, widget, snapshot
        self._pace = Pace(
            _SNAPSHOT_MIN_INTERVAL_S, share=_SNAPSHOT_SHARE, wait_s=_SNAPSHOT_MIN_INTERVAL_S / 2
        )
        self._kernel = kernel_id()

    def place(self) -> None:
        if not self.widget.filled:
            self.widget.show(self._feed.widget.bundle())
            # Only text at first, so that the charts do not flash up twice while the widget loads.
            self._show_snapshot(charts=False)

    def refresh(self) -> None:
        if self._pace.due():
            # Each snapshot carries the script, so a long run sends them less often.
            elapsed_s = (self._feed.progress.elapsed_ms or 0) / 1e3
            self._pace.every_s = min(max(elapsed_s / 20, _SNAPSHOT_MIN_INTERVAL_S), _SNAPSHOT_MAX_INTERVAL_S)
            with self._pace:
                self._show_snapshot(charts=True)

    def _show_snapshot(self, *, charts: bool) -> None:
        from nbtrain.views.charts.html import snapshot_html

        feed, status = self._feed, self._feed.status
        if beat := status.heartbeat:
            timeout_ms = beat.timeout_ms + 1e3 * self._pace.interval_s
            status = replace(status, heartbeat=replace(beat, timeout_ms=timeout_ms))
        html = snapshot_html(feed.widget.key, feed.line, feed.frame if charts else None, status, self._kernel)
        self.snapshot.show({"text/html": html, "text/plain": feed.line})


class WidgetDisplay(Display):
    def __init__(self, record: Record, widget_output: Output, output: Output, cell: str | None) -> None:
        from nbtrain.views.live.widget import Feed

        super().__init__(record, output)
        self._cell = cell
        if (earlier := _kept.pop(cell, None)) is not None:
            earlier.close()
        self._feed = Feed(record)
        self._outputs = WidgetOutputs(self._feed, widget_output, output)

    def refresh(self) -> None:
        self._outputs.place()
        self._feed.refresh(self.record)
        self._outputs.refresh()

    def place(self) -> None:
        self._outputs.place()

    def end(self, report: dict[str, Any] | None, destination: Output) -> None:
        from nbtrain.views.charts.html import replacing

        widget, html = self._feed.widget, None
        if report is not None and "text/html" in report:
            html = replacing(widget.key, report["text/html"])
            report = {**report, "text/html": html}
        try:
            super().end(report, destination)
        finally:
            self._outputs.widget.empty()
            if html is None:
                widget.close()
            else:
                widget.end(html)
                _keep(self._cell, widget)


def _keep(cell: str | None, widget: DashboardWidget) -> None:
    if (earlier := _kept.pop(cell, None)) is not None:
        earlier.close()
    _kept[cell] = widget
    while len(_kept) > MAX_KEPT_WIDGETS:
        _kept.pop(next(iter(_kept))).close()
