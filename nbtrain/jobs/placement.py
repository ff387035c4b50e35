"""Which device each rank gets."""

from __future__ import annotations

import torch

from nbtrain.errors import ArgumentError
from nbtrain.units import format_count


def _visible(gpus: int) -> str:
    return f"{format_count(gpus, 'GPU')} {'is' if gpus == 1 else 'are'} visible"


def device_name(device: object) -> str | None:
    """`device` as "cpu", "mps", "cuda" for a GPU per rank, or "cuda:1" for that GPU; None stays."""
    if device is None:
        return None
    if isinstance(device, int) and not isinstance(device, bool):
        device = f"cuda:{device}"
    try:
        parsed = torch.device(device) if isinstance(device, str | torch.device) else None
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda", "mps"):
        raise ArgumentError(f'device={device!r} is not a device; pass "cuda", "cuda:0", "cpu" or "mps"')
    return str(parsed) if parsed.type == "cuda" else parsed.type


def default_nprocs(device: str | None) -> int:
    return max(torch.cuda.device_count(), 1) if device in (None, "cuda") else 1


def own_device(device: str | None, nprocs: int, local_rank: int) -> torch.device:
    """The device of one of this machine's `nprocs` ranks. It does not start CUDA."""
    if device == "mps" and not torch.backends.mps.is_available():
        raise ArgumentError('device="mps", but MPS is not available; pass device="cpu"')
    if device in ("cpu", "mps"):
        return torch.device(device)
    gpus = torch.cuda.device_count()
    if not gpus:
        if device is None:
            return torch.device("cpu")
        raise ArgumentError(f'device="{device}", but no GPU is visible; pass device="cpu"')
    if device not in (None, "cuda"):
        chosen = torch.device(device)
        if chosen.index >= gpus:
            raise ArgumentError(f'device="{device}", but {_visible(gpus)}; pass "cuda:0" or "cpu"')
        return chosen
    if nprocs > gpus:
        raise ArgumentError(
            f"nprocs={nprocs}, but {_visible(gpus)}; pass nprocs={gpus}, "
            'device="cuda:0" to share a GPU, or device="cpu"'
        )
    return torch.device("cuda", local_rank)
