"""Adds up the scalars that are backpropagated for each update."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from nbtrain.capture.recorder import Recorder
from nbtrain.capture.stretch import Stretch
from nbtrain.devices.base import Later

_MOST_SCALED = 64


def first_value(later: Later) -> float:
    assert later.values is not None
    return later.values[0]


class Losses:
    """The sums change in the order of the recorder's `when_read` callbacks: on CUDA, later."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.muted = False  # a closure is being evaluated again
        self.pending = False  # there has been a backward pass since the last update
        self._sum: float | None = None
        self._functional: float | None = None  # the root of the latest `autograd.grad`
        # The sum since some gradients were zeroed, by the id of the first of their parameters.
        self._since_zero: dict[int, float | None] = {}
        # What a GradScaler has scaled, by the id of the result: the scalar before, and the scale.
        self._scaled: dict[int, tuple[Later | None, Later]] = {}

    def scaled(self, result: object, loss: Later | None, scale: Later) -> None:
        if len(self._scaled) < _MOST_SCALED:
            self._scaled[id(result)] = loss, scale

    def forget_scaled(self) -> None:
        self._scaled.clear()

    def add(self, roots: Sequence[Any], weights: Sequence[Any], *, functional: bool) -> None:
        """A backward pass has ended. Each root's weight is the gradient that it was given."""
        recorder = self._recorder
        self.pending = True
        for root, weight in zip(roots, weights, strict=False):
            if not isinstance(root, Tensor) or root.numel() != 1 or root.is_complex() or weight is None:
                continue
            if not recorder.meters.settled:
                recorder.link.see(root.device)
            if type(root) is Tensor and root.is_cpu and not (self._scaled or recorder.backlog.awaited):
                self._book(recorder.stretch, root.item() * weight.item(), functional)
            else:
                parts = [recorder.reader.read(weight), *self._unscaled(root)]
                recorder.when_read(parts, partial(self._arrived, parts, functional))

    def zeroed(self, parameters: Iterable[Tensor]) -> None:
        """These gradients were thrown away, so the losses so far are no part of their next update."""
        if (first := next((p for p in parameters if p.requires_grad), None)) is not None:
            self._recorder.when_read([], partial(self._restart, id(first)))

    def take(self, parameters: Iterable[int] = ()) -> float | None:
        """The loss of an update of the parameters with these ids."""
        loss, self._sum = self._sum, None
        if self._since_zero:
            ids = set(parameters)
            loss = next((since for key, since in reversed(self._since_zero.items()) if key in ids), loss)
            self._since_zero = {}
        if self._functional is not None:
            loss, self._functional = self._functional if loss is None else loss, None
        return loss

    def _unscaled(self, root: Tensor) -> list[Later]:
        """The root's value, and the scale to divide it by, if any."""
        known = self._scaled.pop(id(root), None)
        if known is not None and known[0] is not None:
            return [known[0]]  # the scaled loss may have overflowed, so dividing is the second choice
        if known is None and self._scaled:
            known = self._scaled.pop(next(iter(self._scaled)))
        return [self._recorder.reader.read(root), *(known[1:] if known else ())]

    def _restart(self, key: int, stretch: Stretch) -> None:
        self._since_zero.pop(key, None)
        self._since_zero[key] = None

    def _arrived(self, parts: list[Later], functional: bool, stretch: Stretch) -> None:
        weight, loss, *scale = map(first_value, parts)
        self._book(stretch, weight * (loss / (scale[0] or math.nan) if scale else loss), functional)

    def _book(self, stretch: Stretch, loss: float, functional: bool) -> None:
        if functional:
            # An attack or an inner loop differentiates other things, so this counts only failing all else.
            self._functional = stretch.functional_loss = loss
            return
        self._sum = loss if self._sum is None else self._sum + loss
        stretch.loss = loss if stretch.loss is None else stretch.loss + loss
        for key, since in self._since_zero.items():
            self._since_zero[key] = loss if since is None else since + loss
