"""What torch's profiler, which --modules and --ops use, must not do to the run."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.capture.dives.support import by_module, fit
from tests.loops import quiet


@pytest.fixture
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("dive", ["modules", "ops", "lines"])
def test_parameters_can_be_swapped_in_any_step(swapping, dive):
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with quiet(**{dive: True}) as run:
        for _ in range(10):
            fit(model, torch.ones(5, 4), 1, optimizer)
            model.double().float()
            model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()})
    assert len(run.steps) == 10
    assert len(getattr(run, dive))


def test_flops_before_and_after_a_swap_are_counted(swapping):
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    unused = nn.Linear(2, 2)
    with quiet(modules=True) as run:
        for _ in range(10):
            loss = model(torch.ones(5, 4)).sum()
            unused.double().float()
            loss.backward()
            optimizer.step()
    # Forward and the weight's gradient; the second layer also passes a gradient back.
    assert by_module(run).flops[["0", "1"]].tolist() == [2 * (2 * 5 * 4 * 8), 3 * (2 * 5 * 8)]


MANY_LAYERS = """
import sys, torch
from tests.capture.dives.support import fit
from tests.loops import quiet

def profiled(layers, **dive):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers)))
    with quiet(**dive) as run:
        fit(model, torch.ones(5, 4), 10)
    return run

dive = {sys.argv[1]: True}
profiled(1, **dive)
plain, run = profiled(600), profiled(600, **dive)
print(run.peak_bytes - plain.peak_bytes, run.steps.end_bytes.iloc[-1] - plain.steps.end_bytes.iloc[-1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only glibc is asked to give memory back")
@pytest.mark.parametrize("dive", ["modules", "ops"])
def test_the_profilers_events_are_neither_in_the_peak_nor_kept(dive):
    # They take over 150 MB. A new process, so that they cannot fit into memory that another test freed.
    output = subprocess.check_output([sys.executable, "-c", MANY_LAYERS, dive], text=True)
    added_to_peak, kept = map(float, output.split())
    assert added_to_peak < 60e6
    assert kept < 45e6
