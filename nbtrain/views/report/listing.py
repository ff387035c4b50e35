"""Saved runs as a table of text."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from nbtrain.analysis.comparison import differing
from nbtrain.analysis.listing import Listed
from nbtrain.units import MISSING, format_bytes, format_count, format_ms
from nbtrain.views.report.blocks import Column, Grid, Report, Section
from nbtrain.views.report.text import text_of
from nbtrain.views.report.wording import clip, format_large, format_number

MAX_SETTINGS, MAX_METRICS = 4, 4
_TEXT = ("path", "name", "started", "status")


def listing_text(runs: Sequence[Listed], folder: str) -> str:
    """It has the settings that differ between the runs, and their first few metrics."""
    if not runs:
        return f"There is no saved run in {clip(folder, 300)}. Save one with --save DIR or save=."
    settings = list(differing([each.settings for each in runs]))
    metrics = list(dict.fromkeys(name for each in runs for name in each.metrics))
    titles = [*_figures(runs[0]), *settings[:MAX_SETTINGS], *metrics[:MAX_METRICS]]
    rows = [
        [
            *_figures(each).values(),
            *(clip(each.settings.get(key, MISSING), 24) for key in settings[:MAX_SETTINGS]),
            *(_number(each.metrics.get(name)) for name in metrics[:MAX_METRICS]),
        ]
        for each in runs
    ]
    kept = [index for index in range(len(titles)) if any(row[index] != MISSING for row in rows)]
    left = len(settings[MAX_SETTINGS:]) + len(metrics[MAX_METRICS:])
    grid = Grid(
        [Column(clip(titles[index], 30), titles[index] in _TEXT) for index in kept],
        [[row[index] for index in kept] for row in rows],
        f"--json has {format_count(left, 'more column')}." if left else "",
    )
    return text_of(
        Report(clip(folder, 80), format_count(len(runs), "run"), "info", "", [Section("", [grid])])
    )


def _number(value: float | None) -> str:
    return MISSING if value is None else format_number(value)


def _figures(run: Listed) -> dict[str, str]:
    figures = run.figures
    started = run.created and f"{datetime.fromtimestamp(run.created).astimezone():%Y-%m-%d %H:%M}"
    return {
        "path": clip(figures["path"], 300),
        "name": clip(figures["name"] or MISSING, 30),
        "started": started or MISSING,
        "status": figures["status"],
        "steps": f"{figures['steps']:,}",
        "wall time": format_ms(figures["wall_ms"]),
        "typical step": format_ms(figures["step_ms"]),
        "samples/s": format_large(figures["samples_per_second"]),
        "peak": format_bytes(figures["peak_bytes"]),
        "final loss": _number(figures["final_loss"]),
    }
