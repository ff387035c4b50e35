"""`tf32`: float32 matrix products on tensor cores, with a 10-bit mantissa."""

from __future__ import annotations

import torch

from nbtrain.tuning.editor import Editor
from nbtrain.tuning.measurements import Choice
from nbtrain.tuning.settings.base import Setting, no_gpu
from nbtrain.tuning.survey import Survey
from nbtrain.tuning.trial.hooks import Hooks


class Tf32(Setting):
    name = "tf32"
    approximate = True
    findings = ("precision",)
    promise = 0.4

    def obstacle(self, survey: Survey, chosen: Choice) -> str | None:
        if survey.capability < (8, 0):
            return no_gpu(survey) or "it needs an Ampere GPU or a later one"
        if survey.autocast or "autocast" in chosen:
            return "under autocast the matrix products are not float32"
        return "it is on already" if survey.tf32 else None

    def apply(self, value: bool, hooks: Hooks, survey: Survey) -> None:
        hooks.undo.callback(torch.set_float32_matmul_precision, "highest")
        torch.set_float32_matmul_precision("high")
        # Again, in case the user's code has set it meanwhile.
        hooks.on_model.append(lambda model: torch.set_float32_matmul_precision("high"))

    def write(self, value: bool, editor: Editor, survey: Survey) -> None:
        editor.add_before_loop('torch.set_float32_matmul_precision("high")')

    def describe(self, value: bool) -> str:
        return "TF32"
