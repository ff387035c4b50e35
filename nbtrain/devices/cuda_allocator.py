"""Peaks from torch's CUDA allocator, taken so that the user's own readings stay as they would have been.

Every public reader and reset in `torch.cuda` and `torch.accelerator` looks up one of four functions of
`torch._C` when it is called. Wrapping those also reaches names that were imported earlier with ``from``.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nbtrain.devices.peaks import Sample, SharedCounter, Watch

Stats = dict[Any, Any]

_READ, _RESET = "_cuda_memoryStats", "_cuda_resetPeakMemoryStats"
_READERS = (_READ, "_accelerator_getDeviceStats")
_RESETS = (_RESET, "_accelerator_resetPeakStats")

_cards: dict[int, SharedCounter] = {}
_open: dict[int, _AllocatorCounter] = {}
# name: (torch's function, our wrapper)
_patched: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {}
_patch_lock = threading.RLock()


def watch_allocator(index: int) -> Watch:
    if index not in _cards:
        _cards.setdefault(index, SharedCounter(_AllocatorCounter(index)))
    return Watch(_cards[index])


class _AllocatorCounter:
    source = "CUDA allocator"

    def __init__(self, index: int) -> None:
        self.index = index
        # Every statistic's peak since the user's last reset, which our own resets would have erased.
        self.erased: dict[tuple[Any, ...], int] = {}
        self._retries = self._retries_seen = 0

    def open(self) -> None:
        self.erased = {}
        with _patch_lock:
            if not _open:
                _patch()
            _open[self.index] = self

    def take(self) -> Sample:
        if not torch.cuda.is_initialized():
            return 0, 0, 0, self._retries
        # Neither call touches a stream, so both are safe during graph capture.
        stats = _original(_READ, torch.cuda.memory_stats_as_nested_dict)(self.index)
        _original(_RESET, torch.cuda.reset_peak_memory_stats)(self.index)
        erased = self.erased
        for path, stat in _statistics(stats):
            if stat["peak"] > erased.get(path, 0):
                erased[path] = stat["peak"]
        # `reset_accumulated_memory_stats` sends torch's count back to 0.
        seen = stats.get("num_alloc_retries", 0)
        self._retries += seen - self._retries_seen if seen >= self._retries_seen else seen
        self._retries_seen = seen
        allocated = stats["allocated_bytes"]["all"]
        return allocated["peak"], allocated["current"], stats["reserved_bytes"]["all"]["peak"], self._retries

    def close(self) -> None:
        with _patch_lock:
            _open.pop(self.index, None)
            if not _open:
                _unpatch()


def _statistics(stats: Stats, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Stats]]:
    for key, value in stats.items():
        if type(value) is dict:
            if "peak" in value:
                yield (*path, key), value
            else:
                yield from _statistics(value, (*path, key))


def _original(name: str, public: Callable[[int], Any]) -> Callable[[int], Any]:
    """Where a torch lacks the private name, peaks are still right, but the user's readers are not kept."""
    return _patched[name][0] if name in _patched else public


def _keeping_peaks(read: Callable[..., Stats]) -> Callable[..., Stats]:
    def read_stats(index: int) -> Stats:
        counter = _open.get(index)
        if counter is None:
            return read(index)
        with _cards[index].lock:
            stats = read(index)
            for path, stat in _statistics(stats):
                stat["peak"] = max(stat["peak"], counter.erased.get(path, 0))
            return stats

    return read_stats


def _folding_in(reset: Callable[..., None]) -> Callable[..., None]:
    def reset_peaks(index: int) -> None:
        counter = _open.get(index)
        if counter is None:
            return reset(index)
        with _cards[index].lock:
            _cards[index].take()
            counter.erased = {}
            return reset(index)

    return reset_peaks


def _patch() -> None:
    if not (hasattr(torch._C, _READ) and hasattr(torch._C, _RESET)):
        return
    for name in (*_READERS, *_RESETS):
        if (function := getattr(torch._C, name, None)) is not None:
            wrapper = _keeping_peaks(function) if name in _READERS else _folding_in(function)
            _patched[name] = function, wrapper
            setattr(torch._C, name, wrapper)


def _unpatch() -> None:
    while _patched:
        name, (function, wrapper) = _patched.popitem()
        # If someone has wrapped our wrapper, theirs stays; ours passes calls through from now on.
        if getattr(torch._C, name, None) is wrapper:
            setattr(torch._C, name, function)
