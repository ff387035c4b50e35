"""What each deep dive costs: in the steps that it measures, and in those after its turn."""

from __future__ import annotations

import time
from functools import partial

import numpy as np
import torch
from torch import nn

import nbtrain
from benchmarks.harness import Result

_STEPS, _ROUNDS = 30, 11
_DIVES = ("lines", "modules", "ops")


def _step_ms(model: nn.Module, optimizer: torch.optim.Optimizer, dive: str | None) -> tuple[float, float]:
    """The median CPU time of three steps in the steady turn, and of the last ten."""
    x, stamps = torch.ones(8, 32, 64), []
    with nbtrain.profile(live=False, report=False, **({dive: True} if dive else {})):
        for _ in range(_STEPS):
            loss = model(x).square().mean()
            stamps.append(time.process_time())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    times = np.diff(stamps) * 1e3
    return float(np.median(times[2:5])), float(np.median(times[-10:]))


def measure() -> list[Result]:
    layers = (nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(4))
    model = nn.Sequential(*layers)
    run = partial(_step_ms, model, torch.optim.AdamW(model.parameters()))
    run("ops")
    rounds = np.array([[run(dive) for dive in (None, *_DIVES)] for _ in range(_ROUNDS)])
    (_, plain), *dives = rounds.min(axis=0)  # the least disturbed round of each
    results = []
    for dive, (during, after) in zip(_DIVES, dives, strict=True):
        detail = f"{during:.1f} ms against {plain:.1f} ms; a small transformer on the CPU"
        results.append(Result(f"A step that --{dive} measures", during / plain, 2.0, detail=detail))
        results.append(Result(f"A step after --{dive}", after / plain, 1.05, detail=f"{after:.1f} ms"))
    return results
