"""Seeing through the wrappers of DDP, DataParallel and torch.compile, which change parameters' names."""

from __future__ import annotations

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nbtrain.devices.torch_compat import COMPILED_CHILD, own_children
from nbtrain.errors import ArgumentTypeError

PARALLEL = "module"


def require_module(module: object, caller: str) -> None:
    if not isinstance(module, nn.Module):
        raise ArgumentTypeError(f"{caller} got {type(module).__name__}; pass a torch.nn.Module")


def _wrapped_child(module: nn.Module) -> str | None:
    if isinstance(module, DistributedDataParallel | nn.DataParallel):
        return PARALLEL
    # By its child's name, because importing the wrapper's class would import all of dynamo.
    return COMPILED_CHILD if COMPILED_CHILD in own_children(module) else None


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any wrappers."""
    while child := _wrapped_child(module):
        module = module.get_submodule(child)
    return module


def plain_name(module: nn.Module, key: str) -> str:
    """What a key of the module's state would be with no wrapper at any level."""
    kept = []
    owner: nn.Module | None = module
    for part in key.split("."):
        if owner is None or part != _wrapped_child(owner):
            kept.append(part)
        owner = None if owner is None else own_children(owner).get(part)
    return ".".join(kept)
