"""Findings about single steps that took far longer than the rest, and why."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nbtrain.analysis.finding import Finding, Severity
from nbtrain.analysis.findings.phrases import name_steps
from nbtrain.analysis.findings.shares import MIN_STEPS, REPEATS, largest_costs, period_of
from nbtrain.analysis.findings.waiting import training_loader, weigh
from nbtrain.analysis.window import Flags, Floats, Window, median
from nbtrain.record.state import Meta
from nbtrain.units import format_count, format_ms

# A slow step takes this many times the typical one, and this much longer.
SLOW_FACTOR = 2.5
SLOW_MS = 10.0
SHARE = 0.10
VALIDATION_SHARE = 0.25
# A healthy model compiles again for a first new shape, a smaller last batch and evaluation.
RECOMPILES = 4
_LISTED = 20


class _Cause(NamedTuple):
    name: str
    rows: Flags
    lost_ms: float
    why: str
    advice: str
    severity: Severity = "info"
    location: str | None = None


def slow_steps(window: Window, meta: Meta) -> Finding | None:
    """A few steps take much of the time. It names the cause that costs most."""
    typical = window.typical_ms
    if typical is None or window.steady_count < MIN_STEPS:
        return None
    whole = float(window.of_steady("step_ms").sum())
    # A step in which nbtrain itself was busy, as when it opens the dashboard, is not the user's fault.
    own = np.nan_to_num(window["overhead_ms"])
    excess = window.train_ms - typical - (own - (median(own[window.steady]) or 0))
    slow = window.steady & (excess >= max((SLOW_FACTOR - 1) * typical, SLOW_MS)) & ~(window["compiles"] > 0)
    causes = [cause for cause in _explain(window, slow, excess) if cause.lost_ms >= SHARE * whole > 0]
    if (validation := _validation(window)).lost_ms >= VALIDATION_SHARE * whole > 0:
        causes.append(validation)
    if not causes:
        return None
    cause = max(causes, key=lambda each: (each.severity != "info", each.lost_ms))
    steps = window["step"][cause.rows]
    share = min(cause.lost_ms / whole, 1.0)
    return Finding(
        "slow_steps",
        cause.severity,
        f"{share:.0%} of the time is in {format_count(len(steps), 'slow step')} "
        f"({name_steps(steps.tolist())}), which took {format_ms(cause.lost_ms / len(steps))} more than "
        f"the typical {format_ms(typical)}: {cause.why}.",
        {
            "cause": cause.name,
            "count": len(steps),
            "steps": steps[:_LISTED].tolist(),
            "lost_ms": cause.lost_ms,
            "step_ms": typical,
        },
        cause.advice,
        cause.location,
        gain=share,
        gain_ms=cause.lost_ms / window.steady_count,
    )


def _validation(window: Window) -> _Cause:
    rows = window.steady & (window["eval_ms"] > 0)
    advice = "Validate less often, on fewer samples, or in larger batches under torch.inference_mode()."
    return _Cause("validation", rows, float(window["eval_ms"][rows].sum()), "they hold validation", advice)


def _explain(window: Window, slow: Flags, excess: Floats) -> list[_Cause]:
    if not slow.any():
        return []
    collected = slow & (window["gc_ms"] >= 0.5 * excess)
    starting = slow & ~collected & window["epoch_start"] & (window["data_ms"] >= 0.5 * excess)
    rest = slow & ~collected & ~starting
    causes = [_collection(window, collected), _epoch_start(window, starting, excess)]
    for phase in ("data", "forward", "backward", "optimizer", "comm", "other"):
        column = window[f"{phase}_ms"]
        rows = rest & (column - (median(column[window.steady]) or 0) >= 0.5 * excess)
        rest &= ~rows
        # A phase that is heavy all through the run has a finding of its own.
        if rows.any() and not (phase in ("data", "other") and weigh(window, f"{phase}_ms")):
            causes.append(_in_phase(window, rows, excess, phase))
    advice = "Look for other programs that use this machine or its GPU, or for batches that differ in size."
    return [*causes, _Cause("unknown", rest, float(excess[rest].sum()), "every phase was slower", advice)]


def _collection(window: Window, rows: Flags) -> _Cause:
    return _Cause(
        "gc",
        rows,
        float(window["gc_ms"][rows].sum()),
        "Python's garbage collector ran",
        "Remove any gc.collect() from the loop, and call gc.freeze() once the model and the data are built, "
        "so that collections skip those objects.",
        "warning" if rows.sum() >= REPEATS else "info",
    )


def _epoch_start(window: Window, rows: Flags, excess: Floats) -> _Cause:
    loader = training_loader(window) or {}
    restarts = bool(loader.get("num_workers") and not loader.get("persistent_workers"))
    advice = (
        f"The DataLoader starts its {format_count(loader.get('num_workers', 0), 'worker')} again for every "
        "epoch: pass persistent_workers=True."
        if restarts
        else "The first batch of an epoch is not fetched ahead. Make epochs longer, or what starts one "
        "(shuffling, opening files) cheaper."
    )
    return _Cause(
        "epoch_start",
        rows,
        float(excess[rows].sum()),
        "they wait for an epoch's first batch",
        advice,
        "warning" if restarts and rows.sum() >= REPEATS else "info",
        loader.get("location"),
    )


def _in_phase(window: Window, rows: Flags, excess: Floats, phase: str) -> _Cause:
    lost = float(excess[rows].sum())
    why = "the time went between the phases" if phase == "other" else f"the time went in {phase}"
    large = largest_costs(np.where(rows, excess, 0.0))
    if period := period_of(window["step"][large]):
        advice = (
            f"Something runs every {period:,} steps, such as saving, plotting or sampling. "
            "Do it less often, or in the background."
        )
        # What ends an epoch is usually meant, and is small beside an epoch of real length.
        per_epoch = period == period_of(window["step"][window["epoch_start"]])
        return _Cause(
            "periodic", large, float(excess[large].sum()), why, advice, "info" if per_epoch else "warning"
        )
    advice = {
        "data": "Some batches are slow to load: look for large samples, or a slow disk or network.",
        "comm": "This rank waited for another one, whose own slow steps say why.",
        "other": "--lines (lines=True) shows which line it is.",
    }.get(phase, "Look for batches that differ in size, or for other programs that use this machine.")
    return _Cause(phase, rows, lost, why, advice)


def recompiles(window: Window, meta: Meta) -> Finding | None:
    """torch.compile keeps compiling after the first step."""
    compiled = window["compiles"] > 0
    if not compiled.any():
        return None
    again = compiled & ~window["instrumented"]
    if not window.start:
        again[compiled.argmax()] = False
    count = int(again.sum())
    times = window["step_ms"]
    usual = median(window.train_ms[~compiled]) or 0.0
    # A step that compiled for validation would have validated anyway.
    validation = median(window["eval_ms"][~compiled & (window["eval_ms"] > 0)]) or 0.0
    expected = usual + np.minimum(np.nan_to_num(window["eval_ms"][again]), validation)
    lost, whole = float(np.nansum(np.maximum(times[again] - expected, 0))), float(np.nansum(times))
    if not count or whole <= 0 or (count < RECOMPILES and lost < SHARE * whole):
        return None
    steps = window["step"][again]
    known = window.state.get("recompiles", [])
    reasons = list(dict.fromkeys(each["reason"] for each in known if each.get("reason")))
    message = f"torch.compile compiled again in {name_steps(steps.tolist())}, which cost {format_ms(lost)}."
    return Finding(
        "recompiles",
        "warning" if count >= RECOMPILES and lost >= 0.01 * whole else "info",
        f"{message} The last reason: {reasons[-1]}" if reasons else message,
        {"count": count, "steps": steps[:_LISTED].tolist(), "lost_ms": lost, "reasons": reasons},
        _compile_advice(reasons),
        known[-1].get("location") if known else None,
        gain=lost / whole,
        gain_ms=lost / len(window),
    )


def _compile_advice(reasons: list[str]) -> str:
    shapes = "Pad batches to a few fixed shapes and pass drop_last=True, or compile with dynamic=True."
    values = "Pass Python values that change from step to step as tensors, or keep them out of compiled code."
    if not reasons:
        return f"{shapes} {values} Run with TORCH_LOGS=recompiles to see the reasons."
    return shapes if any(word in reasons[-1] for word in ("size mismatch", "stride mismatch")) else values
