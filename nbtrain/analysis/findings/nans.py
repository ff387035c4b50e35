"""The finding about numbers that are not finite: what went bad first, in which samples, and where."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from nbtrain.analysis.finding import Finding, Severity
from nbtrain.analysis.findings.curves import in_range_test
from nbtrain.analysis.findings.gradients import layers_at
from nbtrain.analysis.findings.loop_bugs import seen
from nbtrain.analysis.findings.phrases import name_samples
from nbtrain.analysis.findings.shares import MIN_STEPS
from nbtrain.analysis.training import optimizers_of
from nbtrain.analysis.window import Window, measured, median
from nbtrain.record.state import Meta
from nbtrain.units import format_count

# A GradScaler skips some first steps while it halves its scale down from 65,536.
SCALER_STEPS = 20
# float16 rounds a number under this to 0. An optimizer that divides by it fails within so many updates.
FLOAT16_ZERO, FIRST_UPDATES = 3e-8, 3
_LISTED = 20
_RECENT_METRIC_ROWS = 20_000
# Series that nbtrain captures itself, and gradient norms, which a loss scaler's overflow makes infinite.
_NOT_THE_USERS = re.compile(r"(loss|lr|peak_bytes)(/(\d+|group\d+|cuda:\d+))*|.*grad.*norm.*")
_FIND_NAN = "Run with `--find-nan` (`find_nan=True`) for the operation and its line."
_CTC = "CTC needs a frame for each label and each repeat: give it more frames, or `zero_infinity=True`."
_OPERATION_ADVICE = {
    "log": "Keep its argument above 0, as with `x.clamp_min(1e-8)`, or use `log_softmax` or `logsigmoid`.",
    "sqrt": "Keep its argument above 0, as with `x + 1e-8`.",
    "pow": "Keep its base above 0, as with `x + 1e-8`.",
    "div": "Keep the divisor away from 0, as with `x + 1e-8`.",
    "reciprocal": "Keep the divisor away from 0, as with `x + 1e-8`.",
    "exp": "Clamp its argument, or use `logsumexp` or `softplus`.",
    "acos": "Clamp its argument to just inside -1 and 1.",
    "std": "It needs two values that differ.",
    "mean": "The mean of an empty tensor is NaN.",
    "nll_loss": "If every label is `ignore_index`, the loss is a mean over nothing.",
}


def non_finite(window: Window, meta: Meta) -> Finding | None:
    """The inputs, the loss, the gradient or a logged value became NaN or infinite."""
    bad_loss = window["nan_loss"] | np.isinf(window["loss"])
    # An overflow that the loss scaler caught is its daily work.
    bad = bad_loss | ((window["nan_grad_norm"] | np.isinf(window["grad_norm"])) & ~window["skipped"])
    logged = _first_logged(window)
    if not bad.any():
        return _keeps_skipping(window) or _outside_the_steps(window, logged)
    first = int(bad.argmax())
    step, count = int(window["step"][first]), int(bad.sum())
    what = "loss" if bad_loss[first] else "gradient"
    when = f"since step {step} or earlier" if window.start and not first else f"in step {step}"
    later = "" if count == 1 else f" and in {format_count(count - 1, 'later step')}"
    message = f"The {what} was not finite {when}{later}."
    evidence: dict[str, Any] = {"first_step": step, "what": what, "source": what, "count": count}
    batch = seen(window, "first_nan") or {}
    batch = batch if batch.get("step") == step else {}
    advice, location = _advice(window, first, what, batch, meta), None
    if logged and logged[1] < step:
        evidence.update(source="logged value", metric=logged[0], metric_step=logged[1])
        message = f"`{logged[0]}` was not finite first, in step {logged[1]}. {message}"
    broken = [name for name, norm in layers_at(window, step).items() if not np.isfinite(norm)]
    if broken:
        evidence["layers"] = broken[-_LISTED:]
        if what == "gradient":
            # Backward runs from the last layer to the first, and spoils every layer after it goes wrong.
            location = evidence["layer"] = broken[-1].removesuffix(".weight").removesuffix(".bias")
            message += f" In the order of backward, the first bad layer is `{location}`."
    if batches := batch.get("batches"):
        evidence["batch_indices"] = evidence["sample_indices"] = [index for each in batches for index in each]
    if batch.get("rows"):
        evidence["sample_indices"] = batch["rows"]
    origin = seen(window, "nan_origin") or {}
    if origin.get("trained"):
        in_update, location = origin["phase"] == "optimizer", origin.get("location", location)
    else:
        early = (
            0 < first <= FIRST_UPDATES and not window.start and np.isfinite(window["grad_norm"][first - 1])
        )
        in_update = early and what == "loss" and not batch.get("part")
    if in_update and (eps := _vanishing_eps(window)):
        evidence.update(source="optimizer", eps=eps)
        message += (
            " The gradients were finite before, and the update spoiled the weights: they are float16, where "
            f"the optimizer's `eps` of {eps:g} rounds to 0."
        )
        advice = "Keep the weights in float32, and use `torch.autocast`. Or use bfloat16, or pass `eps=1e-4`."
    elif origin.get("trained"):
        advice = _origin_advice(window, origin, advice)
        message += f" {_origin_sentence(origin, evidence)}{_origin_samples(origin, batches, evidence)}"
    elif batch.get("part"):
        message += f" {_inputs_sentence(batch, evidence)}"
    elif batches:
        finite = "Its inputs were finite. " if batch.get("inputs_finite") else ""
        message += f" {finite}That step trained on {name_samples(evidence['batch_indices'])}."
    harmless = bool(window["skipped"][bad].all() and not bad[-1])
    severity: Severity = "warning" if harmless else "critical"
    if evidence["source"] != "inputs" and in_range_test(window, first):
        severity, advice = (
            "info",
            "A search for the learning rate ends this way: restore the weights after it.",
        )
        message = f"The learning rate rose by a fixed factor, as in a search for it. {message}"
    return Finding("non_finite", severity, message, evidence, advice, location)


def _vanishing_eps(window: Window) -> float | None:
    """A fused optimizer adds its `eps` in float32."""
    settings = (each.get("settings", {}) for each in optimizers_of(window.state) if each.get("float16"))
    values = (each.get("eps") for each in settings if not each.get("fused"))
    return next((eps for eps in values if isinstance(eps, float) and eps < FLOAT16_ZERO), None)


def _inputs_sentence(batch: dict[str, Any], evidence: dict[str, Any]) -> str:
    where = f", in {name_samples(batch['rows'])}" if batch["rows"] else ""
    if batch["value"] == "masked":
        return f"The mask `{batch['part']}` hides a whole sequence{where}."
    evidence["source"] = "inputs"
    return f"The inputs went bad first: `{batch['part']}` was {batch['value']}{where}."


def _origin_sentence(origin: dict[str, Any], evidence: dict[str, Any]) -> str:
    operation, module, phase, value = (origin[key] for key in ("operation", "module", "phase", "value"))
    evidence.update(operation=operation, module=module, phase=phase, code=origin.get("code"))
    evidence.setdefault("sample_indices", [])
    inside = f" in `{module}`" if module else ""
    if phase in ("inputs", "weights"):
        evidence["source"] = phase if phase == "inputs" else evidence["source"]
        return f"The {phase} of `{operation}`{inside} were {value} already."
    source = f"The backward of `{operation}`" if phase == "backward" else f"`{operation}`"
    inside = " in the optimizer's update" if phase == "optimizer" else inside
    return f"{source}{inside} made the first {'NaN' if value == 'NaN' else 'infinite value'}."


def _origin_samples(origin: dict[str, Any], batches: list[list[int]] | None, evidence: dict[str, Any]) -> str:
    at = origin["micro_batch"] if batches and len(batches) > 1 else 0
    if not batches or not 0 <= at < len(batches):
        return ""
    indices = batches[at]
    if not origin["rows"] or max(origin["rows"]) >= len(indices):
        return f" That step trained on {name_samples(evidence['batch_indices'])}."
    evidence["sample_indices"] = [indices[row] for row in origin["rows"]]
    return f" It is in {name_samples(evidence['sample_indices'])}."


def _origin_advice(window: Window, origin: dict[str, Any], otherwise: str) -> str:
    if origin["phase"] == "inputs":
        return "Clean or drop such samples in the dataset. `torch.nan_to_num` replaces their values."
    if "ctc_loss" in origin["operation"]:
        return _CTC
    if origin["mask"]:
        return "A mask hides a whole row, or the target: drop such samples, or leave one position visible."
    known = (
        text for name, text in _OPERATION_ADVICE.items() if re.match(rf"{name}(\d|_|$)", origin["operation"])
    )
    advice = next(known, "") if "softmax" not in origin["operation"] else ""
    if advice and origin["phase"] == "backward":
        advice += " `torch.where` does not keep a branch's gradient out."
    if origin["phase"] == "optimizer":
        advice = "The gradients were finite: check the optimizer's learning rate and `eps`."
    elif not advice and origin["value"] != "NaN":
        wider = f". Or, since float16 ends at 65,504, {_wider(window)}" if _has_float16(window) else ""
        advice = f"Its result overflowed: scale down or normalize what goes into it{wider}."
    elif not advice:
        advice = f"Check what goes into `{origin['operation']}` for values that it is not defined for."
    return otherwise if otherwise.startswith("Training diverged") else advice


def _advice(window: Window, first: int, what: str, batch: dict[str, Any], meta: Meta) -> str:
    if batch.get("value") == "masked":
        return "Attention over nothing gives NaN: drop empty sequences, or leave one position visible."
    if batch.get("part"):
        return "Clean or drop such samples in the dataset. `torch.nan_to_num` replaces their values."
    norms = measured(window["grad_norm"][:first])
    if len(norms) >= 2 and norms[-5:].max() > 100 * (median(norms[: max(len(norms) // 2, 1)][:5]) or np.inf):
        rate = window["lr"][first]
        clip = "" if "clip_norm" in window.state else ". Or clip with `torch.nn.utils.clip_grad_norm_`"
        lower = f"lower the learning rate from {rate:.3g}" if np.isfinite(rate) else "lower the learning rate"
        return f"Training diverged, and the gradient norm reached {norms[-5:].max():.3g}: {lower}{clip}."
    check = "Check" if batch.get("inputs_finite") else "Check that step's batch for NaN, and"
    advice = (
        f"{check} the model and the loss for `log(0)`, a division by zero or a softmax over a masked row."
        if what == "loss"
        else "The loss was finite, so look for `sqrt`, a norm or a power at 0, or a bad branch in `where`."
    )
    if np.isinf(window["loss"][first]):
        advice = (
            "An infinite loss mostly means that a target got a probability of 0: look for `log(0)` or a "
            f"masked target. {_CTC}"
        )
    if _has_float16(window):
        advice += f" float16 overflows above 65,504: {_wider(window)}."
    return advice if not batch or meta.get("options", {}).get("find_nan") else f"{advice} {_FIND_NAN}"


def _first_logged(window: Window) -> tuple[str, int] | None:
    """The name and step of the first logged value that is not finite."""
    table = window.rank["metrics"]
    start = 0 if window.recent is None else max(len(table) - _RECENT_METRIC_ROWS, 0)
    if np.isfinite(table.columns(("value",), start)["value"]).all():
        return None
    rows = table.columns(start=start)
    bad = ~np.isfinite(rows["value"])
    for name in dict.fromkeys(rows["name"][bad]):
        own = rows["name"] == name
        values, steps = rows["value"][own], rows["step"][own]
        # `best = inf` before the first validation, or a mean of no episodes, is a placeholder.
        finite = np.flatnonzero(np.isfinite(values))
        after = int(finite[0]) if len(finite) else 0
        wrong = np.isnan(values) if not len(finite) else ~np.isfinite(values)
        is_second_loss = re.fullmatch(r"loss/\d+", name)
        if wrong[after:].any() and (is_second_loss or not _NOT_THE_USERS.fullmatch(name)):
            return name, int(steps[after + wrong[after:].argmax()])
    return None


def _outside_the_steps(window: Window, logged: tuple[str, int] | None) -> Finding | None:
    """A logged value is not finite, or with `find_nan` a value that was read, while the training is."""
    origin = seen(window, "nan_origin")
    if logged is None and (origin is None or not (origin["trained"] or np.nansum(window["skipped_batches"]))):
        return None
    evidence: dict[str, Any] = dict.fromkeys(("what", "source"), "logged value" if logged else "loss")
    message = "A loss was not finite, and no step's loss shows it."
    advice = (
        "Look at how it is computed, and at its data: NaN in a sample, or a mean or a division over nothing. "
        f"{_FIND_NAN}"
    )
    if logged:
        evidence.update(metric=logged[0], first_step=logged[1])
        message = f"`{logged[0]}` was not finite in step {logged[1]}, while the training loss was."
    if origin:
        message += f" {_origin_sentence(origin, evidence)}"
        advice = _origin_advice(window, origin, advice.removesuffix(f" {_FIND_NAN}"))
    return Finding("non_finite", "warning", message, evidence, advice, (origin or {}).get("location"))


def _has_float16(window: Window) -> bool:
    return any(
        "float16" in (each.get("autocast"), each.get("dtype")) for each in window.state.get("models", [])
    )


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
