"""What a rank trained: its models, loader and optimizers, under the user's own names."""

from __future__ import annotations

import re

from nbtrain.record.state import LoaderInfo, ModelInfo, OptimizerInfo, RankState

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
