"""Brings small tensors to the host without waiting for their device."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from nbtrain.devices import clock
from nbtrain.devices.base import Reader
from nbtrain.devices.cuda import capturing

RING_BYTES = 1 << 20
_ALIGNMENT = 16
_HELD_SECONDS = 1.0
_HELD_TENSORS = 4096


class _Later:
    __slots__ = ("values",)

    def __init__(self, values: list[float] | None = None) -> None:
        self.values = values


def _floats(tensor: torch.Tensor) -> list[float]:
    values: list[float] = tensor.tolist()
    return values if tensor.is_floating_point() else [float(value) for value in values]


@dataclass
class _Batch:
    """Copies that are waited for together: an event on each stream that carried one."""

    copies: list[tuple[_Later, torch.Tensor]] = field(default_factory=list)
    streams: dict[tuple[int, int], torch.cuda.Stream] = field(default_factory=dict)
    events: list[torch.cuda.Event] = field(default_factory=list)
    size: int = 0


class _PinnedRing:
    """Copies CUDA tensors into one pinned buffer, in their stream's own order.

    The copy is queued ahead of any later change to the tensor, so it needs no clone, and adds nothing to the
    card's peak. The buffer is pinned once, because pinning can stall the card.
    """

    def __init__(self) -> None:
        # Made under inference mode, it could not be written outside it.
        with torch.inference_mode(False):
            self._buffer = torch.empty(RING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._head = self._used = 0
        self._filling = _Batch()
        self._sent: deque[_Batch] = deque()

    def read(self, tensor: torch.Tensor) -> _Later:
        size = tensor.numel() * tensor.element_size()
        start = self._claim(size)
        if start is None:
            self.poll()
            if (start := self._claim(size)) is None:
                return _Later([])
        slot = self._buffer[start : start + size].view(tensor.dtype)
        slot.copy_(tensor, non_blocking=True)
        stream = torch.cuda.current_stream(tensor.device.index)
        later = _Later()
        self._filling.streams[stream.device_index, stream.stream_id] = stream
        self._filling.copies.append((later, slot))
        return later

    def poll(self, *, wait: bool = False) -> None:
        if self._filling.copies:
            batch, self._filling = self._filling, _Batch()
            for stream in batch.streams.values():
                event = torch.cuda.Event()
                event.record(stream)
                batch.events.append(event)
            self._sent.append(batch)
        while self._sent:
            batch = self._sent[0]
            for event in batch.events:
                if not event.query():
                    if not wait:
                        return
                    event.synchronize()
            self._sent.popleft()
            for later, slot in batch.copies:
                later.values = _floats(slot)
            self._used -= batch.size

    def _claim(self, size: int) -> int | None:
        size += -size % _ALIGNMENT
        if not self._used:
            self._head = 0
        skipped = RING_BYTES - self._head if self._head + size > RING_BYTES else 0
        if self._used + skipped + size > RING_BYTES:
            return None
        start = (self._head + skipped) % RING_BYTES
        self._head = (start + size) % RING_BYTES
        self._used += skipped + size
        self._filling.size += skipped + size
        return start


class _Reader:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._ring: _PinnedRing | None = None
        # MPS has no safe way to ask whether a copy is done, so its tensors are fetched about once a second.
        self._held: list[tuple[_Later, torch.Tensor]] = []
        self._held_since = 0.0

    def read(self, tensor: torch.Tensor) -> _Later:
        if type(tensor) is not torch.Tensor:
            tensor = _local(tensor)
        if tensor.is_cpu:
            if tensor.dim() == 0:
                return _Later([float(tensor.item())])
            return _Later(_floats(tensor.reshape(-1)))
        # A tensor made during capture has no values yet, and a copy would become part of the graph.
        if tensor.is_meta or not tensor.numel() or capturing():
            return _Later([])
        flat = tensor.detach().reshape(-1)
        with self._lock:
            if tensor.is_cuda:
                self._ring = self._ring or _PinnedRing()
                return self._ring.read(flat)
            if not self._held:
                self._held_since = clock.now()
            later = _Later()
            self._held.append((later, flat.clone()))
            if len(self._held) >= _HELD_TENSORS:
                self._fetch_held()
            return later

    def poll(self) -> None:
        if self._ring is None and not self._held:
            return
        with self._lock:
            if self._ring is not None and not capturing():
                self._ring.poll()
            if self._held and clock.now() - self._held_since >= _HELD_SECONDS:
                self._fetch_held()

    def drain(self) -> None:
        with self._lock:
            if self._ring is not None and not capturing():
                # Dropped even after a CUDA error: a forked worker must not be the one to free pinned memory.
                ring, self._ring = self._ring, None
                ring.poll(wait=True)
            self._fetch_held()

    def _fetch_held(self) -> None:
        held, self._held = self._held, []
        groups: dict[Any, list[tuple[_Later, torch.Tensor]]] = {}
        for later, tensor in held:
            groups.setdefault((tensor.device, tensor.dtype), []).append((later, tensor))
        for group in groups.values():
            values = _floats(torch.cat([tensor for _, tensor in group]).cpu())
            at = 0
            for later, tensor in group:
                later.values = values[at : at + len(tensor)]
                at += len(tensor)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's part on this rank. Gathering it would hang unless every rank did the same."""
    to_local = getattr(tensor, "to_local", None)
    return tensor if to_local is None else to_local()


def new_reader() -> Reader:
    return _Reader()
