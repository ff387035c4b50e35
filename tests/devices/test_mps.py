"""Apple's GPU, on the simulator."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from nbtrain import selftest
from nbtrain.selftest import workloads
from tests.contract.rigs import Planted, Slow, quietly, state, trainer

MIB = 1 << 20


def test_the_peak_includes_what_a_step_frees_and_the_users_own_reading_is_kept(apple_gpu):
    sizes = iter([50 * MIB, 30 * MIB, 30 * MIB])
    step = trainer(Planted(lambda: apple_gpu.allocate(next(sizes))), "mps")
    with quietly() as run:
        for _ in range(3):
            step()
        theirs = torch._C._accelerator_getDeviceStats(0)["allocated_bytes"]["all"]["peak"]
    assert (run.steps.peak_bytes // MIB).tolist() == [50, 30, 30]
    assert (theirs // MIB, state(run)["memory_source"]) == (50, "MPS allocator")


def test_a_torch_that_keeps_no_peak_says_that_it_is_sampled(apple_gpu):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch._C, "_accelerator_getDeviceStats")
        with quietly() as run:
            trainer(Planted(), "mps")()
    assert state(run)["memory_source"] == "MPS allocator, sampled"


def train(gpu, *, read=True, steps=40, model=None, **options):
    step = trainer(model or Planted(lambda: (gpu.host(1), gpu.kernel(10)), lambda: gpu.kernel(20)), "mps")
    with quietly(**options) as run:
        for x in DataLoader(Slow(steps, lambda: gpu.host(2))):
            loss = step(x)
            if read:
                loss.item()
    return run


def test_steps_are_not_split_by_the_hosts_clock(apple_gpu):
    run = train(apple_gpu)
    typical = run.steps.median(numeric_only=True)
    assert (typical.step_ms, typical.host_forward_ms) == pytest.approx((33, 1))
    assert not {"data", "forward", "backward", "optimizer"} & set(run.phases)
    assert run.findings == []
    assert "sync=True" in str(run)
    assert "test_mps.py" not in str(run)


@pytest.mark.slow
def test_our_own_reading_of_values_is_not_taken_for_a_slow_step(apple_gpu):
    assert train(apple_gpu, read=False, steps=1200).findings == []


def test_sync_gives_true_phases(apple_gpu):
    typical = train(apple_gpu, sync=True).steps.median(numeric_only=True)
    assert typical[["data_ms", "forward_ms", "backward_ms"]].tolist() == pytest.approx([2, 11, 20])


@pytest.mark.slow
@pytest.mark.parametrize("clip", [False, True])
def test_gradient_norms_are_right_and_take_a_small_share_of_the_time(apple_gpu, clip):
    def run(**options):
        with quietly(**options) as run:
            for _ in range(100):
                optimizer.zero_grad()
                model(x).sum().backward()
                if clip:
                    nn.utils.clip_grad_norm_(model.parameters(), 1e9, foreach=False)
                optimizer.step()
                apple_gpu.host(5)
        return run

    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(9)), nn.Linear(4, 10_001)).to("mps")
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.0), torch.ones(2, 4, device="mps")
    apple_gpu.launch_ms = 0.05
    measured, plain = run(), run(grad_norms=False)
    norm = torch.cat([each.grad.cpu().flatten() for each in model.parameters()]).double().norm().item()
    norms = measured.steps.grad_norm.dropna().tolist()
    assert len(norms) > 5
    assert norms == pytest.approx([norm] * len(norms), rel=1e-5)
    assert measured.wall_ms < 1.03 * plain.wall_ms


@pytest.mark.slow
def test_the_quick_selftest_passes(apple_gpu, capsys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workloads.Workloads, "busy", lambda self, ms: apple_gpu.kernel(ms))
        assert selftest.main("mps") == 0, capsys.readouterr().out
    assert "5 passed, 0 failed, 2 not applicable" in capsys.readouterr().out
