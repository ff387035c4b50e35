"""The CPU as a device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from nbtrain.devices.base import MemoryWatch
from nbtrain.devices.machine import host_name, processor_name, usable_cores, usable_memory
from nbtrain.devices.peaks import SharedCounter, Watch
from nbtrain.devices.rss import RssCounter, release_freed_memory
from nbtrain.devices.tensor_bytes import TensorBytesCounter
from nbtrain.record.state import DeviceInfo

_rss = SharedCounter(RssCounter())
_tensor_bytes = SharedCounter(TensorBytesCounter())


@contextlib.contextmanager
def scratch_memory() -> Iterator[None]:
    """For nbtrain's own bulky work: what the block allocates and frees is in no peak, and is given back."""
    with _rss.unseen():
        try:
            yield
        finally:
            release_freed_memory()


class Cpu:
    """Timed by the host's clock."""

    torch_device = torch.device("cpu")

    def synchronize(self) -> None:
        pass

    finish_phase = synchronize

    def timeline(self) -> None:
        return None

    def watch_memory(self, *, exact: bool = False) -> MemoryWatch:
        return Watch(_tensor_bytes if exact else _rss)

    def describe(self) -> DeviceInfo:
        return DeviceInfo(
            id="cpu",
            name=processor_name(),
            host=host_name(),
            total_bytes=usable_memory(),
            cores=usable_cores(),
        )
