"""Runs one task in a process of its own. `sweep` and `tune` both measure this way."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from nbtrain.devices import cuda_started
from nbtrain.jobs import placement
from nbtrain.jobs.engines import Engine
from nbtrain.jobs.execution import Conclusion, Execution
from nbtrain.jobs.folder import Spec
from nbtrain.jobs.output.root_cause import Failure
from nbtrain.jobs.tasks import Task

POLL_S = 0.02
# A process that has answered gets this long for its threads and exit handlers.
MAX_EXIT_S = 2.0


def choose_device(device: str | int | torch.device | None) -> str:
    """The device that was asked for, else the current GPU, else MPS, else the CPU. It does not start CUDA."""
    name = placement.device_name(device)
    if name is None and cuda_started():
        name = f"cuda:{torch.cuda.current_device()}"
    elif name is None and torch.backends.mps.is_available():
        name = "mps"
    return str(placement.own_device(name, 1, 0))


def run_alone(
    task: Task,
    device: str,
    timeout: float | None,
    *,
    namespace: Mapping[str, Any] | None = None,
    while_waiting: Callable[[], object] = lambda: None,
    keep_folder: ExitStack | None = None,
) -> Conclusion:
    """The process has gone when this returns or raises. Its folder goes too, or with `keep_folder`."""
    execution = Execution(task, Spec(1, 1, device, alone=True, timeout=timeout), Engine(), namespace)
    with ExitStack() as stack:
        (keep_folder or stack).callback(execution.close)
        stack.callback(execution.stop)
        execution.start()
        answered_s = 0.0
        while not execution.is_over():
            time.sleep(POLL_S)
            while_waiting()
            answered_s += POLL_S * execution.folder.has("0.outcome")
            if answered_s > MAX_EXIT_S:
                execution.stop()
        return execution.conclude()


def status_of(failure: Failure) -> tuple[str, str]:
    """The `status` and `error` of a row whose process gave no answer."""
    status = "crashed" if failure.type in ("Crash", "Exit") else "failed"
    status = "timeout" if failure.timed_out else "out of memory" if failure.out_of_memory else status
    return status, failure.summary.removeprefix("raised ")
