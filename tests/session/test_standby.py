"""The profile behind `%gputime --on`, on the simulated GPU."""

import pytest
import torch
from torch import nn

from nbtrain.session.standby import Standby
from tests.simulated import Work


@pytest.mark.parametrize("trains", [False, True])
def test_only_a_cell_that_trained_waits_for_the_gpu_at_its_end(card, trains):
    model = nn.Sequential(nn.Linear(4, 1), Work(card, forward_ms=500, backward_ms=0)).cuda()
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.01), torch.ones(4, device="cuda")
    standby = Standby({"live": False, "report": False})
    began, loss = card.now_ms, model(x).sum()
    if trains:
        loss.backward()
        optimizer.step()
    run = standby.close(None)
    assert (run is not None, card.now_ms - began >= 500) == (trains, trains)
