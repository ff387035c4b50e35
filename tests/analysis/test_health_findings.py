"""The rules about memory and gradients, on synthetic runs."""

import numpy as np
import pytest

from tests.analysis.reading import findings_of, kinds, top
from tests.records import A100, LAYERS, make_record

STEP = np.arange(200)
FLAT = np.ones(200)


def with_levels(levels, **options):
    return make_record(columns={"end_bytes": levels, "peak_bytes": levels + 1e9}, **options)


def test_a_leak_gives_its_rate_and_the_steps_left():
    finding = top(with_levels(2e9 + 1e7 * STEP, cuda=True), "memory_leak")
    assert finding.evidence["bytes_per_step"] == pytest.approx(1e7)
    assert finding.evidence["steps_left"] == pytest.approx((40e9 - 1e9 - 3.99e9) / 1e7, abs=1)
    assert "10.0 MB a step" in finding.message
    assert "about 3,500 steps" in finding.message


def test_a_leak_that_will_end_the_run_is_critical():
    top(with_levels(2e9 + 1e7 * STEP, cuda=True, state={"total_steps": 10_000}), "memory_leak", "critical")


@pytest.mark.parametrize(
    "levels",
    [
        6e8 + 4e8 * (STEP > 90),
        6e8 + 4e8 * (1 - np.exp(-STEP / 40)),
        6e8 + 1e7 * (STEP % 25),
        6e8 + 512.0 * STEP,
    ],
    ids=["one allocation", "settling", "emptied each epoch", "a list of losses"],
)
def test_these_are_not_leaks(levels):
    assert kinds(with_levels(levels)) == []


def test_a_resumed_runs_leak_is_held_against_the_steps_that_it_has_left():
    columns = {"step": 50_000 + STEP, "end_bytes": 2e9 + 1e7 * STEP, "peak_bytes": 3e9 + 1e7 * STEP}
    for total, severity in ((10_000, "critical"), (3000, "warning")):
        top(make_record(cuda=True, columns=columns, state={"total_steps": total}), "memory_leak", severity)


def test_a_host_leak_is_seen_while_training_on_a_card():
    record = make_record(2000, cuda=True)
    table = record.ranks[0]["system"]
    samples = table.columns()
    table.replace()
    table.extend({**samples, "rss_bytes": 1e9 + 5e7 * samples["time_s"]})
    finding = top(record, "memory_leak")
    assert finding.message.startswith("Host memory")
    assert finding.evidence["bytes_per_step"] == pytest.approx(1e6, rel=0.05)


def on_card(peak, reserved, retries=0.0, **options):
    columns = {"peak_bytes": peak, "reserved_bytes": reserved, "alloc_retries": retries}
    return make_record(cuda=True, columns=columns, **options)


def test_pressure_gives_the_headroom_and_the_batch_size():
    finding = top(on_card(38e9, 39e9), "memory_pressure")
    assert finding.evidence["headroom_bytes"] == 2e9
    assert "from 32" in finding.advice


def test_a_peak_in_validation_is_told_apart():
    record = make_record(cuda=True, columns={"eval_peak_bytes": np.where(STEP == 49, 39e9, np.nan)})
    assert "torch.no_grad()" in top(record, "memory_pressure").advice


def test_running_out_of_memory_is_critical():
    error = {"out_of_memory": True, "step": 3, "phase": "backward"}
    finding = top(make_record(3, cuda=True, state={"error": error}), "memory_pressure", "critical")
    assert "in step 3, during backward" in finding.message


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("CUDA out of memory. Tried to allocate 931.32 GiB. GPU 0 has", "One tensor alone needed 1.00 TB"),
        ("can't allocate memory: you tried to allocate 4000000000000 bytes.", "needed 4.00 TB"),
        ("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has", "Lower batch_size"),
    ],
)
def test_one_tensor_larger_than_the_device_points_to_its_shape(message, advice):
    state = {"status": "failed", "error": {"out_of_memory": True, "message": message}}
    record = make_record(3, cuda=True, state=state)
    assert advice in top(record, "memory_pressure", "critical").advice
    assert kinds(record) == ["memory_pressure"], "a run that failed is not told to run for longer"


def test_retries_on_a_card_that_we_do_not_fill_point_to_other_processes():
    assert "Other processes" in top(on_card(10e9, 11e9, STEP % 10 == 0), "memory_pressure").advice


def test_fragmentation_sets_reserved_against_allocated():
    record = on_card(20e9, 39e9, STEP % 10 == 5)
    assert top(record, "fragmentation").evidence == {
        "reserved_bytes": 39e9,
        "peak_bytes": 20e9,
        "alloc_retries": 20,
    }
    assert kinds(record) == ["fragmentation"]
    assert kinds(on_card(3e9, 9e9)) == []


def test_a_setting_that_is_on_is_not_advised():
    meta = {"environment": {"variables": {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}}}
    assert "expandable_segments" in top(on_card(20e9, 39e9, 1.0), "fragmentation").advice
    assert "expandable_segments" not in top(on_card(20e9, 39e9, 1.0, meta=meta), "fragmentation").advice


def test_non_finite_gives_the_first_step_and_layer():
    record = make_record(columns={"nan_grad_norm": STEP >= 73, "nan_loss": STEP >= 74})
    for layer, norm in zip(LAYERS, [np.nan, np.nan, 0.5, 0.5], strict=True):
        record.ranks[0]["grad_norms"].add(step=73, layer=layer, grad_norm=norm)
    finding = top(record, "non_finite", "critical")
    assert (finding.evidence["first_step"], finding.location) == (73, "blocks.0")
    assert "since step 150 or earlier" in findings_of(record, recent=50)[0].message


def test_divergence_is_told_from_a_bad_batch():
    growing = {"grad_norm": 10.0 ** np.clip(STEP - 60, 0, 30), "nan_loss": STEP > 80, "lr": 0.5}
    assert "learning rate from 0.5" in top(make_record(columns=growing), "non_finite", "critical").advice
    assert "batch" in top(make_record(columns={"nan_loss": STEP > 80}), "non_finite", "critical").advice


def test_a_loss_that_was_not_measured_is_not_bad():
    assert kinds(make_record(columns={"loss": np.nan, "grad_norm": np.nan})) == []


def scaled(skipped, **options):
    return make_record(columns={"skipped": skipped, "grad_norm": np.where(skipped, np.inf, 1)}, **options)


def test_the_scaler_may_skip_some_steps_but_not_most():
    assert kinds(scaled((STEP < 12) | (STEP == 150))) == []
    t4 = {"device": {**A100, "id": "cuda:0", "capability": [7, 5]}}
    assert "bfloat16" not in top(scaled(STEP > 50, cuda=True, state=t4), "non_finite").advice


def test_a_spike_gives_its_step_and_a_threshold_to_clip_at():
    finding = top(make_record(columns={"grad_norm": np.where(STEP == 131, 80, FLAT)}), "grad_spike")
    assert finding.evidence["step"] == 131
    assert "clip_grad_norm_(model.parameters(), 2)" in finding.advice


def test_a_clipped_spike_is_only_noted():
    record = make_record(columns={"grad_norm": np.where(STEP == 131, 80, FLAT)}, state={"clip_norm": 1.0})
    top(record, "grad_spike", "info")


def test_the_short_last_batch_of_an_epoch_is_a_spike_only_beyond_what_its_size_explains():
    samples = np.where(STEP == 131, 5.0, 64.0)
    noisy, wild = (np.where(STEP == 131, norm, FLAT) for norm in (13, 900))
    assert kinds(make_record(columns={"grad_norm": noisy, "samples": samples})) == []
    top(make_record(columns={"grad_norm": noisy, "samples": 64.0}), "grad_spike")
    top(make_record(columns={"grad_norm": wild, "samples": samples}), "grad_spike")


def test_a_hard_batch_late_in_training_is_no_spike():
    assert kinds(make_record(columns={"grad_norm": np.where(STEP == 180, 0.9, np.exp(-STEP / 20))})) == []


def test_no_gradient_names_the_parameters():
    finding = top(make_record(state={"no_gradient": [f"extra.{n}.weight" for n in range(9)]}), "no_gradient")
    assert finding.location == "extra.0.weight"
    assert "and 5 more" in finding.message


@pytest.mark.parametrize(("column", "word"), [("grad_norm", "zero_grad"), ("lr", "schedule")])
def test_a_model_that_cannot_move_is_found(column, word):
    assert word in top(make_record(columns={column: 0.0}), "no_gradient").advice


def test_a_loss_of_exactly_0_is_named_as_the_cause_of_no_gradient():
    record = make_record(columns={"loss": 0.0, "grad_norm": 0.0}, state={"no_gradient": ["weight"]})
    assert "exactly 0" in top(record, "no_gradient").advice
