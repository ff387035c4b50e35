"""What every setting provides."""

from __future__ import annotations

from typing import Any

from nbtrain.tuning.editor import Editor
from nbtrain.tuning.measurements import Choice
from nbtrain.tuning.survey import LoaderFacts, Survey
from nbtrain.tuning.trial.hooks import Hooks

# More outermost modules than this are the layers of a model that is not called as one module.
MAX_MODELS = 4
# A loader that does not train is changed too if the code waits for it this much of its time.
MIN_WAIT_SHARE = 0.05


class Setting:
    name = ""
    goals: tuple[str, ...] = ("speed",)
    phases: tuple[str, ...] = ("forward", "backward")  # the parts of a step that it can shorten
    findings: tuple[str, ...] = ()  # kinds of finding that point to it
    approximate = False  # it rounds otherwise, or gives dropout other masks
    promise = 0.5  # roughly how much of those phases it tends to save; it orders the search

    def obstacle(self, survey: Survey, chosen: Choice) -> str | None:
        """Why it cannot be tried on top of `chosen`, or None."""
        return None

    def proposals(self, survey: Survey, chosen: Choice) -> list[Choice]:
        """The changes to try on top of `chosen`, likeliest first. It is asked again after each win."""
        return [{self.name: True}]

    def makes_needless(self, value: Any) -> tuple[str, ...]:
        """The settings that mean nothing beside this value."""
        return ()

    def apply(self, value: Any, hooks: Hooks, survey: Survey) -> None:
        """In a trial, before the user's code starts."""
        raise NotImplementedError

    def write(self, value: Any, editor: Editor, survey: Survey) -> None:
        """Make the same change in the user's source."""
        raise NotImplementedError

    def describe(self, value: Any) -> str:
        """What follows "faster with"."""
        return self.name


def loaders_to_change(survey: Survey) -> list[LoaderFacts]:
    return [loader for loader in survey.loaders if loader.training or loader.wait_share >= MIN_WAIT_SHARE]


def workers(survey: Survey, chosen: Choice) -> int:
    """How many workers the training loader has, once `chosen` is applied."""
    written = max((loader.num_workers for loader in survey.training_loaders), default=0)
    return int(chosen.get("num_workers", written))


def no_loader(survey: Survey) -> str | None:
    return None if survey.training_loaders else "no DataLoader feeds the training"


def no_model(survey: Survey) -> str | None:
    if not survey.models:
        return "no nn.Module was called"
    return "the layers are not called as one nn.Module" if len(survey.models) > MAX_MODELS else None


def no_gpu(survey: Survey) -> str | None:
    return None if survey.device == "cuda" else "it needs a CUDA GPU"
