"""The report in every form that a notebook output can hold."""

from __future__ import annotations

import json
import re
from typing import Any

from nbtrain.record.model import Record
from nbtrain.views.html import draw_charts, html_of
from nbtrain.views.report import build_report
from nbtrain.views.report.blocks import Gallery
from nbtrain.views.text import text_of

# What a report may add to a notebook, media aside, less room for the notebook's own framing.
_BUDGET_BYTES = 290_000
_PICTURE = re.compile(r'src="data:image/png;base64,([A-Za-z0-9+/=]+)"')


def report_bundle(record: Record) -> dict[str, Any]:
    """HTML, text, and the charts as a PNG for front ends that show no HTML."""
    report = build_report(record)
    charts, no_charts = draw_charts(record, report)
    bundle = {"text/html": html_of(report, charts, no_charts), "text/plain": text_of(report)}
    # The charts' HTML already holds the picture, and drawing it is most of a report's cost.
    if picture := _PICTURE.search(charts):
        galleries = (block for each in report.sections for block in each.blocks if isinstance(block, Gallery))
        media = sum(
            len(item.data) * 4 // 3 for each in galleries for item in each.items if item.kind != "text"
        )
        if len(json.dumps(bundle)) - media + len(picture[1]) <= _BUDGET_BYTES:
            bundle["image/png"] = picture[1]
    return bundle
