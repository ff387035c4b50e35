"""The report in every form that a notebook output can hold."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from typing import Any

from nbtrain.record.model import Record
from nbtrain.views.report.blocks import Gallery, Prose, Report, Section
from nbtrain.views.report.html import draw_charts, html_of
from nbtrain.views.report.sections import build_report
from nbtrain.views.report.text import text_of

# What a report may add to a notebook, media aside, less room for the notebook's own framing.
_BUDGET_BYTES = 294_000
_PICTURE = re.compile(r'src="data:image/png;base64,([A-Za-z0-9+/=]+)"')
_TOO_LARGE = Prose("Left out to keep the notebook small; run.to_html() has it.")


def report_bundle(record: Record) -> dict[str, Any]:
    """HTML, text, and the charts as a PNG for front ends that show no HTML."""
    report = build_report(record)
    charts, no_charts = draw_charts(record, report)
    # The charts' HTML already holds the picture, and drawing it is most of a report's cost.
    picture = _PICTURE.search(charts)

    def bundle_of(report: Report) -> dict[str, Any]:
        forms = {"text/html": html_of(report, charts, no_charts), "text/plain": text_of(report)}
        return {**forms, "image/png": picture[1]} if picture else forms

    sections = list(report.sections)
    # Leave out folded sections first, the longest of them first.
    spare = [index for index, section in enumerate(sections) if section.title and not _has_media(section)]
    spare.sort(key=lambda index: (sections[index].folded, len(repr(sections[index].blocks))))
    while spare:
        weighed = bundle_of(replace(report, sections=[each for each in sections if not _has_media(each)]))
        if len(json.dumps(weighed, ensure_ascii=False).encode()) <= _BUDGET_BYTES:
            break
        index = spare.pop()
        if len(repr(sections[index].blocks)) > 2000:
            sections[index] = replace(sections[index], blocks=[_TOO_LARGE], folded=True)
    return bundle_of(replace(report, sections=sections))


def _has_media(section: Section) -> bool:
    return any(isinstance(block, Gallery) for block in section.blocks)
