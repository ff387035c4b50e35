"""A rank's main function: set up, load the task, run it under a profile, report and exit."""

from __future__ import annotations

import atexit
import gc
import io
import os
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch

from nbtrain.devices.machine import usable_cores
from nbtrain.distributed.placement import DEVICE_VARIABLE
from nbtrain.errors import NbtrainError
from nbtrain.jobs.folder import PULL_PENDING, PULL_SAVING, JobFolder, Spec
from nbtrain.jobs.output.stacks import describe_exception
from nbtrain.jobs.pickling import pickler
from nbtrain.jobs.placement import own_device
from nbtrain.jobs.tasks import Task
from nbtrain.jobs.worker import displays, group, settings, stack_dumps, watcher
from nbtrain.jobs.worker.step_boundary import StepBoundaryInterrupt, is_updating
from nbtrain.record.folder import Launch

# A rank that is done keeps its connections open this long for its peers, who may still be receiving.
_LINGER_S = 1.0
# Peers that take longer than this to end too may be waiting for it.
_SOONER_S = 0.2


def main(path: str) -> NoReturn:
    folder = JobFolder(Path(path))
    spec = folder.spec()
    rank = Rank(folder, spec, 0 if spec.alone else int(os.environ["RANK"]))
    returned = False
    with suppress(BaseException), rank.reporting():
        rank.perform(rank.set_up())
        returned = True
    if os.getpid() == rank.pid:
        finish_as_python_would(wait_for_threads=returned)
        if returned:
            rank.linger()
    # Tearing torch down takes a second, and can hang on a group whose peer has died.
    os._exit(0 if returned else 1)


class Rank:
    """One process's part in one job."""

    def __init__(self, folder: JobFolder, spec: Spec, rank: int) -> None:
        self.folder, self.spec, self.rank = folder, spec, rank
        self.pid = os.getpid()
        self._reported = False
        self._saving = False
        self._boundary: StepBoundaryInterrupt | None = None  # only while a task with a pull runs

    def set_up(self) -> torch.device:
        spec = self.spec
        self.install_signal_handlers()
        _mirror_launcher(spec)
        device = _select_device(spec)
        settings.apply(spec.settings)
        if not spec.alone:
            group.join(spec, device)
        pickler.serve_spawned_workers()
        return device

    def perform(self, device: torch.device) -> None:
        task, shipped = self._load(device)
        if self.rank:
            task.pull.parts = []
        with self._watched():
            try:
                with (
                    self._displaying(),
                    self._profiled(task.options),
                    self.reporting(),
                    self._stopping_between_steps(task),
                ):
                    value = task.run(self.rank)
                if task.pull.names:
                    self._pull(task, shipped)
            except BaseException as error:
                if task.pull.names and os.getpid() == self.pid and self.folder.was_stopped():
                    self._pull_after_stop(task, shipped, error, device)
                raise
        task.send_back(value, self.folder.result(self.rank), shipped)
        self._report(kind="returned")

    def _load(self, device: torch.device) -> tuple[Task, list[Any]]:
        loaded = pickler.unpack(self.folder.task, device, keep_names=True)
        settings.seed(self.spec.seed, self.rank, device)
        return loaded

    @contextmanager
    def _watched(self) -> Iterator[None]:
        watching = self.spec.world_size > 1
        own = watcher.Watcher(self.folder, self.rank, self._on_standstill) if watching else None
        try:
            yield
        finally:
            if own is not None and os.getpid() == self.pid:
                own.close()

    def _on_standstill(self) -> None:
        """The supervisor ends a rank that a stop finds waiting."""

    def _displaying(self) -> AbstractContextManager[None]:
        return displays.sent_through(self.folder, self.rank) if self.spec.displays else nullcontext()

    def _new_boundary(self, task: Task) -> StepBoundaryInterrupt | None:
        return StepBoundaryInterrupt() if task.pull.names and not self.rank else None

    @contextmanager
    def _stopping_between_steps(self, task: Task) -> Iterator[None]:
        self._boundary = boundary = self._new_boundary(task)
        try:
            yield
        finally:
            self._boundary = None
            if boundary is not None:
                boundary.cancel()

    def _why_weights_are_unsafe(self, error: BaseException, device: torch.device) -> str | None:
        if is_updating(traceback.walk_tb(error.__traceback__)):
            return "rank 0 ended inside optimizer.step, with only some of its parameters updated"
        if (
            device.type == "cuda"
            and (self.spec.backend or group.default_backend(self.spec, device)) != "gloo"
        ):
            # NCCL does not block the host, so updates may be queued behind a collective that never ended.
            torch.cuda.synchronize(device)
            peers = range(1, self.spec.world_size)
            if any(self.folder.has(f"{peer}.exit") and not self.folder.has_returned(peer) for peer in peers):
                return "another rank ended while rank 0's GPU may still have been waiting for it"
        return None

    def _pull(self, task: Task, shipped: list[Any]) -> None:
        """Every rank takes part, since each holds some of a sharded model."""
        namespace: Mapping[str, Any] = vars(sys.modules["__main__"])
        with ExitStack() as stack:
            try:
                namespace = stack.enter_context(task.pull.gathered(namespace, keep=not self.rank))
            except Exception as error:
                # It must not cost the variables that are not sharded.
                print(f"nbtrain: gathering the sharded variables raised {error!r}", file=sys.stderr)
            if not self.rank:
                self._save_pull(task, shipped, namespace)

    def _pull_after_stop(
        self, task: Task, shipped: list[Any], error: BaseException, device: torch.device
    ) -> None:
        # The other ranks are ending, so nothing can be gathered.
        if not self.rank:
            problem = self._why_weights_are_unsafe(error, device)
            self._save_pull(task, shipped, vars(sys.modules["__main__"]), problem)

    def _save_pull(
        self, task: Task, shipped: list[Any], namespace: Mapping[str, Any], problem: str | None = None
    ) -> None:
        # From here on an interrupt could only lose work.
        self._saving = True
        if problem is None:
            self.folder.touch(PULL_SAVING)
            partial = self.folder.pulled.with_suffix(".partial")
            try:
                task.pull.save(namespace, partial, shipped)
                partial.replace(self.folder.pulled)
            except Exception as error:
                problem = str(error) if isinstance(error, NbtrainError) else f"saving raised {error!r}"
                partial.unlink(missing_ok=True)
                (self.folder.path / PULL_SAVING).unlink(missing_ok=True)
        if problem is not None:
            with suppress(OSError):
                self.folder.write("pull.problem", {"reason": problem})

    def install_signal_handlers(self) -> None:
        signal.signal(signal.SIGINT, self._interrupt)
        stack_dumps.write_to(self.folder.stacks(self.rank))

    def _interrupt(self, _: int, frame: types.FrameType | None) -> None:
        # A rank that has reported is closing its profile, and should get to the end of that.
        if self._reported or self._saving:
            return
        if self._boundary is None or os.getpid() != self.pid or not self._prepare_to_stop():
            raise KeyboardInterrupt
        self._boundary.on_signal(frame)

    def _prepare_to_stop(self) -> bool:
        """Whether the step that an interrupt has come in is to be finished."""
        if finish := self.folder.was_stopped():
            self.folder.touch(PULL_PENDING)
        return finish

    @contextmanager
    def _profiled(self, options: dict[str, Any]) -> Iterator[None]:
        if self.spec.launch is None:
            yield
            return
        from nbtrain.session.profiling import profile

        with profile(**options, save=Launch(Path(self.spec.launch)), live=False, report=False):
            yield

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Report an exception at once: closing the profile waits for the device, which may be stuck."""
        try:
            yield
        except BaseException as error:
            if not self._reported and os.getpid() == self.pid:
                self._report(**describe_exception(error), unused=watcher.parameters_blamed(error))
                self.folder.request_stop("failure")
            raise

    def _report(self, **outcome: Any) -> None:
        self._reported = True
        try:
            self.folder.write(f"{self.rank}.outcome", {**outcome, "time": time.time()})
        except OSError as error:
            print(outcome.get("traceback", ""), f"nbtrain could not report: {error}", file=sys.stderr)

    def linger(self) -> None:
        deadline = time.monotonic() + _LINGER_S
        self.wait_for_peers("outcome", give_up=lambda: time.monotonic() > deadline)

    def wait_for_peers(self, suffix: str, give_up: Callable[[], bool]) -> bool:
        """Until every rank has written its file with this suffix. Call it once this rank has ended."""
        started, told = time.monotonic(), False
        for peer in range(self.spec.world_size):
            while not self.folder.has(f"{peer}.{suffix}"):
                waited_s = time.monotonic() - started
                if not told and waited_s > _SOONER_S:
                    watcher.report_end(self.folder, self.rank)
                    told = True
                if give_up():
                    return False
                time.sleep(min(0.0005 + waited_s / 20, 0.05))
        return True


def _mirror_launcher(spec: Spec) -> None:
    if spec.python != list(sys.version_info[:2]):
        wanted = ".".join(map(str, spec.python))
        raise NbtrainError(
            f"the job comes from Python {wanted}, but this rank runs {sys.executable}, which is "
            f"{sys.version.split()[0]}; use the same environment on every machine"
        )
    # Another machine may lack the notebook's folder.
    with suppress(OSError):
        os.chdir(spec.cwd)
    sys.path[:] = spec.path
    sys.argv = spec.argv
    sys.modules["__main__"] = types.ModuleType("__main__")
    # Unbuffered, so that no output is lost when a rank is killed.
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(fd, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
        for fd in (1, 2)
    )
    displays.install(figures=spec.displays)


def _select_device(spec: Spec) -> torch.device:
    if spec.device == "cpu":
        # Otherwise libraries, and `torch.cuda.is_available()` in the user's code, would pick a GPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # With --gpus-per-task, Slurm shows each task only its own.
    isolated = "SLURM_GPUS_PER_TASK" in os.environ and torch.cuda.device_count() < spec.nprocs
    nprocs, local_rank = (1, 0) if spec.alone or isolated else (spec.nprocs, int(os.environ["LOCAL_RANK"]))
    device = own_device(spec.device, nprocs, local_rank)
    os.environ[DEVICE_VARIABLE] = str(device)
    if device.type == "cuda":
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        torch.cuda.set_device(device)
    elif device.type == "cpu" and not spec.alone:
        # Accelerate forms a group of CPU ranks only when told to.
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    if not os.environ.get("OMP_NUM_THREADS"):
        threads = spec.settings["threads"] if spec.alone else max(1, usable_cores() // spec.nprocs)
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)
    return device


def finish_as_python_would(*, wait_for_threads: bool) -> None:
    """Let background saves end, exit handlers run, and files that were never closed reach the disk."""
    # Both are private to CPython; `multiprocessing` ends its own forked children with the same calls.
    steps: list[Callable[[], object] | None] = [
        getattr(threading, "_shutdown", None) if wait_for_threads else None,
        getattr(atexit, "_run_exitfuncs", None),
    ]
    for step in filter(None, steps):
        with suppress(Exception):
            step()
    buffered = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in [item for item in gc.get_objects() if type(item) in buffered]:
        with suppress(Exception):
            file.flush()
