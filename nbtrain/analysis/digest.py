"""A run's headline figures, breakdown and findings as plain data."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nbtrain.analysis.breakdown import item_rows
from nbtrain.analysis.findings import find
from nbtrain.analysis.generation import latencies
from nbtrain.analysis.summary import Summary, final_loss, joint_rate, summarize_window
from nbtrain.analysis.training import trained_models
from nbtrain.analysis.window import Window, split_stages
from nbtrain.record.model import RankRecord, Record
from nbtrain.record.schema import OVERRIDABLE
from nbtrain.record.state import ModelInfo


def digest(record: Record) -> dict[str, Any]:
    """Like the report, it describes the first rank that has steps, and joins the ranks' rates and peaks."""
    windows = [Window(rank) for rank in list(record.ranks)]
    window = _first_with_steps(windows)
    summaries = [summarize_window(each) for each in windows]
    stages = split_stages(window)
    plain: dict[str, Any] = to_plain(
        {
            **headline(record, windows, summaries),
            "phases_ms": summarize_window(window).phases,
            "metrics": last_values(record),
            "breakdown": [
                row
                for each, summary in zip(windows, summaries, strict=True)
                for row in item_rows(each.rank, summary.breakdown)
            ],
            "stages": [_stage(stage) for stage in stages] if len(window) else [],
            "findings": [dataclasses.asdict(finding) for finding in find(record)],
        }
    )
    return plain


def headline(record: Record, windows: list[Window], summaries: list[Summary]) -> dict[str, Any]:
    """The figures at the top of the report, given each rank's steps and their summary."""
    window = _first_with_steps(windows)
    summary = summaries[windows.index(window)] if windows else summarize_window(window)
    return {
        "name": record.meta.get("name"),
        "status": record.status,
        "ranks": len(windows),
        "wall_ms": max((each.breakdown.wall_ms for each in summaries), default=None) or None,
        **_figures(window, summary),
        "samples_per_second": joint_rate(each.samples_per_second for each in summaries),
        "tokens_per_second": joint_rate(each.tokens_per_second for each in summaries),
        **_generation(_first_with_steps(windows).rank),
        "peak_bytes": max(filter(None, (each.peak_bytes for each in summaries)), default=None),
    }


def last_values(record: Record) -> dict[str, float]:
    """Each logged name's last value, from the first rank that logged it."""
    values: dict[str, float] = {}
    for rank in list(record.ranks):
        metrics = rank["metrics"].columns(("name", "value"))
        last = dict(zip(metrics["name"], metrics["value"].tolist(), strict=True))
        values |= {name: value for name, value in last.items() if name not in values}
    return values


def is_captured(name: str) -> bool:
    """Whether nbtrain records this metric by itself, as it does "lr/group1"."""
    kind, _, which = name.partition("/")
    if kind == "peak_bytes":
        return which.startswith("cuda")
    return kind in OVERRIDABLE and all(
        word.removeprefix("group").isdigit() for word in which.split("/") if word
    )


def with_logged(row: dict[str, Any], values: Mapping[str, float]) -> dict[str, Any]:
    """A table's row with logged values after it. One whose name is taken is "logged/<name>"."""
    return row | {f"logged/{name}" if name in row else name: value for name, value in values.items()}


def to_plain(value: Any) -> Any:
    """As strict JSON holds it, which has no NaN."""
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def _first_with_steps(windows: list[Window]) -> Window:
    return next((each for each in windows if len(each)), windows[0] if windows else Window(RankRecord()))


def _generation(rank: RankRecord) -> dict[str, float | None]:
    first, later = latencies(rank)
    return {"first_token_ms": first.ms, "token_ms": later.ms}


def _figures(window: Window, summary: Summary) -> dict[str, Any]:
    return {
        "steps": summary.steps,
        "step_ms": summary.step_ms,
        "mean_step_ms": summary.mean_ms,
        "samples_per_second": summary.samples_per_second,
        "tokens_per_second": summary.tokens_per_second,
        "padding_share": summary.padding_share,
        "peak_bytes": summary.peak_bytes,
        "final_loss": final_loss(window),
    }


def _stage(stage: Window) -> dict[str, Any]:
    number = int(stage["stage"][0])
    model = next(iter(trained_models(stage.state, number)), ModelInfo())
    return {
        "stage": number,
        "model": model.get("name"),
        "parameters": model.get("parameters"),
        "trainable": model.get("trainable"),
        **_figures(stage, summarize_window(stage)),
    }
