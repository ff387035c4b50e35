"""Real training loops with one fault each: it is the top finding, and the advised fix removes it."""

import ctypes
import gc
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import nbtrain
from nbtrain.capture.measurements import system_monitor
from nbtrain.frames import gc_paused
from tests.analysis.jobs import Delay
from tests.analysis.reading import kinds, top, warnings_of


def network(*extra, seconds=0.0):
    """`seconds` stands for a larger model's work, which a loaded machine cannot stretch."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), *extra, nn.Linear(16, 1), Delay(seconds))


def batches(steps, size=16):
    x = torch.randn(steps, size, 8, generator=torch.Generator().manual_seed(0))
    return [(each, each.sum(1, keepdim=True)) for each in x]


def train(model, data, *, epochs=1, lr=0.01, loss_of=mse_loss, after_backward=None, after_step=None):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    step = 0
    with nbtrain.profile(live=False, report=False) as run:
        for _ in range(epochs):
            for x, y in data:
                loss = loss_of(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                if after_backward:
                    after_backward()
                optimizer.step()
                if after_step:
                    after_step(step, loss)
                step += 1
    return run


class SlowSamples(Dataset):
    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


class Loader:
    """Its workers send plain numbers, since passing tensors is itself slow on a loaded machine."""

    def __init__(self, samples, **options):
        self.loader = DataLoader(samples, collate_fn=list, **options)

    def __iter__(self):
        return ((torch.ones(1, 8), torch.ones(1, 1)) for _ in self.loader)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_slow_dataset():
    data = SlowSamples(16, 0.04)
    finding = top(train(network(seconds=0.04), Loader(data)), "data_bound")
    assert finding.location.startswith("test_planted_faults.py, line")
    assert "IterableDataset" not in finding.advice
    workers = int(re.search(r"has num_workers=0: pass num_workers=(\d+)", finding.advice)[1])
    assert warnings_of(train(network(seconds=0.04), Loader(data, num_workers=workers))) == []


def test_workers_for_a_stream_come_with_a_warning_about_repeated_samples():
    class Stream(IterableDataset):
        def __iter__(self):
            return map(SlowSamples(12, 0.04).__getitem__, range(12))

    run = train(network(), Loader(Stream()))
    assert "get_worker_info()" in top(run, "data_bound").advice


@gc_paused()  # so many samples would set off collections of the whole test run's heap
def test_large_batches_collated_sample_by_sample():
    x, y = batches(1, 12 * 4096)[0]
    finding = top(train(network(), DataLoader(TensorDataset(x, y), 4096, shuffle=True)), "data_bound")
    assert "Index whole batches" in finding.advice
    assert "data_bound" not in kinds(
        train(network(), ((x[i], y[i]) for i in torch.randperm(len(x)).split(4096)))
    )


def test_a_slow_line_between_the_phases():
    def log_everything(every):
        # Even a sleep of no length gives the core away, which is slow on a loaded machine.
        return lambda step, loss: step % every or time.sleep(0.03)

    finding = top(train(network(seconds=0.005), batches(16), after_step=log_everything(1)), "other_heavy")
    assert (finding.evidence["after"], finding.evidence["before"]) == (
        "optimizer.step()",
        "loss = loss_of(model(x), y)",
    )
    assert warnings_of(train(network(seconds=0.005), batches(16), after_step=log_everything(16))) == []


def print_held_and_rested_ms():
    system_monitor.interval_at = lambda age: 60.0

    def hold_the_gil():
        ctypes.PyDLL(None).usleep(800_000)

    def rest():
        time.sleep(0.1)

    run = train(network(), batches(12), after_step=lambda step, loss: step == 6 and (hold_the_gil(), rest()))
    rows = run.breakdown.dropna(subset="location")
    held, rested = (
        rows.total_ms[rows.location.str.startswith(name)].sum() for name in ("hold_the_gil", "rest")
    )
    print(held, rested)


@pytest.mark.slow
@pytest.mark.slow
def test_a_pause_that_holds_the_gil_is_not_blamed_on_the_next_line():
    # A third thread that waits for the GIL may get it first, as the docs state. pytest's workers have one.
    program = "from tests.analysis.test_planted_faults import *; print_held_and_rested_ms()"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2])
    held, rested = map(float, printed.split())
    assert held > 2 * rested
    assert held > 500


def _open_files(worker):
    time.sleep(0.15)


def test_workers_that_start_again_for_every_epoch():
    def loader(**options):
        return Loader(SlowSamples(5, 0), num_workers=1, worker_init_fn=_open_files, **options)

    finding = train(network(seconds=0.02), loader(), epochs=5).findings[0]
    assert finding.severity == "warning"
    assert finding.kind in ("data_bound", "slow_steps")
    assert "persistent_workers=True" in finding.advice
    assert warnings_of(train(network(seconds=0.02), loader(persistent_workers=True), epochs=5)) == []


def test_a_checkpoint_that_is_saved_too_often():
    def save(every):
        return lambda step, loss: step % every == 3 and time.sleep(0.5)

    run = train(network(seconds=0.03), batches(60), after_step=save(15))
    assert "every 15 steps" in run.findings[0].advice
    assert run.findings[0].severity == "warning"
    assert warnings_of(train(network(seconds=0.03), batches(60), after_step=save(60))) == []


def test_collections_that_walk_a_large_heap():
    gc.unfreeze()  # the libraries' objects are a part of that heap
    heap = [[] for _ in range(500_000)]

    class Littering(nn.Identity):
        calls = 0

        def forward(self, x):
            self.calls += 1
            if self.calls % 7 == 0:
                gc.collect()
            return x

    finding = top(train(network(Littering()), batches(30)), "slow_steps")
    assert (finding.evidence["cause"], finding.evidence["steps"]) == ("gc", [6, 13, 20, 27])
    assert "gc.freeze()" in finding.advice
    gc.freeze()
    try:
        assert warnings_of(train(network(Littering()), batches(30))) == []
    finally:
        gc.unfreeze()
    del heap


def test_a_new_shape_in_every_step():
    data = [batches(1, 2 + step % 6)[0] for step in range(24)]

    def compiled(dynamic):
        torch.compiler.reset()
        return torch.compile(network()[:-1], backend="eager", dynamic=dynamic)

    finding = top(train(compiled(False), data), "recompiles")
    assert finding.evidence["steps"] == [1, 2, 3, 4, 5]
    assert "dynamic=True" in finding.advice
    assert "recompiles" not in kinds(train(compiled(True), data))


def test_losses_kept_with_their_graphs():
    class Probed(nn.Identity):
        def forward(self, x):
            # A side branch that backward never visits, so that its saved tensors live as long as its graph.
            self.statistic = x.repeat(1, 4096).square().mean()
            return x

    def keeping(convert):
        model, kept = network(probed := Probed(), seconds=0.002), []
        return train(model, batches(60), after_step=lambda step, loss: kept.append(convert(probed.statistic)))

    finding = top(keeping(lambda value: value), "memory_leak")
    assert finding.evidence["bytes_per_step"] >= 0.8 * 16 * 16 * 4096 * 4
    assert finding.evidence["steps_left"] > 0
    assert "item()" in finding.advice
    assert "memory_leak" not in kinds(keeping(torch.Tensor.item))


def test_a_learning_rate_that_diverges():
    finding = top(train(network(), batches(60), lr=3.0), "non_finite", "critical")
    assert "lower the learning rate from 3" in finding.advice
    assert warnings_of(train(network(), batches(60), lr=0.03)) == []


def test_a_bad_batch():
    data = batches(20)
    data[11][0][0, 0] = float("nan")
    finding = top(train(network(), data), "non_finite", "critical")
    assert (finding.evidence["first_step"], finding.evidence["what"]) == (11, "loss")
    assert warnings_of(train(network(), [(x.nan_to_num(), y) for x, y in data])) == []


class Root(nn.Module):
    def __init__(self, epsilon):
        super().__init__()
        self.epsilon = epsilon

    def forward(self, x):
        return (x * x + self.epsilon).sqrt()


def test_a_square_root_at_zero_spoils_the_layers_before_it():
    def model(epsilon):
        return network(nn.Linear(16, 16), nn.Dropout(0.1), Root(epsilon))

    finding = top(train(model(0), batches(12)), "non_finite", "critical")
    assert (finding.evidence["what"], finding.location) == ("gradient", "2")
    assert "sqrt" in finding.advice
    assert warnings_of(train(model(1e-6), batches(12))) == []


def test_an_outlier_that_spikes_the_gradient():
    data = batches(60)
    data[41][1][0] = 2000
    finding = top(train(network(), data), "grad_spike")
    assert finding.evidence["step"] == 41
    limit = float(re.search(r"parameters\(\), ([\d.e+]+)\)", finding.advice)[1])
    model = network()
    clipped = train(model, data, after_backward=lambda: nn.utils.clip_grad_norm_(model.parameters(), limit))
    assert warnings_of(clipped) == []


class Cut(nn.Module):
    def forward(self, x):
        return x.detach()


def test_a_detach_in_the_middle_of_the_model():
    finding = top(train(network(Cut()), batches(12)), "no_gradient")
    assert finding.evidence["parameters"] == ["0.weight", "0.bias"]
    frozen = network(Cut())
    frozen[0].requires_grad_(False)
    assert warnings_of(train(frozen, batches(12))) == warnings_of(train(network(), batches(12))) == []


def test_a_first_group_that_is_frozen_by_its_rate_is_no_fault():
    def fit(head_lr):
        model = network()
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": head_lr}]
        optimizer = torch.optim.SGD(groups, 0.0)
        with nbtrain.profile(live=False, report=False) as run:
            for x, y in batches(12):
                optimizer.zero_grad()
                mse_loss(model(x), y).backward()
                optimizer.step()
        return kinds(run)

    assert "no_gradient" in fit(0.0)
    assert "no_gradient" not in fit(0.01)


def test_gradients_cleared_before_the_update():
    model = network()
    finding = top(
        train(model, batches(12), after_backward=model.zero_grad), "gradients_discarded", "critical"
    )
    assert "zero_grad()" in finding.advice
