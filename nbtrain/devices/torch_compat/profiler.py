"""The private calls beneath `torch.profiler`.

The public profiler waits for the device when it stops, builds a slow tree of Python objects, and cannot
record allocations alone.
"""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from nbtrain.devices.torch_compat import PrivateName

CONFIG = PrivateName("torch._C", "_profiler.ProfilerConfig")
EXTRA_CONFIG = PrivateName("torch._C", "_profiler._ExperimentalConfig")
STATES = PrivateName("torch._C", "_profiler.ProfilerState")
SCOPES = PrivateName("torch._C", "_profiler.RecordScope")
PREPARE = PrivateName("torch._C", "_autograd._prepare_profiler")
ENABLE = PrivateName("torch._C", "_autograd._enable_profiler")
DISABLE = PrivateName("torch._C", "_autograd._disable_profiler")
ENABLED_ON_THREAD = PrivateName("torch._C", "_autograd._profiler_enabled")
# The user's own profiler goes through these. The flag is set whichever thread it runs on.
USER_PREPARE = PrivateName("torch.autograd.profiler", "_prepare_profiler")
USER_ENABLE = PrivateName("torch.autograd.profiler", "_enable_profiler")
USER_ENABLED = PrivateName("torch.autograd.profiler", "_is_profiler_enabled")
# Not empty once a `torch.profiler.profile` has been entered. It saves a slow search.
USER_STEP_COUNTS = PrivateName("torch.autograd.profiler", "KinetoStepTracker._step_dict")

# Tells allocations from other events.
EVENT_TYPES = PrivateName("torch._C", "_profiler._EventType")
# A named event that is recorded like an operator, and so without the scope of `record_function` blocks.
FAST_EVENT = PrivateName("torch._C", "_profiler._RecordFunctionFast")
# Stops a forked process from recording. Disabling the profiler there would call CUDA.
ENABLE_CALLBACKS = PrivateName("torch._C", "_autograd._enable_record_function")
# `torch.utils.swap_tensors` ends here. It refuses tensors whose shapes the profiler has recorded.
SWAP_TENSORS = PrivateName("torch._C", "_swap_tensor_impl")

_ALWAYS_NEEDED = (CONFIG, EXTRA_CONFIG, STATES, SCOPES, PREPARE, ENABLE, DISABLE, ENABLED_ON_THREAD)


def require(*more: PrivateName) -> None:
    """Raise MissingTorchName now, because a profiler that has started must also be able to stop."""
    for name in (*_ALWAYS_NEEDED, USER_PREPARE, USER_ENABLE, USER_ENABLED, *more):
        name.locate()


def start(*scopes: str, kernels: bool = False, shapes: bool = False, memory: bool = False) -> None:
    """Record this thread. `scopes` are members of `RecordScope`."""
    config = CONFIG.get()(STATES.get().KINETO, shapes, memory, False, False, False, EXTRA_CONFIG.get()())
    activities = {ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if kernels else [])}
    with _no_kineto_lines():
        PREPARE.get()(config, activities)
        ENABLE.get()(config, activities, {getattr(SCOPES.get(), scope) for scope in scopes})


def stop() -> Any:
    """The result has `events()` and `experimental_event_tree()`."""
    with _no_kineto_lines():
        return DISABLE.get()()


def is_on_this_thread() -> bool:
    return bool(ENABLED_ON_THREAD.get()())


def is_warming_up() -> bool:
    """Such a profiler is prepared but not on. A recording now would use that up, and theirs would crash."""
    if not USER_STEP_COUNTS.get_or(True):
        return False
    profilers = (each for each in gc.get_objects() if issubclass(type(each), torch.profiler.profile))
    warming = torch.profiler.ProfilerAction.WARMUP
    return any(getattr(each, "current_action", None) is warming for each in profilers)


@contextlib.contextmanager
def _no_kineto_lines() -> Iterator[None]:
    """Kineto writes to file descriptor 2 at each start and stop, and reads its log level only once."""
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        saved = os.dup(2)
        try:
            os.dup2(nowhere.fileno(), 2)
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
