"""Small models and loops with planted delays, for tests of what a profile finds."""

import mmap

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import nbtrain


def quiet(**options):
    return nbtrain.profile(**{"live": False, "report": False, **options})


def touch_pages(size):
    """Raise the RSS for a moment. A tensor might reuse pages that the process already holds."""
    with mmap.mmap(-1, size) as pages:
        pages[:: mmap.PAGESIZE] = b"x" * -(-size // mmap.PAGESIZE)


class FakeClock:
    def __init__(self):
        self.seconds = 100.0

    def __call__(self):
        return self.seconds

    def wait(self, ms):
        self.seconds += ms / 1e3


def _no_wait(ms):
    pass


class Points(Dataset):
    def __init__(self, count, wait=_no_wait, item_ms=0.0):
        generator = torch.Generator().manual_seed(count)
        self.x = torch.randn(count, 4, generator=generator)
        self.y = self.x.sum(1, keepdim=True)
        self.wait, self.item_ms = wait, item_ms

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.wait(self.item_ms)
        return self.x[index], self.y[index]


def loader(batches, wait=_no_wait, ms=0.0, **options):
    return DataLoader(Points(2 * batches, wait, ms / 2), batch_size=2, **options)


class Net(nn.Module):
    def __init__(self, wait=_no_wait, forward_ms=0.0, backward_ms=0.0, outputs=1):
        super().__init__()
        self.hidden, self.out = nn.Linear(4, 8), nn.Linear(8, outputs)
        self.wait, self.forward_ms, self.backward_ms = wait, forward_ms, backward_ms

    def forward(self, x):
        y = self.out(self.hidden(x).tanh())
        if self.forward_ms:
            self.wait(self.forward_ms)
        if self.backward_ms and y.requires_grad:
            y.register_hook(lambda grad: self.wait(self.backward_ms))
        return y


class SlowSGD(torch.optim.SGD):
    def __init__(self, parameters, wait=_no_wait, ms=0.0, lr=0.05):
        super().__init__(parameters, lr=lr)
        self.wait, self.ms = wait, ms

    def step(self, closure=None):
        self.wait(self.ms)
        return super().step(closure)


def mse(model, x, y):
    return (model(x) - y).square().mean()


def norm_of(model):
    grads = [
        parameter.grad.to_dense().double() for parameter in model.parameters() if parameter.grad is not None
    ]
    return torch.cat([grad.flatten() for grad in grads]).norm().item()


def train(model, batches, optimizer=None):
    """The plain loop. Returns each step's loss and gradient norm, worked out by hand."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    losses, norms = [], []
    for x, y in batches:
        optimizer.zero_grad()
        loss = mse(model, x, y)
        loss.backward()
        losses.append(loss.item())
        norms.append(norm_of(model))
        optimizer.step()
    return losses, norms
