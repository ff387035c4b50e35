"""Reading weights from anyone's file, and loading them into a module."""

from __future__ import annotations

import numbers
import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbtrain.devices.torch_compat.training import EXTRA_STATE, PACKED_PARAMETERS
from nbtrain.errors import ArgumentTypeError
from nbtrain.train.checkpoint.formats import WeightsError
from nbtrain.train.checkpoint.loading import match_weights
from nbtrain.train.checkpoint.prefixes import KeyEdit, Prefixes, sample_of
from nbtrain.train.checkpoint.shards import is_shard, read_model
from nbtrain.train.wrappers import require_module

# Where training scripts put the weights among the rest of a checkpoint.
_USUAL_ENTRIES = ("state_dict", "model", "model_state_dict", "model_state", "module", "net", "weights")
MAX_DEPTH = 32


class Weights(dict[str, Tensor]):
    """Tensors by name, with the `epoch` and `step` at which they were saved, or None."""

    epoch: int | None = None
    step: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # As a plain dict, so that a file saved from this needs neither nbtrain nor trust to be read.
        return OrderedDict, (), {"epoch": self.epoch, "step": self.step}, None, iter(self.items())


@dataclass(frozen=True)
class LoadedWeights:
    """What `load_weights` could not match, and when the file was saved."""

    missing_keys: list[str]
    unexpected_keys: list[str]
    epoch: int | None
    step: int | None


def read_weights(
    path: str | os.PathLike[str],
    *,
    only: Prefixes = None,
    ignore: Prefixes = (),
    rename: Mapping[str, str] | None = None,
    copy: Mapping[str, str] | None = None,
    strip_prefix: Prefixes = None,
    entry: str | None = None,
    trust: bool = False,
) -> Weights:
    """The tensors of a torch, Lightning, safetensors, .npz or .pkl file, on the CPU.

    `path` may also be a Hugging Face model's folder, or the `*.index.json` of its shards.
    Prefixes match whole components at the start of a key, and one that matches nothing is an error.
    `only` and `ignore` choose keys; `rename` moves them; `copy` adds them under a second prefix.
    `entry` picks a part of a checkpoint, such as "ema". The file cannot run code unless `trust=True`.

    weights = read_weights("last.ckpt", only="model.encoder", strip_prefix="model.encoder")
    """
    return _read(path, KeyEdit(only, ignore, rename, copy, strip_prefix), entry, trust)[0]


def load_weights(
    module: nn.Module,
    path: str | os.PathLike[str],
    *,
    only: Prefixes = None,
    ignore: Prefixes = (),
    rename: Mapping[str, str] | None = None,
    copy: Mapping[str, str] | None = None,
    strip_prefix: Prefixes = None,
    entry: str | None = None,
    trust: bool = False,
    strict: bool = True,
) -> LoadedWeights:
    """`read_weights` into a module. DDP's and torch.compile's prefixes are handled, on either side.

    With `strict`, a key that is unexpected, or missing other than through `only` or `ignore`, is an
    error that leaves the module as it was.

    load_weights(model, "pretrained.safetensors", ignore="head").missing_keys
    """
    require_module(module, "load_weights")
    weights, left_out = _read(path, KeyEdit(only, ignore, rename, copy, strip_prefix), entry, trust)
    source = f"{path} (one shard; its folder gives them all)" if is_shard(Path(path)) else str(path)
    matched = match_weights(module, weights, source, strict=strict, left_out=left_out)
    matched.load()
    return LoadedWeights(matched.missing, matched.unexpected, weights.epoch, weights.step)


def _read(
    path: str | os.PathLike[str], edit: KeyEdit, entry: str | None, trust: bool
) -> tuple[Weights, list[str]]:
    if not isinstance(path, str | os.PathLike):
        hint = ", as latest_checkpoint gives when there is none" if path is None else ""
        raise ArgumentTypeError(f"the path is {path!r:.60}{hint}; pass the path of a file of weights")
    content = read_model(Path(path).expanduser(), trust=trust)
    if isinstance(content, nn.Module):
        content = content.state_dict()
    if not isinstance(content, Mapping):
        raise WeightsError(f"{path} holds one {type(content).__name__}; expected a dict of tensors")
    if entry is not None and entry not in content:
        raise WeightsError(f"entry={entry!r}, but {path} has {sample_of(map(str, content), 12)}; pass one")
    parts = (content.get(name) for name in (_USUAL_ENTRIES if entry is None else (entry,)))
    found = (dict(_tensors(part)) for part in parts if isinstance(part, Mapping | nn.Module))
    state = next(filter(None, found), {}) or (dict(_tensors(content)) if entry is None else {})
    if not state:
        where = path if entry is None else f"the entry {entry!r} of {path}"
        raise WeightsError(
            f"{where} holds no tensors; the file has {sample_of(map(str, content)) or 'nothing'}"
        )
    edited, left_out = edit.apply(state)
    weights = Weights(edited)
    weights.epoch = _count(content, "epoch")
    weights.step = _count(content, "global_step", "step", "iteration")
    return weights, left_out


def _tensors(tree: Mapping[Any, Any] | nn.Module, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Nested dicts flattened with dots, without what is not a tensor."""
    if len(path) > MAX_DEPTH:
        raise WeightsError(f"the entry {path[0]!r} is nested too deeply; the file is not a dict of tensors")
    for key, value in (tree.state_dict() if isinstance(tree, nn.Module) else tree).items():
        here = (*path, str(key))
        if isinstance(value, Tensor):
            yield ".".join(here), value.detach()
        elif EXTRA_STATE in here[-1] or PACKED_PARAMETERS in here[-1]:
            yield ".".join(here), value
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            yield ".".join(here), torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
        elif isinstance(value, Mapping | nn.Module):
            yield from _tensors(value, here)


def _count(content: Mapping[Any, Any], *names: str) -> int | None:
    values = (content.get(name) for name in names)
    return next((int(value) for value in values if isinstance(value, numbers.Integral)), None)
