"""A run of a million steps: its size in memory, on disk and in a notebook, and the time to handle it."""

from __future__ import annotations

import json
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

import nbtrain
from benchmarks.harness import Result, seconds_per_call
from nbtrain.record.folder import new_launch
from nbtrain.record.frames import frame
from nbtrain.record.model import RankRecord, Record
from nbtrain.record.reader import Follower, read_record
from nbtrain.record.schema import Kind
from nbtrain.record.table import Table
from nbtrain.record.writer import Writer, save_record
from nbtrain.views.report.bundle import report_bundle
from tests.records import make_record

STEPS = 1_000_000


def _bytes_in_memory(source: RankRecord, steps: int = 50_000) -> float:
    """Rows are added one by one, as while recording. Tracing is slow, and the cost is linear."""
    columns = [column[:steps] for column in source["steps"].columns().values()]
    table = RankRecord()["steps"]
    tracemalloc.start()
    for start in range(0, steps, 1000):
        for row in zip(*(column[start : start + 1000].tolist() for column in columns), strict=True):
            table.append(row)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size / steps


def _best(action: Callable[[], object]) -> float:
    return min(seconds_per_call(action) for _ in range(2))


def _redaction() -> Result:
    """Rows with one of 100 layer names, beside rows of the same width that have no text."""

    def fill(kind: Kind, values: list[object]) -> float:
        start = time.process_time()
        table = Table({"step": "int", "layer": kind, "value": "float"})
        for step in range(100):
            for value in values:
                table.append((step, value, 0.5))
        return (time.process_time() - start) / len(table) * 1e9

    names, numbers = [f"blocks.{index}.weight" for index in range(100)], [0.5] * 100
    text, plain = np.min([(fill("text", names), fill("float", numbers)) for _ in range(30)], axis=0)
    detail = f"{text:.0f} ns against {plain:.0f} ns"
    return Result("A row with a redacted name, over one with no text", text / plain, 1.5, detail=detail)


def _poll_ms(parent: Path) -> tuple[float, float]:
    """A poll of 64 live ranks when nothing has changed, and when each has new steps."""
    launch, record = new_launch(parent), make_record(100, ranks=64, cuda=True, state={"status": "running"})
    writers = [Writer(record, rank, launch) for rank in record.ranks]
    rows = list(zip(*record.ranks[0]["steps"].columns().values(), strict=True))[:20]
    for writer in writers:
        writer.start()
    time.sleep(3)
    follower, idle, busy = Follower(parent), [], []
    for _ in range(5):
        for rank in record.ranks:
            for row in rows:
                rank["steps"].append(row)
        time.sleep(1.5)
        # The writers share this process, so only this thread's own time is counted.
        for samples in (busy, idle):
            start = time.thread_time()
            follower.poll()
            samples.append((time.thread_time() - start) * 1e3)
    for writer in writers:
        writer.close()
    return min(idle), float(np.median(busy))


def _million(label: str, record: Record, folder: Path) -> list[Result]:
    save_s = seconds_per_call(lambda: save_record(record, folder))
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    start = time.perf_counter()
    bundle = report_bundle(record)
    report_s = time.perf_counter() - start
    in_notebook = len(json.dumps(bundle, ensure_ascii=False).encode()) / 1e3
    name = f"A million steps ({label})"
    return [
        Result(f"{name}: memory a step", _bytes_in_memory(record.ranks[0]), 250, " B", "the steps table"),
        Result(f"{name}: disk a step", size / STEPS, 250, " B", "with one logged value a step"),
        Result(f"{name}: report", report_s, 5, " s", "HTML, charts and text"),
        Result(f"{name}: save", save_s, 5, " s"),
        Result(
            f"{name}: load", _best(lambda: frame(read_record(folder), "steps")), 5, " s", "with run.steps"
        ),
        Result(f"{name}: report in a notebook", in_notebook, 300, " kB"),
    ]


def _recording(folder: Path) -> list[Result]:
    """A million steps that only log a value, really recorded and saved as they go."""
    process, tenth = psutil.Process(), STEPS // 10
    times, levels = [], []
    with nbtrain.profile(live=False, report=False, save=folder):
        for step in nbtrain.steps(range(STEPS + 1)):
            nbtrain.log(loss=step % 1000 / 7)
            if step % tenth == 0:
                times.append(time.process_time())
                levels.append(process.memory_info().rss)
    costs = np.diff(times) / tenth * 1e6
    early, late = costs[:3].min(), costs[-3:].min()
    name = "A million steps (recorded)"
    return [
        Result(f"{name}: a late step's cost over an early one's", late / early, 1.2, detail=f"{late:.0f} µs"),
        Result(f"{name}: RSS a step", (levels[-1] - levels[1]) / (STEPS - tenth), 250, " B"),
    ]


def measure() -> list[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        results = _recording(folder / "recorded")
        results += _million("synthetic, CPU columns", make_record(STEPS), folder / "cpu")
        results += _million("synthetic, CUDA columns", make_record(STEPS, cuda=True), folder / "cuda")
        results.append(_redaction())
        idle, busy = _poll_ms(folder / "job")
    return [*results, Result("Reading what 64 ranks added", busy, 50, " ms", f"{idle:.1f} ms when none did")]
