"""A weighted mean that takes tensors without waiting for their device."""

from __future__ import annotations

import math
import numbers
from typing import Any, TypeAlias

import torch
from torch import Tensor

from nbtrain.errors import ArgumentError, ArgumentTypeError

Scalar: TypeAlias = "float | Tensor"


def scalar(value: Any, what: str) -> Scalar:
    """A float, or if reading the value would wait for a device, a copy there with no graph."""
    if type(value) is float or type(value) is int:
        return value
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            raise ArgumentError(
                f"{what} has shape {list(value.shape)} and dtype {value.dtype}, not one real number; "
                "reduce it first, as with .mean()"
            )
        if value.is_cpu:
            return float(value.item())
        # Float32 stops counting at 2**24, but MPS has nothing wider.
        return value.detach().reshape(()).to(torch.float32 if value.is_mps else torch.float64, copy=True)
    plain = value.item() if getattr(value, "size", None) == 1 else value
    if not isinstance(plain, numbers.Real):
        raise ArgumentTypeError(f"{what} is {value!r:.60}; pass one number, or a tensor of one")
    return float(plain)


def checked_weight(weight: Any) -> Scalar:
    value = scalar(weight, "weight")
    if not isinstance(value, Tensor) and not 0 <= value < math.inf:
        raise ArgumentError(f"weight={weight!r}; pass a finite number, 0 or more")
    return value


def mean_of(total: float, weight: float) -> float:
    return total / weight if weight else math.nan


class WeightedSum:
    """The sum of value times weight, and of weight. Tensors are added up on their own device."""

    def __init__(self) -> None:
        self._sums: list[Any] = [0, 0]

    def add(self, value: Scalar, weight: Scalar) -> None:
        """Count a value. With weight 0 it does not count even if it is NaN, as an empty batch's mean is."""
        if isinstance(weight, Tensor):
            self._add(0, torch.where(weight > 0, weight * value, 0.0))
        elif weight:
            self._add(0, value * weight)
        self._add(1, weight)

    def read(self) -> tuple[float, float]:
        """Both sums. This is what waits for the device."""
        self._sums = [one.item() if isinstance(one, Tensor) else one for one in self._sums]
        return self._sums[0], self._sums[1]

    def _add(self, index: int, amount: Scalar) -> None:
        held = self._sums[index]
        if isinstance(held, Tensor) and isinstance(amount, Tensor) and held.device != amount.device:
            amount = amount.to(held.device, non_blocking=True)
        self._sums[index] = held + amount
