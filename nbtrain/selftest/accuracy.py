"""Holds real models' phases against torch's profiler, and their peaks against the allocator."""

from __future__ import annotations

import importlib.util
import json
import math
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function

from nbtrain.selftest.base import Check, NotApplicable, column, quietly
from nbtrain.selftest.models import Cnn, Transformer
from nbtrain.selftest.workloads import Workloads
from nbtrain.session.run import Run
from nbtrain.units import format_bytes

PHASES = ("forward", "backward", "optimizer")
DTYPES = {"float32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
MODES = ("eager", "compiled", "reduce-overhead")
# `reduce-overhead` warms up in the first step, and captures its graphs in the second.
WARMUP_STEPS = 4
STEPS = 9
# Events span the gaps between kernels as well. Work queued ahead of each step leaves only the smallest.
HEAD_START_MS = 40.0
PHASE_TOLERANCE = 0.10
STEP_TOLERANCE = 0.03
# What the gaps come to in one phase, at a microsecond or two for each kernel.
GAPS_MS = 0.15
PEAK_TOLERANCE = 0.02
OWN_BYTES = 1 << 16  # nbtrain's gradient norms


def _needs(work: Workloads, dtype: str, mode: str) -> None:
    if work.where.type == "mps":
        raise NotApplicable("torch's profiler has no kernel times for MPS")
    if work.where.type == "cpu":
        if dtype == "fp16" or mode == "reduce-overhead" or (dtype, mode) == ("bf16", "compiled"):
            raise NotApplicable("this setting is for GPUs")
        if mode != "eager" and not shutil.which("g++"):
            raise NotApplicable("torch.compile needs g++")
        return
    major, _ = torch.cuda.get_device_capability()
    if dtype == "bf16" and major < 8:
        raise NotApplicable("this GPU has no bfloat16")
    if mode != "eager" and (major < 7 or not has_triton()):
        raise NotApplicable("torch.compile needs Triton, and Volta or later")


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _trainer(work: Workloads, kind: type[Cnn | Transformer], dtype: str, mode: str) -> Callable[[], None]:
    on_gpu = work.where.type == "cuda"
    scale = work.scale if on_gpu else 4 * work.scale
    plain = kind(scale).to(work.where)
    batch = [tensor.to(work.where) for tensor in plain.batch(4 * scale)]
    model = plain if mode == "eager" else torch.compile(plain, mode=None if mode == "compiled" else mode)
    # Fused, so that the scaler does not wait for the GPU.
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-4, fused=on_gpu)
    scaler = torch.amp.GradScaler(work.where.type, init_scale=256.0, enabled=dtype == "fp16")

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(work.where.type, DTYPES[dtype], dtype != "float32"), record_function("forward"):
            loss = model(*batch)
        loss = scaler.scale(loss)
        with record_function("backward"):
            loss.backward()
        with record_function("optimizer"):
            scaler.step(optimizer)
        scaler.update()

    return step


def _covered_ms(events: list[dict[str, Any]]) -> float:
    """The time in which any of them ran. cuDNN runs some kernels side by side."""
    covered, reached = 0.0, -math.inf
    for start, end in sorted((event["ts"], event["ts"] + event["dur"]) for event in events):
        covered += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return covered / 1e3


def _reference_ms(events: list[dict[str, Any]], phase: str, on_gpu: bool) -> float:
    """From a trace: the median time of the kernels that a phase launched, or on the CPU of its own span."""
    by_category = defaultdict(list)
    for event in events:
        by_category[event.get("cat")].append(event)
    calls = by_category["cuda_runtime"] + by_category["cuda_driver"]
    kernels = by_category["kernel"] + by_category["gpu_memcpy"] + by_category["gpu_memset"]
    if on_gpu and not kernels:
        raise NotApplicable("torch's profiler reported no kernels; it needs CUPTI")
    times = []
    for span in (event for event in by_category["user_annotation"] if event["name"] == phase):
        launched = {
            call["args"]["correlation"] for call in calls if 0 <= call["ts"] - span["ts"] <= span["dur"]
        }
        own = [kernel for kernel in kernels if kernel["args"]["correlation"] in launched]
        times.append(_covered_ms(own if on_gpu else [span]))
    return statistics.median(times)


def _phases(work: Workloads, step: Callable[[], None]) -> tuple[bool, str]:
    """Both measure the same steps, because a GPU's clock changes from one second to the next."""
    on_gpu = work.where.type == "cuda"
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    work.busy(1)
    with torch.profiler.profile(activities=activities) as theirs, quietly(work) as run:
        for _ in range(STEPS):
            work.busy(HEAD_START_MS if on_gpu else 0)
            step()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        theirs.export_chrome_trace(str(path))
        events = json.loads(path.read_bytes())["traceEvents"]
    expected = {phase: _reference_ms(events, phase, on_gpu) for phase in PHASES}
    measured = {phase: _median_ms(run, phase) for phase in PHASES}
    # nbtrain takes its norms inside `optimizer.step()`, and books them as overhead, with its work elsewhere.
    with_overhead = _median_ms(run, "optimizer", "overhead")
    measured["optimizer"] = min(max(expected["optimizer"], measured["optimizer"]), with_overhead)
    slack = STEP_TOLERANCE * sum(expected.values()) + GAPS_MS
    passed = all(abs(measured[name] - ms) <= PHASE_TOLERANCE * ms + slack for name, ms in expected.items())
    ours, reference = ("+".join(f"{ms:.2f}" for ms in times.values()) for times in (measured, expected))
    return passed, f"phases {ours} ms, profiler {reference}"


def _median_ms(run: Run, *phases: str) -> float:
    steps = zip(*(column(run, f"{phase}_ms") for phase in phases), strict=True)
    return float(statistics.median(sum(ms for ms in step if not math.isnan(ms)) for step in steps))


def _allocators_peak(step: Callable[[], None]) -> int:
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


def phases_and_peak(
    kind: type[Cnn | Transformer], dtype: str, mode: str, work: Workloads
) -> tuple[bool, str]:
    _needs(work, dtype, mode)
    step = _trainer(work, kind, dtype, mode)
    if work.where.type == "cpu":
        for _ in range(WARMUP_STEPS):
            step()
        work.wait_until_alone()
        return _phases(work, step)
    peaks = [_allocators_peak(step) for _ in range(WARMUP_STEPS)]
    with quietly(work) as run:
        for _ in range(STEPS):
            step()
    peak = statistics.median(column(run, "peak_bytes"))
    # A replay allocates nothing. It needs what its capture did, and holds no more than is reserved.
    low, high = (peaks[1], torch.cuda.memory_reserved()) if mode == "reduce-overhead" else (peaks[-1],) * 2
    right_peak = (1 - PEAK_TOLERANCE) * low <= peak <= (1 + PEAK_TOLERANCE) * high + OWN_BYTES
    allocator = format_bytes(low) if low == high else f"{format_bytes(low)} to {format_bytes(high)}"
    work.device.synchronize()
    work.wait_until_alone()
    right_phases, detail = _phases(work, step)
    return right_phases and right_peak, f"{detail}; peak {format_bytes(peak)}, allocator {allocator}"


# Those that compile come together, so that they do it side by side.
CHECKS: dict[str, Check] = {
    f"{name} {dtype} {mode}": partial(phases_and_peak, kind, dtype, mode)
    for mode in reversed(MODES)
    for name, kind in (("CNN", Cnn), ("transformer", Transformer))
    for dtype in DTYPES
}
