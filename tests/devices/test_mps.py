"""Apple's GPU, on the simulator."""

import torch

from tests.contract.rigs import Planted, quietly, state, trainer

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


def test_a_torch_that_keeps_no_peak_says_that_it_is_sampled(apple_gpu, monkeypatch):
    monkeypatch.delattr(torch._C, "_accelerator_getDeviceStats")
    with quietly() as run:
        trainer(Planted(), "mps")()
    assert state(run)["memory_source"] == "MPS allocator, sampled"
    monkeypatch.undo()
