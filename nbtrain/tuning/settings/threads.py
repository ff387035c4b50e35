"""`threads`: how many threads torch's CPU operators use."""

from __future__ import annotations

import torch

from nbtrain.tuning.editor import Editor
from nbtrain.tuning.measurements import Choice
from nbtrain.tuning.settings.base import Setting
from nbtrain.tuning.survey import Survey
from nbtrain.tuning.trial.hooks import Hooks
from nbtrain.units import format_count


class Threads(Setting):
    name = "threads"
    phases = ("forward", "backward", "optimizer", "other", "data")
    promise = 0.3

    def obstacle(self, survey: Survey, chosen: Choice) -> str | None:
        if survey.device != "cpu" and survey.threads <= survey.cores:
            return "the model does not run on the CPU"
        return "there is one core" if survey.threads == survey.cores == 1 else None

    def proposals(self, survey: Survey, chosen: Choice) -> list[Choice]:
        now = chosen.get(self.name, survey.threads)
        counts = (survey.cores, max(min(now, survey.cores) // 2, 1), 1)
        return [{self.name: count} for count in dict.fromkeys(counts) if count not in (now, survey.threads)]

    def apply(self, value: int, hooks: Hooks, survey: Survey) -> None:
        hooks.undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(value)
        # Again, in case the user's code has set it meanwhile.
        hooks.on_model.append(lambda model: torch.set_num_threads(value))
        hooks.on_optimizer.append(lambda optimizer: torch.set_num_threads(value))

    def write(self, value: int, editor: Editor, survey: Survey) -> None:
        if not editor.set_argument_of("set_num_threads", str(value)):
            editor.add_before_loop(f"torch.set_num_threads({value})")

    def describe(self, value: int) -> str:
        return format_count(value, "thread")
