"""Times a trial's steps, and stops the trial when it has enough steady ones."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from nbtrain.devices import clock, synchronize_all
from nbtrain.devices.torch_compat.training import compiled_graph_count
from nbtrain.tuning.measurements import CHECKED_STEPS, MIN_TIMED_STEPS, Request, Timing
from nbtrain.tuning.survey import LoaderKey
from nbtrain.tuning.trial.hooks import Hooks

MAX_STEPS = 20_000
# Beyond this many backward passes with no update, the code has no optimizer that can be seen.
MAX_PASSES_PER_STEP = 1024
# Beyond this many updates by other optimizers, the first one has finished its work.
MAX_OTHER_UPDATES = 32
# The host may be this many steps ahead of the GPU. Waiting for so old a step leaves the GPU busy.
MAX_STEPS_QUEUED = 4
SETTLING_STEPS = 2
# Steps that are too slow to settle are timed for this many times the seconds that were asked for.
MAX_STRETCH = 4


class Stopwatch:
    """A step ends when the first optimizer that was seen has updated.

    CUDA is asynchronous, so there a step's end is an event on the GPU's own timeline.
    """

    def __init__(self, hooks: Hooks, request: Request) -> None:
        self.after_checked_steps: list[Callable[[], None]] = [hooks.stop_finding_models]
        self.device: torch.device | None = None
        self._hooks, self._request = hooks, request
        self._optimizer: Optimizer | None = None
        self._began: float | None = None
        self._ends: list[float] = []  # by the host's clock
        self._events: list[torch.cuda.Event] = []
        self._passes = self._other_updates = 0
        self._warm = CHECKED_STEPS  # the first step after the checked ones and all compilation
        self._graphs = compiled_graph_count()
        self._loaders: dict[LoaderKey, DataLoader[Any]] = {}
        self._epoch_starts: dict[LoaderKey, list[int]] = {}  # the steps during which an epoch began
        self._fetched: set[LoaderKey] = set()
        self._fed: Counter[LoaderKey] = Counter()  # backward passes that followed a loader's batch
        self._batches: Counter[LoaderKey] = Counter()
        hooks.on_epoch.append(self._epoch)
        hooks.on_epoch_end.append(self._fetched.discard)
        hooks.on_batch.append(self._batch)
        hooks.on_model.append(lambda model: self._begin())
        hooks.after_backward.append(self._backward)
        hooks.after_update.append(self._update)

    @property
    def steps(self) -> int:
        return len(self._ends)

    @property
    def elapsed_s(self) -> float:
        """Since the first loader or model was used."""
        return 0.0 if self._began is None else clock.now() - self._began

    def training_loaders(self) -> list[LoaderKey]:
        """Those whose batches are backpropagated. A look at one batch before training does not count."""
        enough = min(max(self._fed.values(), default=0), 2)
        return [key for key, count in self._fed.most_common() if count >= enough] or list(self._fetched)

    def _begin(self) -> None:
        if self._began is None:
            self._began = clock.now()

    def _epoch(self, loader: DataLoader[Any], key: LoaderKey) -> None:
        self._begin()
        self._loaders[key] = loader
        if torch.is_grad_enabled() and not self._fed:
            self._fetched.add(key)  # its first batch may be too large to make
        starts = self._epoch_starts.setdefault(key, [])
        if self.steps not in starts[-1:]:
            starts.append(self.steps)

    def _batch(self, key: LoaderKey, batch: Any) -> Any:
        self._batches[key] += 1
        if torch.is_grad_enabled():
            self._fetched.add(key)
        return batch

    def _backward(self) -> None:
        self._fed.update(self._fetched)
        self._fetched.clear()
        self._passes += 1
        if self._passes > MAX_PASSES_PER_STEP:
            self._hooks.stop()

    def _update(self, optimizer: Optimizer) -> None:
        self._passes = 0
        if self._optimizer is None:
            self._begin()
            self._optimizer = optimizer
            self.device = next(p.device for group in optimizer.param_groups for p in group["params"])
            synchronize_all()
        if optimizer is not self._optimizer:
            self._other_updates += 1
            if self._other_updates > MAX_OTHER_UPDATES:
                self._hooks.stop()
            return
        if self.steps < CHECKED_STEPS and was_skipped(optimizer):
            return
        self._other_updates = 0
        self._mark()
        if (graphs := compiled_graph_count()) != self._graphs:
            self._graphs, self._warm = graphs, max(self._warm, self.steps)
        if self.steps == CHECKED_STEPS:
            for callback in self.after_checked_steps:
                callback()
        if self._has_enough():
            self._hooks.stop()

    def _mark(self) -> None:
        assert self.device is not None
        if self.device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self.device))
            self._events.append(event)
            if len(self._events) > MAX_STEPS_QUEUED:
                self._events[-1 - MAX_STEPS_QUEUED].synchronize()
        elif self.device.type != "cpu":
            synchronize_all()
        self._ends.append(clock.now())

    def _seconds_since(self, step: int) -> float:
        return self._ends[-1] - self._ends[step - 1]

    def _has_enough(self) -> bool:
        request, steps = self._request, self.steps
        if not request.seconds:
            return steps >= CHECKED_STEPS
        if steps < self._warm + MIN_TIMED_STEPS:
            return False
        if steps >= MAX_STEPS:
            return True
        if self._seconds_since(self._warm) > max(
            request.seconds, request.max_step_ms / 1000 * (steps - self._warm)
        ):
            return True
        if self._wants_whole_epochs():
            epochs = self._whole_epochs()
            if epochs is not None and epochs.stop == steps:
                return self._seconds_since(epochs.start) >= request.seconds
            return self._seconds_since(self._warm) > MAX_STRETCH * (request.max_epoch_s + request.seconds)
        window = self._steady_steps()
        if window.stop < steps - self._workers():
            return True
        settled = window.start >= self._warm + self._settling_steps() and len(window) >= 2 * self._workers()
        if settled:
            return self._seconds_since(window.start) >= request.seconds
        return self._seconds_since(self._warm) >= MAX_STRETCH * request.seconds

    def _main_loader(self) -> LoaderKey | None:
        return max(self._fed, key=self._fed.__getitem__, default=None)

    def _starts(self) -> list[int]:
        key = self._main_loader()
        return [] if key is None else self._epoch_starts[key]

    def _workers(self) -> int:
        key = self._main_loader()
        return 1 if key is None else max(self._loaders[key].num_workers, 1)

    def _settling_steps(self) -> int:
        """Workers fill their queue during warm-up, and those batches would look free."""
        key = self._main_loader()
        loader = None if key is None else self._loaders[key]
        return SETTLING_STEPS + (0 if loader is None else loader.num_workers * (loader.prefetch_factor or 0))

    def _wants_whole_epochs(self) -> bool:
        """Short epochs are timed whole, so that restarting workers and validating get their true share."""
        key, request = self._main_loader(), self._request
        if key is None or not request.max_epoch_s:
            return False
        if request.survey is not None or len(self._starts()) > 1:
            return True
        if key.samples is None or key.batch_size is None:
            return self.elapsed_s <= request.max_epoch_s
        step_s = self._seconds_since(self._warm) / (self.steps - self._warm)
        return step_s * self.steps / self._batches[key] * key.samples / key.batch_size <= request.max_epoch_s

    def _whole_epochs(self) -> range | None:
        """From the end of one epoch's first step to the end of a later one's."""
        starts = self._starts()
        first, last = bisect.bisect_left(starts, self._warm - 1), bisect.bisect_left(starts, self.steps) - 1
        return range(starts[first] + 1, starts[last] + 1) if last > first else None

    def _steady_steps(self) -> range:
        """The steps after warm-up, up to the end of their epoch."""
        starts = self._starts()
        later = bisect.bisect_left(starts, self._warm + MIN_TIMED_STEPS)
        stop = min(starts[later], self.steps) if later < len(starts) else self.steps
        # At least half of a short run is timed, settled or not.
        start = min(self._warm + self._settling_steps(), (self._warm + stop) // 2, stop - MIN_TIMED_STEPS)
        # Workers deliver their batches together.
        return range(
            start, stop - ((stop - start) % self._workers() if stop - start > self._workers() else 0)
        )

    def timing(self) -> Timing | None:
        """None if too few steps ran."""
        if self.steps < self._warm + MIN_TIMED_STEPS or self._began is None:
            return None
        epochs = self._whole_epochs() if self._request.max_epoch_s else None
        window = epochs or self._steady_steps()
        if self._events:
            self._events[-1].synchronize()
            later_ms = [a.elapsed_time(b) for a, b in itertools.pairwise(self._events)]
        else:
            later_ms = [1000 * (b - a) for a, b in itertools.pairwise(self._ends)]
        steps_ms = [1000 * (self._ends[0] - self._began), *later_ms]
        timed = steps_ms[window.start : window.stop]
        startup_ms = sum(steps_ms[: window.start]) - window.start * sum(timed) / len(timed)
        return Timing(timed, max(startup_ms, 0.0), whole_epochs=epochs is not None)


def was_skipped(optimizer: Optimizer) -> bool:
    """Whether a GradScaler made a fused optimizer skip this step. An unfused one is not called at all."""
    return bool(getattr(optimizer, "found_inf", False))
