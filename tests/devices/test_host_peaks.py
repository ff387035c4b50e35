"""Peaks on the CPU: the process's RSS, and exact tensor bytes."""

import mmap
import os
import subprocess
import sys
import threading

import psutil
import pytest
import torch

from nbtrain.devices import resolve, rss
from nbtrain.errors import NbtrainError

MB = 10**6
cpu = resolve("cpu")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def blob(nbytes):
    return torch.ones(nbytes, dtype=torch.uint8)


def pages(nbytes):
    """Straight from the kernel: the C library may serve a tensor from pages that it already holds."""
    return torch.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), dtype=torch.uint8).fill_(1)


@linux_only
def test_a_forked_child_measures_itself_and_leaves_its_parents_peak_alone():
    watch = cpu.watch_memory()
    pages(100 * MB)
    if (pid := os.fork()) == 0:
        try:
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and it would wait for them
            level = watch.lap().end_bytes
            pages(300 * MB)
            os._exit(0 if watch.lap().peak_bytes - level > 290 * MB else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert 95 * MB < watch.close().peak_bytes - watch.start_bytes < 200 * MB


@linux_only
def test_no_file_stays_open_even_after_an_abandoned_watch():
    before = psutil.Process().num_fds()
    cpu.watch_memory().close()
    cpu.watch_memory()
    assert psutil.Process().num_fds() <= before


def test_without_the_kernels_counter_the_source_says_sampled(monkeypatch, tmp_path):
    monkeypatch.setattr(rss, "CLEAR_REFS", str(tmp_path / "missing"))
    watch = cpu.watch_memory()
    kept = pages(100 * MB)
    assert watch.close().peak_bytes - watch.start_bytes > 0.95 * kept.numel()
    assert watch.source == "process RSS, sampled"


def test_exact_bytes_across_laps_and_nested_watches():
    older = blob(MB)
    outer = cpu.watch_memory(exact=True)
    del older
    kept = blob(10 * MB)
    with torch.profiler.record_function("inside a user's scope"):
        torch.empty(5 * MB, dtype=torch.uint8)
    inner = cpu.watch_memory(exact=True)
    assert (inner.start_bytes, inner.close().peak_bytes) == (10 * MB, 10 * MB)
    assert outer.lap()[:2] == (15 * MB, 10 * MB)
    del kept
    assert [outer.lap()[:2], outer.lap()[:2]] == [(10 * MB, 0), (0, 0)]
    assert (outer.close().peak_bytes, outer.source) == (15 * MB, "tensor bytes")
    assert not torch.autograd._profiler_enabled()


def test_a_block_from_an_earlier_exact_watch_is_not_subtracted():
    first = cpu.watch_memory(exact=True)
    kept = blob(MB)
    first.close()
    second = cpu.watch_memory(exact=True)
    del kept
    assert second.close()[:2] == (0, 0)


def test_a_lap_on_another_thread_loses_nothing():
    watch = cpu.watch_memory(exact=True)
    torch.empty(MB, dtype=torch.uint8)
    thread = threading.Thread(target=watch.lap)
    thread.start()
    thread.join()
    assert watch.close().peak_bytes == MB


def test_the_users_profiler_is_refused_and_keeps_its_events():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as theirs:
        with pytest.raises(NbtrainError, match="already running"):
            cpu.watch_memory(exact=True)
        blob(1)
    assert "aten::ones" in {event.name for event in theirs.events()}


def test_a_profiler_that_the_user_starts_later_ends_the_count_with_a_clear_error():
    watch = cpu.watch_memory(exact=True)
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as theirs:
            blob(1)
        with pytest.raises(NbtrainError, match="cannot be shared"):
            watch.lap()
    finally:
        watch.close()
    assert "aten::ones" in {event.name for event in theirs.events()}
    assert not torch.autograd._profiler_enabled()


def test_exact_is_quiet_on_stderr():
    script = (
        "import torch; from nbtrain.devices import resolve; older = torch.ones(9); "
        "watch = resolve('cpu').watch_memory(exact=True); del older; watch.lap(); watch.close()"
    )
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
