"""Starting process groups, and joining a model to one."""

from __future__ import annotations

import os
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nbtrain.distributed.collectives import backend_device
from nbtrain.distributed.placement import device
from nbtrain.distributed.ranks import Group, has_peers, is_initialized, launched, rank, world_size
from nbtrain.errors import ArgumentError


def init(backend: str | None = None, timeout: float | timedelta = 600.0) -> torch.device:
    """Set this rank's device, start the group that the launcher describes, and return the device.

    The backend is NCCL on CUDA and gloo elsewhere. A collective fails after `timeout` seconds. With no
    launcher there is no group, and a group that exists is left as it is.

    device = distributed.init()
    """
    limit = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
    if limit <= timedelta(0):
        raise ArgumentError(f"timeout={timeout!r}; pass a positive number of seconds")
    own = device()
    if is_initialized():
        return _device_for_existing_group(own)
    if not launched():
        return own
    if unset := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        if world_size() == 1:
            return own
        raise ArgumentError(
            f"this is rank {rank()} of {world_size()}, but {' and '.join(unset)} must be set for the ranks "
            "to meet; export MASTER_ADDR (the host of rank 0) and MASTER_PORT (a free port there), or "
            "launch with torchrun"
        )
    if rank() >= world_size():
        raise ArgumentError(f"the environment says rank {rank()} of {world_size()}; set WORLD_SIZE and RANK")
    if own.type == "cuda":
        # First, or every rank would make a context on GPU 0.
        torch.cuda.set_device(own)
    backend = backend or ("nccl" if own.type == "cuda" else "gloo")
    if "nccl" in backend.lower():
        # A failed or timed-out collective then ends the process instead of hanging it.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    dist.init_process_group(backend, "env://", timeout=limit, world_size=world_size(), rank=rank())
    return own


def _device_for_existing_group(own: torch.device) -> torch.device:
    """The device to use when a group exists already. Whoever started it may have left every rank on GPU 0."""
    if own.type != "cuda" or "nccl" not in str(dist.get_backend_config()):
        return own
    target = backend_device()
    chosen = target if target.index else own
    torch.cuda.set_device(chosen)
    return chosen


def new_group(ranks: Iterable[int]) -> Group:
    """A subgroup, for the `group=` of the other calls. Every rank must call it, members or not.

    pair = distributed.new_group([0, 1])
    """
    members = list(ranks)
    size = world_size()
    if not members or len(set(members)) < len(members) or not all(0 <= one < size for one in members):
        raise ArgumentError(f"ranks={members}; pass distinct ranks from 0 to {size - 1}")
    if not is_initialized():
        if size > 1:
            raise ArgumentError(f"the {size} ranks have no group yet; call nbtrain.distributed.init() first")
        return None
    group: Group = dist.new_group(members)
    return group


def wrap_ddp(module: nn.Module, group: Group = None, **options: Any) -> nn.Module:
    """The module under DistributedDataParallel if there is a group, else the module itself.

    Move it to its device first. `options` go to DistributedDataParallel.

    model = distributed.wrap_ddp(model.to(device), find_unused_parameters=True)
    """
    # A group of one rank is wrapped too, so that code behaves the same at every size.
    grouped = has_peers(group) or is_initialized()
    if not grouped or any(isinstance(part, DistributedDataParallel) for part in module.modules()):
        return module
    if not any(parameter.requires_grad for parameter in module.parameters()):
        # DDP refuses a frozen module, which has no gradients to synchronise anyway.
        return module
    places = {parameter.device for parameter in module.parameters()}
    if len(places) == 1 and (place := places.pop()).type == "cuda":
        options.setdefault("device_ids", [place.index])
    return DistributedDataParallel(module, process_group=group, **options)
