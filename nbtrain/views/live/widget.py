"""The dashboard as a Jupyter widget, and the feed that keeps it up to date."""

from __future__ import annotations

import uuid
from typing import Any

import anywidget
import traitlets

from nbtrain.analysis.finding import Finding
from nbtrain.record.model import Record
from nbtrain.views.charts import assets
from nbtrain.views.charts.frame import Frame, frame_of
from nbtrain.views.charts.packing import pack
from nbtrain.views.charts.progress import Progress, progress_of
from nbtrain.views.charts.status import Status, status_of
from nbtrain.views.live.pacing import Pace, share_for
from nbtrain.views.palette import HEAT

_FRAME_EVERY_S = 0.3
# System load and gradients are sampled slowly, so at full pace one frame in this many reads them.
_SAMPLES_EVERY = 4
_FINDINGS_EVERY_S = 3.0
_FINDINGS_STEPS = 500


class DashboardWidget(anywidget.AnyWidget):
    """Each update is a whole frame, so that one that is lost on the way costs nothing."""

    # Text, not paths: anywidget would watch a file, and the watcher keeps the widget alive for good.
    _esm = assets.script("widget.js")
    _css = assets.styles()

    key = traitlets.Unicode().tag(sync=True)
    frame = traitlets.Bytes().tag(sync=True)
    ended = traitlets.Bool().tag(sync=True)
    report = traitlets.Unicode().tag(sync=True)

    def __init__(self, frame: bytes) -> None:
        super().__init__(key=uuid.uuid4().hex, frame=frame, layout={"width": "100%", "margin": "0"})

    def __repr__(self) -> str:
        return "nbtrain's dashboard; it needs a running kernel and a front end with widgets"

    def bundle(self) -> dict[str, Any]:
        view = {"model_id": self.model_id, "version_major": 2, "version_minor": 0}
        # No text: where widgets do not work, the snapshot beside it speaks for it.
        return {"application/vnd.jupyter.widget-view+json": view, "text/plain": ""}

    def end(self, report_html: str) -> None:
        """Offer the report to a page that still shows this widget."""
        self.on_msg(lambda widget, *_: setattr(widget, "report", report_html))
        self.ended = True

    def close(self) -> None:
        # The layout is a widget too, and ipywidgets does not close it with its owner.
        layout = self._trait_values.get("layout")
        if layout is not None:
            layout.close()
        super().close()


class Feed:
    """Makes frames of a record for one widget. It does not keep the record, which may outlive it or not."""

    def __init__(self, record: Record) -> None:
        share = share_for(record)
        self._pace = Pace(_FRAME_EVERY_S, share=share, wait_s=_FRAME_EVERY_S)
        self._findings_pace = Pace(_FINDINGS_EVERY_S, share=share / 3, wait_s=_FINDINGS_EVERY_S / 2)
        self._findings: list[Finding] = []
        self._sent, self._samples_pace = 0, Pace(0)
        self.frame: Frame
        self.progress: Progress
        self.status: Status
        if record.status != "running":
            self._find(record)
        self.widget = DashboardWidget(self._message(record))

    def refresh(self, record: Record) -> None:
        if self._findings_pace.due():
            with self._findings_pace:
                self._find(record)
        if self._pace.due():
            with self._pace:
                self.send(record)

    def send(self, record: Record) -> None:
        self.widget.frame = self._message(record)

    def finish(self, record: Record) -> None:
        self._find(record)
        self.send(record)

    def _message(self, record: Record) -> bytes:
        samples = self._sent % _SAMPLES_EVERY == 0 or self._samples_pace.due() or record.status != "running"
        if samples:
            self._sent, self._samples_pace = 0, Pace(0, wait_s=_SAMPLES_EVERY * _FRAME_EVERY_S)
        self._sent += 1
        self.frame, self.progress = frame_of(record, samples=samples), progress_of(record)
        self.status = status_of(record, self.progress, self._findings)
        return pack(frame=self.frame, status=self.status, ramp=HEAT)

    def _find(self, record: Record) -> None:
        from nbtrain.analysis.findings import find

        running = record.status == "running"
        found = find(record, recent=_FINDINGS_STEPS if running else None)
        # Mere information can wait for the report.
        self._findings = [finding for finding in found if finding.severity != "info"]
