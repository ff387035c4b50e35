"""Findings about time spent outside the model: waiting for data, and the lines between the phases."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbtrain.analysis.finding import Finding
from nbtrain.analysis.findings.phrases import name_line
from nbtrain.analysis.findings.shares import Share, lasting_share
from nbtrain.analysis.window import Window
from nbtrain.record.state import LoaderInfo, Meta
from nbtrain.units import format_count, format_ms

SHARE = 0.25
# Collating a batch and the Python between phases cost a tiny model a large share, and nothing can be gained.
FLOOR_MS = 1.0
_MOST_WORKERS = 16


def _costly(window: Window, column: str) -> Share | None:
    share = lasting_share(window, window.of_steady(column))
    return share if share and share.fraction >= SHARE and share.ms >= FLOOR_MS else None


def data_bound(window: Window, meta: Meta) -> Finding | None:
    """Training waits for its batches."""
    share = _costly(window, "data_ms")
    if share is None:
        return None
    loaders = window.state.get("loaders", [])
    loader = next((each for each in loaders if each.get("training")), loaders[0] if loaders else None)
    evidence: dict[str, Any] = {"share": share.fraction, "data_ms": share.ms, "step_ms": share.step_ms}
    if loader and "num_workers" in loader:
        evidence["num_workers"] = loader["num_workers"]
    waits = "The GPU waits" if window.on_cuda else "Training waits"
    return Finding(
        "data_bound",
        "warning",
        f"{waits} for data {share.fraction:.0%} of the time: "
        f"{format_ms(share.ms)} of a {format_ms(share.step_ms)} step.",
        evidence,
        _loader_advice(window, meta, loader, share),
        loader.get("location") if loader else None,
        gain=share.fraction,
        gain_ms=share.ms,
    )


def _loader_advice(window: Window, meta: Meta, loader: LoaderInfo | None, share: Share) -> str:
    cheaper = "decode or tokenise once and cache the result, or transform whole batches at a time"
    if loader is None:
        return f"Fetch batches ahead of the loop, with a DataLoader that has workers, or {cheaper}."
    workers = loader.get("num_workers", 0)
    if workers and not loader.get("persistent_workers") and _waits_at_epoch_starts(window):
        return "Most of the wait is the workers starting again for each epoch: pass persistent_workers=True."
    cores = window.state.get("device", {}).get("cores")
    if cores is not None:
        # The ranks of a job usually share one machine's cores.
        cores = max(cores // max(meta.get("world_size", 1), 1), 1)
    # A worker makes a batch in about (the step, if there are workers, or the wait) × their number.
    batch_ms = share.step_ms * workers if workers else share.ms
    needed = math.ceil(batch_ms / max(share.step_ms - share.ms, 1e-3))
    wanted = min(max(needed, workers + 1, 2), cores or _MOST_WORKERS, max(_MOST_WORKERS, 2 * workers))
    if wanted <= workers:
        room = format_count(cores or workers, "usable core")
        return f"The DataLoader has num_workers={workers} for {room}, so more will not help: {cheaper}."
    settings = [f"num_workers={wanted}"]
    if not loader.get("persistent_workers"):
        settings.append("persistent_workers=True")
    if window.on_cuda and not loader.get("pin_memory"):
        settings.append("pin_memory=True")
    advice = f"The DataLoader has num_workers={workers}: pass {', '.join(settings)}."
    return advice if wanted >= needed else f"{advice} That will not hide all of it, so also {cheaper}."


def _waits_at_epoch_starts(window: Window) -> bool:
    starts, waits = window.of_steady("epoch_start"), np.nan_to_num(window.of_steady("data_ms"))
    return bool(0 < starts.mean() <= 0.5 and waits[starts].sum() > 0.6 * waits.sum())


def other_heavy(window: Window, meta: Meta) -> Finding | None:
    """Much of the step goes on the user's own lines, between the phases."""
    share = _costly(window, "other_ms")
    if share is None:
        return None
    message = (
        f"{share.fraction:.0%} of the time ({format_ms(share.ms)} a step) "
        "is outside data loading, forward, backward and the optimizer"
    )
    evidence: dict[str, Any] = {"share": share.fraction, "other_ms": share.ms, "step_ms": share.step_ms}
    advice = "Use --lines (lines=True) to time each line, or name the suspects with nbtrain.region."
    location = None
    gaps = window.rank["gaps"].columns()
    if (spent := np.nan_to_num(gaps["total_ms"])).sum() > 0:
        gap = {name: column[spent.argmax()] for name, column in gaps.items()}
        part = share.fraction * float(spent.max() / spent.sum())
        start, end = (
            name_line(gap["from_label"], gap["from_line"]),
            name_line(gap["to_label"], gap["to_line"]),
        )
        if gap["to_label"] == gap["from_label"]:
            end = f"line {gap['to_line']}"
        location = f"{start} to {end}"
        evidence |= {"gap_share": part, "after": gap["from_code"], "before": gap["to_code"]}
        message += f"; {part:.0%} is between {start} and {end}"
        advice = f"Look at what runs after `{gap['from_code']}` and before `{gap['to_code']}`. {advice}"
    return Finding(
        "other_heavy",
        "warning",
        f"{message}.",
        evidence,
        advice,
        location,
        gain=share.fraction,
        gain_ms=share.ms,
    )
