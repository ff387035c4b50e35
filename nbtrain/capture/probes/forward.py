"""The `forward` phase: outermost calls of modules."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from nbtrain.capture.events import FORWARD, OPTIMIZER, OTHER, OVERHEAD, Kind
from nbtrain.capture.probes.base import Probe, Resume, patching
from nbtrain.capture.probes.dataloader import batch_length
from nbtrain.capture.probes.models import Models
from nbtrain.capture.recorder import BACKPROPAGATED, ENDED, FETCHED, FORWARDED, UPDATED, Recorder
from nbtrain.capture.source_lines import Line, Stack, calling_line, calling_stack
from nbtrain.devices import torch_compat
from nbtrain.devices.torch_compat import uncompiled

_MAX_LINES = 256


class _CallHook:
    """Stands in for the attribute that `Module.__call__` runs whenever it is not None.

    A global hook would make compiled modules warn, and miss `module.compile()`. A wrapper of `__call__` is
    captured for good by `torch.compile(module)` and by Dynamo's import, and is recompiled when it comes off.
    """

    def __init__(self, probe: ForwardProbe, name: str, below: _CallHook | None) -> None:
        self._probe, self._name = probe, name
        self._below = below  # an enclosing profile's
        self._module_call = torch_compat.MODULE_CALL.get().__code__
        self._plain_call = torch_compat.MODULE_PLAIN_CALL.locate()[1]
        self.call: Callable[..., Any] = probe.observed(self._dispatch, probe.begin, None)

    @uncompiled
    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return None
        # Every layer of every model comes by here, so the first test is the one that they pass.
        if (
            is_dynamo_compiling()
            or (self._probe.log.phase == FORWARD and self._below is None and not self._probe.deep)
            or sys._getframe(1).f_code is not self._module_call  # anyone else who asks gets the truth
        ):
            return module.__dict__.get(self._name)
        return MethodType(self.call, module)

    def __set__(self, module: nn.Module, value: Any) -> None:
        module.__dict__[self._name] = value

    def __delete__(self, module: nn.Module) -> None:
        del module.__dict__[self._name]

    @uncompiled
    def _dispatch(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        below, inside = self._below, self._probe.inside
        if below is not None:
            call = MethodType(below.call, module)
        else:
            call = module.__dict__.get(self._name) or getattr(module, self._plain_call)
        if inside is not None:
            return inside(module, call, *args, **kwargs)
        return call(*args, **kwargs)


class ForwardProbe(Probe):
    title = "Timing of forward passes"
    phase = FORWARD

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.models = Models(recorder)
        self.trains = False  # the run has had a backward pass
        # Batches that ran with gradients since the last backward pass, and the latest one's first node.
        self.open_batches = 0
        self.first_node: int | None = None
        # Set by the dive into modules: `inside(module, call, *args, **kwargs)` makes each outermost call,
        # and while `deep` every call.
        self.inside: Callable[..., Any] | None = None
        self.deep = False
        # Set by other probes: called with an outermost module that has parameters, and its arguments.
        self.on_begin: list[Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None]] = []
        self._may_train = False
        self._stacks: dict[Line, Stack] = {}

    def install(self) -> None:
        self._is_tracing = self.optional(
            torch_compat.IS_JIT_TRACING, "Calls under torch.jit.trace count as forward passes", bool
        )
        self._next_node = self.optional(torch_compat.SEQUENCE_NUMBER, "Skipped batches are not looked for")
        with patching:
            owner, name = torch_compat.MODULE_CALL_OVERRIDE.locate()
            below = vars(owner)[name]
            self.patch(owner, name, _CallHook(self, name, below if isinstance(below, _CallHook) else None))

    def begin(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Resume | None:
        log, recorder = self.log, self.recorder
        outer = log.phase
        # Under `torch.jit.trace`, even asking for a shape would end up in the trace.
        if (outer != OTHER and outer != OPTIMIZER) or self._is_tracing():
            return None
        line = calling_line(4)
        model = self.models.known.get(id(module))
        if model is None or model.has_moved():
            log.switch(OVERHEAD, line)
            model = self.models.meet(module)
        if not model.has_parameters and self.trains:  # a loss or a metric
            log.switch(FORWARD, line)
            return outer, line
        self.models.recent[id(module)] = model
        # A frozen TorchScript module has no mode.
        training, graph, ran = getattr(module, "training", False), is_grad_enabled(), recorder.ran
        may_train = graph and training
        if ran == FETCHED and graph:
            self.open_batches += 1
            if self.open_batches > 1 and self._next_node is not None:
                self.first_node = self._next_node()
        # The small test for a boundary: after training work, or with no loader to mark the batches, at each
        # pass but those that follow one another on the way to a loss.
        boundary = (
            ran & (BACKPROPAGATED | UPDATED | ENDED)
            or not (ran & FETCHED or (may_train and self._may_train and self.trains))
        ) and (outer == OTHER and not recorder.in_update)
        self._may_train = may_train
        if may_train:
            stack = self._stacks.get(line) or self._remember_stack(line)
        else:
            stack = calling_stack() if boundary or not ran & FORWARDED else ()
        key = id(module) if model.has_parameters else None
        size = batch_length(args or kwargs) if key and (boundary or not ran & FETCHED) else None
        if boundary:
            recorder.boundary(FORWARD, line, Kind.FORWARD, (key, training, graph, size, stack))
        else:
            log.switch(FORWARD, line, Kind.FORWARD, (key, training, graph, size, stack))
        recorder.ran |= FORWARDED
        if self.on_begin and key:
            for listener in self.on_begin:
                listener(module, args, kwargs)
        return outer, line

    def _remember_stack(self, line: Line) -> Stack:
        if len(self._stacks) >= _MAX_LINES:
            self._stacks.clear()
        stack = self._stacks[line] = calling_stack()
        return stack
