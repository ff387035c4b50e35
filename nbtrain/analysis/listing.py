"""Many runs side by side: a few figures, the settings and the last metrics of each."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any, NamedTuple

from nbtrain.analysis.digest import headline, is_captured, last_values, with_logged
from nbtrain.analysis.summary import summarize_window
from nbtrain.analysis.training import settings_of
from nbtrain.analysis.window import Window
from nbtrain.record.model import Record

FIGURES = (
    *("steps", "wall_ms", "step_ms", "mean_step_ms", "samples_per_second", "tokens_per_second"),
    *("peak_bytes", "final_loss"),
)
COLUMNS = ("path", "name", "started", "status", *FIGURES)


class Listed(NamedTuple):
    created: float | None  # Unix time
    figures: dict[str, Any]  # by `COLUMNS`
    settings: dict[str, Any]
    metrics: dict[str, float]


def list_record(record: Record, path: str) -> Listed:
    windows = [Window(rank) for rank in record.ranks]
    created = record.meta.get("created")
    started = created and datetime.fromtimestamp(created, timezone.utc).isoformat(timespec="seconds")
    known = {
        "path": path,
        "started": started,
        **headline(record, windows, list(map(summarize_window, windows))),
    }
    return Listed(
        created,
        {name: known[name] for name in COLUMNS},
        {key: value for key, value in settings_of(record) if value is not None},
        {
            name: value
            for name, value in last_values(record).items()
            if name == "loss" or not is_captured(name)
        },
    )


def listing_rows(runs: Sequence[Listed]) -> list[dict[str, Any]]:
    """Rows with the same keys. What a run lacks is None."""
    settings = dict.fromkeys(key for each in runs for key in each.settings)
    metrics: dict[str, Any] = dict.fromkeys(name for each in runs for name in each.metrics)
    return [with_logged(each.figures | settings | each.settings, metrics | each.metrics) for each in runs]
