"""The `backward` phase, and the loss that it starts from."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nbtrain.capture.probe import Probe
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.sources import Line, calling_line
from nbtrain.capture.stretch import BACKWARD, FORWARD, OPTIMIZER, OTHER, Stretch
from nbtrain.devices.base import Later


def first_value(later: Later) -> float:
    assert later.values is not None
    return later.values[0]


class BackwardProbe(Probe):
    title = "Timing of backward passes"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.loss: float | None = None  # summed since the last update; only `when_read` callbacks touch it
        self.muted = False  # a closure is being evaluated again
        # What a GradScaler last scaled: the result's id, the value before, and the scale.
        self.scaled: tuple[int, Later | None, Later] | None = None
        self.early_norms: list[Any] = []  # the gradient probe's, which a new pass makes stale
        # Set by other probes: called with the roots before `backward()`, and with nothing after it.
        self.on_begin: list[Callable[[Sequence[Any]], None]] = []
        self.on_end: list[Callable[[], None]] = []

    def install(self) -> None:
        # Private, but `backward` and `grad` both end here, however they were imported, and Dynamo
        # recognises those two by identity.
        self.wrap(torch.autograd, "_engine_run_backward", self._begin, self._end)

    def take_loss(self) -> float | None:
        loss, self.loss = self.loss, None
        return loss

    def _begin(self, roots: Sequence[Any], *args: Any, **kwargs: Any) -> tuple[int, Line, bool] | None:
        recorder = self.recorder
        if recorder.phase == OPTIMIZER:
            recorder.recover()
        outer = recorder.phase
        accumulates = bool(kwargs.get("accumulate_grad"))
        # `autograd.grad` inside a forward is part of the model, or the compiler tracing it.
        if outer not in (OTHER, OPTIMIZER) and not (outer == FORWARD and accumulates):
            return None
        line = calling_line(4)
        creates_graph = len(args) > 2 and args[2]
        if accumulates or not creates_graph:
            recorder.boundaries.before_backward(line)
        recorder.switch(BACKWARD, line)
        if accumulates and not recorder.capturing:
            if not self.muted:
                self._note_loss(roots)
            self.early_norms.clear()
            for listener in self.on_begin:
                listener(roots)
        return outer, line, accumulates

    def _note_loss(self, roots: Sequence[Any]) -> None:
        recorder = self.recorder
        scaled, self.scaled = self.scaled, None
        for root in roots:
            if not isinstance(root, Tensor) or root.numel() != 1 or root.is_complex():
                continue
            if not recorder.meters.settled:
                recorder.see(root.device)
            if scaled is None and type(root) is Tensor and root.is_cpu and not recorder.backlog.awaited:
                self._add_loss(recorder.stretch, root.item())
                continue
            if scaled is None:
                parts = [recorder.reader.read(root)]
            elif scaled[0] == id(root) and scaled[1] is not None:
                # The scaled loss may have overflowed, so dividing is the second choice.
                parts = [scaled[1]]
            else:
                parts = [recorder.reader.read(root), scaled[2]]
            recorder.when_read(parts, partial(self._arrived, parts))

    def _arrived(self, parts: list[Later], stretch: Stretch) -> None:
        loss, *scale = map(first_value, parts)
        self._add_loss(stretch, loss / (scale[0] or math.nan) if scale else loss)

    def _add_loss(self, stretch: Stretch, loss: float) -> None:
        self.loss = loss if self.loss is None else self.loss + loss
        stretch.loss = loss if stretch.loss is None else stretch.loss + loss

    def _end(self, token: tuple[int, Line, bool], result: Any, error: BaseException | None) -> None:
        outer, line, accumulates = token
        if self.on_end and error is None and accumulates and not self.recorder.capturing:
            for listener in self.on_end:
                listener()
        self.recorder.leave(outer, line)
