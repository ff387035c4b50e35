"""A rank's summary: warm-up apart, a typical step that its phases add up to, and nothing invented."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbtrain.analysis.summary import summarize
from nbtrain.analysis.window import Window, count_warmup
from nbtrain.record.model import RankRecord
from tests.records import PHASE_MS, make_rank


def test_the_typical_step_is_exact_without_noise():
    summary = summarize(make_rank(steps=100, noise=0, warmup=3))
    assert (summary.steps, summary.warmup_steps, summary.steady_steps) == (100, 3, 97)
    assert summary.breakdown.parts["warmup"] == pytest.approx(3 * 4 * (20 - PHASE_MS["overhead"]))
    assert summary.step_ms == pytest.approx(20)
    assert summary.iqr_ms == pytest.approx(0)
    assert summary.phases == pytest.approx(PHASE_MS)
    assert summary.samples_per_second == pytest.approx(1600)
    assert summary.breakdown.wall_ms == pytest.approx(60 + 300 + 97 * 20)


def test_validation_counts_in_the_average_step_and_not_in_the_typical_one():
    summary = summarize(make_rank(steps=100, noise=0, warmup=0, epoch_steps=1, eval_ms=50))
    assert summary.step_ms == pytest.approx(20)
    assert summary.mean_ms == pytest.approx(70)
    assert "eval" not in summary.phases
    assert summary.breakdown.parts["eval"] == pytest.approx(5000)
    assert summary.eval_peak_bytes < summary.step_peak_bytes


def test_instrumented_steps_are_left_out():
    slowed = np.arange(100) < 70
    rank = make_rank(
        steps=100,
        noise=0,
        warmup=0,
        phases={"forward": np.where(slowed, 60, 6)},
        columns={"instrumented": slowed},
    )
    summary = summarize(rank)
    assert (summary.instrumented_steps, summary.steady_steps, summary.warmup_steps) == (70, 30, 0)
    assert summary.step_ms == pytest.approx(20)


def test_instrumented_steps_stand_in_when_there_are_no_others():
    summary = summarize(make_rank(steps=4, noise=0, warmup=0, columns={"instrumented": True}))
    assert summary.steady_steps == 0
    assert summary.step_ms == pytest.approx(20)


def test_bursts_show_in_the_average_step():
    waits = np.where(np.arange(200) % 4 == 3, 81.0, 1.0)
    summary = summarize(make_rank(noise=0, warmup=0, phases={"data": waits}))
    assert summary.step_ms == pytest.approx(20)
    assert summary.mean_phases["data"] == pytest.approx(21)


def test_host_figures_exist_on_cuda_only():
    on_gpu, on_cpu = summarize(make_rank(cuda=True, noise=0)), summarize(make_rank())
    assert on_gpu.host_phases["forward"] == pytest.approx(1.8)
    assert sum(on_gpu.host_phases.values()) == pytest.approx(on_gpu.host_step_ms)
    assert on_gpu.alloc_retries == 0
    assert (on_cpu.host_step_ms, on_cpu.reserved_bytes, on_cpu.alloc_retries) == (None, None, None)
    assert on_cpu.host_phases == {}
    assert "comm" not in on_cpu.phases


def test_an_empty_rank_has_no_figures():
    summary = summarize(RankRecord())
    assert summary.steps == 0
    assert (summary.step_ms, summary.mean_ms, summary.peak_bytes, summary.samples_per_second) == (None,) * 4
    assert summary.phases == summary.breakdown.parts == {}


def test_steps_whose_timings_were_dropped_are_counted_apart():
    rank = make_rank(steps=50, noise=0, warmup=0)
    rank["steps"].add(step=50, host_step_ms=5.0)
    summary = summarize(rank)
    assert (summary.steps, summary.untimed_steps) == (51, 1)
    assert summary.step_ms == pytest.approx(20)
    assert summary.breakdown.wall_ms == pytest.approx(1060)


def test_recent_steps_are_summarised_alone():
    rank = make_rank(steps=1000, noise=0, phases={"data": np.where(np.arange(1000) < 900, 1, 11)})
    summary = summarize(rank, recent=100)
    assert (summary.steps, summary.warmup_steps) == (100, 0)
    assert summary.step_ms == pytest.approx(30)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([], 0),
        ([90], 0),
        ([90, 10], 1),
        ([10] * 20, 0),
        ([90, 30, 14] + [10] * 20, 3),
        ([90, 10, 10, 90] + [10] * 20, 1),
        ([90, np.nan, 50] + [10] * 20, 3),
        ([90] * 30 + [10] * 10, 0),
        ([90] * 12 + [10] * 28, 0),
        ([900] + [90] * 12 + [10] * 27, 1),
    ],
)
def test_warmup_is_the_slow_start(times, expected):
    assert count_warmup(np.array(times, float)) == expected


def test_an_early_compilation_extends_the_warmup():
    times = np.array([900, 10, 400] + [10] * 20, float)
    assert count_warmup(times, times > 100) == 3


def test_a_window_keeps_its_length_while_the_run_grows():
    rank = make_rank(steps=30_000, details=False, metrics=())
    window = Window(rank)
    rank["steps"].add(step=30_000, step_ms=1.0)
    assert len(window["step_ms"]) == len(window) == 30_000


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 120), st.floats(0, 2), st.booleans(), st.integers(0, 1000))
def test_every_breakdown_adds_up(steps, noise, cuda, seed):
    rank = make_rank(steps=steps, noise=noise, cuda=cuda, seed=seed, eval_ms=30, epoch_steps=7)
    summary = summarize(rank)
    assert sum(summary.phases.values()) == pytest.approx(summary.step_ms)
    assert sum(summary.mean_phases.values()) == pytest.approx(summary.mean_ms)
    assert summary.breakdown.wall_ms == pytest.approx(rank.state["wall_ms"])
