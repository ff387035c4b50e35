"""Exact bytes of CPU tensors, from the allocation events of torch's profiler.

torch has no public way to record allocations alone, so its private calls are all in this file. The profiler
hands over its events only when it stops, so each lap stops and restarts it.
"""

from __future__ import annotations

import contextlib
import ctypes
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
        self._undo = contextlib.ExitStack()

    def open(self) -> None:
        if _autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled:
            raise ArgumentError(
                'memory="exact" needs torch\'s profiler, which is already running and cannot be shared; '
                "stop it first, or pass memory=True"
            )
        self._blocks, self._level = {}, 0
        _start()
        self._owner = _here()
        self._undo.enter_context(_no_allocator_warnings())

    def take(self) -> Sample:
        peak = level = self._level
        # The profiler belongs to one thread. Any other gets the level at the owner's last lap.
        if self._owner != _here():
            return peak, level, None, None
        if torch.autograd.profiler._is_profiler_enabled or not _autograd._profiler_enabled():
            self._owner = None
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
        # Leaving out the operators' scope is what keeps this cheap.
        _autograd._enable_profiler(config, activities, {api.RecordScope.USER_SCOPE})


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
