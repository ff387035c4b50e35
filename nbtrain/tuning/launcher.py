"""Runs each trial of a tuning in a new, isolated process."""

from __future__ import annotations

import ast
import importlib
import math
import multiprocessing
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import torch

from nbtrain.devices.machine import start_method
from nbtrain.devices.torch_compat.training import DYNAMO_MODULE
from nbtrain.jobs.cells import Cell, cell_task
from nbtrain.jobs.pickling import pickler
from nbtrain.jobs.pickling.diagnosis import ShippingError
from nbtrain.jobs.tasks import Answer, Task
from nbtrain.record.state import is_rss
from nbtrain.session.scripts import Script
from nbtrain.tuning.isolation import stand_ins, trackers
from nbtrain.tuning.isolation.files import protect_files
from nbtrain.tuning.isolation.patching import patch_libraries
from nbtrain.tuning.measurements import Measurement, Request
from nbtrain.tuning.processes import run_alone, status_of
from nbtrain.tuning.settings.base import Setting
from nbtrain.tuning.trial.checked_steps import Batches
from nbtrain.tuning.trial.edited import use_edited_sources
from nbtrain.tuning.trial.runner import run_trial

_CODE, _BATCHES = "code.pt", "batches.pt"
# A socket's path may have 104 bytes on macOS, and torch adds up to 40 to that of the temporary folder.
MAX_TEMPORARY_PATH = 60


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


def script_start_s(timeout: float) -> float:
    """What `python script.py` spends on starting, importing torch and exiting, and a trial does not."""
    began = time.monotonic()
    command = [sys.executable, "-c", f"import torch, {DYNAMO_MODULE}"]
    with suppress(subprocess.TimeoutExpired):
        subprocess.run(command, capture_output=True, check=False, timeout=timeout)
    return time.monotonic() - began


def _edited(task: Task, sources: Mapping[str, tuple[str, str]]) -> Task:
    use_edited_sources(sources)
    if isinstance(task, ScriptTask) and str(task.script.path) in sources:
        task.script.source = sources[str(task.script.path)][1]
    elif isinstance(task, Cell) and (filename := task.body.co_filename) in sources:
        new = cell_task(ast.parse(sources[filename][1]), filename, {}, [])
        return replace(task, body=new.body, last=new.last, variables={"torch": torch} | task.variables)
    return task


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
    start_method: str = field(default_factory=start_method)
    # Modules that the code imports and the notebook has already, so that they take none of the code's time.
    imported: tuple[str, ...] = ()
    short_link: Path | None = None  # to the scratch folder, if that one's path is too long for sockets

    def names(self) -> dict[str, Any]:
        return {}

    def send(self, target: Path, namespace: Mapping[str, Any] | None = None) -> list[Any]:
        self.folder = target.parent
        if len(bytes(self.folder / "t")) > MAX_TEMPORARY_PATH:
            with suppress(OSError):
                (link := Path("/tmp", f"nbt-{secrets.token_hex(6)}")).symlink_to(self.folder / "t")
                self.short_link = link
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
        (self.folder / "t").mkdir()
        scratch = self.short_link or self.folder / "t"
        multiprocessing.set_start_method(self.start_method, force=True)
        patch_libraries(protect_files(scratch, [self.folder, shared]) | trackers.silence_trackers(scratch))
        torch.set_num_threads(self.threads)
        replay = self.request.batches == "replay"
        batches: Batches = torch.load(shared / _BATCHES, weights_only=False) if replay else {}

        tasks: list[Task] = []

        def prepare() -> None:
            if self.wandb_config is not None:
                trackers.disabled_wandb_run(self.wandb_config)
            task = pickler.unpack(shared / _CODE, device, keep_names=True)[0]
            for name in self.imported:
                with suppress(Exception):
                    importlib.import_module(name)
            tasks.append(_edited(task, self.request.sources) if self.request.sources else task)

        result = run_trial(lambda: tasks.pop().run(0), self.request, self.settings, device, batches, prepare)
        if self.request.batches == "record":
            torch.save(batches, shared / _BATCHES, pickle_module=cloudpickle)
        if result.peak_bytes is not None and is_rss(result.memory_source):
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
        self._is_script = isinstance(code, ScriptTask)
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
        finally:
            if trial.short_link is not None:
                trial.short_link.unlink(missing_ok=True)
        self._template = replace(self._template, code=None, shared=trial.shared)
        if (answer := conclusion.answers[0]) is not None:
            measurement: Measurement = answer.value
            if not self._is_script:
                known = tuple(name for name in measurement.imported if name in sys.modules)
                self._template = replace(self._template, imported=self._template.imported + known)
            return measurement
        if conclusion.failure is None:
            return Measurement(
                "failed", "it raised an exception, and then did not exit", conclusion.stacks[0]
            )
        return Measurement(*status_of(conclusion.failure), conclusion.failure.details)

    def close(self) -> None:
        self._first_folder.close()
