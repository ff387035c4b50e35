"""`batch_size`: the training loader's. It changes learning, so the search for speed only reports it."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from nbtrain.tuning.editor import Editor
from nbtrain.tuning.measurements import Choice
from nbtrain.tuning.settings.base import Setting, no_loader
from nbtrain.tuning.survey import LoaderKey, Survey
from nbtrain.tuning.trial.hooks import Hooks, batch_sampler_of


class BatchSize(Setting):
    name = "batch_size"
    goals = ("speed", "memory")

    def obstacle(self, survey: Survey, chosen: Choice) -> str | None:
        return no_loader(survey) or (None if survey.batch_size else "the batches have no single batch_size")

    def proposals(self, survey: Survey, chosen: Choice) -> list[Choice]:
        return [{self.name: 2 * (survey.batch_size or 1)}]

    def apply(self, value: int, hooks: Hooks, survey: Survey) -> None:
        keys = {loader.key for loader in survey.training_loaders}

        def change(loader: DataLoader[Any], key: LoaderKey) -> None:
            if key in keys and (sampler := batch_sampler_of(loader)) is not None:
                sampler.batch_size = value
                # A DataLoader refuses the assignment.
                vars(loader)["batch_size"] = loader.batch_size and value

        hooks.on_loader.append(change)

    def write(self, value: int, editor: Editor, survey: Survey) -> None:
        for loader in survey.training_loaders:
            editor.set_loader_argument(loader, "batch_size", str(value))

    def describe(self, value: int) -> str:
        return f"a batch size of {value:,}"
