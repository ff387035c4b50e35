"""Brings small tensors to the host without waiting for their device."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from nbtrain.devices import clock
from nbtrain.devices.base import Reader
from nbtrain.devices.cuda import CurrentStreams, capturing

RING_BYTES = 1 << 20
_ALIGNMENT = 16
_HELD_SECONDS = 1.0
_HELD_TENSORS = 4096
_MAX_UNSENT = 64


class _Pending:
    __slots__ = ("values",)

    def __init__(self, values: list[float] | None = None) -> None:
        self.values = values


def _floats(tensor: torch.Tensor) -> list[float]:
    values: list[float] = tensor.tolist()
    return values if tensor.is_floating_point() else [float(value) for value in values]


def _hand_out(values: list[float], parts: list[tuple[_Pending, int]]) -> None:
    at = 0
    for pending, length in parts:
        pending.values = values[at : at + length]
        at += length


@dataclass
class _Batch:
    """Copies that are waited for together: an event on each stream that carried one."""

    # A slot of the ring, and the values that lie in it, each with its length.
    copies: list[tuple[torch.Tensor, list[tuple[_Pending, int]]]] = field(default_factory=list)
    streams: dict[tuple[int, int], torch.cuda.Stream] = field(default_factory=dict)
    events: list[torch.cuda.Event] = field(default_factory=list)
    size: int = 0


class _PinnedRing:
    """Copies CUDA tensors into one pinned buffer, in their stream's own order.

    The copy is queued ahead of any later change to the tensor, so it needs no clone, and adds nothing to the
    GPU's peak. The buffer is pinned once, because pinning can stall the GPU.
    """

    def __init__(self) -> None:
        # Made under inference mode, it could not be written outside it.
        with torch.inference_mode(False):
            self._buffer = torch.empty(RING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._streams = CurrentStreams()
        self._head = self._used = 0
        self._filling = _Batch()
        self._sent: deque[_Batch] = deque()
        self._unsent: list[tuple[_Pending, torch.Tensor]] = []
        self._unsent_stream: Any = None

    def read(self, tensor: torch.Tensor) -> _Pending:
        pending = _Pending()
        self._copy(tensor, [(pending, len(tensor))], self._streams.of(tensor.get_device()))
        return pending

    def hold(self, tensor: torch.Tensor) -> _Pending:
        stream, unsent = self._streams.of(tensor.get_device()), self._unsent
        if unsent and (stream != self._unsent_stream or len(unsent) >= _MAX_UNSENT):
            self.send()
        pending, self._unsent_stream = _Pending(), stream
        self._unsent.append((pending, tensor))
        return pending

    @property
    def holds(self) -> bool:
        return bool(self._unsent)

    def send(self) -> None:
        unsent, self._unsent, stream = self._unsent, [], self._unsent_stream
        if unsent:
            # On the stream that made them, or the copy might overtake their kernels.
            moved = stream != self._streams.of(stream.device_index)
            with torch.cuda.stream(stream) if moved else contextlib.nullcontext():
                joined = unsent[0][1] if len(unsent) == 1 else torch.cat([tensor for _, tensor in unsent])
                self._copy(joined, [(pending, len(tensor)) for pending, tensor in unsent], stream)

    def _copy(self, tensor: torch.Tensor, parts: list[tuple[_Pending, int]], stream: Any) -> None:
        size = tensor.numel() * tensor.element_size()
        start = self._claim(size)
        if start is None:
            self.poll()
            start = self._claim(size)
        if start is None:
            for pending, _ in parts:
                pending.values = []
            return
        slot = self._buffer[start : start + size].view(tensor.dtype)
        slot.copy_(tensor, non_blocking=True)
        self._filling.streams[stream.device_index, stream.stream_id] = stream
        self._filling.copies.append((slot, parts))

    def poll(self, *, wait: bool = False, mark: Any = None) -> None:
        if self._filling.copies:
            batch, self._filling = self._filling, _Batch()
            for stream in batch.streams.values():
                # A mark is recorded again only after it was reached, so it never says "done" too early.
                if mark is not None and stream == self._streams.of(mark.device.index):
                    event = mark
                else:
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
            for slot, parts in batch.copies:
                _hand_out(_floats(slot), parts)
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
        self._held: list[tuple[_Pending, torch.Tensor]] = []
        self._held_since = 0.0

    def hold(self, tensor: torch.Tensor) -> _Pending:
        return self.read(tensor, hold=True)

    def send(self) -> None:
        if self._ring is not None and not capturing():
            with self._lock:
                self._ring.send()

    def read(self, tensor: torch.Tensor, hold: bool = False) -> _Pending:
        if type(tensor) is not torch.Tensor:
            tensor = _local(tensor)
        if tensor.is_cpu:
            if tensor.dim() == 0:
                return _Pending([float(tensor.item())])
            return _Pending(_floats(tensor.reshape(-1)))
        # A tensor made during capture has no values yet, and a copy would become part of the graph.
        if tensor.is_meta or not tensor.numel() or capturing():
            return _Pending([])
        flat = tensor.detach().reshape(-1)
        with self._lock:
            if tensor.is_cuda:
                self._ring = self._ring or _PinnedRing()
                return self._ring.hold(flat) if hold else self._ring.read(flat)
            if not self._held:
                self._held_since = clock.now()
            pending = _Pending()
            self._held.append((pending, flat.clone()))
            if len(self._held) >= _HELD_TENSORS:
                self._fetch_held()
            return pending

    def poll(self, mark: Any = None) -> None:
        if self._ring is None and not self._held:
            return
        with self._lock:
            if self._ring is not None and not capturing():
                if self._ring.holds:
                    self._ring.send()
                    mark = None  # it is older than that copy
                self._ring.poll(mark=mark)
            if self._held and clock.now() - self._held_since >= _HELD_SECONDS:
                self._fetch_held()

    def drain(self) -> None:
        with self._lock:
            if self._ring is not None and not capturing():
                # Dropped even after a CUDA error: a forked worker must not be the one to free pinned memory.
                ring, self._ring = self._ring, None
                ring.send()
                ring.poll(wait=True)
            self._fetch_held()

    def _fetch_held(self) -> None:
        held, self._held = self._held, []
        groups: dict[Any, list[tuple[_Pending, torch.Tensor]]] = {}
        for pending, tensor in held:
            groups.setdefault((tensor.device, tensor.dtype), []).append((pending, tensor))
        for group in groups.values():
            values = _floats(torch.cat([tensor for _, tensor in group]).cpu())
            _hand_out(values, [(pending, len(tensor)) for pending, tensor in group])


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's part on this rank. Gathering it would hang unless every rank did the same."""
    to_local = getattr(tensor, "to_local", None)
    return tensor if to_local is None else to_local()


def new_reader() -> Reader:
    return _Reader()
