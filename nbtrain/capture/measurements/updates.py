"""The `optimizer` phase, and each update's gradient norm and learning rate."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import repeat
from threading import get_ident
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from nbtrain.capture import active
from nbtrain.capture.hooks.optimizer_steps import is_nested_step, watch_steps
from nbtrain.capture.hooks.wrappers import Args, Kwargs, LeaveOut, contain, is_traced
from nbtrain.capture.log import ALL_PHASES, BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, OVERHEAD, Kind
from nbtrain.capture.measurements.backward import BackwardProbe
from nbtrain.capture.measurements.closures import Closures
from nbtrain.capture.measurements.forward import ForwardProbe
from nbtrain.capture.measurements.gradients.monitor import GradientProbe
from nbtrain.capture.measurements.optimizers import Optimizers, Tracked, parameters_of
from nbtrain.capture.probe import Probe
from nbtrain.capture.recorder import UNTRAINED, Recorder
from nbtrain.capture.sampling import Tap
from nbtrain.capture.source.lines import NOWHERE, PLUMBING, Line, calling_line, calling_stack, lines_at
from nbtrain.devices.base import PendingValue
from nbtrain.patching import Patches

_LR, _FLOAT = repeat("lr"), frozenset({float})
# The lines that called `step`, or that called a learning rate scheduler's wrapper of it.
_CALLERS, _OUTER_CALLERS = lines_at(4), lines_at(5)
_NO_RATES: tuple[Any, ...] = ()
_OTHER_THREAD = (
    "An optimizer stepped on another thread, and only the thread that starts a profile has steps. Train on "
    "this thread (`n_jobs=1`), or put `with nbtrain.profile():` inside the thread's function."
)


def _profiled_threads() -> list[int | None]:
    return [recorder.log.thread for recorder in active.recorders]


class UpdateProbe(Probe):
    """Like the wrappers, it spells out `log.switch` for the events of every step."""

    title = "Timing of optimizer steps"
    phase = OPTIMIZER

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._backward: BackwardProbe = recorder.probes[BackwardProbe]
        self._gradients: GradientProbe = recorder.probes[GradientProbe]
        self.optimizers = Optimizers(recorder, recorder.probes[ForwardProbe].models)
        self._tracker, self._send, self._known = recorder.tracker, recorder.reader.send, self.optimizers.known
        self._closures = Closures(self, self._backward)
        # A step inside a backward pass or a fetch is part of it.
        self._steps = self.hook(OPTIMIZER, within={*ALL_PHASES} - {BACKWARD, DATA})
        self._opened: Tracked | None = None  # the latest optimizer to step that is not torch's
        self._any_zeroed = False  # gradients were thrown away since the last update
        # Of the update under way: the phase that it interrupted, its line, and its learning rates.
        self._resume, self._rates, self._has_closure = (OTHER, NOWHERE), _NO_RATES, False
        self._tell_begin: Callable[..., None] | None = None
        self._tell_end: Callable[..., None] | None = None
        # Called with each optimizer and its index, just before and after it steps.
        self.on_begin = Tap(self, "_tell_begin", lambda _, tell: tell)
        self.on_end = Tap(self, "_tell_end", lambda _, tell: tell)

    def install(self) -> None:
        watch_steps(self.patches(), self._before_step, self.close)
        for owner in (Optimizer, nn.Module):
            self.time(owner, "zero_grad", OPTIMIZER, within={*ALL_PHASES} - {BACKWARD}, begin=self.zeroing)
        self._backward.on_end.append(self._gradients.measure_models)

    def reset(self) -> None:
        if self.recorder.in_update:
            self.log.add(Kind.ABANDONED)
        self._closures.end(measure=False)
        self.recorder.in_update, self._has_closure = None, False

    @property
    def between_steps(self) -> bool:
        """An update is done, and only the next phase will show that another step has begun."""
        return bool(self.recorder.updates) and not (self._backward.loss_pending or self.recorder.work)

    @property
    def is_outside_steps(self) -> bool:
        """Since the last update a loader has run out or a checkpoint was saved, and no batch has begun."""
        return (
            bool(self.recorder.updates)
            and self.recorder.work == UNTRAINED
            and not self._backward.loss_pending
        )

    def zeroing(self, line: Line, args: Args, kwargs: Kwargs) -> None:
        if self._backward.loss_pending and not self._backward.muted:
            parameters = args[0].parameters() if isinstance(args[0], nn.Module) else parameters_of(args[0])
            if (first := next((p for p in parameters if p.requires_grad), None)) is not None:
                self.log.record(Kind.ZEROED, id(first))
                self._any_zeroed = True
        if self.log.phase != OTHER:
            raise LeaveOut

    def skip(self, optimizer: Optimizer) -> None:
        """The loss scaler did not call `optimizer.step()`."""
        # No step is made, so those who listen for one are not told.
        with Patches() as patches:
            for name in ("_tell_begin", "_tell_end"):
                patches.set(self, name, None)
            tracked = self._begin(optimizer, self.log.phase)
            self.log.record(Kind.SKIPPED, None, (1.0,))
            self._measure(optimizer, tracked, skipped=True)
            self.close(tracked, None)

    def open(self, optimizer: Any) -> Tracked:
        """Begin the step of an optimizer that is not torch's. `close` ends it."""
        tracked = self._opened = self._begin(optimizer, self.log.phase)
        self._measure(optimizer, tracked)
        return tracked

    def _before_step(self, variables: dict[str, Any]) -> Tracked | None:
        if (
            (outer := self.log.phase) not in self._steps.within
            or self.log.thread != get_ident()
            or (not self._backward.loss_pending and is_traced())
        ):
            # On a GPU, autograd's own thread runs an optimizer that steps inside the backward pass.
            if outer != BACKWARD and self.log.thread and get_ident() not in _profiled_threads():
                self.recorder.rank.note(_OTHER_THREAD)
            return None
        try:
            optimizer, *more = variables["args"]
            if more or variables["kwargs"] or self.recorder.in_update:
                return self._begin_with(variables["func"], optimizer, *more, *variables["kwargs"].values())
            self._measure(optimizer, tracked := self._begin(optimizer, outer))
            return tracked
        except BaseException as error:
            contain(self, error, outer)
            return None

    def _begin_with(self, step: Any, optimizer: Optimizer, *arguments: Any) -> Tracked | None:
        has_closure, tracked = any(map(callable, arguments)), None
        if self.recorder.in_update not in (None, self._opened) and not is_nested_step():
            self.interrupted()  # Ctrl-C came just as the last step ended, so that one was never closed
        # Inside a step, this is a subclass calling `super().step()`, or a wrapper calling its optimizer.
        if not self.recorder.in_update:
            tracked = self._begin(optimizer, self.log.phase)
            measure = partial(self._measure, optimizer, tracked)
            if has_closure:  # the gradients are not there yet
                self._closures.begin(self._resume[1], measure)
                self.log.switch(OPTIMIZER)
            else:
                measure()
        if has_closure:
            self._has_closure = True
            self._closures.watch(step, optimizer)
        return tracked

    def _begin(self, optimizer: Optimizer, outer: int) -> Tracked:
        log, recorder, tracked = self.log, self.recorder, self._known.get(id(optimizer))
        if outer == OPTIMIZER:
            line = NOWHERE  # a loss scaler's call has named the line already
        elif PLUMBING[(line := next(_CALLERS))[0]] and PLUMBING[(line := next(_OUTER_CALLERS))[0]]:
            line = calling_line(7)
        self._resume = outer, line
        if tracked is None or recorder.work or outer == FORWARD:
            tracked = self._prepare(optimizer, tracked, line)
        tracked.updates += 1
        recorder.updates += 1
        log.phase = OVERHEAD
        log.append((log.stamp(), (Kind.UPDATE, OVERHEAD, line, tracked.place), None))
        recorder.in_update = tracked
        if self._tell_begin:
            self._tell_begin(optimizer, tracked.index)
        return tracked

    def _prepare(self, optimizer: Optimizer, tracked: Tracked | None, line: Line) -> Tracked:
        if self.recorder.work == UNTRAINED:
            self.recorder.between_calls(line, apart=True)
        if tracked is None:
            self.log.switch(OVERHEAD, line)
            tracked = self.optimizers.meet(optimizer)
            self.log.add(Kind.LOOP, calling_stack())
            self._backward.optimized |= tracked.parameters
            self._backward.on_end.remove(self._gradients.measure_models)
        elif self._resume[0] == FORWARD:
            # The training loop itself is in a module's `forward`, so look through that module.
            self._resume = OTHER, line
            self.log.switch(OTHER, line)
        return tracked

    def _measure(self, optimizer: Optimizer, tracked: Tracked, skipped: Any = False) -> None:
        """Read the rates and gradients that the update is about to use. It ends our own work."""
        if self._tracker.is_capturing():
            self._rates = _NO_RATES
            self.log.switch(OPTIMIZER)
            return
        log, self._backward.loss_pending, scale = self.log, False, None
        self._rates = (*map(dict.get, optimizer.param_groups, _LR),)
        if self._any_zeroed or "found_inf" in optimizer.__dict__ or {*map(type, self._rates)} != _FLOAT:
            skipped, scale = self._read_more(optimizer, skipped)
        kind, layout, norms = self._gradients.measure_update(optimizer, tracked, scale, skipped)
        self._send()
        log.phase = OPTIMIZER
        log.append((log.stamp(), (kind, OPTIMIZER, NOWHERE, layout), norms))

    def _read_more(self, optimizer: Optimizer, skipped: Any) -> tuple[bool | PendingValue, Tensor | None]:
        """Returns whether the update is skipped, and the loss scale that is still in the gradients."""
        log, hold = self.log, self.recorder.reader.hold
        if self._any_zeroed:
            self._any_zeroed = False
            log.record(Kind.PARAMETERS, tuple(map(id, parameters_of(optimizer))))
        if {*map(type, self._rates)} != _FLOAT:
            rates, self._rates = self._rates, _NO_RATES
            for rate in (rate for rate in rates if rate is not None):
                log.record(
                    Kind.RATE,
                    None,
                    hold(rate.detach().clone()) if isinstance(rate, Tensor) else (float(rate),),
                )
        # A GradScaler leaves these on a fused optimizer, which unscales and skips by itself.
        found, scale = vars(optimizer).get("found_inf"), vars(optimizer).get("grad_scale")
        if not isinstance(found, Tensor):
            return skipped, None
        log.record(Kind.SKIPPED, None, skipped := hold(found.detach().clone()))
        return skipped, scale if isinstance(scale, Tensor) else None

    def close(self, tracked: Tracked, error: BaseException | None) -> None:
        log, recorder, (outer, line) = self.log, self.recorder, self._resume
        try:
            if (error or self._has_closure or not recorder.in_update) and not self._tidy(error):
                return
            if self._tell_end:
                self._tell_end(tracked.optimizer(), tracked.index)
            recorder.in_update, log.phase = None, OVERHEAD
            log.append((log.stamp(), (Kind.UPDATED, OVERHEAD, NOWHERE, len(self._rates)), self._rates))
            reading, log.phase = recorder.do_own_work(), outer
            log.append((log.stamp(), (Kind.MEMORY if reading else Kind.SWITCH, outer, line, None), reading))
        except BaseException as fault:
            contain(self, fault, outer)

    def _tidy(self, error: BaseException | None) -> bool:
        """After a closure or an error. Says whether the update was made."""
        if not self.recorder.in_update:  # an interrupt has ended it
            return False
        if error is not None:
            self.blame(error)
            self.reset()
            self.log.switch(*self._resume)
            return False
        self._has_closure = False
        self._closures.end(measure=True)
        return True
