"""What `data=True` adds to a loader whose samples take 5 ms."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import nbtrain
from benchmarks.harness import Result, interleaved, seconds_per_call

_SAMPLE_S, _SAMPLES, _ROUNDS = 0.005, 512, 3


class _Samples(Dataset[torch.Tensor]):
    def __init__(self, load: Callable[[], object]) -> None:
        self._load = load

    def __len__(self) -> int:
        return _SAMPLES

    def __getitem__(self, index: int) -> torch.Tensor:
        self._load()
        return torch.ones(8)


def _python(count: int) -> int:
    total = 0
    for number in range(count):
        total += number
    return total


def _transforms(count: int, layer: nn.Module, image: torch.Tensor) -> None:
    for _ in range(count):
        layer(image)


def _sized(work: Callable[[int], object], count: int) -> Callable[[], object]:
    """`work`, with the count at which it takes 5 ms here."""
    seconds = min(seconds_per_call(partial(work, count)) for _ in range(9))
    return partial(work, max(round(count * _SAMPLE_S / seconds), 1))


def _epoch_s(loader: DataLoader[torch.Tensor], data: bool) -> float:
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    began = time.perf_counter()
    with nbtrain.profile(live=False, report=False, data=data):
        for x in loader:
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
    return time.perf_counter() - began


def measure() -> list[Result]:
    torch.set_num_threads(1)
    transforms = partial(_transforms, layer=nn.GELU(), image=torch.ones(3, 224, 224))
    loads = {
        "that wait": partial(time.sleep, _SAMPLE_S),
        "of tensor transforms": _sized(transforms, 20),
        "of plain Python": _sized(_python, 100_000),
    }
    results = []
    for name, load in loads.items():
        for workers in (0, 2):
            loader = DataLoader(_Samples(load), batch_size=16, num_workers=workers)
            sides = (partial(_epoch_s, loader, data) for data in (False, True))
            plain, measured = interleaved(*sides, rounds=_ROUNDS)
            detail = f"{measured:.2f} s against {plain:.2f} s for {_SAMPLES} samples, both profiled"
            title = f"--data on 5 ms samples {name}, {workers} workers"
            results.append(Result(title, measured / plain, 1.10, detail=detail))
    return results
