"""Records torch's operators and kernels, each under the label that was current when it began.

`torch.profiler` waits for the device when it stops, and builds a slow tree of Python objects. So this uses
the private calls beneath it.
"""

from __future__ import annotations

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any, Generic, TypeVar

import torch

from nbtrain.capture.probes.base import Probe
from nbtrain.devices import cuda
from nbtrain.devices.tensor_bytes import no_kineto_lines, profiler_is_warming_up

L = TypeVar("L")
_autograd: Any = torch._C._autograd
_MARK = "nbtrain label"
# CUPTI's records of its own and the driver's work. They look like operators, and take their parent's id.
_CUPTI_OVERHEAD = frozenset(
    {"Activity Buffer Request", "Buffer Flush", "Command Buffer Full", "Driver Compiler", "Instrumentation"}
    | {"Lazy Function Loading", "Resource", "Runtime Triggered Module Loading", "Unknown", "Unrecognized"}
)
_ENGINE = "autograd::engine::evaluate_function: "


@dataclass(eq=False)
class Operator(Generic[L]):
    name: str
    label: L
    event: Any
    parent: Operator[L] | None
    self_ms: float
    kernels: list[tuple[str, float]] = field(default_factory=list)  # name and milliseconds


class UserProfilerWatch:
    """Watches for a profiler of the user's, and stops our recordings before it starts.

    One with a schedule comes and goes, so once one has been seen, torch's profiler is left to it.
    """

    def __init__(self, probe: Probe) -> None:
        self._seen = profiler_is_warming_up()
        owner = torch.autograd.profiler
        for name in ("_prepare_profiler", "_enable_profiler"):
            probe.patch(owner, name, self._stopping_ours(getattr(owner, name)))

    @property
    def has_profiler(self) -> bool:
        self._seen |= torch.autograd.profiler._is_profiler_enabled
        return bool(self._seen or _autograd._profiler_enabled())

    def _stopping_ours(self, start: Callable[..., Any]) -> Callable[..., Any]:
        def start_theirs(*args: Any, **kwargs: Any) -> Any:
            self._seen = True
            for recording in list(_running):
                recording.displaced = True
                recording.stop()
            return start(*args, **kwargs)

        return start_theirs


class Recording(Generic[L]):
    """Start and stop it on one thread, outside any backward pass. A label of None is left out."""

    def __init__(self) -> None:
        self.on = False
        self.displaced = False  # the user started a profiler of their own
        self._labels: list[L | None] = []
        self._result: Any = None
        self._thread = get_ident()

    def start(self, *, kernels: bool = False, shapes: bool = False) -> None:
        api = torch._C._profiler
        config = api.ProfilerConfig(
            api.ProfilerState.KINETO, shapes, False, False, False, False, api._ExperimentalConfig()
        )
        activities = {api.ProfilerActivity.CPU, *([api.ProfilerActivity.CUDA] if kernels else [])}
        # Not `record_function` blocks: one may stay open from one recording into the next, and would then
        # write to memory that has been freed.
        scopes = {api.RecordScope.FUNCTION, api.RecordScope.BACKWARD_FUNCTION}
        with no_kineto_lines():
            _autograd._prepare_profiler(config, activities)
            _autograd._enable_profiler(config, activities, scopes)
        self.on = True
        _running.add(self)
        cuda.Cupti.attached |= kernels

    def stop(self) -> None:
        if self.on and self._thread == get_ident():
            self.on = False
            _running.discard(self)
            if _autograd._profiler_enabled():
                with no_kineto_lines():
                    self._result = _autograd._disable_profiler()

    def label(self, label: L | None) -> None:
        if self.on and (not self._labels or label != self._labels[-1]):
            self._labels.append(label)
            with torch._C._profiler._RecordFunctionFast(f"{_MARK} {len(self._labels) - 1}"):
                pass

    def operators(self) -> list[Operator[L]]:
        """Once it has stopped: each before those that it called. It lets go of the profiler's events."""
        result, self._result = self._result, None
        return [] if result is None else read_events(result.events(), self._labels)


def read_events(events: Iterable[Any], labels: Sequence[L | None]) -> list[Operator[L]]:
    marks, kernels = [], []
    calls: list[tuple[int, int, int, str, Any]] = []
    launches: dict[int, int] = {}  # the times of calls into CUDA, whose ids are those of their kernels
    for event in events:
        name = event.name()
        if event.device_type() != _autograd.DeviceType.CPU:
            kernels.append(event)
        elif name.startswith(_MARK):
            marks.append((event.start_ns(), int(name[len(_MARK) :])))
        elif event.linked_correlation_id() or (name.startswith("cu") and "::" not in name):
            launches[event.correlation_id()] = event.start_ns()
        elif name not in _CUPTI_OVERHEAD:
            calls.append((event.start_ns(), -event.end_ns(), len(calls), name, event))
    marks.sort()
    times = [time for time, _ in marks]

    def label_at(time: int) -> L | None:
        index = bisect_right(times, time) - 1
        return labels[marks[index][1]] if index >= 0 else None

    operators: list[Operator[L]] = []
    by_id: dict[int, Operator[L]] = {}
    stacks: dict[int, list[tuple[int, Operator[L]]]] = defaultdict(list)
    for start, minus_end, _, name, event in sorted(calls):
        label, end = label_at(start), -minus_end
        # Each operator has an id of its own, so this also drops overhead records under other names.
        if label is None or end < start or not event.correlation_id() or event.correlation_id() in by_id:
            continue
        stack = stacks[event.start_thread_id()]
        while stack and stack[-1][0] < end:
            stack.pop()
        parent = stack[-1][1] if stack else None
        operator = Operator(name.removeprefix(_ENGINE), label, event, parent, (end - start) / 1e6)
        if parent is not None:
            parent.self_ms -= operator.self_ms
        stack.append((end, operator))
        operators.append(operator)
        by_id[event.correlation_id()] = operator
    for event in kernels:
        owner = by_id.get(event.linked_correlation_id())
        if owner is None and (label := label_at(launches.get(event.correlation_id(), -1))) is not None:
            # Launched by an extension or a CUDA graph, with no operator around it.
            operators.append(owner := Operator("", label, None, None, 0.0))
        if owner is not None:
            owner.kernels.append((event.name(), (event.end_ns() - event.start_ns()) / 1e6))
    return operators


_running: set[Recording[Any]] = set()


def _stop_in_child() -> None:
    # A forked DataLoader worker would pile up events for as long as it lives.
    if any(recording._thread == get_ident() for recording in _running):
        _autograd._enable_record_function(False)
    for recording in _running:
        recording.on = False
    _running.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
