"""How much memory the process and its devices are using now."""

from __future__ import annotations

from dataclasses import dataclass

import psutil
import torch

from nbtrain.devices.cuda import capturing, gpus_in_use
from nbtrain.devices.machine import usable_memory
from nbtrain.devices.mps import mps_in_use
from nbtrain.units import format_bytes


@dataclass(frozen=True)
class DeviceMemory:
    """One GPU's memory."""

    device: str
    allocated_bytes: int  # in this process's tensors
    reserved_bytes: int  # those, and what torch keeps cached for reuse
    free_bytes: int | None  # used by no process
    total_bytes: int

    def __str__(self) -> str:
        cached = format_bytes(self.reserved_bytes - self.allocated_bytes)
        free = "" if self.free_bytes is None else f", {format_bytes(self.free_bytes)} free"
        used = f"{format_bytes(self.allocated_bytes)} in tensors, {cached} cached"
        return f"{self.device}: {used}{free} of {format_bytes(self.total_bytes)}"


@dataclass(frozen=True, repr=False)
class MemoryStatus:
    """The host's memory, and that of each GPU that this process has used."""

    rss_bytes: int  # this process's resident memory
    available_bytes: int  # what it could still get
    total_bytes: int  # the machine's, or its container's limit
    devices: dict[str, DeviceMemory]

    def __repr__(self) -> str:
        host = (
            f"cpu: {format_bytes(self.rss_bytes)} in this process (RSS), "
            f"{format_bytes(self.available_bytes)} available of {format_bytes(self.total_bytes)}"
        )
        return "\n".join([*map(str, self.devices.values()), host])


def memory_status() -> MemoryStatus:
    """Device and process memory now. It neither starts CUDA nor waits for a device.

    >>> status = nbtrain.memory_status()
    >>> status.rss_bytes, status.devices["cuda:0"].free_bytes
    """
    devices = [_gpu_memory(index) for index in gpus_in_use()]
    if mps_in_use():
        allocated, reserved = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
        devices.append(DeviceMemory("mps", allocated, reserved, None, torch.mps.recommended_max_memory()))
    rss, total = psutil.Process().memory_info().rss, usable_memory()
    available = min(psutil.virtual_memory().available, max(total - rss, 0))
    return MemoryStatus(rss, available, total, {memory.device: memory for memory in devices})


def _gpu_memory(index: int) -> DeviceMemory:
    stats = torch.cuda.memory_stats_as_nested_dict(index)
    return DeviceMemory(
        device=f"cuda:{index}",
        allocated_bytes=stats["allocated_bytes"]["all"]["current"],
        reserved_bytes=stats["reserved_bytes"]["all"]["current"],
        free_bytes=None if capturing() else torch.cuda.mem_get_info(index)[0],
        total_bytes=torch.cuda.get_device_properties(index).total_memory,
    )
