"""Norms of many tensors in few kernels, with no wait for the device."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

# Their own norms overflow or round badly.
_HALVES = (torch.float16, torch.bfloat16)
# On the CPU a float32 norm drifts low as the tensor grows (0.4% at 50M elements), and BLAS is faster.
_LARGE = 1 << 15
_PIECE = 1 << 18


def _plain(tensor: Tensor) -> Tensor:
    """The values that this process holds, as a dense tensor."""
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.layout is torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def _large_cpu_norm(tensor: Tensor, norm_type: float) -> Tensor:
    pieces = tensor.reshape(-1).split(_PIECE)
    if norm_type == 2 and tensor.dtype is torch.float32:
        squares = sum(torch.dot(piece, piece).item() for piece in pieces)
        return torch.tensor(math.sqrt(squares), dtype=torch.float32, device="cpu")
    norms = torch._foreach_norm(pieces, norm_type, dtype=torch.float32)
    return torch.linalg.vector_norm(torch.stack(norms), norm_type)  # type: ignore[no-any-return]


def _group_norms(tensors: list[Tensor], norm_type: float) -> Tensor:
    first = tensors[0]
    dtype = torch.float32 if first.dtype in _HALVES else None
    if first.is_cpu and (dtype or first.dtype is torch.float32):
        large = {index: tensor for index, tensor in enumerate(tensors) if tensor.numel() > _LARGE}
        if large:
            small = [tensor for index, tensor in enumerate(tensors) if index not in large]
            norms = list(torch._foreach_norm(small, norm_type, dtype=dtype)) if small else []
            for index, tensor in large.items():
                norms.insert(index, _large_cpu_norm(tensor, norm_type))
            return torch.stack(norms)
    return torch.stack(torch._foreach_norm(tensors, norm_type, dtype=dtype))


def are_simple(tensors: Sequence[Tensor]) -> bool:
    """Whether these are small, dense float32 tensors on the CPU, which need none of the care taken here."""
    return all(
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.dtype is torch.float32
        and tensor.layout is torch.strided
        and not tensor.requires_grad
        and tensor.numel() <= _LARGE
        for tensor in tensors
    )


def tensor_norms(tensors: Sequence[Tensor], norm_type: float = 2.0) -> list[tuple[list[int], Tensor]]:
    """Each tensor's norm: for every device and dtype, the tensors' indices and a vector of their norms.

    A sharded tensor gives the norm of this rank's shard. An empty one is left out.
    """
    groups: dict[tuple[torch.device, torch.dtype], tuple[list[int], list[Tensor]]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.requires_grad:
            tensor = tensor.detach()
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            tensor = _plain(tensor)
        if tensor.numel():
            key = (tensor.device, tensor.dtype)
            if key not in groups:
                groups[key] = ([], [])
            indices, members = groups[key]
            indices.append(index)
            members.append(tensor)
    return [(indices, _group_norms(members, norm_type)) for indices, members in groups.values()]


def total_norm(tensors: Iterable[Tensor], norm_type: float = 2.0) -> Tensor:
    """The norm of all the tensors together, as a 0-d tensor. Sharded tensors are reduced over their ranks."""
    whole: list[Tensor] = []
    vectors: list[Tensor] = []
    for tensor in tensors:
        if type(tensor) is not Tensor and hasattr(tensor, "full_tensor"):
            dtype = torch.float32 if tensor.dtype in _HALVES else None
            norm = torch.linalg.vector_norm(tensor.detach(), norm_type, dtype=dtype)
            vectors.append(norm.full_tensor().reshape(1))
        else:
            whole.append(tensor)
    vectors += [norms for _, norms in tensor_norms(whole, norm_type)]
    if not vectors:
        return torch.zeros(())
    device = next((vector.device for vector in vectors if not vector.is_cpu), vectors[0].device)
    joined = vectors[0] if len(vectors) == 1 else torch.cat([vector.to(device) for vector in vectors])
    return torch.linalg.vector_norm(joined, norm_type)  # type: ignore[no-any-return]
