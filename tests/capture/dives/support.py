"""Loops and look-ups that the deep dives' tests share."""

import torch
from torch import nn

from tests.loops import quiet

DIVES = ("modules", "lines", "ops", "find_syncs")


class Slow(nn.Module):
    """Passes its input on, and takes a known time each way."""

    def __init__(self, wait, forward_ms=0.0, backward_ms=0.0):
        super().__init__()
        self.wait, self.forward_ms, self.backward_ms = wait, forward_ms, backward_ms

    def forward(self, x):
        self.wait(self.forward_ms)
        return _SlowBackward.apply(x, self)


class _SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.layer.wait(ctx.layer.backward_ms)
        return gradient, None


def fit(model, x, steps=8, optimizer=None, loss_of=torch.sum):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(steps):
        loss = loss_of(model(x))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses


def dive_into(model, x, *dives, **options):
    with quiet(**dict.fromkeys(dives or ["modules"], True)) as run:
        fit(model, x, **options)
    return run


def by_module(run):
    """The table of modules, by name under the model."""
    table = run.modules
    return table.set_index(table.module.str.partition(".")[2].replace("", None).fillna(table.module))


def line_of(table, text):
    (at,) = table.index[table.code.str.contains(text, regex=False)]
    return table.loc[at]


def info(run, dive):
    return run.meta["ranks"][0]["dives"][dive]


def notes(run):
    return " ".join(run.meta["ranks"][0].get("notes", []))


def report(run):
    return " ".join(str(run).split())


def slowed(run):
    return run.steps.step[run.steps.instrumented].tolist()
