"""`--modules`: time, parameters, saved activations and FLOPs for each module."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from nbtrain.capture.dives.base import Dive, SamplingWindow
from nbtrain.capture.dives.call_tree import Entry, sum_known
from nbtrain.capture.dives.kineto import UserProfilerWatch
from nbtrain.capture.dives.modules.names import ModuleNames, Named
from nbtrain.capture.dives.modules.timer import BACKWARD_SIDE, FORWARD_SIDE, ModuleTimer
from nbtrain.capture.measurements.forward import ForwardProbe
from nbtrain.capture.recorder import Recorder
from nbtrain.devices import torch_compat
from nbtrain.devices.torch_compat import MissingTorchName, profiler, set_dynamo, tensors, uncompiled

OUTSIDE = "(outside modules)"


class ModuleDive(Dive[ModuleTimer]):
    name = option = "modules"
    # The profiler that counts FLOPs slows a step a little, so it has a window before the one that is timed.
    plan = (1, 3)

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._names = ModuleNames()
        self._forward: ForwardProbe = recorder.probes[ForwardProbe]
        self._counts: list[tuple[SamplingWindow, ModuleTimer]] = []
        self._user_profiler: UserProfilerWatch | None = None
        self._why_no_flops = "that needs torch's profiler, which was in use"

    def install(self) -> None:
        super().install()
        try:
            profiler.SWAP_TENSORS.locate()
            self._user_profiler = UserProfilerWatch(self)
        except MissingTorchName as error:
            self._why_no_flops = str(error)
        self.patch(self._forward.calls, "inside", self._call)

    def begin(self, window: SamplingWindow) -> ModuleTimer:
        timer = ModuleTimer(self, window, self._names)
        self.patch(self._forward.calls, "passes_in", None)
        self._follow_backward(timer)
        self._follow_checkpoints(timer)
        if window.length == 1 and self._user_profiler and not self._user_profiler.has_profiler:
            self._counts.append((window, timer))
            self.undo(timer.recording.stop)
            timer.recording.start()
            self.wrap(*profiler.SWAP_TENSORS.locate(), lambda *_: timer.recording.restart())
            self.follow_phases(timer.on_phase)
            timer.on_phase(self.recorder.log.phase)
        return timer

    def pause(self, data: ModuleTimer) -> None:
        data.stop()

    def is_complete(self, data: ModuleTimer) -> bool:
        return self.recorder.queue.report_spans()

    @uncompiled
    def _call(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        timer, outer = self.data, None
        if timer is not None and self.on:
            dynamo = set_dynamo(None)
            try:
                # After a graph break, some of a compiled model's layers run as usual. It is measured whole.
                if dynamo is None and not torch.compiler.is_compiling():
                    outer = timer.enter(module, torch_compat.is_compiled(module))
            except Exception as error:
                self.fail(error)
            finally:
                set_dynamo(dynamo)
        if timer is None or outer is None:
            return call(*args, **kwargs)
        try:
            return call(*args, **kwargs)
        finally:
            try:
                if self.on:
                    timer.leave(outer)
            except Exception as error:
                self.fail(error)

    def _follow_backward(self, timer: ModuleTimer) -> None:
        # Not `wrap`: a checkpoint's inner pass runs on one of autograd's threads.
        run = torch_compat.RUN_BACKWARD.get()
        before, after = self.guarded(timer.before_backward), self.guarded(timer.after_backward)

        @uncompiled
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            token = before(*args, **kwargs)
            try:
                return run(*args, **kwargs)
            finally:
                if token is not None:
                    after(token)

        self.patch(*torch_compat.RUN_BACKWARD.locate(), run_backward)

    def _follow_checkpoints(self, timer: ModuleTimer) -> None:
        def nothing(*_: Any) -> None:
            pass

        name = tensors.checkpoint_generator()
        if self.optional(name, "The inputs that checkpoints save are left out of the saved activations"):
            self.wrap(*name.locate(), lambda *args, **kwargs: timer.checkpointed(args), nothing)
        if not tensors.can_read_packed():
            for name, by in ((tensors.PUSH_SAVE_HOOKS, 1), (tensors.POP_SAVE_HOOKS, -1)):
                self.wrap(*name.locate(), lambda *_, by=by: timer.hooks_changed(by), nothing)

    def _best_flops(self) -> dict[Named | None, float] | None:
        """For one step: each module's with its children's, and under None the whole step's."""
        for window, timer in reversed(self._counts):
            # Compiling runs operators on fake tensors, which would be counted.
            if (
                window is not self.window
                and window.counted
                and not (window.compiled or timer.recording.displaced)
            ):
                own: Counter[Entry] = Counter()
                for (segment, entry), count in timer.flops.items():
                    own[entry] += count if segment in window.counted else 0
                counts = _with_children(own)
                return defaultdict(float, {named: window.mean(count) for named, count in counts.items()})
        return None

    def write(self, window: SamplingWindow, data: ModuleTimer) -> None:
        self.recorder.queue.report_spans()
        self._names.recount()
        flops = self._best_flops()
        rows = _rows(window, data, flops)
        self.publish(sorted(rows, key=lambda row: -row["self_ms"]))
        self.info["own_ms"] = data.tree.own_ms
        self.info["remarks"] = []
        if flops is not None:
            self.info["flops"] = flops[None]
        elif any(each.compiled for each, _ in self._counts):
            self.remark("FLOPs were not counted, because the run was too short to get past compiling.")
        else:
            self.remark(f"FLOPs were not counted: {self._why_no_flops}.")
        if any(row["compiled"] for row in rows):
            self.remark("A compiled module is measured whole. To see its layers, profile it uncompiled.")
        if all(row["module"] == OUTSIDE for row in rows):
            self.remark("No module was called, or only from inside a compiled function.")


def _with_children(own: Counter[Entry]) -> Counter[Named | None]:
    totals: Counter[Named | None] = Counter()
    for entry, amount in own.items():
        for named in (None, *entry.lineage()):
            totals[named] += amount
    return totals


def _rows(
    window: SamplingWindow, timer: ModuleTimer, flops: dict[Named | None, float] | None
) -> list[dict[str, Any]]:
    root = timer.tree.root
    on_gpu = any(tally.timed for entry in root.descendants() for tally in entry.tallies.values())
    parents: dict[Named | None, Named | None] = {}
    sums: dict[Named | None, Counter[str]] = defaultdict(Counter)
    for entry in (*root.descendants(), root):
        for side, column in ((FORWARD_SIDE, "forward_ms"), (BACKWARD_SIDE, "backward_ms")):
            if tallies := entry.tallies_in(window.counted, side):
                parents.setdefault(entry.key, entry.parent.key if entry.parent else None)
                host = sum(tally.host for tally in tallies)
                ms = sum_known([0.0, *(tally.device_ms for tally in tallies)]) if on_gpu else host
                calls = sum(tally.calls for tally in tallies)
                sums[entry.key].update({"calls": calls, "self_ms": ms, f"self_{column}": ms})
                for named in entry.lineage() or [None]:
                    sums[named].update({column: ms, "host_ms": host})
    passes = [saved for segment, saved in timer.passes if segment in window.counted]
    for saved in passes:
        own: Counter[Named | None] = Counter()
        for entry, size in saved.items():
            own[entry.key] += size
        for named, size in _with_children(saved).items():
            sums[named] |= {
                "saved_bytes": own[None] if named is None else size,
                "self_saved_bytes": own[named],
            }
    rows = []
    for order, (named, parent) in enumerate(parents.items()):
        figures = sums[named]
        times = ["calls", "self_ms", "host_ms", "forward_ms", "self_forward_ms"]
        row: dict[str, Any] = {name: window.mean(figures[name]) for name in times}
        if passes or figures["backward_ms"]:
            row |= {name: window.mean(figures[name]) for name in ("backward_ms", "self_backward_ms")}
            row |= {name: figures[name] for name in ("saved_bytes", "self_saved_bytes")}
        if named is None:
            inside = [key for key, above in parents.items() if key is not None and above is None]
            row |= dict.fromkeys(("calls", "forward_ms", "self_forward_ms"), math.nan)
            row["flops"] = (
                math.nan if flops is None else max(flops[None] - sum(flops[key] for key in inside), 0)
            )
        else:
            row |= {"type": named.type, "parameters": named.parameters}
            row["flops"] = math.nan if flops is None else flops[named]
        place = {"module": named.path if named else OUTSIDE, "parent": parent.path if parent else ""}
        rows.append({**row, **place, "compiled": bool(named and named.compiled), "order": order})
    return rows
