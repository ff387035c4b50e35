"""The bytes that tensors hold on one kind of device, with shared storage counted once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from nbtrain.devices.torch_compat.tensors import inner_tensors, own_storage

Block = tuple[torch.device, int]


def dense_parts(value: object, kind: str) -> Iterator[Tensor]:
    """The plain tensors in `value`, which may be sparse, sharded, or a container, on devices of that kind."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from dense_parts(item, kind)
    elif not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return
    elif (inner := inner_tensors(value)) is not None:
        yield from dense_parts(inner, kind)
    elif value.layout == torch.strided and value.device.type == kind and _has_memory(value):
        yield value


def _has_memory(tensor: Tensor) -> bool:
    with contextlib.suppress(RuntimeError):  # a functional wrapper, or a symbolic size
        return (storage := own_storage(tensor)) is not None and bool(storage.data_ptr())
    return False


def block_of(tensor: Tensor) -> Block:
    return tensor.device, tensor.untyped_storage().data_ptr()


def blocks(values: Iterable[object], kind: str) -> dict[Block, int]:
    return {block_of(part): part.untyped_storage().nbytes() for part in dense_parts(list(values), kind)}
