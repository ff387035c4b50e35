"""Times a function over many calls."""

from __future__ import annotations

import contextlib
import html
import inspect
import operator
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from nbtrain.devices import clock, resolve, synchronize_all
from nbtrain.devices.base import Device, MemoryWatch, Timeline
from nbtrain.devices.cuda import Cupti, capturing
from nbtrain.devices.selection import devices_in_use
from nbtrain.errors import ArgumentError, ArgumentTypeError
from nbtrain.units import format_bytes, format_count, format_ms

_WARMUP_MS = 50.0
_MEASURE_MS = 500.0
_MOST_CALLS = 1000
_SLOW_CALL_MS = 2000.0
_MARKS_BETWEEN_READS = 2048


@dataclass(frozen=True, eq=False, repr=False)
class Benchmark:
    """What `bench` measured. It prints itself, and `nbtrain.compare` takes two of them.

    >>> result = nbtrain.bench(lambda: a @ b)
    >>> result.median_ms, result.iqr_ms, result.peak_bytes
    """

    name: str | None
    samples_ms: list[float]  # each timed call, in order
    first_ms: float  # the very first call, with any compiling or loading; it is not among the samples
    host_ms: float  # the median time until a call returned, which on a GPU is before its work is done
    warmup: int  # untimed calls between the first and the samples
    peak_bytes: int | None
    peak_increase_bytes: int | None  # above the level before the timed calls
    device: str
    time_source: str
    memory_source: str | None
    notes: tuple[str, ...] = ()

    @property
    def median_ms(self) -> float:
        return statistics.median(self.samples_ms)

    @property
    def iqr_ms(self) -> float:
        """The width of the middle half of the samples. NaN for a single sample."""
        if len(self.samples_ms) < 2:
            return float("nan")
        low, _, high = statistics.quantiles(self.samples_ms, method="inclusive")
        return high - low

    def __repr__(self) -> str:
        facts = [f"  {label:<12}{text}" for label, text in self._facts()]
        return "\n".join([self._headline(), *facts, *self.notes])

    def _repr_html_(self) -> str:
        row = (
            '<tr style="background:none">'
            '<td style="text-align:left;padding:1px 12px 1px 0;opacity:.7">{}</td>'
            '<td style="text-align:left;padding:1px 0">{}</td></tr>'
        )
        rows = "".join(row.format(label, html.escape(text)) for label, text in self._facts())
        notes = "".join(f"<div>{html.escape(note)}</div>" for note in self.notes)
        headline = html.escape(self._headline())
        return f'<div><b>{headline}</b><table style="margin:4px 0">{rows}</table>{notes}</div>'

    def _headline(self) -> str:
        return f"{f'{self.name}: ' if self.name else ''}{format_ms(self.median_ms)} per call on {self.device}"

    def _facts(self) -> list[tuple[str, str]]:
        samples = self.samples_ms
        facts = [("median of", f"{format_count(len(samples), 'call')} ({self.time_source})")]
        if len(samples) > 1:
            extremes = f"{format_ms(min(samples))} to {format_ms(max(samples))}"
            facts.append(("spread", f"IQR {format_ms(self.iqr_ms)}, range {extremes}"))
        facts.append(("first call", format_ms(self.first_ms)))
        if self.device != "cpu":
            facts.append(("host", f"{format_ms(self.host_ms)} per call"))
        if self.peak_bytes is not None:
            increase = f"{format_bytes(self.peak_increase_bytes)} above the start"
            facts.append(
                ("peak memory", f"{format_bytes(self.peak_bytes)}, {increase} ({self.memory_source})")
            )
        return facts


def bench(
    fn: Callable[[], object],
    *,
    warmup: int | None = None,
    repeat: int | None = None,
    device: str | int | torch.device | None = None,
) -> Benchmark:
    """Time `fn()`: one first call, then `warmup` untimed calls, then `repeat` timed ones.

    Left out, the counts fit about 50 ms of warm-up and half a second of timing. On CUDA the calls are queued
    back to back and timed by events. `device` defaults to the GPU that `fn` keeps busy, or else the CPU.

    >>> nbtrain.bench(lambda: model(x)).median_ms
    """
    __tracebackhide__ = True
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        kind = "an async function" if callable(fn) else f"a {type(fn).__name__}"
        raise ArgumentTypeError(f"bench needs a plain function, but got {kind}; pass `lambda: model(x)`")
    warmup, repeat = _count("warmup", warmup, 0), _count("repeat", repeat, 1)
    chosen = None if device is None else resolve(device)
    if capturing():
        raise ArgumentError(
            "bench cannot run during CUDA graph capture; bench the graph's `replay` afterwards"
        )

    synchronize_all()
    first_ms = _run(fn, 1)
    warmup, call_ms = _warm_up(fn, warmup)
    if repeat is None:
        call_ms = first_ms if call_ms is None else call_ms
        fitting = round(_MEASURE_MS / call_ms) if call_ms > 0 else _MOST_CALLS
        repeat = min(max(fitting, 3 if call_ms > _SLOW_CALL_MS else 7), _MOST_CALLS)

    # Only now, because the function itself may have started CUDA.
    devices = [chosen] if chosen else devices_in_use() or [resolve("cpu")]
    with contextlib.ExitStack() as stack:
        tracks = [stack.enter_context(contextlib.closing(_Track(each))) for each in devices]
        began = clock.now()
        host_ms = _repeat(fn, repeat, tracks)
        synchronize_all()
        wall_ms = (clock.now() - began) * 1e3
    track = _busiest(tracks)
    name = getattr(fn, "__name__", None)
    return Benchmark(
        name=name if isinstance(name, str) and name.isidentifier() else None,
        samples_ms=track.samples_ms,
        first_ms=first_ms,
        host_ms=statistics.median(host_ms),
        warmup=warmup,
        peak_bytes=track.peak_bytes,
        peak_increase_bytes=track.peak_increase_bytes,
        device=str(track.device.torch_device),
        time_source="CUDA events" if track.timeline else "host clock",
        memory_source=track.watch.source if track.watch else None,
        notes=_notes(track, wall_ms) + ((Cupti.NOTE,) if track.timeline and Cupti.attached else ()),
    )


class _Track:
    """The samples and the peak on one device."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.samples_ms: list[float] = []
        self.peak_bytes: int | None = None
        self.peak_increase_bytes: int | None = None
        self.timeline = device.timeline()
        self._marks: deque[Any] = deque()
        self.watch: MemoryWatch | None = None
        # A pluggable allocator keeps no statistics.
        with contextlib.suppress(RuntimeError):
            self.watch = device.watch_memory()

    def boundary(self, began: float | None) -> None:
        """Between two calls. The last one started at `began`."""
        if self.timeline is not None:
            self._marks.append(self.timeline.mark())
            if len(self._marks) % _MARKS_BETWEEN_READS == 0:
                self._read(self.timeline)
        elif began is not None:
            self.device.synchronize()
            self.samples_ms.append((clock.now() - began) * 1e3)

    def close(self) -> None:
        if self.watch:
            self.peak_bytes = self.watch.close().peak_bytes
            self.peak_increase_bytes = self.peak_bytes - self.watch.start_bytes
        if self.timeline is not None:
            # After an asynchronous CUDA error a query fails too; the user's own error is the one to show.
            with contextlib.suppress(RuntimeError):
                self._read(self.timeline)
            while self._marks:
                self.timeline.release(self._marks.pop())

    def _read(self, timeline: Timeline) -> None:
        marks = self._marks
        while len(marks) > 1 and timeline.reached(marks[1]):
            self.samples_ms.append(timeline.between(marks[0], marks[1]))
            timeline.release(marks.popleft())


def _count(name: str, value: Any, least: int) -> int | None:
    if value is None:
        return None
    remedy = f"pass a whole number from {least} up, or leave it out"
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentTypeError(f"{name}={value!r} is not a count; {remedy}")
    if value < least:
        raise ArgumentError(f"{name}={value!r} is too few; {remedy}")
    return operator.index(value)


def _run(fn: Callable[[], object], calls: int) -> float:
    """Milliseconds until the calls' work is done."""
    __tracebackhide__ = True
    began = clock.now()
    for _ in range(calls):
        fn()
    synchronize_all()
    return (clock.now() - began) * 1e3


def _warm_up(fn: Callable[[], object], calls: int | None) -> tuple[int, float | None]:
    """The number of calls made, and about how long one takes."""
    __tracebackhide__ = True
    if calls is not None:
        return calls, _run(fn, calls) / calls if calls else None
    made, batch, total_ms = 0, 1, 0.0
    while True:
        batch_ms = _run(fn, batch)
        made, total_ms = made + batch, total_ms + batch_ms
        if total_ms >= _WARMUP_MS or made >= _MOST_CALLS:
            return made, batch_ms / batch
        batch *= 2


def _repeat(fn: Callable[[], object], calls: int, tracks: list[_Track]) -> list[float]:
    __tracebackhide__ = True
    host_ms = []
    for track in tracks:
        track.boundary(None)
    for _ in range(calls):
        began = clock.now()
        fn()
        host_ms.append((clock.now() - began) * 1e3)
        for track in tracks:
            track.boundary(began)
    if tracks[0].device.torch_device.type == "cpu":
        # The same spans, without the time that taking the second reading cost.
        tracks[0].samples_ms = list(host_ms)
    return host_ms


def _busiest(tracks: list[_Track]) -> _Track:
    """An idle GPU's events span the host's time, so among near-equals the one that allocated most wins."""
    longest = max(sum(track.samples_ms) for track in tracks)
    close = [track for track in tracks if sum(track.samples_ms) >= 0.9 * longest]
    return max(close, key=lambda track: (track.peak_increase_bytes or 0, track.peak_bytes or 0))


def _notes(track: _Track, wall_ms: float) -> tuple[str, ...]:
    if track.timeline is None or wall_ms <= 1.5 * sum(track.samples_ms) + 10:
        return ()
    return (
        f"Each call took {format_ms(wall_ms / len(track.samples_ms))} until all GPU work was done. "
        "The rest ran on another GPU, or on a stream that the current one does not wait for.",
    )
