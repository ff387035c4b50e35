"""The `forward` phase: outermost calls of modules."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from nbtrain.capture.compiling import uncompiled
from nbtrain.capture.fetches import batch_length
from nbtrain.capture.models import Models
from nbtrain.capture.probe import Probe
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.sources import Line, calling_line
from nbtrain.capture.stretch import FORWARD, OPTIMIZER, OTHER, OVERHEAD

_SLOT = "_compiled_call_impl"
_CALL = nn.Module._wrapped_call_impl.__code__


class _CallSlot:
    """Stands in for `Module._compiled_call_impl`, which `Module.__call__` runs whenever it is not None.

    This private attribute is the one way in that `torch.compile` does not notice. A global hook makes
    compiled modules warn and misses `module.compile()`. A wrapper of `__call__` is captured for good by
    `torch.compile(module)` and by Dynamo's import, and is recompiled when it comes off.
    """

    def __init__(self, probe: ForwardProbe, below: _CallSlot | None) -> None:
        self._probe = probe
        self._below = below  # an enclosing profile's

    @uncompiled
    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return None
        call = module.__dict__.get(_SLOT)
        if is_dynamo_compiling():
            return call
        probe = self._probe
        if self._below is None and probe.recorder.phase == FORWARD:
            return call
        return self._observed(module, call) if sys._getframe(1).f_code is _CALL else call

    def __set__(self, module: nn.Module, value: Any) -> None:
        module.__dict__[_SLOT] = value

    def __delete__(self, module: nn.Module) -> None:
        del module.__dict__[_SLOT]

    @uncompiled
    def _observed(self, module: nn.Module, call: Any) -> Any:
        if self._below is not None:
            call = self._below._observed(module, call)
        probe = self._probe
        if probe.recorder.phase in (OTHER, OPTIMIZER) and probe.recorder.thread == get_ident():
            return partial(probe.call, partial(_without_module, call or module._call_impl), module)
        return call


@uncompiled
def _without_module(call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return call(*args, **kwargs)


class ForwardProbe(Probe):
    title = "Timing of forward passes"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.models = Models(recorder)
        self.call = self.around(self._begin, self._end)
        # Set by other probes: called with an outermost module that has parameters, and its arguments.
        self.on_begin: list[Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None]] = []

    def install(self) -> None:
        below = vars(nn.Module)[_SLOT]
        self.patch(nn.Module, _SLOT, _CallSlot(self, below if isinstance(below, _CallSlot) else None))

    def _begin(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[int, Line] | None:
        if torch.jit.is_tracing():  # even asking for a shape would end up in the trace
            return None
        recorder = self.recorder
        line = calling_line(4)
        recorder.recover()
        outer = recorder.phase
        model = self.models.known.get(id(module))
        if model is None or model.has_moved():
            recorder.switch(OVERHEAD, line)
            model = self.models.meet(module)
            recorder.phase = outer
        graph = torch.is_grad_enabled()
        key = id(module) if model.has_parameters else None
        recorder.boundaries.before_forward(key, module.training, graph, line)
        stretch = recorder.stretch
        if not stretch.fetches and stretch.inputs is None and key is not None:
            stretch.inputs = batch_length(args or kwargs)
        recorder.switch(FORWARD, line)
        for listener in self.on_begin if key is not None else ():
            listener(module, args, kwargs)
        return outer, line

    def _end(self, token: tuple[int, Line], result: Any, error: BaseException | None) -> None:
        if error is not None:
            self.recorder.blame(error)
        self.recorder.leave(*token)
