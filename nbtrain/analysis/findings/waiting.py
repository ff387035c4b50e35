"""Findings about time spent outside the model: waiting for data, and the lines between the phases."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbtrain.analysis.finding import Finding, Severity
from nbtrain.analysis.findings.phrases import name_line
from nbtrain.analysis.findings.shares import Share, largest_costs, lasting_share, period_of
from nbtrain.analysis.window import Window, median
from nbtrain.record.state import LoaderInfo, Meta
from nbtrain.units import format_count, format_ms

SHARE = 0.25
# Collating a batch and the Python between phases take a fair share of any tiny model's step. So a warning
# also needs a cost in milliseconds: in the median step, which a busy machine hardly moves, or a larger one
# on average, for costs that come in bursts.
TYPICAL_MS = 2.0
AVERAGE_MS = 8.0
# Below those, this share is still worth a note.
NOTE_SHARE = 0.5
_MOST_WORKERS = 16
_LINES = "--lines (lines=True) times each line."
_CHEAPER = "decode or tokenise once and cache the result, or transform whole batches at a time"


def weigh(window: Window, column: str) -> tuple[Share, Severity] | None:
    """A phase's share of the time, if it is large enough to mention."""
    cost = window.of_steady(column)
    share = lasting_share(window, cost)
    if share is None or share.fraction < SHARE:
        return None
    if share.ms >= AVERAGE_MS or (median(cost) or 0) >= TYPICAL_MS:
        return share, "warning"
    return (share, "info") if share.fraction >= NOTE_SHARE else None


def training_loader(window: Window) -> LoaderInfo | None:
    loaders = window.state.get("loaders", [])
    return next((each for each in loaders if each.get("training")), loaders[0] if loaders else None)


def data_bound(window: Window, meta: Meta) -> Finding | None:
    """Training waits for its batches."""
    if not (weighed := weigh(window, "data_ms")):
        return None
    share, severity = weighed
    loader = training_loader(window)
    evidence: dict[str, Any] = {"share": share.fraction, "data_ms": share.ms, "step_ms": share.step_ms}
    if loader and "num_workers" in loader:
        evidence["num_workers"] = loader["num_workers"]
    return Finding(
        "data_bound",
        severity,
        f"{'The GPU' if window.on_cuda else 'The loop'} waits for data {share.fraction:.0%} of the time: "
        f"{format_ms(share.ms)} of a {format_ms(share.step_ms)} step.",
        evidence,
        _loader_advice(window, meta, loader, share),
        loader.get("location") if loader else None,
        gain=share.fraction,
        gain_ms=share.ms,
    )


def _loader_advice(window: Window, meta: Meta, loader: LoaderInfo | None, share: Share) -> str:
    if loader is None:
        return f"Fetch batches ahead of the loop, with a DataLoader that has workers, or {_CHEAPER}."
    workers = loader.get("num_workers", 0)
    if workers and not loader.get("persistent_workers") and _waits_at_epoch_starts(window):
        return "Most of the wait is the workers starting again for each epoch: pass persistent_workers=True."
    if loader.get("dataset") == "TensorDataset":
        return (
            f"The DataLoader (num_workers={workers}) takes samples one by one from tensors that are already "
            "in memory. Index whole batches instead: `for i in torch.randperm(len(x)).split(batch_size)`, "
            "then `x[i], y[i]`."
        )
    if share.ms < TYPICAL_MS and not workers:
        return f"A batch is too quick to make for workers to help (num_workers=0): {_CHEAPER}."
    return _worker_advice(window, meta, loader, share)


def _worker_advice(window: Window, meta: Meta, loader: LoaderInfo, share: Share) -> str:
    workers = loader.get("num_workers", 0)
    cores = window.state.get("device", {}).get("cores")
    if cores is not None:
        cores = max(cores // window.neighbours, 1)
    # Busy workers deliver one batch per step between them; with none, the wait is one batch's cost.
    batch_ms = share.step_ms * workers if workers else share.ms
    needed = max(math.ceil(batch_ms / max(share.step_ms - share.ms, 1e-3)), workers + 1, 2)
    wanted = min(needed, cores or _MOST_WORKERS, max(_MOST_WORKERS, 2 * workers))
    if wanted <= workers:
        room = f" for {format_count(cores, 'usable core')}" if cores else ""
        return f"The DataLoader has num_workers={workers}{room}, so more will not help: {_CHEAPER}."
    settings = [f"num_workers={wanted}"]
    if not loader.get("persistent_workers"):
        settings.append("persistent_workers=True")
    if window.on_cuda and not loader.get("pin_memory"):
        settings.append("pin_memory=True")
    advice = f"The DataLoader has num_workers={workers}: pass {', '.join(settings)}."
    # The sampler that torch gives an IterableDataset.
    if not workers and loader.get("sampler") == "_InfiniteConstantSampler":
        advice += (
            " An IterableDataset must split its samples by torch.utils.data.get_worker_info(), "
            "or every worker yields all of them."
        )
    return advice if wanted >= needed else f"{advice} That may not hide all of it, so also {_CHEAPER}."


def _waits_at_epoch_starts(window: Window) -> bool:
    starts, waits = window.of_steady("epoch_start"), np.nan_to_num(window.of_steady("data_ms"))
    return bool(0 < starts.mean() <= 0.5 and waits[starts].sum() > 0.6 * waits.sum())


def other_heavy(window: Window, meta: Meta) -> Finding | None:
    """Much of the step goes on the user's own lines, between the phases."""
    if not (weighed := weigh(window, "other_ms")):
        return None
    share, severity = weighed
    if not any(np.nansum(window.of_steady(f"{phase}_ms")) for phase in ("forward", "backward", "optimizer")):
        # Steps were marked by hand around code that calls no module: all of it is "other", rightly.
        return None
    message = (
        f"{share.fraction:.0%} of the time ({format_ms(share.ms)} a step) "
        "is outside data loading, forward, backward and the optimizer"
    )
    evidence: dict[str, Any] = {"share": share.fraction, "other_ms": share.ms, "step_ms": share.step_ms}
    advice = f"Do it less often, once before the loop, or in a DataLoader's workers. {_LINES}"
    location = None
    gaps = window.rank["gaps"].columns()
    if (spent := np.nan_to_num(gaps["total_ms"])).sum() > 0:
        gap = {name: column[spent.argmax()] for name, column in gaps.items()}
        part = share.fraction * float(spent.max() / spent.sum())
        start = name_line(gap["from_label"], gap["from_line"])
        end = name_line(None if gap["to_label"] == gap["from_label"] else gap["to_label"], gap["to_line"])
        location = f"{start} to {end}"
        evidence |= {"gap_share": part, "after": gap["from_code"], "before": gap["to_code"]}
        message += f"; {part:.0%} is between {start} and {end}"
        if "backward(" in gap["to_code"]:
            advice = (
                f"The loss and metrics are often computed here, and Python loops make them slow. {_LINES}"
            )
        if gap["from_code"] and gap["to_code"]:
            advice = f"Look at what runs after `{gap['from_code']}` and before `{gap['to_code']}`. {advice}"
    other = np.maximum(np.nan_to_num(window.of_steady("other_ms")), 0)
    if period := period_of(window.of_steady("step")[largest_costs(other)]):
        evidence["period"] = period
        advice = f"It comes every {period:,} steps. {advice}"
    if not np.nansum(window.of_steady("forward_ms")):
        severity = "info"
        advice = (
            "No module was seen being called, so this includes the forward pass, as it does for a compiled "
            "function or a model made of plain tensors. nbtrain.region can time it apart."
        )
    elif np.nansum(window.of_steady("gc_ms")) > 0.5 * other.sum():
        advice = f"Most of it is Python's garbage collector: is gc.collect() called in the loop? {advice}"
    return Finding(
        "other_heavy",
        severity,
        f"{message}.",
        evidence,
        advice,
        location,
        gain=share.fraction,
        gain_ms=share.ms,
    )
