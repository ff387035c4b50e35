"""Sending a small slice of a large tensor without the rest of its storage."""

from __future__ import annotations

import itertools
import pickle
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch

MIN_STORAGE_BYTES = 100_000


class Slices:
    """Reduces the tensors of one pickle. Storages are known by their address."""

    def __init__(self, keep_whole: Collection[int] = ()) -> None:
        self._keep_whole = keep_whole
        self._extents: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._cut: set[int] = set()

    def reduce(self, tensor: torch.Tensor) -> Any:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
            return NotImplemented
        storage, width = tensor.untyped_storage(), tensor.element_size()
        if storage.nbytes() < MIN_STORAGE_BYTES or storage.data_ptr() in self._keep_whole:
            return NotImplemented
        start = int(tensor.storage_offset())
        last = start + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        self._extents[storage.data_ptr()].append((start * width, (last + 1) * width))
        if 2 * tensor.numel() * width > storage.nbytes():
            return NotImplemented
        self._cut.add(storage.data_ptr())
        copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        vars(copy).update(vars(tensor))
        return copy.__reduce_ex__(pickle.HIGHEST_PROTOCOL)

    def overlapping(self) -> set[int]:
        """The storages that were cut although two of their tensors may share elements."""
        return {
            address
            for address in self._cut
            if any(a[1] > b[0] for a, b in itertools.pairwise(sorted(self._extents[address])))
        }
