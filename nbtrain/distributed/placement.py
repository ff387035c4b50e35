"""The device that belongs to this rank."""

from __future__ import annotations

import os

import torch

from nbtrain import devices
from nbtrain.distributed.ranks import local_rank
from nbtrain.errors import ArgumentError
from nbtrain.units import format_count

# A launcher that has chosen this rank's device, as `spawn(device=...)` does, names it here.
DEVICE_VARIABLE = "NBTRAIN_DEVICE"


def device(index: int | None = None) -> torch.device:
    """This rank's device: the GPU of its local rank, or GPU `index`; else MPS; else the CPU.

    It does not start CUDA.

    model.to(distributed.device())
    """
    if index is None and (chosen := os.environ.get(DEVICE_VARIABLE)):
        return torch.device(chosen)
    # Unlike `is_available()`, this asks NVML, and so leaves the process able to fork.
    gpus = torch.cuda.device_count()
    if not gpus:
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    if index is None:
        # Schedulers often show each process only its own GPU, which is then GPU 0 on every rank.
        index = local_rank() % gpus
    elif not 0 <= index < gpus:
        raise ArgumentError(
            f"index={index}, but this process sees {format_count(gpus, 'GPU')}; "
            f"pass 0 to {gpus - 1}, or no index for this rank's own GPU"
        )
    return torch.device("cuda", index)


def synchronize(device: str | int | torch.device | None = None) -> None:
    """Wait for the work queued on a device of any kind; by default, on the one in use.

    distributed.synchronize("mps")
    """
    try:
        kind = None if device is None or isinstance(device, int) else torch.device(device).type
    except (RuntimeError, TypeError):
        raise ArgumentError(f'device={device!r}; pass a device such as "cuda", "cuda:1" or "mps"') from None
    if kind in (None, "cpu", "cuda", "mps"):
        devices.resolve(device).synchronize()
    elif wait := getattr(getattr(torch, str(kind), None), "synchronize", None):
        wait(device)
