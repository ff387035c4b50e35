"""What holds for all findings: silence on healthy runs, their order, merged ranks, and odd records."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbtrain.analysis import findings
from nbtrain.analysis.finding import Finding
from nbtrain.record.model import RankRecord, Record
from nbtrain.record.schema import STEPS
from tests.analysis.reading import findings_of, kinds, top, warnings_of
from tests.records import join_ranks, make_rank, make_record


@pytest.mark.parametrize("cuda", [False, True])
@pytest.mark.parametrize("ranks", [1, 4])
def test_a_healthy_run_has_no_finding(cuda, ranks):
    assert findings_of(make_record(400, cuda=cuda, ranks=ranks, eval_ms=100)) == []


@pytest.mark.parametrize("seed", range(20))
def test_a_tiny_model_on_a_loaded_machine_gets_no_warning(seed):
    random = np.random.default_rng(seed)
    steps = int(random.integers(10, 600))
    usual = {"data": 0.45, "forward": 0.15, "backward": 0.25, "optimizer": 0.2, "other": 0.1}
    # The scheduler takes the core away for some milliseconds at a time, at any point of a step.
    phases = {
        phase: ms + random.poisson(ms / 3, steps) * random.exponential(12, steps)
        for phase, ms in usual.items()
    }
    wobble = 6e8 + np.cumsum(random.normal(0, 1e6, steps)) + 5e7 * (np.arange(steps) > steps // 2)
    assert warnings_of(make_record(steps, phases=phases, noise=0.3, columns={"end_bytes": wobble})) == []


def test_too_few_steps_give_no_guess():
    finding = top(make_record(7, phases={"data": 500}), "not_enough_steps", "info")
    assert "not enough steps to tell" in finding.message.lower()
    assert kinds(make_record(7, phases={"data": 500})) == ["not_enough_steps"]


def test_a_run_with_no_steps_has_no_finding():
    assert findings_of(Record()) == findings_of(join_ranks(RankRecord(0), RankRecord(1))) == []


def test_the_gravest_comes_first_and_then_the_costliest():
    record = make_record(phases={"data": 30, "other": 45}, columns={"nan_loss": np.arange(200) > 150})
    assert kinds(record) == ["non_finite", "other_heavy", "data_bound"]


def test_the_same_finding_on_many_ranks_is_said_once():
    (finding,) = findings_of(make_record(60, ranks=64, phases={"data": 30}, details=False))
    assert finding.message.startswith("All 64 ranks")
    assert finding.rank is None
    assert finding.evidence["ranks"] == list(range(64))


def test_a_finding_on_one_rank_names_it():
    (finding,) = findings_of(join_ranks(make_rank(0), make_rank(1, state={"no_gradient": ["head.bias"]})))
    assert finding.rank == 1
    assert finding.message.startswith("Rank 1: ")


def test_recent_looks_at_the_last_steps_only():
    early = np.where(np.arange(2000) < 1500, 40, 1)
    assert kinds(make_record(2000, phases={"data": early}))[0] == "data_bound"
    assert kinds(make_record(2000, phases={"data": early}), recent=300) == []
    assert kinds(make_record(2000, phases={"data": 41 - early}), recent=300) == ["data_bound"]


def test_a_rule_that_raises_does_not_lose_the_others(monkeypatch, caplog):
    def broken(window, meta):
        raise KeyError("a column from the future")

    monkeypatch.setattr(findings, "RANK_RULES", (broken, *findings.RANK_RULES))
    found = findings.find(make_record(phases={"data": 30}))
    assert [finding.kind for finding in found] == ["data_bound", "not_checked"]
    assert "broken" in found[1].message
    assert "broken" in caplog.text
    caplog.clear()


def test_a_finding_reads_as_text():
    finding = Finding("data_bound", "warning", "It waits.", {}, "Add workers.", "cell 3, line 2", gain=0.5)
    assert repr(finding).splitlines() == [
        "[warning] data_bound: It waits.",
        "  At cell 3, line 2",
        "  Add workers.",
        "  A fix could make training at most 2.0× as fast.",
    ]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 150), st.booleans(), st.integers(0, 10_000), st.sampled_from([None, 1, 40]))
def test_any_columns_give_plain_findings(steps, cuda, seed, recent):
    random = np.random.default_rng(seed)
    ranks = []
    for rank in range(2):
        columns = {}
        for name, kind in STEPS.items():
            if kind == "flag" and random.random() < 0.3:
                columns[name] = random.random(steps) < random.random()
            elif kind == "float" and name != "start_s" and random.random() < 0.3:
                wild = random.lognormal(0, 3, steps)
                columns[name] = [np.nan, 0.0, wild, np.where(wild > 1, wild, np.nan)][random.integers(4)]
        ranks.append(make_rank(rank, steps, cuda=cuda, columns=columns, details=False))
        for key in list(ranks[-1].state):
            if random.random() < 0.15:
                del ranks[-1].state[key]
    for finding in findings_of(join_ranks(*ranks), recent=recent):
        json.dumps(dataclasses.asdict(finding), allow_nan=False)
        assert finding.gain is None or 0 <= finding.gain <= 1
