"""What holds on the CPU, on the simulated GPU and on a real one alike."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import nbtrain
from tests.contract.rigs import Planted, Slow, quietly, state, trainer

BLOCK = 100 << 20


def test_timed_waits_for_its_own_work_and_for_no_earlier_work(rig):
    rig.busy(200)
    with nbtrain.timed(device=rig.device) as timing:
        rig.busy(30)
    assert timing.ms == rig.ms(30)


def test_bench_gives_a_calls_time_and_peak(rig):
    assert nbtrain.bench(lambda: rig.busy(10), repeat=7, device=rig.device).median_ms == rig.ms(10)
    result = nbtrain.bench(lambda: rig.allocate(BLOCK), warmup=0, repeat=2, device=rig.device)
    assert result.peak_increase_bytes == rig.bytes(BLOCK)


@pytest.mark.parametrize("sync", [False, True])
def test_planted_work_lands_in_its_phase_and_phases_sum_to_the_step(rig, sync):
    step = trainer(Planted(lambda: rig.busy(10), lambda: rig.busy(40)), rig.device)
    step.optimizer.register_step_pre_hook(lambda *_: rig.busy(20))
    with quietly(sync=sync) as run:
        for _ in range(5):
            step()
    typical = run.steps.median(numeric_only=True)
    assert [typical.forward_ms, typical.backward_ms, typical.optimizer_ms] == [
        rig.ms(10),
        rig.ms(40),
        rig.ms(20),
    ]
    assert run.steps[list(run.phases)].sum(axis=1).tolist() == pytest.approx(run.steps.step_ms.tolist())
    assert state(run)["time_source"] == ("host clock" if rig.device.type == "cpu" else "CUDA events")


def test_a_data_wait_that_the_device_feels_is_reported(rig):
    step = trainer(Planted(), rig.device)
    with quietly() as run:
        for x in DataLoader(Slow(12, lambda: rig.host(30))):
            step(x)
    assert run.steps.data_ms.median() == rig.ms(30)


def test_regions_nest(rig):
    with quietly(device=rig.device) as run:
        for _ in range(5):
            with nbtrain.region("outer"):
                rig.busy(10)
                with nbtrain.region("inner"):
                    rig.busy(20)
    assert run.regions.path.tolist() == ["outer", "outer/inner"]
    assert run.regions.median_ms.tolist() == [rig.ms(30), rig.ms(20)]


def test_a_tensor_made_and_freed_shows_in_its_steps_peak_only(rig):
    sizes = iter([4096, 4096, 4096, BLOCK, 4096])
    step = trainer(Planted(lambda: rig.allocate(next(sizes))), rig.device)
    with quietly() as run:
        for _ in range(5):
            step()
    *_, before, during, after = run.steps.peak_bytes
    assert (during - before, after - before) == (rig.bytes(BLOCK), rig.bytes(0))
    assert (run.steps.end_bytes[3], run.peak_bytes) == (rig.bytes(before), during)


def test_a_nested_measurement_never_lowers_an_outer_peak(rig):
    with quietly(device=rig.device) as run, nbtrain.timed(device=rig.device) as outer:
        rig.allocate(BLOCK)
        with nbtrain.timed(device=rig.device) as inner:
            rig.allocate(BLOCK // 2)
    assert (outer.peak_increase_bytes, inner.peak_increase_bytes) == (rig.bytes(BLOCK), rig.bytes(BLOCK // 2))
    assert run.peak_bytes == rig.bytes(outer.peak_bytes)


def test_logged_tensors_keep_the_value_that_they_had(rig):
    total = torch.zeros((), device=rig.device)
    with quietly() as run:
        for _ in nbtrain.steps(range(4)):
            rig.busy(5)
            total += 1
            nbtrain.log(total=total, half=total.half() / 2, count=total.long())
    assert run.steps.total.tolist() == run.steps["count"].tolist() == [1, 2, 3, 4]
    assert run.steps["half"].tolist() == [0.5, 1, 1.5, 2]


def train_with_everything(device, fused, scaled):
    """The loop's own loss, unclipped gradient norm and rate at each step."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, fused=fused)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024, enabled=scaled)
    x, seen = torch.randn(8, 4).to(device), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        seen.append(
            (loss.detach(), nn.utils.clip_grad_norm_(model.parameters(), 0.01), schedule.get_last_lr()[0])
        )
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    return [[float(value) for value in column] for column in zip(*seen, strict=True)]


@pytest.mark.parametrize(("fused", "scaled"), [(False, False), (False, True), (True, True)])
def test_loss_norm_and_rate_are_the_loops_own_and_unchanged_by_measuring(rig, fused, scaled):
    losses, norms, rates = train_with_everything(rig.device, fused, scaled)
    with quietly() as run:
        assert train_with_everything(rig.device, fused, scaled) == [losses, norms, rates]
    assert (run.steps.loss.tolist(), run.steps.lr.tolist()) == (losses, rates)
    assert run.steps.grad_norm.tolist() == pytest.approx(norms, rel=1e-5)
    assert set(run.grad_norms.layer) == {"0.weight", "0.bias", "2.weight", "2.bias"}
