"""A CUDA card as a device."""

from __future__ import annotations

import torch

from nbtrain.devices.base import MemoryWatch
from nbtrain.devices.cuda_allocator import watch_allocator
from nbtrain.devices.machine import host_name, usable_cores
from nbtrain.record.state import DeviceInfo


def card_in_use(index: int) -> bool:
    """Whether the process has a context on the card. Waiting on any other would create one."""
    if not torch.cuda.is_initialized():
        return False
    # torch has no public way to ask.
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None)
    return bool(has_context(index) if has_context else torch.cuda.memory_reserved(index))


def cards_in_use() -> list[int]:
    if not torch.cuda.is_initialized():
        return []
    return [index for index in range(torch.cuda.device_count()) if card_in_use(index)]


def cuda_started() -> bool:
    """Whether the process has used a card. Asking for a card's name does not count."""
    return torch.cuda.is_initialized() and any(map(card_in_use, range(torch.cuda.device_count())))


def capturing() -> bool:
    """Whether this thread is capturing a CUDA graph, during which nothing may be recorded or waited for."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class CudaTimeline:
    """Pooled timing events on one card. An event stays bound to the card that it was first recorded on."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._pool: list[torch.cuda.Event] = []
        # No event is ever destroyed. One left in a dead cycle could be collected by a forked DataLoader
        # worker, where any CUDA call fails.
        self._made: list[torch.cuda.Event] = []

    def mark(self) -> torch.cuda.Event | None:
        if torch.cuda.is_current_stream_capturing():
            return None
        try:
            event = self._pool.pop()
        except IndexError:
            event = torch.cuda.Event(enable_timing=True)
            self._made.append(event)
        event.record(torch.cuda.current_stream(self._index))
        return event

    def reached(self, mark: torch.cuda.Event) -> bool:
        return not torch.cuda.is_current_stream_capturing() and mark.query()

    def between(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        return float(start.elapsed_time(end))

    def release(self, mark: torch.cuda.Event) -> None:
        self._pool.append(mark)


class Cuda:
    """One card, timed by events and measured by torch's allocator."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.torch_device = torch.device("cuda", index)
        self._timeline = CudaTimeline(index)

    def synchronize(self) -> None:
        if card_in_use(self.index) and not capturing():
            torch.cuda.synchronize(self.index)

    def timeline(self) -> CudaTimeline | None:
        # Recording an event would create a context.
        return self._timeline if card_in_use(self.index) else None

    def watch_memory(self, *, exact: bool = False) -> MemoryWatch:
        return watch_allocator(self.index)

    def describe(self) -> DeviceInfo:
        """Before CUDA has started, only what is known without it."""
        info = DeviceInfo(id=str(self.torch_device), host=host_name(), cores=usable_cores())
        if torch.cuda.is_initialized():
            card = torch.cuda.get_device_properties(self.index)
            info["name"] = card.name
            info["capability"] = [card.major, card.minor]
            info["total_bytes"] = card.total_memory
            if uuid := getattr(card, "uuid", None):
                info["uuid"] = str(uuid)
        return info
