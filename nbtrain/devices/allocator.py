"""Peaks from torch's CUDA or MPS allocator, taken so that the user's own readings stay as they were.

Every public reader and reset in `torch.cuda` and `torch.accelerator` looks up one of four functions of
`torch._C` when it is called. Wrapping those also reaches names that were imported earlier with ``from``.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nbtrain.devices.graph_pools import GraphPools
from nbtrain.devices.peaks import Sample, SharedCounter, Watch
from nbtrain.devices.torch_compat import ALLOCATOR_READERS, ALLOCATOR_RESETS, MissingTorchName, PrivateName

Stats = dict[Any, Any]

# The statistics that torch keeps for small blocks, large blocks and all.
_BY_SIZE = (
    *("allocation", "segment", "active", "inactive_split"),
    *("allocated_bytes", "reserved_bytes", "active_bytes", "inactive_split_bytes", "requested_bytes"),
)

_counters: dict[tuple[str, int], SharedCounter] = {}
_open: dict[int, _AllocatorCounter] = {}
# name: (torch's function, our wrapper)
_patched: dict[PrivateName, tuple[Callable[..., Any], Callable[..., Any]]] = {}
_patch_lock = threading.RLock()


def watch_allocator(index: int, kind: str = "cuda") -> Watch:
    """It raises RuntimeError for an allocator that keeps no statistics."""
    if (kind, index) not in _counters:
        _counters.setdefault((kind, index), _AllocatorCounter(kind, index).shared)
    return Watch(_counters[kind, index])


class _AllocatorCounter:
    def __init__(self, kind: str, index: int) -> None:
        self.kind, self.index = kind, index
        self.source = f"{kind.upper()} allocator"
        self.shared = SharedCounter(self)
        self._pools = GraphPools(index)
        self._last_peaks: list[int] = []
        # Every statistic's peak since the user's last reset, which our own resets would have erased.
        self.erased: dict[tuple[Any, ...], int] = {}
        self._retries = self._retries_seen = 0

    def forget_peaks(self) -> None:
        self.erased, self._last_peaks = {}, []

    def open(self) -> None:
        self.forget_peaks()
        with _patch_lock:
            if not _open:
                _patch()
            _open[self.index] = self
            self._pools.open()

    def take(self) -> Sample:
        if self.kind == "cuda" and not torch.cuda.is_initialized():
            return 0, 0, 0, self._retries
        # Neither call touches a stream, so both are safe during graph capture.
        stats = _original(ALLOCATOR_READERS[self.kind])(self.index)
        _original(ALLOCATOR_RESETS[self.kind])(self.index)
        # Steady steps repeat their peaks, and this is several times faster than the walk below.
        peaks = [stat["peak"] for name in _BY_SIZE if name in stats for stat in stats[name].values()]
        if peaks != self._last_peaks:
            self._last_peaks, erased = peaks, self.erased
            for path, stat in _statistics(stats):
                if stat["peak"] > erased.get(path, 0):
                    erased[path] = stat["peak"]
        # `reset_accumulated_memory_stats` sends torch's count back to 0.
        seen = stats.get("num_alloc_retries", 0)
        self._retries += seen - self._retries_seen if seen >= self._retries_seen else seen
        self._retries_seen = seen
        level, reserved = stats["allocated_bytes"]["all"]["current"], stats["reserved_bytes"]["all"]["peak"]
        return self._pools.peak(stats), level, reserved, self._retries

    def close(self) -> None:
        with _patch_lock:
            self._pools.close()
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


def _original(name: PrivateName) -> Callable[[int], Any]:
    try:
        return _patched[name][0] if name in _patched else name.get()
    except MissingTorchName as error:
        raise RuntimeError(str(error)) from None


def _keeping_peaks(read: Callable[..., Stats]) -> Callable[..., Stats]:
    def read_stats(index: int) -> Stats:
        counter = _open.get(index)
        if counter is None:
            return read(index)
        with counter.shared.lock:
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
        with counter.shared.lock:
            counter.shared.take()
            counter.forget_peaks()
            return reset(index)

    return reset_peaks


def _patch() -> None:
    for name in (*ALLOCATOR_READERS.values(), *ALLOCATOR_RESETS.values()):
        if (function := name.get_or(None)) is not None:
            wrapper = (
                _keeping_peaks(function) if name in ALLOCATOR_READERS.values() else _folding_in(function)
            )
            _patched[name] = function, wrapper
            setattr(*name.locate(), wrapper)


def _unpatch() -> None:
    while _patched:
        name, (function, wrapper) = _patched.popitem()
        # If someone has wrapped our wrapper, theirs stays; ours passes calls through from now on.
        if name.get_or(None) is wrapper:
            setattr(*name.locate(), function)
