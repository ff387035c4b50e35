"""A layer and a dataset that take a known time on the simulated GPU."""

import torch
from torch import nn
from torch.utils.data import Dataset


class _Spend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, work):
        ctx.work = work
        work.card.host(work.host_ms)
        work.card.kernel(work.forward_ms, x.device)
        if work.scratch_bytes:
            work.card.allocate(work.scratch_bytes, x.device)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        ctx.work.card.host(ctx.work.backward_host_ms)
        ctx.work.card.kernel(ctx.work.backward_ms, gradient.device)
        return gradient, None


class Work(nn.Module):
    """Passes its input on. Each way it keeps the host busy, then queues a kernel. Put it after a layer."""

    def __init__(
        self, card, *, forward_ms=0.0, backward_ms=0.0, host_ms=0.0, backward_host_ms=0.0, scratch_bytes=0
    ):
        super().__init__()
        self.card = card
        self.forward_ms, self.backward_ms = forward_ms, backward_ms
        self.host_ms, self.backward_host_ms = host_ms, backward_host_ms
        self.scratch_bytes = scratch_bytes

    def forward(self, x):
        return _Spend.apply(x, self)


class Samples(Dataset):
    """Pairs of `features` inputs and one target, on the host. Each sample takes `fetch_ms` to load."""

    def __init__(self, card, count, *, features=4, fetch_ms=0.0):
        self.card, self.fetch_ms = card, fetch_ms
        self.x = torch.randn(count, features, generator=torch.Generator().manual_seed(0))
        self.y = self.x.sum(1, keepdim=True)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.card.host(self.fetch_ms)
        return self.x[index], self.y[index]
