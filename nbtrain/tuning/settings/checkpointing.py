"""`checkpointing`: recompute the repeated blocks' activations in backward, instead of keeping them."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint

from nbtrain.tuning.editor import Editor
from nbtrain.tuning.measurements import Choice
from nbtrain.tuning.settings.base import Setting
from nbtrain.tuning.survey import Survey
from nbtrain.tuning.trial.hooks import Hooks
from nbtrain.tuning.trial.surveyor import repeated_blocks


def _checkpoint_blocks(model: Any) -> None:
    # Transformers' own switch also turns off the key-value cache, which a second forward pass would extend.
    if getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable()
        return
    for blocks in repeated_blocks(model).values():
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)


class Checkpointing(Setting):
    name = "checkpointing"
    goals = ("memory",)

    def obstacle(self, survey: Survey, chosen: Choice) -> str | None:
        if any(model.checkpointed for model in survey.models):
            return "it is on already"
        if any(model.own_checkpointing or model.blocks for model in survey.models):
            return None
        return "the model has no ModuleList or Sequential of like blocks"

    def apply(self, value: bool, hooks: Hooks, survey: Survey) -> None:
        hooks.on_model.append(_checkpoint_blocks)

    def write(self, value: bool, editor: Editor, survey: Survey) -> None:
        for model in survey.models:
            if model.own_checkpointing and survey.framework == "transformers":
                editor.set_trainer_argument("gradient_checkpointing", "True")
            elif model.own_checkpointing:
                editor.add_for_model(model, "{model}.gradient_checkpointing_enable()")
            elif model.blocks:
                runs = [f"{{model}}{run}" for run in model.blocks]
                blocks = runs[0] if len(runs) == 1 else f"[*{', *'.join(runs)}]"
                editor.add_for_model(
                    model,
                    "from functools import partial",
                    "from torch.utils.checkpoint import checkpoint",
                    f"for block in {blocks}:",
                    "    block.forward = partial(checkpoint, block.forward, use_reentrant=False)",
                )

    def describe(self, value: bool) -> str:
        return "activation checkpointing"
