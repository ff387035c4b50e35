"""CUPTI's records, added to those of torch's real CPU profiler.

Each launch leaves a marker in the CPU profiler, which so gives it a true time and the operator around it.
When the profiler stops, the markers become runtime calls, overhead records and kernels.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

_MARKER = "simulated launch "


@dataclass
class Launch:
    call: str
    kernel: str
    index: int
    start_ms: float
    ms: float
    overheads: list[str]


@dataclass
class Record:
    """One of Kineto's events. What a record does not have is 0."""

    category: str
    title: str
    start: int
    end: int
    thread: int = 0
    own: int = 0
    linked: int = 0
    index: int = -1

    def __getattr__(self, name):
        on_gpu = self.category == "kernel"
        values = {
            "name": self.title,
            "start_ns": self.start,
            "end_ns": self.end,
            "duration_ns": self.end - self.start,
            "start_thread_id": self.thread,
            "correlation_id": self.own,
            "linked_correlation_id": self.linked,
            "device_index": self.index,
            "device_type": DeviceType.CUDA if on_gpu else DeviceType.CPU,
            "is_user_annotation": False,
        }
        if name not in values:
            raise AttributeError(name)
        return lambda: values[name]


class Result:
    def __init__(self, events):
        self._events = events

    def events(self):
        return self._events

    def save(self, path):
        """As a Chrome trace."""
        rows = [
            {
                "ph": "X",
                "cat": "user_annotation"
                if each.is_user_annotation()
                else getattr(each, "category", "cpu_op"),
                "name": each.name(),
                "ts": (each.start_ns() - self._events[0].start_ns()) / 1e3,
                "dur": each.duration_ns() / 1e3,
                "args": {"correlation": each.correlation_id()} if isinstance(each, Record) else {},
            }
            for each in self._events
        ]
        Path(path).write_text(json.dumps({"traceEvents": rows}))


class Cupti:
    def __init__(self, card):
        self.card = card
        self.attached = False  # it stays so after the profile
        self.launches = None  # a list while it records
        self._loaded = set()

    def record(self, call, kernel, index, start_ms, ms, blocked):
        if self.launches is None:
            return
        overheads = ["Command Buffer Full"] * blocked
        if not self.launches:
            overheads.append("Activity Buffer Request")
        if kernel not in self._loaded:
            self._loaded.add(kernel)
            overheads.append("Lazy Function Loading")
        with torch._C._profiler._RecordFunctionFast(f"{_MARKER}{len(self.launches)}"):
            self.launches.append(Launch(call, kernel, index, start_ms, ms, overheads))

    def _complete(self, result):
        launches, self.launches = self.launches, None
        if launches is None:
            return result
        events, stacks = [], {}
        for event in sorted(result.events(), key=lambda each: (each.start_ns(), -each.end_ns())):
            thread = event.start_thread_id()
            stack = stacks.setdefault(thread, [])
            while stack and stack[-1].end_ns() < event.end_ns():
                stack.pop()
            if event.name() == "PythonDispatchMode":  # the simulator itself
                continue
            if not event.name().startswith(_MARKER):
                stack.append(event)
                events.append(event)
                continue
            number = int(event.name().removeprefix(_MARKER))
            launch, parent = launches[number], stack[-1].correlation_id() if stack else 0
            # CUPTI counts its calls apart from torch's operators, so their ids collide.
            call = Record(
                "cuda_runtime", launch.call, event.start_ns(), event.end_ns(), thread, number + 1, parent
            )
            events.append(call)
            events += [
                replace(call, category="overhead", title=name, own=parent, linked=0)
                for name in launch.overheads
            ]
            # A kernel is only reported once it has run.
            if launch.start_ms + launch.ms <= self.card.now_ms:
                start = events[0].start_ns() + round((launch.start_ms - launches[0].start_ms) * 1e6)
                span = {"start": start, "end": start + round(launch.ms * 1e6), "index": launch.index}
                events.append(replace(call, category="kernel", title=launch.kernel, **span))
        return Result(events)

    def stand_ins(self):
        """(owner, name, replacement) for each."""
        real = torch._C._autograd
        prepare, enable, disable = real._prepare_profiler, real._enable_profiler, real._disable_profiler
        cpu = {ProfilerActivity.CPU}

        def enable_both(config, activities, *args, **kwargs):
            if ProfilerActivity.CUDA in activities:
                self.attached, self.launches = True, []
            return enable(config, cpu, *args, **kwargs)

        functions = {
            "_prepare_profiler": lambda config, _, *args, **kwargs: prepare(config, cpu, *args, **kwargs),
            "_enable_profiler": enable_both,
            "_disable_profiler": lambda: self._complete(disable()),
        }
        owners = (real, torch.autograd.profiler)
        return [
            *((owner, name, function) for owner in owners for name, function in functions.items()),
            *(
                (owner, "_supported_activities", lambda: {*cpu, ProfilerActivity.CUDA})
                for owner in (torch.autograd, torch.autograd.profiler)
            ),
        ]
