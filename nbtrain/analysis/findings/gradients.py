"""Findings about learning itself: numbers that are not finite, spikes, and parameters that stand still."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtrain.analysis.finding import Finding
from nbtrain.analysis.findings.curves import other_groups_rate
from nbtrain.analysis.findings.phrases import name_some, name_steps
from nbtrain.analysis.findings.shares import MIN_STEPS
from nbtrain.analysis.window import Window, measured, median
from nbtrain.record.state import Meta
from nbtrain.units import format_count

# A GradScaler skips some first steps while it halves its scale down from 65,536.
SCALER_STEPS = 20
SPIKE_FACTOR = 10.0
SPIKE_OVER_HIGHEST = 5.0
# A layer behind a zero-initialised one has no gradient in its first steps.
LEARNING_STEPS = 3
_RECENT_LAYER_ROWS = 5000
_LISTED = 20


def _layers_at(window: Window, step: int) -> dict[str, float]:
    """The layers' gradient norms in that step, in the model's order, if they were recorded."""
    table = window.rank["grad_norms"]
    start = 0 if window.recent is None else max(len(table) - _RECENT_LAYER_ROWS, 0)
    rows = table.columns(("step", "layer", "grad_norm"), start)
    here = rows["step"] == step
    return dict(zip(rows["layer"][here], rows["grad_norm"][here].tolist(), strict=True))


def _layer_of(parameter: str) -> str:
    return parameter.removesuffix(".weight").removesuffix(".bias")


def non_finite(window: Window, meta: Meta) -> Finding | None:
    """The loss or the gradient became NaN or infinite."""
    bad_loss = window["nan_loss"] | np.isinf(window["loss"])
    # An overflow that the loss scaler caught is its daily work.
    bad = bad_loss | ((window["nan_grad_norm"] | np.isinf(window["grad_norm"])) & ~window["skipped"])
    if not bad.any():
        return _keeps_skipping(window)
    first = int(bad.argmax())
    step, count = int(window["step"][first]), int(bad.sum())
    what = "loss" if bad_loss[first] else "gradient"
    when = f"since step {step} or earlier" if window.start and not first else f"in step {step}"
    later = "" if count == 1 else f" and in {format_count(count - 1, 'later step')}"
    message = f"The {what} was not finite {when}{later}."
    evidence: dict[str, Any] = {"first_step": step, "what": what, "count": count}
    layers = _layers_at(window, step)
    broken = [name for name, norm in layers.items() if not np.isfinite(norm)]
    location = None
    if broken:
        evidence["layers"] = broken[-_LISTED:]
        if what == "gradient":
            # Backward runs from the last layer to the first, and spoils every layer after it goes wrong.
            location = evidence["layer"] = _layer_of(broken[-1])
            message += f" In the order of backward, the first bad layer is `{location}`."
    harmless = bool(window["skipped"][bad].all() and not bad[-1])
    return Finding(
        "non_finite",
        "warning" if harmless else "critical",
        message,
        evidence,
        _non_finite_advice(window, first, what),
        location,
    )


def _non_finite_advice(window: Window, first: int, what: str) -> str:
    norms = measured(window["grad_norm"][:first])
    if len(norms) >= 2 and norms[-5:].max() > 100 * (median(norms[: max(len(norms) // 2, 1)][:5]) or np.inf):
        rate = window["lr"][first]
        clip = "" if "clip_norm" in window.state else ", or clip with torch.nn.utils.clip_grad_norm_"
        lower = f"lower the learning rate from {rate:.3g}" if np.isfinite(rate) else "lower the learning rate"
        return f"Training diverged, and the gradient norm reached {norms[-5:].max():.3g}: {lower}{clip}."
    advice = (
        "Check that step's batch for NaN, and the model and the loss for log(0), a division by zero or a "
        "softmax over a fully masked row."
        if what == "loss"
        else "The loss was finite, so look for sqrt, a norm or a power at 0, or a bad branch in where(). "
        "torch.autograd.detect_anomaly() names the operation."
    )
    if any(
        "float16" in (model.get("autocast"), model.get("dtype")) for model in window.state.get("models", [])
    ):
        advice += f" float16 overflows above 65,504: {_wider(window)}."
    return advice


def _wider(window: Window) -> str:
    has_bf16 = window.state.get("device", {}).get("capability", [8])[0] >= 8
    return "use bfloat16" if has_bf16 else "use a GradScaler, and run the part that overflows in float32"


def _keeps_skipping(window: Window) -> Finding | None:
    settled = max(SCALER_STEPS - window.start, 0)
    skipped = window["skipped"][settled:]
    if len(skipped) < MIN_STEPS or skipped.mean() < 0.25:
        return None
    return Finding(
        "non_finite",
        "warning",
        f"The loss scaler skipped {skipped.mean():.0%} of the steps, because their gradients were not "
        "finite.",
        {"first_step": int(window["step"][settled + skipped.argmax()]), "skipped": int(skipped.sum())},
        f"A lower scale has not helped, so the overflow is in the model: {_wider(window)}.",
    )


def grad_spike(window: Window, meta: Meta) -> Finding | None:
    """The gradient norm jumps far above its recent level."""
    rows = np.flatnonzero(np.isfinite(window["grad_norm"]) & ~window["skipped"])
    size = 10 if len(rows) < 100 else 25
    if len(rows) <= size:
        return None
    norms = window["grad_norm"][rows]
    # Each step is held against the block of steps before its own.
    blocks = np.sort(norms[: (len(norms) - 1) // size * size].reshape(-1, size), axis=1)
    usual, high = blocks[:, size // 2], blocks[:, -2]
    # As a model converges, most gradients vanish and the odd hard batch stands out. That is no spike,
    # so a spike must also pass every level at which training has been before.
    limit = np.maximum.reduce(
        [SPIKE_FACTOR * usual, SPIKE_OVER_HIGHEST * high, 2 * np.maximum.accumulate(usual)]
    )
    level = usual.repeat(size)[: len(norms) - size]
    # In a short batch, such as an epoch's last, one hard sample weighs that much more.
    samples = window["samples"][rows]
    fullness = np.fmin(samples / (median(samples) or np.nan), 1.0)
    spikes = np.flatnonzero(((norms * fullness)[size:] > limit.repeat(size)[: len(level)]) & (level > 0))
    if not len(spikes):
        return None
    worst = spikes[(norms[size:][spikes] / level[spikes]).argmax()]
    row, norm, before = int(rows[size + worst]), float(norms[size + worst]), float(level[worst])
    step, steps = int(window["step"][row]), window["step"][rows[size + spikes]]
    message = f"The gradient norm jumped to {norm:.3g} in step {step}, from about {before:.3g}."
    if len(steps) > 1:
        message += f" It spiked in {name_steps(steps.tolist())}."
    layers = {name: value for name, value in _layers_at(window, step).items() if np.isfinite(value)}
    clip = window.state.get("clip_norm")
    contained = clip is not None and clip <= SPIKE_FACTOR * before
    advice = (
        f"Clipping at {clip:g} limited the update. If the loss jumps too, look at that step's batch."
        if contained
        else f"Clip with torch.nn.utils.clip_grad_norm_(model.parameters(), {2 * before:.2g}), "
        "and look at that step's batch. If it recurs, lower the learning rate or warm it up for longer."
    )
    # A short window does not hold the levels at which training has been, so it cannot be sure.
    unsure = window.start > 0 and norm < SPIKE_FACTOR**2 * before
    return Finding(
        "grad_spike",
        "info" if contained or unsure else "warning",
        message,
        {"step": step, "grad_norm": norm, "usual_grad_norm": before, "steps": steps[:_LISTED].tolist()},
        advice,
        max(layers, key=layers.__getitem__, default=None),
    )


def _without_cancelled_biases(window: Window, names: list[str]) -> list[str]:
    """A bias cancels out of a difference, such as a WGAN critic's loss, while its layer's weight learns."""
    if not names:
        return []
    table = window.rank["grad_norms"]
    rows = table.columns(("layer", "grad_norm"), max(len(table) - _RECENT_LAYER_ROWS, 0))
    learning = set(rows["layer"][rows["grad_norm"] > 0])
    return [name for name in names if not (name.endswith("bias") and f"{name[:-4]}weight" in learning)]


def no_gradient(window: Window, meta: Meta) -> Finding | None:
    """Parameters that an optimizer holds never change."""
    if window.start + len(window) < LEARNING_STEPS:
        return None
    if names := _without_cancelled_biases(window, window.state.get("no_gradient", [])):
        advice = (
            "Look for a layer that forward never calls, or for .detach(), .data or torch.no_grad() on the "
            "way to the loss. If this is meant, call requires_grad_(False) on them."
            if measured(window["grad_norm"]).any()
            else "No parameter learns. If the model was built again, build the optimizer again; and check "
            "that backward() is called, and that zero_grad() does not run between it and step()."
        )
        return Finding(
            "no_gradient",
            "warning",
            f"{format_count(len(names), 'parameter')} in the optimizer got no gradient, or only zeros: "
            f"{name_some(names)}.",
            {"parameters": list(names)},
            advice,
            names[0],
        )
    for column, what, advice in (
        ("grad_norm", "gradient", "Check that zero_grad() does not run between backward() and step()."),
        ("lr", "learning rate", "Check the schedule, and that its step() is called."),
    ):
        values = measured(window[column])
        # A model that has fitted its data, or a schedule that has ended, may be at zero late in a run.
        if not window.start and len(values) >= MIN_STEPS and not values.any():
            if column == "lr" and other_groups_rate(window):
                continue
            message = f"The {what} was 0 in all {len(values):,} steps, so the model does not learn."
            return Finding("no_gradient", "warning", message, {column: 0.0}, advice)
    return None
