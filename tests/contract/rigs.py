"""The CPU, the simulated GPU and a real GPU, as the contract tests see them."""

import time

import pytest
import torch
from torch import nn

import nbtrain
from nbtrain.devices import resolve
from nbtrain.selftest.workloads import workloads_for


class Rig:
    """Work of a known length and size. `card` is the simulated one, or None."""

    def __init__(self, work, card):
        self.card, self.device = card, work.where
        self.busy, self.allocate = work.busy, work.allocate
        self.busy(1)
        work.device.synchronize()

    def host(self, ms):
        self.card.host(ms) if self.card else time.sleep(ms / 1e3)

    def ms(self, expected):
        """Exact on the virtual clock. On a real one, a loaded machine only ever adds time."""
        return pytest.approx(expected, abs=1e-3) if self.card else _Between(0.8 * expected, 3 * expected + 15)

    def bytes(self, expected):
        """A few small tensors of nbtrain's own may be in a peak."""
        return pytest.approx(expected, abs=16_384 if self.card else 10 << 20)


class _Between:
    def __init__(self, low, high):
        self.low, self.high = low, high

    def __eq__(self, value):
        return self.low <= value <= self.high

    __hash__ = None

    def __repr__(self):
        return f"{self.low} to {self.high}"


def make_rig(request):
    card = request.getfixturevalue("card").with_hardware_limits() if request.param == "simulated" else None
    with workloads_for(resolve("cpu" if request.param == "cpu" else "cuda")) as work:
        yield Rig(work, card)


class Planted(nn.Module):
    """A linear layer that also calls `forward()` and `backward()` on its way."""

    def __init__(self, forward=lambda: None, backward=lambda: None):
        super().__init__()
        self.layer = nn.Linear(4, 1)
        self.on_forward, self.on_backward = forward, backward

    def forward(self, x):
        self.on_forward()
        y = self.layer(x)
        if y.requires_grad:
            y.register_hook(lambda gradient: self.on_backward())
        return y


class Slow(torch.utils.data.Dataset):
    def __init__(self, count, fetch=lambda: None):
        self.count, self.fetch = count, fetch

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.fetch()
        return torch.ones(4)


def trainer(model, device):
    """A function that takes one step, and gives its loss."""
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    ones = torch.ones(2, 4, device=device)

    def step(x=ones):
        optimizer.zero_grad()
        loss = model(x.to(device, non_blocking=True)).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    step.optimizer = optimizer
    return step


def quietly(**options):
    return nbtrain.profile(live=False, report=False, **options)


def state(run):
    return run._record.ranks[0].state
