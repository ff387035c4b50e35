"""Counts the CUDA calls that a profile makes in a steady step, on the simulated GPU."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from nbtrain.frames import gc_paused
from tests.loops import quiet
from tests.simulated import Samples, Work, simulated_card, streams, tensors


def calls_per_step(*, clip=False, steps=60):
    """Event records and copies to the host. The steps that also sample update ratios are left out."""
    with simulated_card() as gpu, pytest.MonkeyPatch.context() as patch:
        calls, counts = Counter(), []
        for owner, name in ((streams.Event, "record"), (tensors, "_to_host")):
            original = getattr(owner, name)
            patch.setattr(owner, name, lambda *a, f=original, n=name: (calls.update([n]), f(*a))[1])
        patch.setattr(
            "nbtrain.capture.measurements.gradients.monitor.WeightSample", lambda plan, parameters: None
        )
        model = nn.Sequential(nn.Linear(4, 1), Work(gpu, host_ms=10, forward_ms=3, backward_ms=5)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        # A collection that lands just before the log is read costs one more event.
        with gc_paused(), quiet():
            for x, _ in DataLoader(Samples(gpu, 4 * (steps + 21)), batch_size=4):
                counts.append(calls.copy())
                optimizer.zero_grad()
                model(x.to("cuda", non_blocking=True)).sum().backward()
                if clip:
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
    return [(counts[-1][name] - counts[-1 - steps][name]) / steps for name in ("record", "_to_host")]
