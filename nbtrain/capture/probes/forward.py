"""The `forward` phase: outermost calls of modules."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from nbtrain.capture.compiling import uncompiled
from nbtrain.capture.probes.base import Probe
from nbtrain.capture.probes.dataloader import batch_length
from nbtrain.capture.probes.models import Models
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.source_lines import Line, calling_line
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
        self._probe, self._recorder = probe, probe.recorder
        self._below = below  # an enclosing profile's
        self.call: Callable[..., Any] = probe.observed(self._dispatch, probe.begin, probe.leave)

    @uncompiled
    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return None
        if (
            is_dynamo_compiling()
            or (self._recorder.phase == FORWARD and self._below is None and not self._probe.deep)
            or sys._getframe(1).f_code is not _CALL  # anyone else who asks gets the truth
        ):
            return module.__dict__.get(_SLOT)
        return MethodType(self.call, module)

    def __set__(self, module: nn.Module, value: Any) -> None:
        module.__dict__[_SLOT] = value

    def __delete__(self, module: nn.Module) -> None:
        del module.__dict__[_SLOT]

    @uncompiled
    def _dispatch(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        below, inside = self._below, self._probe.inside
        call = MethodType(below.call, module) if below else module.__dict__.get(_SLOT) or module._call_impl
        if inside is not None:
            return inside(module, call, *args, **kwargs)
        return call(*args, **kwargs)


class ForwardProbe(Probe):
    title = "Timing of forward passes"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.models = Models(recorder)
        self._unsure = False
        # Set by the dive into modules: `inside(module, call, *args, **kwargs)` makes each outermost call,
        # and while `deep` every call.
        self.inside: Callable[..., Any] | None = None
        self.deep = False
        # Set by other probes: called with an outermost module that has parameters, and its arguments.
        self.on_begin: list[Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None]] = []

    def install(self) -> None:
        below = vars(nn.Module)[_SLOT]
        self.patch(nn.Module, _SLOT, _CallSlot(self, below if isinstance(below, _CallSlot) else None))

    def begin(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[int, Line] | None:
        recorder = self.recorder
        if recorder.phase == OPTIMIZER:
            recorder.recover()
        outer = recorder.phase
        # Under `torch.jit.trace`, even asking for a shape would end up in the trace.
        if outer not in (OTHER, OPTIMIZER) or torch._C._is_tracing():
            return None
        line = calling_line(4)
        model = self.models.known.get(id(module))
        if model is None or model.has_moved():
            recorder.switch(OVERHEAD, line)
            model = self.models.meet(module)
            recorder.phase = outer
        graph = torch.is_grad_enabled()
        key = id(module) if model.has_parameters else None
        recorder.boundaries.before_forward(key, module.training, graph, line)
        stretch = recorder.stretch
        if not stretch.fetches and key is not None and (stretch.inputs is None or (graph and self._unsure)):
            # A pass with no graph may be validation, so the next one that trains corrects its size.
            stretch.inputs, self._unsure = batch_length(args or kwargs), not graph
        recorder.switch(FORWARD, line)
        for listener in self.on_begin if key is not None else ():
            listener(module, args, kwargs)
        return outer, line
