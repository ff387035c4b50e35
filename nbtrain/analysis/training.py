"""What was trained, and how: the models, loader, optimizers and settings."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from nbtrain.record.model import Record
from nbtrain.record.state import LoaderInfo, ModelInfo, OptimizerInfo, RankState

_ENVIRONMENT = ("torch", "cuda", "python", "threads", "matmul_precision", "cudnn_benchmark", "deterministic")
_MODEL = ("name", "parameters", "trainable", "dtype", "autocast", "compiled", "wrapper")
_LOADER = ("batch_size", "num_workers", "pin_memory", "persistent_workers")
_OPTIMIZER_SERIES = re.compile(r"(loss|grad_norm|lr)(?:/(\d+))?")


def training_loader(state: RankState) -> LoaderInfo | None:
    """The first loader whose batches were trained on; in a run that does not train, the first of all."""
    loaders = state.get("loaders", [])
    if training := next((each for each in loaders if each.get("training")), None):
        return training
    return loaders[0] if loaders and state.get("step_rule") not in ("update", "backward") else None


def optimizers_of(state: RankState, stage: int | None = None) -> list[OptimizerInfo]:
    """A run without `optimizer_details` has only their class names."""
    known = state.get("optimizer_details") or [
        OptimizerInfo(name=name, index=index) for index, name in enumerate(state.get("optimizers", []))
    ]
    return [each for each in known if stage in (None, each.get("stage", 0))]


def models_of(state: RankState, optimizers: list[OptimizerInfo]) -> list[ModelInfo]:
    models = state.get("models", [])
    positions = dict.fromkeys(position for each in optimizers for position in each.get("models", []))
    return [models[position] for position in positions if position < len(models)]


def trained_models(state: RankState, stage: int | None = None) -> list[ModelInfo]:
    """The models that optimizers update, the largest first; failing that, the one that may most likely be."""

    def size(model: ModelInfo) -> tuple[int, int]:
        return model.get("trainable") or 0, model.get("parameters") or 0

    if models := models_of(state, optimizers_of(state, stage)):
        return sorted(models, key=size, reverse=True)
    return [] if stage else sorted(state.get("models", []), key=size, reverse=True)[:1]


def series_label(state: RankState, name: str) -> str:
    """With several optimizers, "loss/1" is "loss (critic)". Any other name stays as it is."""
    match, optimizers = _OPTIMIZER_SERIES.fullmatch(name), optimizers_of(state)
    if not match or not any(each.get("index") for each in optimizers):
        return name
    owners: dict[int, set[str | None]] = {}
    for optimizer in optimizers:
        models = models_of(state, [optimizer])
        variable = models[0].get("variable") if len(models) == 1 else None
        shared = variable and sum(models_of(state, [each]) == models for each in optimizers) > 1
        owner = optimizer.get("variable") if shared or not variable else variable
        owners.setdefault(optimizer.get("index", 0), set()).add(owner)
    own = owners.pop(int(match[2] or 0), set())
    # A name must fit in every stage, and must not be another optimizer's too.
    if len(own) != 1 or None in own or any(own & others for others in owners.values()):
        return name
    return f"{match[1]} ({own.pop()})"


def _flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def settings_of(record: Record) -> Iterator[tuple[str, Any]]:
    """The user's config, then what nbtrain saw for itself."""
    yield from _flatten(record.meta.get("config") or {}, "config.")
    state = record.ranks[0].state if record.ranks else RankState()
    yield "device", state.get("device", {}).get("name")
    yield "ranks", len(record.ranks)
    yield "optimizer", ", ".join(state.get("optimizers", [])) or None
    for index, optimizer in enumerate(optimizers_of(state, stage=0)):
        prefix = f"optimizer/{index}." if index else "optimizer."
        yield from _flatten(optimizer.get("settings", {}), prefix)
    model: Mapping[str, Any] = next(iter(trained_models(state)), {})
    yield from ((f"model.{key}", model.get(key)) for key in _MODEL)
    loader: Mapping[str, Any] = training_loader(state) or {}
    yield from ((f"loader.{key}", loader.get(key)) for key in _LOADER)
    yield from ((key, record.meta.get("environment", {}).get(key)) for key in _ENVIRONMENT)
    yield from ((f"profile.{key}", record.meta.get("options", {}).get(key)) for key in ("sync", "memory"))
