"""The quick checks. Each gives whether it passed, and what it saw."""

from __future__ import annotations

import math
import statistics
from typing import Any

import torch

from nbtrain.capture.api.logs import log
from nbtrain.capture.api.regions import region
from nbtrain.capture.api.steps import steps
from nbtrain.selftest.base import Check, column, needs_cuda, needs_true_peaks, quietly
from nbtrain.selftest.workloads import Workloads
from nbtrain.session.timing import timed
from nbtrain.units import format_bytes, format_ms

_KERNEL_MS = 50.0
_BLOCK = 96 << 20
# The allocator may hand out a little more than was asked for, and a process's RSS moves by itself.
_BYTES_SLACK = 8 << 20
_BLOCKING_MS = 1500.0
# Long enough for the recorder to look at what the GPU has finished.
_TICK_MS = 150.0
# Loose, so that a busy machine passes; a probe that has gone wrong costs far more.
MAX_OVERHEAD_MS = 2.0


def _near(measured: Any, expected: float) -> bool:
    return measured is not None and bool(abs(measured - expected) <= _BYTES_SLACK)


def kernel_length(work: Workloads) -> tuple[bool, str]:
    work.busy(1)
    known, by_timed, by_step = [], [], []
    for _ in range(5):
        known.append(work.stopwatch_ms(lambda: work.busy(_KERNEL_MS)))
        with timed(device=work.where) as timing:
            work.busy(_KERNEL_MS)
        by_timed.append(timing.ms or math.nan)
        with quietly(work, sync=work.where.type == "mps") as run:
            for _ in steps(range(2)):
                work.busy(_KERNEL_MS)
        by_step += column(run, "step_ms")
    # The shortest of each, because a disturbance only ever adds time.
    expected, *measured = (min(times) for times in (known, by_timed, by_step))
    detail = (
        f"{format_ms(expected)} of work: timed {format_ms(measured[0])}, as a step {format_ms(measured[1])}"
    )
    return all(abs(ms - expected) <= 0.1 * expected for ms in measured), detail


def known_allocation(work: Workloads) -> tuple[bool, str]:
    needs_true_peaks(work)
    work.allocate(_BLOCK)
    with quietly(work) as run:
        for number in steps(range(4)):
            if number == 2:
                work.allocate(_BLOCK)
    _, before, during, after = column(run, "peak_bytes")
    detail = (
        f"{format_bytes(_BLOCK)} made and freed: that step's peak rose by {format_bytes(during - before)}, "
        f"the next one's by {format_bytes(after - before)}"
    )
    return _near(during - before, _BLOCK) and _near(after - before, 0), detail


def nested_peaks(work: Workloads) -> tuple[bool, str]:
    needs_true_peaks(work)
    on_gpu = work.where.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with timed(device=work.where) as outer:
        work.allocate(_BLOCK)
        with timed(device=work.where) as inner:
            work.allocate(_BLOCK // 2)
        torchs_own = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() if on_gpu else _BLOCK
    found = [
        (outer.peak_increase_bytes, _BLOCK),
        (inner.peak_increase_bytes, _BLOCK // 2),
        (torchs_own, _BLOCK),
    ]
    names = ("outer", "inner", "torch's own")[: 3 if on_gpu else 2]
    detail = ", ".join(
        f"{name} {format_bytes(measured)} of {format_bytes(expected)}"
        for name, (measured, expected) in zip(names, found, strict=False)
    )
    return all(_near(*pair) for pair in found), detail


def captured_values(work: Workloads) -> tuple[bool, str]:
    step = work.training_step()
    with quietly(work) as run:
        losses = [step() for _ in range(5)]
    same = column(run, "loss") == [loss.item() for loss in losses]
    # On MPS only some steps get one.
    norms = (any if work.where.type == "mps" else all)(norm > 0 for norm in column(run, "grad_norm"))
    detail = "losses match" if same else "losses differ from the loop's own"
    return same and norms, f"{detail}, gradient norms {'are there' if norms else 'are missing'}"


def no_added_syncs(work: Workloads) -> tuple[bool, str]:
    """Steps are queued behind one long kernel. Any wait at all, however it is made, would outlast it."""
    needs_cuda(work, "a queue to stall")
    step, blocker = work.training_step(), torch.cuda.Event()

    def some_steps() -> None:
        # Few, because the driver makes the host wait once about a thousand launches are queued.
        for _ in range(3):
            with region("step"):
                log(logged=step())

    work.busy(1)
    with quietly(work) as run:
        # The first use of a kernel or of pinned memory may wait, with or without nbtrain.
        some_steps()
        some_steps()
        work.busy(_BLOCKING_MS)
        blocker.record()
        some_steps()
        work.host(_TICK_MS)
        some_steps()
        ran_ahead = not blocker.query()
    detail = "6 steps were queued behind a busy GPU" if ran_ahead else "the host waited for the GPU"
    return ran_ahead and len(column(run, "step")) == 12, detail


def graph_capture(work: Workloads) -> tuple[bool, str]:
    needs_cuda(work, "graphs")
    step, graph, side = work.training_step(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with quietly(work) as run:
        # Capture needs its warm-up on a side stream.
        with torch.cuda.stream(side):
            for _ in range(3):
                step()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, stream=side), region("captured", memory=True):
            loss = step()
            log(captured=loss)
        graph.replay()
    notes = run._record.ranks[0].state.get("notes", [])
    passed = math.isfinite(loss.item()) and not notes
    return passed, " ".join(notes) or "a whole step was captured and replayed inside a profile"


def overhead(work: Workloads) -> tuple[bool, str]:
    step = work.training_step()

    def step_ms() -> float:
        return statistics.median(work.stopwatch_ms(step) for _ in range(100))

    plain, profiled = [], []
    for _ in range(3):
        plain.append(step_ms())
        with quietly(work):
            profiled.append(step_ms())
    added = max(min(profiled) - min(plain), 0.0)
    limit = format_ms(MAX_OVERHEAD_MS)
    detail = f"{format_ms(added)} added to a step of {format_ms(min(plain))}; the limit is {limit}"
    return added <= MAX_OVERHEAD_MS, detail


CHECKS: dict[str, Check] = {
    "kernel length": kernel_length,
    "known allocation": known_allocation,
    "nested peaks": nested_peaks,
    "captured values": captured_values,
    "no added syncs": no_added_syncs,
    "graph capture": graph_capture,
    "overhead": overhead,
}
