"""The `backward` phase."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbtrain.capture.labelling import UPDATE
from nbtrain.capture.losses import Losses
from nbtrain.capture.probes.base import Probe
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.source_lines import Line, calling_line
from nbtrain.capture.stretch import BACKWARD, FORWARD, OPTIMIZER, OTHER

# The interrupted phase, the user's line, whether `.grad` is filled, the roots and their gradients.
_Token = tuple[int, Line, bool, Sequence[Any], Sequence[Any]]


class BackwardProbe(Probe):
    title = "Timing of backward passes"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.losses = Losses(recorder)
        self.passes = 0
        # Set by other probes: called with the roots before `backward()`, and with nothing after it.
        self.on_begin: list[Callable[[Sequence[Any]], None]] = []
        self.on_end: list[Callable[[], None]] = []

    def install(self) -> None:
        # Private, but `backward` and `grad` both end here, however they were imported, and Dynamo
        # recognises those two by identity.
        self.wrap(torch.autograd, "_engine_run_backward", self._begin, self._end)

    def reset(self) -> None:
        self.losses.muted = False

    def _begin(
        self,
        roots: Sequence[Any],
        weights: Sequence[Any] = (),
        retain_graph: bool = False,
        create_graph: bool = False,
        *args: Any,
        accumulate_grad: bool = False,
        **kwargs: Any,
    ) -> _Token | None:
        recorder = self.recorder
        if recorder.phase == OPTIMIZER:
            recorder.recover()
        outer = recorder.phase
        # `autograd.grad` inside a forward is part of the model, or the compiler tracing it.
        if outer not in (OTHER, OPTIMIZER) and not (outer == FORWARD and accumulate_grad):
            return None
        line = calling_line(4)
        self.passes += 1
        if accumulate_grad:
            recorder.boundaries.before_backward(line)
        else:
            # `torch.func.grad` always builds a graph; otherwise that marks a penalty or an inner loop.
            transformed = torch._C._are_functorch_transforms_active()
            # Where an optimizer trains, a batch that only differentiates is validation: saliency, forces.
            if (transformed or not create_graph) and recorder.boundaries.shown < UPDATE:
                recorder.boundaries.before_backward(line)
            if transformed or create_graph:
                roots = ()
        recorder.switch(BACKWARD, line)
        if self.on_begin and accumulate_grad and not recorder.capturing:
            for listener in self.on_begin:
                listener(roots)
        return outer, line, accumulate_grad, roots, weights

    def _end(self, token: _Token, result: Any, error: BaseException | None) -> None:
        outer, line, accumulates, roots, weights = token
        recorder = self.recorder
        if error is None and not recorder.capturing:
            if not self.losses.muted:
                self.losses.add(roots, weights, functional=not accumulates)
            for listener in self.on_end if accumulates else ():
                listener()
        recorder.leave(outer, line)
