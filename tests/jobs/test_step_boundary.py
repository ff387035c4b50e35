"""Where a rank stops after Ctrl-C, in loops of several shapes."""

import signal

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nbtrain.jobs.worker.step_boundary import StepBoundaryInterrupt

CALLS = {
    "a module": lambda model: model,
    "its forward": lambda model: model.forward,
    "a compiled function": lambda model: torch.compile(lambda x: model(x), backend="eager"),
    "reentrant checkpoints": lambda model: lambda x: checkpoint(model, x, use_reentrant=True),
}


def ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def boundary():
    boundary = StepBoundaryInterrupt(finish_s=lambda: 60)
    before = signal.signal(signal.SIGINT, lambda _, frame: boundary.on_signal(frame))
    yield boundary
    boundary.cancel()
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("moment", ["before the step", "in backward"])
@pytest.mark.parametrize("call", CALLS)
def test_the_step_under_way_is_finished_and_no_other_begins(boundary, call, moment):
    model, done = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), []
    forward = CALLS[call](model)

    def train():
        for step in range(5):
            if (step, moment) == (2, "before the step"):
                ctrl_c()
            loss = sum(forward(torch.ones(2, requires_grad=True)) for _ in range(2))
            done.append("forward")
            if (step, moment) == (2, "in backward"):
                loss.register_hook(ctrl_c)
            loss.backward()
            done.append("an update by hand")

    with pytest.raises(KeyboardInterrupt):
        train()
    assert done == ["forward", "an update by hand"] * 3


def test_past_its_limit_a_loop_of_closures_stops_as_the_update_ends(boundary):
    model, updates = nn.Linear(2, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.register_step_post_hook(lambda *_: updates.append(None))

    def closure():
        ctrl_c()
        ctrl_c()  # as the limit does
        model(torch.ones(2)).backward()

    with pytest.raises(KeyboardInterrupt):
        list(map(optimizer.step, [closure] * 5))
    assert len(updates) == 1
