"""`num_workers`: load batches in other processes."""

from __future__ import annotations

import math
from typing import Any

from torch.utils.data import DataLoader

from nbtrain.tuning.editor import Editor
from nbtrain.tuning.measurements import Choice
from nbtrain.tuning.settings.base import Setting, loaders_to_change, no_loader, workers
from nbtrain.tuning.settings.persistent_workers import PersistentWorkers
from nbtrain.tuning.survey import LoaderFacts, LoaderKey, Survey
from nbtrain.tuning.trial.hooks import Hooks
from nbtrain.units import format_count

# Workers that wait for a disk or a network need no core each.
MIN_WORKER_LIMIT = 8
MIN_BATCHES_PER_WORKER = 4


def _loaders(survey: Survey) -> list[LoaderFacts]:
    return [loader for loader in loaders_to_change(survey) if not loader.iterable]


class NumWorkers(Setting):
    name = "num_workers"
    phases = ("data",)
    findings = ("data_bound",)
    promise = 0.9

    def obstacle(self, survey: Survey, chosen: Choice) -> str | None:
        if any(loader.iterable for loader in survey.training_loaders):
            return "each worker would repeat an IterableDataset that does not shard itself"
        return no_loader(survey)

    def proposals(self, survey: Survey, chosen: Choice) -> list[Choice]:
        written, now, waiting = workers(survey, {}), workers(survey, chosen), min(survey.share("data"), 0.99)
        # As many as would just keep up, if nothing else slowed them.
        needed = math.ceil(written / (1 - waiting) if written else waiting / (1 - waiting))
        batches = min(loader.batches or math.inf for loader in survey.training_loaders)
        limit = min(2 * max(needed, 1), max(survey.cores, MIN_WORKER_LIMIT), batches / MIN_BATCHES_PER_WORKER)
        if self.name in chosen:
            counts = [2 * now] if 0 < 2 * now <= limit else []
        else:
            more = int(min(max(min(needed, survey.cores), 2 * now, 2), max(limit, 1)))
            # For data that is already in memory, workers only add the cost of moving it.
            counts = [more] * (more > now) + [0] * (now > 0)
        # Workers that restart in every short epoch would lose for that reason alone.
        persistent = PersistentWorkers().obstacle(survey, {self.name: 1}) is None and not written
        return [{self.name: count} | ({"persistent_workers": True} if persistent else {}) for count in counts]

    def makes_needless(self, value: int) -> tuple[str, ...]:
        return () if value else ("persistent_workers", "prefetch_factor")

    def apply(self, value: int, hooks: Hooks, survey: Survey) -> None:
        keys = {loader.key for loader in _loaders(survey)}

        def change(loader: DataLoader[Any], key: LoaderKey) -> None:
            if key in keys:
                loader.num_workers = value
                loader.prefetch_factor = (loader.prefetch_factor or 2) if value else None
                loader.timeout = loader.timeout if value else 0

        hooks.on_loader.append(change)

    def write(self, value: int, editor: Editor, survey: Survey) -> None:
        for loader in _loaders(survey):
            editor.set_loader_argument(loader, "num_workers", str(value))
            if not value:
                for name in ("persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout"):
                    editor.set_loader_argument(loader, name, None)

    def describe(self, value: int) -> str:
        return format_count(value, "worker") if value else "no workers"
