"""What a checkpoint holds: the state of named parts, collected from them and restored."""

from __future__ import annotations

import sys
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler

from nbtrain.distributed.collectives import gather_objects
from nbtrain.distributed.ranks import Group, is_initialized, is_main, rank, world_size
from nbtrain.errors import ArgumentError, ArgumentTypeError, NbtrainWarning
from nbtrain.train.checkpoint.formats import WeightsError
from nbtrain.train.checkpoint.loading import match_weights
from nbtrain.train.checkpoint.unpickling import from_stand_in
from nbtrain.train.seeding import random_state, set_random_state
from nbtrain.train.wrappers import plain_name

FORMAT_KEY = "nbtrain_checkpoint"
FORMAT_VERSION = 1
_OWN_KEYS = (FORMAT_KEY, "step", "extra", "ranks", "random")
# These follow the data, which differs from rank to rank.
_PER_RANK = (torch.Generator, DataLoader, Sampler)


def checked_parts(parts: Mapping[str, Any]) -> dict[str, Any]:
    """The parts that were given, each of which has a state."""
    given = {name: part for name, part in parts.items() if part is not None}
    for name, part in given.items():
        if name in _OWN_KEYS:
            raise ArgumentError(f"{name}= is a name that the checkpoint itself uses; choose another")
        if not isinstance(part, torch.Generator) and not hasattr(part, "load_state_dict"):
            raise ArgumentTypeError(
                f"{name}= is {type(part).__name__}, which has no load_state_dict(); pass the object itself, "
                f"or for a plain value, save it with extra={{{name!r}: ...}}"
            )
        if isinstance(part, nn.Module) and _is_sharded(part):
            raise ArgumentError(f"{name}= is sharded over ranks; save it with torch.distributed.checkpoint")
    return given


def _is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    wrapped = fsdp is not None and any(
        isinstance(one, fsdp.FullyShardedDataParallel) for one in module.modules()
    )
    return wrapped or any(hasattr(parameter, "full_tensor") for parameter in module.parameters())


def collect(
    step: int, parts: Mapping[str, Any], extra: Mapping[str, Any], group: Group
) -> dict[str, Any] | None:
    """The checkpoint's content on rank 0, and None elsewhere. Every rank must call it."""
    own = {name: _state_of(part) for name, part in parts.items() if isinstance(part, _PER_RANK)}
    ranks = gather_objects({"random": random_state(), **own}, group)
    for part in parts.values():
        # ZeroRedundancyOptimizer keeps a slice of its state on each rank.
        if hasattr(part, "consolidate_state_dict"):
            part.consolidate_state_dict()
    if not is_main(group):
        return None
    shared = {name: _state_of(part) for name, part in parts.items() if name not in own}
    return {FORMAT_KEY: FORMAT_VERSION, "step": step, "extra": _as_data(extra), "ranks": ranks, **shared}


def _state_of(part: Any) -> Any:
    if isinstance(part, torch.Generator):
        return part.get_state()
    if isinstance(part, nn.Module):
        return {plain_name(part, key): value for key, value in part.state_dict().items()}
    return _as_data(part.state_dict())


def _as_data(value: Any) -> Any:
    """Without the config objects and defaultdicts that would need trust, or the safe reader's stand-ins."""
    if type(value).__module__.startswith("omegaconf"):
        return sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=True)
    if type(value) in (dict, defaultdict):
        return {key: _as_data(item) for key, item in value.items()}
    return type(value)(map(_as_data, value)) if type(value) in (list, tuple) else from_stand_in(value)


def restore(content: Any, parts: Mapping[str, Any], path: Path, group: Group) -> dict[str, Any]:
    """Put a checkpoint's content back and return its extras. Modules and names are checked first."""
    version = content.get(FORMAT_KEY) if isinstance(content, dict) else None
    if version is None:
        raise WeightsError(f"{path} was not written by save_checkpoint; read its weights with load_weights")
    if version != FORMAT_VERSION:
        raise WeightsError(
            f"{path} has format version {version!r}, and this nbtrain reads {FORMAT_VERSION}; upgrade nbtrain"
        )
    ranks = content["ranks"]
    if absent := [name for name in parts if name not in content and name not in ranks[0]]:
        held = ", ".join(name for name in (*content, *ranks[0]) if name not in _OWN_KEYS) or "no parts"
        raise WeightsError(f"{path} has no {' or '.join(absent)}; it holds {held}, so pass only those")
    index, size = (rank(group), world_size(group)) if is_initialized() else (0, 1)
    if size != len(ranks):
        warnings.warn(
            f"{path} was saved by {len(ranks)} ranks and there are now {size}, so training goes on, "
            "but not bit for bit",
            NbtrainWarning,
            stacklevel=3,
        )
    # A rank that is new keeps its own generators; copies of another's would repeat its data.
    states = content | (ranks[index] if index < len(ranks) else {})
    modules = [
        match_weights(part, states[name], f"the {name} in {path}", strict=True)
        for name, part in parts.items()
        if isinstance(part, nn.Module)
    ]
    for name, part in parts.items():
        if name in states and not isinstance(part, nn.Module):
            load = part.set_state if isinstance(part, torch.Generator) else part.load_state_dict
            try:
                load(_as_data(states[name]))
            except (KeyError, ValueError, RuntimeError) as error:
                raise WeightsError(
                    f"the {name} in {path} does not fit ({error}); build it as it was"
                ) from error
    for module in modules:
        module.load()
    if "random" in states:
        set_random_state(states["random"])
    return dict(_as_data(content["extra"]))
