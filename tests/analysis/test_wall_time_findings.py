"""Findings that rank by their cost in the wall time, on synthetic runs."""

from types import SimpleNamespace

import numpy as np
import pytest

from nbtrain.analysis.breakdown import Item
from nbtrain.analysis.findings.phrases import name_places
from nbtrain.session.run import Run
from tests.analysis.reading import findings_of, kinds, top, with_places
from tests.analysis.test_breakdown import PLOT, SAVE, STEP, VALIDATE, exact, located, longer
from tests.analysis.test_time_findings import with_system
from tests.records import join_ranks, make_rank, make_record


def test_a_long_validation_and_a_pause_each_promise_only_their_own_time():
    record = exact(
        phases={"forward": 9, "eval": 12_000.0 * (STEP == 99), "other": 0.9 + 8000 * (STEP == 150)}
    )
    with_places(record, (99, "eval", "passes", VALIDATE, 12_000), (150, "other", "pause", PLOT, 8000))
    validation, pause = findings_of(record)
    assert (validation.kind, validation.location) == ("eval_heavy", VALIDATE)
    assert validation.max_speedup == pytest.approx(24_660 / 12_660)
    assert "49% of the wall time" in validation.message
    assert validation.advice.startswith("Validate on fewer samples")  # once cannot be less often
    assert (pause.kind, pause.location, pause.evidence["steps"]) == ("slow_steps", PLOT, [150])
    assert pause.message == (
        "1 step took 8.02 s (step 150); a typical step takes 23.0 ms. "
        f"Slow steps lose 32% of the wall time between the phases, in {PLOT}."
    )


def test_a_first_epoch_that_saves_after_every_batch():
    record = exact(phases={"checkpoint": 160.0 * (STEP < 50)})
    with_places(record, *((step, "checkpoint", "save", SAVE, 160) for step in range(50)))
    (finding,) = findings_of(record)
    assert (finding.kind, finding.severity, finding.location) == ("checkpoint_heavy", "warning", SAVE)
    assert "66% of the wall time: 8.00 s in 50 saves, of 160 ms each" in finding.message


def test_a_first_epoch_that_calls_a_slow_function_after_every_batch():
    record = exact(phases={"other": 1 + 160.0 * (STEP < 50)})
    with_places(record, *((step, "other", "code", PLOT, 160) for step in range(50)))
    (finding,) = findings_of(record)
    assert (finding.kind, finding.severity, finding.location) == ("slow_steps", "warning", PLOT)
    assert finding.gain_ms == pytest.approx(40)


def test_light_validation_and_saves_are_no_finding():
    assert kinds(exact(eval_ms=200, phases={"checkpoint": 100.0 * (STEP % 50 == 49)})) == []


def test_a_costly_note_comes_before_a_cheaper_warning():
    found = findings_of(longer(exact(phases={"data": 20}), before=20_000))
    assert [(each.kind, each.severity) for each in found] == [
        ("setup_heavy", "info"),
        ("data_bound", "warning"),
    ]


@pytest.mark.parametrize(
    ("when", "part", "words"),
    [
        ("before", "setup", "before the first step"),
        ("before", "data", "before the first step"),
        ("after", "teardown", "after the last"),
    ],
)
def test_setup_heavy_names_the_place(when, part, words):
    record = with_places(longer(exact(), **{when: 6000}), (when, part, "pause", PLOT, 6000))
    (finding,) = findings_of(record)
    assert (finding.kind, finding.location) == ("setup_heavy", PLOT)
    assert finding.gain == pytest.approx(6060 / 10_060)
    assert words in finding.message


def test_other_heavy_names_its_places_and_leaves_a_pause_to_slow_steps():
    get_batch = "get_batch (cell 3, line 5)"
    record = exact(phases={"data": np.nan, "other": 30 + 4000 * (STEP == 70)})
    with_places(record, (70, "other", "pause", PLOT, 4000), (199, "other", "code", get_batch, 5800))
    regular, pause = findings_of(record)
    assert (regular.kind, regular.location, regular.gain_ms) == ("other_heavy", get_batch, pytest.approx(30))
    assert f"42% is in {get_batch}. That is the regular cost; all of `other` takes 73%." in regular.message
    assert "data" not in regular.message
    assert (pause.kind, pause.location, pause.gain_ms) == ("slow_steps", PLOT, pytest.approx(20))


def test_rollouts_are_named_and_are_neither_validation_nor_slow_steps():
    rollouts, where = 1500.0 * (STEP % 50 == 49), "collect_rollouts (rl/ppo.py, line 202)"
    record = longer(exact(phases={"other": 0.9 + rollouts}, columns={"inference_ms": rollouts}), before=1500)
    with_places(record, *((at, "other", "passes", where, 1500) for at in ("before", 49, 99, 149, 199)))
    (finding,) = findings_of(record)
    assert (finding.kind, finding.severity, finding.location) == ("other_heavy", "info", where)
    summary = Run(record).summary()
    assert (summary["step_ms"], summary["mean_step_ms"]) == pytest.approx((20, 20 + 7500 / 200))


@pytest.mark.parametrize(
    ("phase", "words"), [("backward", "detach()"), ("other", "torch.cat"), ("data", "cache")]
)
def test_a_phase_that_grows(phase, words):
    (finding,) = findings_of(make_record(phases={phase: 1 + 0.3 * STEP}))
    assert (finding.kind, finding.severity, finding.evidence["phase"]) == ("slowing_down", "warning", phase)
    assert finding.gain_ms == pytest.approx(0.3 * STEP.mean(), rel=0.05)
    assert words in finding.advice


def test_a_whole_step_that_grows_may_be_the_machine():
    load = 1 + STEP / 100
    finding = top(make_record(phases={"forward": 6 * load, "backward": 10 * load}), "slowing_down", "info")
    assert "and forward grew too" in finding.message


def test_one_jump_is_not_growth():
    assert "slowing_down" not in kinds(make_record(phases={"forward": np.where(STEP < 90, 6, 20)}))


def test_models_that_get_larger_are_neither_stalls_nor_growth_nor_spikes():
    stage = STEP // 25
    columns = {"stage": stage, "grad_norm": np.where(stage == 5, 100.0, 1.0)}
    assert kinds(make_record(phases={"forward": 2.0**stage}, columns=columns)) == []
    columns["stage"] = 0
    assert {"slowing_down", "grad_spike"} <= set(
        kinds(make_record(phases={"forward": 2.0**stage}, columns=columns))
    )


def test_a_loader_that_is_slow_in_one_stage_only():
    record = make_record(phases={"data": np.where(STEP < 50, 100, 1)}, columns={"stage": STEP // 50})
    assert kinds(record) == ["data_bound"]


def test_reading_a_prompt_is_neither_warmup_nor_a_stall():
    prompts = STEP % 20 == 0
    options = {"phases": {"forward": 6 + 130.0 * prompts}, "columns": {"after_prefill": STEP % 20 == 1}}
    generation = exact(**options, state={"step_rule": "batch"})
    assert kinds(generation) == []
    assert "warmup" not in set(Run(generation).breakdown.part)
    assert kinds(exact(**options)) == ["slow_steps"]


def test_each_stage_may_compile_once():
    first = STEP % 40 == 0
    record = make_record(
        phases={"forward": 6 + 900 * first}, columns={"stage": STEP // 40, "compiles": first}
    )
    assert kinds(record) == []


@pytest.mark.parametrize(("every", "severity"), [(4, "warning"), (200, "info")])
def test_skipped_batches_are_counted_and_are_no_stall(every, severity):
    skips = STEP % every == 3
    columns = {"skipped_batches": 6.0 * skips if every == 4 else skips, "skipped_batches_ms": 42.0 * skips}
    record = exact(phases={"forward": 6 + 42 * skips}, columns=columns)
    assert kinds(record) == ["skipped_batches"]
    finding = top(record, "skipped_batches", severity)
    assert (finding.evidence["total_ms"], finding.gain) == (42 * skips.sum(), None)


def test_a_stragglers_time_is_promised_once():
    record = join_ranks(make_rank(0, phases={"comm": 41}), make_rank(1, phases={"comm": 1, "other": 41}))
    late, cause = findings_of(record)
    assert (late.kind, cause.kind, cause.gain) == ("straggler", "other_heavy", None)
    assert late.gain == pytest.approx(0.64, abs=0.02)


def test_a_sync_does_not_promise_the_loaders_time_again():
    found = findings_of(with_system(make_record(cuda=True, phases={"data": 9}), gpu_percent=60.0))
    assert [(each.kind, each.gain is None) for each in found] == [("data_bound", False), ("host_sync", True)]


def test_a_finding_about_the_latest_steps_says_so():
    (finding,) = findings_of(exact(steps=900, phases={"data": 19}), recent=500)
    assert "50% of the last 500 steps' time" in finding.message


@pytest.mark.parametrize(("code", "blames_the_loss"), [("def get_batch():", False), ("loss = dice(y)", True)])
def test_a_function_called_before_backward_is_not_taken_for_the_loss(code, blames_the_loss):
    record = exact(phases={"other": 20})
    rank = record.ranks[0]
    for step in STEP:
        rank["places"].add(
            step=step, when="step", part="other", kind="code", location=PLOT, code=code, count=1, ms=20
        )
    ends = {"from_code": "y = model(x)", "to_code": "loss.backward()", "from_line": 1, "to_line": 4}
    rank["gaps"].add(from_label="cell 2", to_label="cell 2", calls=200, total_ms=4000, median_ms=20, **ends)
    (finding,) = findings_of(record)
    assert (finding.kind, finding.location) == ("other_heavy", PLOT)
    assert ("The loss and metrics" in finding.advice) == blames_the_loss
    assert "gap share" not in str(Run(record))


def test_growth_is_not_measured_from_a_first_step_that_did_less():
    other = np.where(STEP == 0, 0.5, 20 + STEP / 5)
    assert top(exact(phases={"other": other}), "slowing_down").evidence["first_ms"] == pytest.approx(8.4)


def test_a_slow_functions_first_call_is_one_of_its_calls():
    record = exact(phases={"other": 0.9 + 500 * (STEP % 50 == 49) + 5000 * (STEP == 120)})
    later = [(step, "other", "code", PLOT, 500) for step in (99, 149, 199)]
    first, stall = "plot (cell 1, line 8)", "plot (cell 1, line 9)"
    with_places(record, (49, "other", "pause", first, 500), (120, "other", "pause", stall, 5000))
    for step, part, kind, location, ms in later:
        record.ranks[0]["places"].add(
            step=step,
            when="step",
            part=part,
            kind=kind,
            location=location,
            code="def plot():",
            count=1,
            ms=ms,
        )
    assert located(record) == {("other", PLOT): (4, 2000), ("other", stall): (1, 5000)}


@pytest.mark.parametrize(("start_ms", "restarts"), [(400, True), (40, False)])
def test_validation_that_mostly_starts_its_workers(start_ms, restarts):
    starts = STEP % 20 == 0
    phases = {"data": 0.5 + start_ms * starts, "eval": 700.0 * (STEP % 20 == 19)}
    record = exact(phases=phases, columns={"epoch_start": starts})
    with_places(record, *((step, "eval", "passes", VALIDATE, 700) for step in range(19, 200, 20)))
    loader = {"num_workers": 4, "persistent_workers": False}
    record.ranks[0].state["loaders"] = [
        {**loader, "training": True},
        {**loader, "location": "cell 2, line 9"},
    ]
    (finding,) = [each for each in findings_of(record) if each.kind == "eval_heavy"]
    assert (finding.location, finding.edit) == (
        ("cell 2, line 9", "DataLoader(..., persistent_workers=True)") if restarts else (VALIDATE, None)
    )


def test_the_places_of_a_share_never_sum_to_more_than_it():
    breakdown = SimpleNamespace(share=lambda ms: ms / 100)
    places = [Item("other", f"cell 1, line {n}", 1, ms, "code") for n, ms in enumerate((50, 14, 15), 1)]
    assert name_places(breakdown, places, 65) == "; 50% is at cell 1, line 1 and 14% is at cell 1, line 2"
