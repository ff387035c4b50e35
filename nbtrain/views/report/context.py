"""The report's account of what ran, and where: the set-up, the config and the environment."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from typing import Any

from nbtrain.record.state import LoaderInfo, ModelInfo
from nbtrain.units import format_bytes, format_count
from nbtrain.views.report.blocks import Block, Facts, Prose, Section
from nbtrain.views.report.subject import Subject
from nbtrain.views.report.wording import clip, format_large, joined

_FACTS, _OF_A_KIND = 60, 4
_STEP_RULES = {
    "update": "one optimizer update",
    "backward": "one backward pass, as no optimizer was seen",
    "batch": "one batch, as no backward pass was seen",
    "explicit": "marked by nbtrain.step() or nbtrain.steps()",
}


def subtitle(subject: Subject) -> str:
    device = subject.state.get("device", {})
    name, place = clip(device.get("name", ""), 60), clip(device.get("id", ""), 20)
    if len(subject.ranks) > 1:
        where = f"{len(subject.ranks)} ranks" + (f" on {name or place}" if name or place else "")
    else:
        where = f"{name} ({place})" if name and place and name != place else name or place
    model = next(iter(subject.state.get("models", [])), None)
    return joined(where, _model_name(model) if model else "")


def _model_name(model: ModelInfo) -> str:
    size = f", {format_large(model['parameters'])} parameters" if model.get("parameters") else ""
    return f"{clip(model.get('name', 'model'), 40)}{size}"


def setup(subject: Subject) -> Section | None:
    state, meta = subject.state, subject.record.meta
    if not len(subject.rank["steps"]):
        return None
    facts = [("Model", _model(model)) for model in state.get("models", [])[:_OF_A_KIND]]
    if optimizers := clip(", ".join(state.get("optimizers", []))):
        facts.append(("Optimizer", optimizers))
    if state.get("clip_norm") is not None:
        facts.append(("Gradient clipping", f"at norm {state['clip_norm']:g}"))
    loaders = state.get("loaders", [])[:_OF_A_KIND]
    facts += [("Training data" if each.get("training") else "Data", _loader(each)) for each in loaders]
    if rule := _STEP_RULES.get(state.get("step_rule", "")):
        facts.append(("A step is", rule))
    if options := meta.get("options"):
        facts.append(("Options", clip(", ".join(f"{key}={value!r}" for key, value in options.items()), 200)))
    if "created" in meta:
        facts.append(
            ("Started", f"{datetime.fromtimestamp(meta['created'], timezone.utc):%Y-%m-%d %H:%M} UTC")
        )
    batch = next((f"batches of {each['batch_size']}" for each in loaders if each.get("batch_size")), "")
    return (
        Section("Set-up", [Facts(facts)], joined(optimizers, batch), folded=True, brief=True)
        if facts
        else None
    )


def _model(model: ModelInfo) -> str:
    trainable = model.get("trainable")
    return clip(
        joined(
            _model_name(model),
            f"{format_large(trainable)} trainable"
            if trainable is not None and trainable != model.get("parameters")
            else "",
            model.get("dtype"),
            f"autocast to {model['autocast']}" if model.get("autocast") else "",
            "compiled" if model.get("compiled") else "",
            model.get("wrapper"),
        ),
        200,
    )


def _loader(loader: LoaderInfo) -> str:
    given: Mapping[str, Any] = loader
    keys = ("batch_size", "num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
    settings = ", ".join(f"{key}={given[key]}" for key in keys if given.get(key) is not None)
    batches = loader.get("length")
    length = f"{batches:,} {'batch' if batches == 1 else 'batches'} an epoch" if batches else ""
    return clip(
        joined(loader.get("dataset"), length, settings, loader.get("sampler"), loader.get("location")), 300
    )


def config(subject: Subject) -> Section | None:
    facts = list(_flatten(subject.record.meta.get("config") or {}))
    if not facts:
        return None
    hint = clip(", ".join(f"{key}={value}" for key, value in facts[:12]), 90)
    return Section(
        "Config",
        _limited(facts),
        hint if len(facts) <= 12 else format_count(len(facts), "value"),
        folded=True,
        brief=len(facts) <= 12 and not hint.endswith("…"),
    )


def environment(subject: Subject) -> Section | None:
    known = subject.record.meta.get("environment") or {}
    facts = list(_flatten({key: value for key, value in known.items() if value not in (None, {}, [])}))
    if not facts or not len(subject.rank["steps"]):
        return None
    if subject.record.path is not None:
        facts.insert(0, ("saved in", clip(subject.record.path, 300)))
    names = {"torch": "torch", "cuda": "CUDA", "python": "Python", "nbtrain": "nbtrain"}
    hint = joined(*(f"{label} {clip(known[key], 30)}" for key, label in names.items() if known.get(key)))
    return Section("Environment", _limited(facts), hint, folded=True, brief=True)


def _flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping) and (value or not prefix):
        for key, item in value.items():
            yield from _flatten(item, f"{prefix}.{key}" if prefix else str(key))
    elif prefix == "memory_bytes" and isinstance(value, int):
        yield "memory", format_bytes(value)
    else:
        yield clip(prefix, 60), clip(value, 120)


def _limited(facts: list[tuple[str, str]]) -> list[Block]:
    more = [Prose(f"{len(facts) - _FACTS:,} more are in run.meta.")] if len(facts) > _FACTS else []
    return [Facts(facts[:_FACTS]), *more]
