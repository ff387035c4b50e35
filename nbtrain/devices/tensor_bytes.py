"""Exact bytes of CPU tensors, from the allocation events of torch's profiler.

torch has no public way to record allocations alone, so its private calls are all in this file. The profiler
hands over its events only when it stops, so each lap stops and restarts it.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from nbtrain.devices.peaks import Sample
from nbtrain.errors import ArgumentError

_autograd: Any = torch._C._autograd
_ERRORS_ONLY = 2


class TensorBytesCounter:
    """Counts the tensors that the opening thread allocates from then on; older ones are not included."""

    source = "tensor bytes"

    def __init__(self) -> None:
        self._blocks: dict[int, int] = {}
        self._level = 0
        self._owner: tuple[int, int] | None = None
        self._displaced = False
        self._undo = contextlib.ExitStack()

    def open(self) -> None:
        running = _autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled
        if running or profiler_is_warming_up():
            raise ArgumentError(
                'memory="exact" needs torch\'s profiler, which is already running and cannot be shared; '
                "stop it first, or pass memory=True"
            )
        self._blocks, self._level = {}, 0
        _start()
        self._owner = _here()
        self._displaced = False
        self._undo.enter_context(_no_allocator_warnings())
        self._give_way()

    def _give_way(self) -> None:
        """Stop before the user's profiler is prepared. A lap after that would make theirs crash."""
        owner: Any = torch.autograd.profiler
        prepare = owner._prepare_profiler

        def prepare_theirs(*args: Any, **kwargs: Any) -> Any:
            if self._owner == _here():
                _stop()
                self._owner, self._displaced = None, True
            return prepare(*args, **kwargs)

        def undo() -> None:
            if owner._prepare_profiler is prepare_theirs:
                owner._prepare_profiler = prepare

        owner._prepare_profiler = prepare_theirs
        self._undo.callback(undo)

    def take(self) -> Sample:
        peak = level = self._level
        # The profiler belongs to one thread. Any other gets the level at the owner's last lap.
        if self._owner != _here() and not self._displaced:
            return peak, level, None, None
        if self._displaced or not _autograd._profiler_enabled():
            self._owner, self._displaced = None, False
            raise ArgumentError(
                'torch\'s profiler was started while memory="exact" was using it, and it cannot be shared; '
                "pass memory=True"
            )
        events = _stop()
        _start()
        for _, address, size in sorted(_allocations(events), key=lambda event: event[0]):
            level -= self._blocks.pop(address, 0)
            if size > 0:
                self._blocks[address] = size
                level += size
                peak = max(peak, level)
        self._level = level
        return peak, level, None, None

    def close(self) -> None:
        with self._undo:
            if self._owner == _here() and _autograd._profiler_enabled():
                _stop()
            self._owner = None
            self._blocks = {}


def profiler_is_warming_up() -> bool:
    """Such a profiler is prepared but not on. A recording now would use that up, and theirs would crash."""
    # The search is slow, and is needed only once a `torch.profiler.profile` has entered itself here.
    if not getattr(torch.autograd.profiler.KinetoStepTracker, "_step_dict", True):
        return False
    profilers = (each for each in gc.get_objects() if issubclass(type(each), torch.profiler.profile))
    warming = torch.profiler.ProfilerAction.WARMUP
    return any(getattr(each, "current_action", None) is warming for each in profilers)


def _here() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def _start() -> None:
    api = torch._C._profiler
    config = api.ProfilerConfig(
        api.ProfilerState.KINETO, False, True, False, False, False, api._ExperimentalConfig()
    )
    activities = {api.ProfilerActivity.CPU}
    with no_kineto_lines():
        _autograd._prepare_profiler(config, activities)
        # A scope that nothing uses. Operators would be costly, and a `record_function` block that stays
        # open across a lap would write to memory that has been freed.
        _autograd._enable_profiler(config, activities, {api.RecordScope.LITE_INTERPRETER})


def _stop() -> list[Any]:
    with no_kineto_lines():
        return list(_autograd._disable_profiler().experimental_event_tree())


def _allocations(events: list[Any]) -> Iterator[tuple[int, int, int]]:
    for event in events:
        if event.tag == torch._C._profiler._EventType.Allocation:
            fields = event.extra_fields
            if fields.device.type == "cpu":
                yield event.start_time_ns, fields.ptr, fields.alloc_size
        else:
            yield from _allocations(event.children)


@contextlib.contextmanager
def no_kineto_lines() -> Iterator[None]:
    """Kineto writes to file descriptor 2 at each start and stop, and reads its log level only once."""
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        saved = os.dup(2)
        try:
            os.dup2(nowhere.fileno(), 2)
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


@contextlib.contextmanager
def _no_allocator_warnings() -> Iterator[None]:
    """The allocator warns when a block older than the profile is freed. Python cannot set its log level."""
    try:
        library = next((Path(torch.__file__).parent / "lib").glob("*c10.[sd][oyl]*"))
        level = ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_log_level")
    except (StopIteration, OSError, ValueError):
        level = ctypes.c_int()
    before = level.value
    level.value = max(before, _ERRORS_ONLY)
    try:
        yield
    finally:
        level.value = before
