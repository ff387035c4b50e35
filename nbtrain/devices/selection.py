"""Turns what the user calls a device into one, and waits for all that are in use."""

from __future__ import annotations

import functools

import torch

from nbtrain.devices.base import Device
from nbtrain.devices.cpu import Cpu
from nbtrain.devices.cuda import Cuda, gpu_in_use, gpus_in_use
from nbtrain.devices.mps import Mps, mps_available, mps_in_use
from nbtrain.errors import ArgumentError, ArgumentTypeError

_CPU = Cpu()
_MPS = Mps()
_CHOICES = 'pass "cpu", "cuda", "cuda:N" or "mps", or leave it out'


def resolve(device: str | int | torch.device | None) -> Device:
    """The device of that name; for None, the one in use. It never starts CUDA."""
    if device is None:
        if (index := _gpu_at_hand()) is not None:
            return _gpu(index)
        return _MPS if mps_in_use() else _CPU
    named = device if isinstance(device, torch.device) else _parse(device)
    if named.type == "cpu":
        return _CPU
    if named.type == "cuda":
        if named.index is not None:
            return _gpu(named.index)
        return _gpu(torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    if named.type == "mps":
        if not mps_available():
            raise ArgumentError('device="mps", but this machine or this torch has no MPS; pass device="cpu"')
        return _MPS
    raise ArgumentError(f'device="{named}" is not one that nbtrain can measure; {_CHOICES}')


def devices_in_use() -> list[Device]:
    """Every GPU that the process has used, and MPS if it holds memory. The CPU is not listed."""
    gpus: list[Device] = [_gpu(index) for index in gpus_in_use()]
    return [*gpus, _MPS] if mps_in_use() else gpus


def synchronize_all() -> None:
    """Wait for every device in use, without creating a context on any other."""
    for index in gpus_in_use():
        _gpu(index).synchronize()
    if mps_in_use():
        _MPS.synchronize()


def _parse(device: object) -> torch.device:
    if isinstance(device, bool) or not isinstance(device, (str, int)):
        raise ArgumentTypeError(f"device={device!r} is not the name of a device; {_CHOICES}")
    name = f"cuda:{device}" if isinstance(device, int) else device
    try:
        parsed = torch.device(name)
    except RuntimeError:
        parsed = None
    # torch keeps the index in 8 bits, so that "cuda:256" would silently mean "cuda:0".
    if parsed is None or str(parsed) != name:
        raise ArgumentError(f"device={device!r} is not the name of a device; {_CHOICES}")
    return parsed


def _gpu_at_hand() -> int | None:
    if not torch.cuda.is_initialized():
        return None
    current = torch.cuda.current_device()
    # `.to("cuda:1")` without `set_device` leaves GPU 0 current, though it is never used.
    return current if gpu_in_use(current) else next(iter(gpus_in_use()), None)


@functools.cache
def _gpu(index: int) -> Cuda:
    # Unlike `is_available()`, this asks NVML before CUDA has started, and so does not poison a later fork.
    count = torch.cuda.device_count()
    if count == 0:
        why = (
            "no CUDA GPU is visible"
            if torch.backends.cuda.is_built()
            else "this torch was built without CUDA"
        )
        raise ArgumentError(f'device="cuda:{index}", but {why}; pass device="cpu"')
    if not 0 <= index < count:
        visible = "only cuda:0 is visible" if count == 1 else f"only cuda:0 to cuda:{count - 1} are visible"
        raise ArgumentError(f'device="cuda:{index}", but {visible}; pass device="cuda:0" or device="cpu"')
    return Cuda(index)
