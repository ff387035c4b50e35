"""Findings about the gradients: spikes, and parameters that get none."""

from __future__ import annotations

import re

import numpy as np

from nbtrain.analysis.finding import Finding
from nbtrain.analysis.findings.curves import in_range_test, other_groups_rate
from nbtrain.analysis.findings.phrases import name_some, name_steps
from nbtrain.analysis.findings.shares import MIN_STEPS
from nbtrain.analysis.window import Window, measured, median
from nbtrain.record.state import Meta
from nbtrain.units import format_count

# A spike is so many times the median, and the second highest norm, of the block of steps before it.
SPIKE_FACTOR = 10.0
SPIKE_OVER_HIGHEST = 5.0
# A layer behind a zero-initialised one has no gradient in its first steps.
LEARNING_STEPS = 3
_RECENT_LAYER_ROWS = 5000
_LISTED = 20
# One of several like modules, of which a batch uses some.
_ROUTED = re.compile(r"(.*(?:expert|moe|heads|adapters|branches)\w*\.)\w+\.", re.IGNORECASE)
# BERT and its kin come with a pooler, which only some of their heads read.
_POOLER = re.compile(r"(.*\.)?pooler\.")


def layers_at(window: Window, step: int) -> dict[str, float]:
    """The layers' gradient norms in that step, in the model's order, if they were recorded."""
    table = window.rank["grad_norms"]
    start = 0 if window.recent is None else max(len(table) - _RECENT_LAYER_ROWS, 0)
    rows = table.columns(("step", "layer", "grad_norm"), start)
    here = rows["step"] == step
    return dict(zip(rows["layer"][here], rows["grad_norm"][here].tolist(), strict=True))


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
    if in_range_test(window, row):
        return None
    step, steps = int(window["step"][row]), window["step"][rows[size + spikes]]
    message = f"The gradient norm jumped to {norm:.3g} in step {step}, from about {before:.3g}."
    if len(steps) > 1:
        message += f" It spiked in {name_steps(steps.tolist())}."
    layers = {name: value for name, value in layers_at(window, step).items() if np.isfinite(value)}
    clip = window.state.get("clip_norm")
    contained = clip is not None and clip <= SPIKE_FACTOR * before
    advice = (
        f"Clipping at {clip:g} limited the update; if the loss jumps too, look at that step's batch."
        if contained
        else f"Call `torch.nn.utils.clip_grad_norm_(model.parameters(), {2 * before:.2g})` before each "
        "update. Also look at that step's batch. If it recurs, lower the learning rate or warm it up longer."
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


def _learning_layers(window: Window) -> set[str]:
    table = window.rank["grad_norms"]
    rows = table.columns(("layer", "grad_norm"), max(len(table) - _RECENT_LAYER_ROWS, 0))
    return set(rows["layer"][rows["grad_norm"] > 0])


def _is_routed_past(name: str, learning: set[str]) -> bool:
    """An expert that no sample was sent to, while others learn."""
    match = _ROUTED.match(name)
    return match is not None and any(each.startswith(match[1]) for each in learning)


def no_gradient(window: Window, meta: Meta) -> Finding | None:
    """Parameters that an optimizer holds never change.

    A bias is exempt while its layer's weight learns, since it cancels out of a loss such as a WGAN critic's.
    """
    if window.start + len(window) < LEARNING_STEPS:
        return None
    names = window.state.get("no_gradient", [])
    learning = _learning_layers(window) if names else set()
    # A bias cancels out of a difference, such as a WGAN critic's loss, while its layer's weight learns.
    if names := [name for name in names if not (name.endswith("bias") and f"{name[:-4]}weight" in learning)]:
        advice = (
            "Look for a layer that forward never calls, or for `.detach()`, `.data` or `torch.no_grad()` on "
            "the way to the loss. If this is meant, call `requires_grad_(False)` on them."
            if measured(window["grad_norm"]).any()
            else "No parameter learns: if the model was built again, build the optimizer again. Also check "
            "that `backward()` is called, and that `zero_grad()` does not run between it and `step()`."
        )
        if len(losses := measured(window["loss"])) and not losses.any():
            advice = "The loss is exactly 0 in every step, so there is nothing to learn from: check the loss."
        if not np.nansum(window["backward_ms"]) and not len(losses):
            advice = "No backward pass was seen: call `loss.backward()` before `optimizer.step()`."
        if routed := all(_is_routed_past(name, learning) for name in names):
            advice = (
                "No sample reached them: if all should be used, check the routing and its balancing loss."
            )
        if pooler := bool(learning) and all(map(_POOLER.match, names)):
            advice = "Unless you meant to use its `pooler_output`, that is harmless."
        return Finding(
            "no_gradient",
            "info" if routed or pooler else "warning",
            f"{format_count(len(names), 'parameter')} in the optimizer got no gradient, or only zeros: "
            f"{name_some(names)}.",
            {"parameters": list(names)},
            advice,
            names[0],
        )
    for column, what, advice in (
        ("grad_norm", "gradient", "Check that `zero_grad()` does not run between `backward()` and `step()`."),
        ("lr", "learning rate", "Check the schedule, and that its `step()` is called."),
    ):
        values = measured(window[column])
        # A model that has fitted its data, or a schedule that has ended, may be at zero late in a run.
        if not window.start and len(values) >= MIN_STEPS and not values.any():
            if column == "lr" and other_groups_rate(window):
                continue
            message = f"The {what} was 0 in all {len(values):,} steps, so the model does not learn."
            return Finding("no_gradient", "warning", message, {column: 0.0}, advice)
    return None
