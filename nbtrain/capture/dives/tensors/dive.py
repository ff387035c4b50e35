"""`--tensors`: traces two steps and describes the second, which knows what the first left behind."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nbtrain.capture.dives.base import Dive, SamplingWindow
from nbtrain.capture.dives.modules.names import ModuleNames, Named
from nbtrain.capture.dives.tensors.tables import TracedStep, describe_place, name_of
from nbtrain.capture.dives.tensors.tracer import MAX_EVENTS, Tracer
from nbtrain.capture.measurements.backward import BackwardProbe
from nbtrain.capture.measurements.fetches import FetchProbe
from nbtrain.capture.measurements.forward import ForwardProbe
from nbtrain.capture.measurements.updates import UpdateProbe
from nbtrain.capture.recorder import Recorder
from nbtrain.devices import autograd_graph
from nbtrain.devices.base import MemoryWatch
from nbtrain.devices.torch_compat import MissingTorchName, uncompiled
from nbtrain.devices.torch_compat.tensors import (
    DISPATCH_MODES,
    can_read_packed,
    following_inference_mode,
    saved_by,
)
from nbtrain.errors import ArgumentError
from nbtrain.patching import also_in_children

# Reading the CPU's allocator costs as much as tracing. If the first window finds that less than this share of
# the peak was out of sight, the later one does without.
_NEGLIGIBLE = 0.005
_SOUGHT = Tensor, Optimizer


class _Lap(NamedTuple):
    """The allocator's own figures between two of the tracer's events."""

    opened: int  # the event at which its watch began
    start: int
    stop: int
    start_bytes: int
    peak_bytes: int


class _Trace:
    def __init__(self, tracer: Tracer, window: SamplingWindow) -> None:
        self.tracer, self.window = tracer, window
        self.laps: list[_Lap] = []
        self.stop = 0  # the event after its last step
        self.watch: MemoryWatch | None = None
        self.device: torch.device | None = None  # of the watch
        self.lap_from = (0, 0, 0)  # as in `_Lap`: opened, start, start_bytes
        self.running: Named | None = None


class TensorDive(Dive[_Trace]):
    name, option = "peak_parts", "tensors"
    # Memory most often runs out in the first two steps: the second is the first with the optimizer's state.
    first_length, plan = 2, (2,)

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._name = self.guarded(ModuleNames().of)
        self._depth = 0  # of the dispatch modes that are older than the profile
        self._reads_allocator = True

    def install(self) -> None:
        super().install()
        self.patches().wrap(torch.inference_mode, "__exit__", following_inference_mode)
        self.recorder.on_start.append(self.guarded(self._note_depth))
        self.recorder.on_stop.append(self.guarded(self._explain_failure))

    def _note_depth(self) -> None:
        self._depth = len(DISPATCH_MODES.get()())

    def begin(self, window: SamplingWindow) -> _Trace:
        trace = _Trace(tracer := Tracer(self.fail), window)
        forward, updates = self.recorder.probes[ForwardProbe], self.recorder.probes[UpdateProbe]

        def before_forward(model: nn.Module, *inputs: Any) -> None:
            if trace.device != self.recorder.tracker.device.torch_device:
                self._lap(trace)
            tracer.note_model(model)
            tracer.note_batch(inputs)

        for tap, listener in (
            (forward.on_begin, before_forward),
            (self.recorder.probes[FetchProbe].on_batch, lambda batch, _: tracer.note_batch(batch)),
            (self.recorder.probes[BackwardProbe].on_begin, tracer.before_backward),
            (updates.on_end, lambda optimizer, _: tracer.note_optimizer(optimizer)),
        ):
            tap.append(guarded := self.guarded(listener))
            self.undo(lambda tap=tap, guarded=guarded: tap.remove(guarded))  # type: ignore[misc]
        self.patch(forward.calls, "inside", self._call)
        self.patch(forward.calls, "passes_in", None)
        self.undo(lambda: self._close_watch(trace))
        self.follow_phases(lambda phase: self._mark(trace, phase))
        self._mark(trace, self.log.phase)
        tracer.start(self._depth, lambda stop: self.undo(also_in_children(stop)))
        return trace

    def pause(self, data: _Trace) -> None:
        data.tracer.note_gradients()
        self._lap(data)
        data.tracer.on, data.stop = False, len(data.tracer.events)

    def is_useful(self, data: _Trace) -> bool:
        if data.stop >= MAX_EVENTS:
            self.info["missing"] = (
                f"--tensors follows at most {MAX_EVENTS // 2:,} tensors, and there were more."
            )
        elif data.laps and data.device == torch.device("cpu") and not data.window.steady:
            step, unseen, _ = self._last_step(data)
            self._reads_allocator = unseen is None or unseen > _NEGLIGIBLE * step.levels[step.peak_at]
        return 0 < data.stop < MAX_EVENTS

    @uncompiled
    def _call(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if (trace := self.data) is None:
            return call(*args, **kwargs)
        outer, path = trace.running, trace.tracer.module
        if named := self._name(module, outer):
            trace.running, trace.tracer.module = named, named.path
        try:
            return call(*args, **kwargs)
        finally:
            trace.running, trace.tracer.module = outer, path

    def _mark(self, trace: _Trace, phase: int) -> None:
        tracer, label = trace.tracer, (trace.window.segment, trace.window.steps)
        if tracer.on:
            if not tracer.marks or tracer.marks[-1].label != label:
                self._lap(trace)
                tracer.since, tracer.has_seen_a_step = len(tracer.events), trace.window.steps > 0
            tracer.mark(phase, label)

    def _lap(self, trace: _Trace) -> None:
        """Read the allocator. On the CPU that takes torch's profiler, which may be the user's."""
        tracker, now = self.recorder.tracker, len(trace.tracer.events)
        with contextlib.suppress(ArgumentError, MissingTorchName):
            if trace.device != tracker.device.torch_device:
                self._close_watch(trace)
                if tracker.settled and tracker.watch is not None and self._reads_allocator:
                    trace.device, trace.laps = tracker.device.torch_device, []
                    trace.watch = tracker.device.watch_memory(exact=True)
                    trace.lap_from = now, now, trace.watch.start_bytes
            elif (watch := trace.watch) is not None:
                (opened, start, start_bytes), trace.watch = trace.lap_from, None
                reading = watch.lap()
                trace.laps.append(_Lap(opened, start, now, start_bytes, reading.peak_bytes))
                trace.watch, trace.lap_from = watch, (opened, now, reading.end_bytes)

    def _close_watch(self, trace: _Trace) -> None:
        watch, trace.watch = trace.watch, None
        if watch is not None:
            with contextlib.suppress(ArgumentError):
                watch.close()

    def write(self, window: SamplingWindow, data: _Trace) -> None:
        step, unseen, held = self._last_step(data)
        self.publish(step.parts(unseen or 0))
        self.publish(step.timeline(unseen or 0, held), "memory_timeline")
        self.info["remarks"] = []
        if unseen is None and self._reads_allocator:
            self.remark("The allocator could not be read, so workspaces and compiled graphs are left out.")

    def _last_step(self, trace: _Trace) -> tuple[TracedStep, int | None, int]:
        """Also the bytes of its peak that were not seen, if known, and those that are always there."""
        marks, window = trace.tracer.marks, trace.window
        counted = [mark for mark in marks if mark.label[0] in window.counted]
        shown = [mark for mark in counted if not window.steps or mark.label[1] == counted[-1].label[1]]
        stop = next((mark.at for mark in marks if mark.at > shown[-1].at), trace.stop)
        device = self.recorder.tracker.device.torch_device
        step = TracedStep(trace.tracer, device, shown[0].at, stop, failed=False)
        if not (laps := [lap for lap in trace.laps if step.start <= lap.start < lap.stop <= stop]):
            return step, None, 0
        unseen = max(_allocator_peak(step, lap, device) for lap in laps) - int(step.levels[step.peak_at])
        held = 0 if device.type == "cpu" else laps[0].start_bytes - int(step.levels[laps[0].start - 1])
        return step, max(unseen, 0), max(held, 0)

    def _explain_failure(self) -> None:
        """The traceback still holds the failed step's tensors, also where the step was not traced."""
        if not self.recorder.rank.state.get("error", {}).get("out_of_memory"):
            return
        trace, tracker = self.data, self.recorder.tracker
        traced = trace is not None and trace.tracer.on
        tracer = trace.tracer if trace is not None and traced else Tracer(self.fail)
        tracer.on = False
        _note_all_that_is_alive(tracer)
        start, stop, device = 0, len(tracer.events), tracker.device.torch_device
        self.info.update({"turn": -1, "steps": 0, "remarks": [], "failed_in": {}})
        if trace is not None and traced:
            start = next(mark.at for mark in tracer.marks if mark.label[1] == tracer.marks[-1].label[1])
            if tracer.failure is not None and tracer.failure[0] > start:
                stop, operator, place = tracer.failure
                self.info["failed_in"] = {"operation": name_of(operator), **describe_place(place)}
        else:
            self.remark("That step was not traced, so its tensors have no module or line.")
        step, unseen = TracedStep(tracer, device, start, stop, failed=True), 0
        if device.type != "cpu" and (watch := tracker.watch_part()) is not None:
            unseen = max(watch.close().end_bytes - int(step.levels[-1]), 0)
        self.publish(step.parts(unseen))
        self.publish(step.timeline(unseen, unseen) if traced else [], "memory_timeline")
        self.switch_off()


def _allocator_peak(step: TracedStep, lap: _Lap, device: torch.device) -> int:
    """The CPU's counter knows only the blocks that were made since it began."""
    if device.type != "cpu":
        return lap.peak_bytes
    older = [life for life in step.lives if life.born < lap.opened and lap.start <= life.died < lap.stop]
    counted = step.levels[lap.start - 1 : lap.stop].copy()
    for life in older:
        counted[life.died - lap.start + 1 :] += life.size
    inside_operators = lap.peak_bytes - lap.start_bytes - (counted.max() - counted[0])
    return int(step.levels[lap.start - 1 : lap.stop].max() + inside_operators)


def _note_all_that_is_alive(tracer: Tracer) -> None:
    """Any library's tensors are among these, so one that cannot be read is left out."""
    things = [each for each in gc.get_objects() if issubclass(type(each), _SOUGHT)]
    nodes: set[Any] = set()
    for thing in things:
        with contextlib.suppress(Exception):
            if isinstance(thing, Optimizer):
                tracer.note_optimizer(thing)
            elif isinstance(thing, nn.Parameter):
                tracer.note([thing], "weights")
                tracer.note([thing.grad] if thing.is_leaf else [], "gradients")
    for thing in things:
        with contextlib.suppress(Exception):
            if thing.grad_fn is not None:
                tracer.note([thing], "activations")
                for node in autograd_graph.walk([thing], nodes) if can_read_packed() else ():
                    tracer.note(saved_by(node), "activations")
    for thing in things:
        with contextlib.suppress(Exception):
            tracer.note([thing], "other")
