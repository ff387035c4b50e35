"""The `optimizer` phase, and each update's loss, gradient norm and learning rate."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from threading import get_ident
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nbtrain.capture.compiling import uncompiled
from nbtrain.capture.losses import first_value
from nbtrain.capture.probes.backward import BackwardProbe
from nbtrain.capture.probes.base import Probe
from nbtrain.capture.probes.forward import ForwardProbe
from nbtrain.capture.probes.gradients.monitor import GradientProbe, Layers, Norms
from nbtrain.capture.probes.gradients.update_ratios import WeightSample
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.slots import Slots
from nbtrain.capture.source_lines import Line, calling_line
from nbtrain.capture.stretch import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, OVERHEAD, Stretch
from nbtrain.devices import clock
from nbtrain.devices.base import Later

_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__
# Update-to-weight ratios may take about this share of the run's time.
_RATIO_BUDGET = 1 / 1000
# A step gets a second look at memory, so that the last one's peak ends with it, if it is long enough for that
# to cost little. A loader that runs out ends the last step anyway, so with one the bar is higher.
_SLOW_STEP_S, _SLOW_FETCHED_STEP_S = 0.002, 0.05


def _steps_on_stack() -> int:
    frame: FrameType | None = sys._getframe(1)
    count = 0
    while frame is not None:
        count += frame.f_code is _STEP_WRAPPER
        frame = frame.f_back
    return count


@uncompiled
def _evaluate(closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return closure(*args, **kwargs)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class _Underway:
    """One update, from the start of `step()` until its values have arrived."""

    total: float | None = None  # the gradient norm, where it is known at once
    norms: Norms | None = None
    layers: Layers | None = None
    weights: WeightSample | None = None
    sampled = False
    skipped = False
    found_inf: Later | None = None
    evaluations = 0
    parameters: Sequence[int] = ()  # their ids, where the loss depends on them
    waits = False  # some of its values are on their way from a device

    def __init__(self, slot: int, outer: int, line: Line) -> None:
        self.slot, self.outer, self.line = slot, outer, line
        self.rates: list[Any] = []


class UpdateProbe(Probe):
    title = "Timing of optimizer steps"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._backward: BackwardProbe = recorder.probes[BackwardProbe]
        self._losses = self._backward.losses
        self._gradients: GradientProbe = recorder.probes[GradientProbe]
        self._slots = Slots(recorder.rank)
        self._underway: _Underway | None = None
        self._depth = 0
        self._any_zeroed = False  # gradients were thrown away since the last update
        self._closure_call = self.observed(_evaluate, self._before_closure, self._after_closure)
        self._without_optimizer = self._gradients.guarded(self._after_backward)
        # Set by other probes: called with each optimizer and its slot, just before and after it steps.
        self.on_begin: list[Callable[[Optimizer, int], None]] = []
        self.on_end: list[Callable[[Optimizer, int], None]] = []

    def install(self) -> None:
        self.undo(register_optimizer_step_pre_hook(self.guarded(self._before_step)).remove)
        self.undo(register_optimizer_step_post_hook(self.guarded(self._after_step)).remove)
        self.wrap(Optimizer, "zero_grad", self._before_zeroing, self.leave)
        self.wrap(nn.Module, "zero_grad", self._before_zeroing, self.leave)
        if self.recorder.options.grad_norms:
            self._backward.on_end.append(self._without_optimizer)
        self.recorder.on_recover = self._recover

    def reset(self) -> None:
        self._underway, self._depth = None, 0

    def enter(self) -> tuple[int, Line] | None:
        """Begin optimizer work that is not an update."""
        if self.recorder.phase != OTHER:
            return None
        line = calling_line(4)
        return self.recorder.switch(OPTIMIZER, line), line

    def _before_zeroing(self, owner: Optimizer | nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._losses.pending and not self._losses.muted and self.recorder.phase != BACKWARD:
            self._losses.zeroed(owner.parameters() if isinstance(owner, nn.Module) else _parameters(owner))
            self._any_zeroed = True
        return self.enter()

    def skip(self, optimizer: Optimizer) -> None:
        """The loss scaler did not call `optimizer.step()`."""
        update = self._begin(optimizer, calling_line())
        update.skipped = True
        self._measure(optimizer, update)
        self._end(update)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        if recorder.thread != get_ident() or recorder.phase in (BACKWARD, DATA):
            return None
        if self._depth:
            # A subclass calling `super().step()`, or a wrapper around another optimizer.
            if _steps_on_stack() > 1:
                self._depth += 1
                return None
            self._abandon()
        update = self._underway = self._begin(optimizer, calling_line(4))
        self._depth = 1
        for listener in self.on_begin:
            listener(optimizer, update.slot)
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if closure is None or not callable(closure):
            self._measure(optimizer, update)
            return None
        observed = functools.partial(self._closure_call, closure)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": observed}
        return (args[0], observed, *args[2:]), kwargs

    def _before_closure(self, *args: Any, **kwargs: Any) -> _Underway | None:
        if self._underway is not None:
            self._losses.muted = self._underway.evaluations > 0
        return self._underway

    def _after_closure(self, update: _Underway, result: Any, error: BaseException | None) -> None:
        self._losses.muted = False
        update.evaluations += 1
        optimizer = self._slots.optimizer(update.slot)
        if update.evaluations == 1 and error is None and optimizer is not None:
            self._measure(optimizer, update)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        recorder = self.recorder
        if not self._depth or recorder.thread != get_ident() or recorder.phase in (BACKWARD, DATA):
            return
        self._depth -= 1
        update = self._underway
        if not self._depth and update is not None:
            self._underway = None
            for listener in self.on_end:
                listener(optimizer, update.slot)
            self._end(update)

    def _recover(self) -> None:
        if self._depth and not _steps_on_stack():
            self._abandon()

    def _abandon(self) -> None:
        """`step()` raised, and the user's code carried on."""
        update, self._underway, self._depth = self._underway, None, 0
        if update is not None:
            self.recorder.when_read([], lambda stretch: self._losses.take())
            self.recorder.switch(update.outer)

    def _begin(self, optimizer: Optimizer, line: Line) -> _Underway:
        recorder = self.recorder
        slot, outer = self._slots.of(optimizer), recorder.phase
        if self._without_optimizer in self._backward.on_end:
            self._backward.on_end.remove(self._without_optimizer)
        recorder.boundaries.before_update(slot, line)
        if outer == FORWARD and recorder.phase != FORWARD:
            outer = OTHER
        recorder.switch(OPTIMIZER, line)
        return _Underway(slot, outer, line)

    def _measure(self, optimizer: Optimizer, update: _Underway) -> None:
        """Read the rates and gradients that the update is about to use."""
        recorder, gradients = self.recorder, self._gradients
        if recorder.capturing:
            return
        self._losses.pending = False
        if self._any_zeroed:
            self._any_zeroed, update.parameters = False, list(map(id, _parameters(optimizer)))
        for group in optimizer.param_groups:
            rate = group.get("lr")
            if type(rate) is not float:
                update.waits = True
                rate = recorder.reader.read(rate) if isinstance(rate, Tensor) else rate
            update.rates.append(rate)
        # A GradScaler leaves this and `grad_scale` on a fused optimizer, which unscales and skips by itself.
        if "found_inf" in optimizer.__dict__ and isinstance(found := vars(optimizer)["found_inf"], Tensor):
            update.found_inf, update.waits = recorder.reader.read(found), True
        if gradients.clip_norm is not None:
            if update.slot == 0:
                recorder.rank.state["clip_norm"] = gradients.clip_norm
            gradients.clip_norm = None
        if recorder.options.grad_norms and gradients.on:
            recorder.switch(OVERHEAD)
            try:
                update.total = None if update.waits else gradients.quick_total(optimizer, update.slot)
                if update.total is None:
                    self._measure_gradients(optimizer, update)
            except Exception as error:
                update.norms = update.weights = None
                gradients.fail(error)
            recorder.switch(OPTIMIZER)

    def _measure_gradients(self, optimizer: Optimizer, update: _Underway) -> None:
        gradients, scale = self._gradients, vars(optimizer).get("grad_scale")
        parameters = _parameters(optimizer)
        update.waits = True
        update.norms = gradients.measure(
            parameters, self.recorder.reader.read(scale) if isinstance(scale, Tensor) else None
        )
        layers = update.layers = gradients.layers(update.slot, parameters)
        update.sampled = layers.is_due()
        if update.sampled and not update.skipped and (began := clock.now()) >= layers.next_ratios:
            update.weights = WeightSample(parameters)
            # Finishing costs about twice as much as beginning.
            layers.next_ratios = began + 3 * (clock.now() - began) / _RATIO_BUDGET

    def _end(self, update: _Underway) -> None:
        recorder = self.recorder
        stretch = recorder.stretch
        if update.waits or recorder.backlog.awaited:
            self._await(update)
        else:
            loss = self._losses.take(update.parameters)
            stretch.updates.append((update.slot, loss, update.total, update.rates, update.skipped))
        bar = _SLOW_FETCHED_STEP_S if stretch.fetches else _SLOW_STEP_S
        slow = recorder.meters.watch is not None and clock.now() - stretch.start > bar
        if slow:
            recorder.switch(OVERHEAD)
            recorder.lap_memory()
        recorder.leave(update.outer, update.line)
        recorder.lapped = slow

    def _await(self, update: _Underway) -> None:
        recorder = self.recorder
        recorder.switch(OVERHEAD)
        laters: list[Any] = [part for part in (*update.rates, update.found_inf) if hasattr(part, "values")]
        if update.norms is not None:
            laters += update.norms.laters()
        if update.weights is not None:
            laters += update.weights.finish(recorder.reader)
        if any(later.values == [] for later in laters):
            # The reader was full. The update still counts, and must take its loss with it.
            laters, update.rates, update.norms, update.found_inf = [], [], None, None
        recorder.when_read(laters, lambda stretch: self._arrived(stretch, update))

    def _arrived(self, stretch: Stretch, update: _Underway) -> None:
        skipped = update.skipped or (update.found_inf is not None and first_value(update.found_inf) != 0)
        rates = [
            first_value(rate) if hasattr(rate, "values") else float(rate)
            for rate in update.rates
            if rate is not None
        ]
        total, layers = update.total, update.layers
        if update.norms is not None and layers is not None:
            total, each = self._gradients.total(update.norms, layers)
            if layers.idle:
                layers.idle = {key: name for key, name in layers.idle.items() if not each.get(key)}
            first_bad = total is not None and not (math.isfinite(total) or skipped or layers.seen_non_finite)
            layers.seen_non_finite |= first_bad
            if update.sampled or first_bad:
                ratios = None if update.weights is None or skipped else update.weights.by_parameter()
                self._gradients.keep(stretch, layers, each, ratios)
        stretch.updates.append((update.slot, self._losses.take(update.parameters), total, rates, skipped))

    def _after_backward(self) -> None:
        """Until an optimizer shows itself, each backward is a step, and the norm is that of the models."""
        recorder, gradients = self.recorder, self._gradients
        recorder.switch(OVERHEAD)
        models = recorder.probes[ForwardProbe].models
        parameters = {id(parameter): parameter for model in models for parameter in model.parameters()}
        norms = gradients.measure(parameters.values(), gradients.scale)

        def arrived(stretch: Stretch) -> None:
            stretch.grad_norm = gradients.total(norms)[0]

        recorder.when_read(norms.laters(), arrived)
