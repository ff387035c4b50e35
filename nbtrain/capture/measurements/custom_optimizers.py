"""Optimizers that are no `torch.optim.Optimizer`, such as fastai's or a hand-written one.

One is followed if a running function holds it in a variable or in an attribute of `self`. It needs `step()`,
`zero_grad()`, and `param_groups` or a list of parameters. What its closure does after the last backward pass
counts as `optimizer`.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Iterator
from operator import getitem
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from nbtrain.capture.hooks.wrappers import recording
from nbtrain.capture.log import OPTIMIZER, OTHER
from nbtrain.capture.measurements.backward import BackwardProbe
from nbtrain.capture.measurements.forward import ForwardProbe
from nbtrain.capture.measurements.updates import UpdateProbe
from nbtrain.capture.probe import Probe
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.source.code import ProfiledCode, attribute
from nbtrain.devices.torch_compat import uncompiled
from nbtrain.frames import callers, variables_of


def _attributes(value: Any) -> dict[str, Any]:
    found = inspect.getattr_static(type(value), "__dict__", None) and getattr(value, "__dict__", None)
    return found if type(found) is dict else {}


def _has_method(kind: type, name: str) -> bool:
    return any(isinstance(vars(base).get(name), FunctionType | _Method) for base in kind.__mro__)


def _looks_like_an_optimizer(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, Optimizer | nn.Module) or not _has_method(kind, "step"):
        return False
    # A wrapper's own optimizer is followed already.
    wraps = any(issubclass(type(each), Optimizer) for each in _attributes(value).values())
    return _has_method(kind, "zero_grad") and not wraps and bool(_groups_of(value))


def _groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """As torch's `param_groups`. Without those, its first list of parameters and its `lr`."""
    if inspect.getattr_static(optimizer, "param_groups", None) is not None:
        return list(optimizer.param_groups)
    for value in _attributes(optimizer).values():
        tensors = type(value) in (list, tuple) and all(isinstance(each, Tensor) for each in value)
        if tensors and any(each.requires_grad for each in value):
            rate = attribute(optimizer, "lr")
            return [{"params": value, "lr": rate if isinstance(rate, float | int | Tensor) else None}]
    return []


class _Method:
    """Stands in for a method of the user's own class. A class that is pickled by value keeps the original."""

    def __init__(self, original: Any, wrapper: Any) -> None:
        self._original, self._wrapper = original, wrapper

    @uncompiled
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self._wrapper if instance is None else MethodType(self._wrapper, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ((self._original,), 0)


class _StandIn:
    """What the update probe reads of an optimizer."""

    def __init__(self, optimizer: weakref.ref[Any]) -> None:
        self.optimizer = optimizer
        self.given: list[dict[str, Any]] = []  # its groups, where a library's own probe knows them

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.given or _groups_of(self.optimizer())


class CustomOptimizerProbe(Probe):
    """After a new model's first backward pass, it looks through the running code's variables for one."""

    title = "Following of an optimizer that is not torch's"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._code = ProfiledCode()
        self._backward: BackwardProbe = recorder.probes[BackwardProbe]
        self._updates: UpdateProbe = recorder.probes[UpdateProbe]
        self._classes: set[type] = set()
        self._stand_ins: dict[int, Any] = {}
        self._search = self.guarded(self._find)

    def install(self) -> None:
        self.recorder.probes[ForwardProbe].models.on_meet.append(self._arm)
        self.recorder.on_stop.append(self._note_none)
        self._arm()

    def reset(self) -> None:
        self._updates.reset()

    def _arm(self, module: object = None) -> None:
        self._backward.on_end.append(self._search)

    def _find(self) -> None:
        self._backward.on_end.remove(self._search)
        with self.recorder.own_work():
            running = {frame.f_code for frame in callers(sys._getframe(1))}
            for value in self._candidates():
                kind = type(value)
                if kind in self._classes or not _looks_like_an_optimizer(value):
                    continue
                # A `step` that runs the backward pass is the whole training step.
                if inspect.unwrap(kind.step).__code__ not in running:
                    self._classes.add(kind)
                    self._follow(kind)

    def _follow(self, kind: Any) -> None:
        zeroing, patches = self.hook(OPTIMIZER, begin=self._zeroing), self.patches()
        patches.wrap(kind, "step", lambda step: _Method(step, self.observed(step, self.begin, self.end)))
        patches.wrap(kind, "zero_grad", lambda zero: _Method(zero, recording(self.log, zeroing, zero, self)))

    def _candidates(self) -> Iterator[Any]:
        frames = self._code.frames()
        for frame in frames:
            variables = variables_of(frame)
            yield from variables.values()
            yield from list(_attributes(variables.get("self")).values())
        for frame in frames[:1]:
            yield from list(frame.f_globals.values())

    def stand_in(self, optimizer: Any) -> Any:
        key, known = id(optimizer), self._stand_ins
        if key not in known:
            reference = weakref.ref(optimizer, lambda _: known.pop(key, None))
            known[key] = type(type(optimizer).__name__, (_StandIn,), {})(reference)
        return known[key]

    def begin(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self.log.phase != OTHER or self.recorder.in_update or not self._updates.on:
            return None
        return self._updates.open(self.stand_in(optimizer))

    def end(self, update: Any, result: Any, error: BaseException | None) -> None:
        self._updates.close(update, error)

    def _zeroing(self, line: Any, args: Any, kwargs: Any) -> Any:
        return self._updates.zeroing(line, (self.stand_in(args[0]),), kwargs)

    def _note_none(self) -> None:
        if self.recorder.probes[ForwardProbe].trains and not self.recorder.updates and self._updates.on:
            self.recorder.rank.note(
                "No optimizer step was seen, so optimizer_ms and lr are missing. "
                "Any update of the weights is counted under other."
            )
