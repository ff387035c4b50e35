"""Runs each trial of a tuning in a new, isolated process."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import torch

from nbtrain.jobs.pickling import pickler
from nbtrain.jobs.pickling.diagnosis import ShippingError
from nbtrain.jobs.tasks import Answer, Task
from nbtrain.session.scripts import Script
from nbtrain.tuning.isolation import stand_ins, trackers
from nbtrain.tuning.isolation.files import protect_files
from nbtrain.tuning.isolation.patching import patch_libraries
from nbtrain.tuning.measurements import Measurement, Request
from nbtrain.tuning.processes import run_alone, status_of
from nbtrain.tuning.settings.base import Setting
from nbtrain.tuning.trial.checked_steps import Batches
from nbtrain.tuning.trial.runner import run_trial

_CODE, _BATCHES = "code.pt", "batches.pt"


class _TimedOut(Exception):
    pass


@dataclass
class ScriptTask(Task):
    script: Script

    def names(self) -> dict[str, Any]:
        return {}

    def run(self, rank: int) -> Answer:
        if (error := self.script.execute()) is not None:
            raise error
        return Answer()


@dataclass
class _Trial(Task):
    """The user's code is packed once, into the first trial's folder, and unpacked only after isolation."""

    request: Request
    settings: Mapping[str, Setting]
    device: str
    threads: int
    wandb_config: dict[str, Any] | None
    code: Task | None  # only until it is packed
    shared: Path | None
    folder: Path | None = None

    def names(self) -> dict[str, Any]:
        return {}

    def send(self, target: Path, namespace: Mapping[str, Any] | None = None) -> list[Any]:
        self.folder = target.parent
        if self.code is not None:
            self.shared = self.folder
            with pickler.substituting(stand_ins.reduce):
                self.code.send(self.shared / _CODE, namespace)
            self.code = None
        return super().send(target, namespace)

    def run(self, rank: int) -> Answer:
        assert self.folder is not None
        assert self.shared is not None
        shared, device = self.shared, torch.device(self.device)
        # A short name, since the paths of multiprocessing's sockets have a limit.
        scratch = self.folder / "t"
        scratch.mkdir()
        patch_libraries(protect_files(scratch, [self.folder, shared]) | trackers.silence_trackers(scratch))
        torch.set_num_threads(self.threads)
        replay = self.request.batches == "replay"
        batches: Batches = torch.load(shared / _BATCHES, weights_only=False) if replay else {}

        def code() -> None:
            if self.wandb_config is not None:
                trackers.disabled_wandb_run(self.wandb_config)
            task = pickler.unpack(shared / _CODE, device, keep_names=True)[0]
            task.run(0)

        result = run_trial(code, self.request, self.settings, device, batches)
        if self.request.batches == "record":
            torch.save(batches, shared / _BATCHES, pickle_module=cloudpickle)
        if result.peak_bytes is not None and result.memory_source.startswith("process RSS"):
            result.peak_bytes += _library_bytes_not_inherited()
        return Answer(result)


def _library_bytes_not_inherited() -> int:
    """Pages that importing torch touched count in a plain process's RSS, but not in that of a fork."""
    own = psutil.Process()
    mapped = [getattr(process.memory_info(), "shared", 0) for process in (own.parent() or own, own)]
    return max(int(mapped[0] - mapped[1]), 0)


class Launcher:
    """Call it with a `Request`. Closing it removes the packed code."""

    def __init__(
        self,
        code: Task,
        settings: Mapping[str, Setting],
        device: str,
        namespace: Mapping[str, Any] | None = None,
        while_waiting: Callable[[], object] = lambda: None,
    ) -> None:
        config = dict(sys.modules["wandb"].config) if trackers.has_wandb_run() else None
        self._template = _Trial(
            Request(), dict(settings), device, torch.get_num_threads(), config, code, None
        )
        self._namespace, self._while_waiting = namespace, while_waiting
        # The supervisor knows this folder, and removes it if the kernel dies.
        self._first_folder = ExitStack()

    def __call__(self, request: Request) -> Measurement:
        trial = replace(self._template, request=request)
        deadline = time.monotonic() + (request.timeout or math.inf)

        def while_waiting() -> None:
            # Not the supervisor's timeout, which leaves out the seconds that it takes to start.
            if time.monotonic() > deadline:
                raise _TimedOut
            self._while_waiting()

        try:
            conclusion = run_alone(
                trial,
                trial.device,
                None,
                namespace=self._namespace,
                while_waiting=while_waiting,
                keep_folder=self._first_folder if trial.shared is None else None,
            )
        except _TimedOut:
            return Measurement("timeout")
        except ShippingError as error:
            raise ShippingError(str(error).replace("the ranks", "the trials")) from error.__cause__
        self._template = replace(self._template, code=None, shared=trial.shared)
        if (answer := conclusion.answers[0]) is not None:
            measurement: Measurement = answer.value
            return measurement
        if conclusion.failure is None:
            return Measurement(
                "failed", "it raised an exception, and then did not exit", conclusion.stacks[0]
            )
        return Measurement(*status_of(conclusion.failure), conclusion.failure.details)

    def close(self) -> None:
        self._first_folder.close()
