"""The toolkit's gradient norm and metrics, beside the loops that people write for them."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist

import nbtrain
from benchmarks.harness import Result, interleaved, seconds_per_call
from nbtrain import train

TENSORS = 300
TAGS = [f"metric_{index}" for index in range(10)]


def _looped_norm(parameters: list[torch.nn.Parameter]) -> torch.Tensor:
    norms = [torch.norm(one.grad.detach(), 2) for one in parameters if one.grad is not None]
    return torch.norm(torch.stack(norms), 2)


def _best_seconds(fn: Callable[[], object]) -> float:
    # The longer call is the likelier to be interrupted, which would flatter the shorter one.
    return min(seconds_per_call(fn) for _ in range(20))


def _grad_norm() -> Result:
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(TENSORS // 2)))
    parameters = list(model.parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    torch.testing.assert_close(train.grad_norm(parameters), _looped_norm(parameters))
    ours, loop = interleaved(
        lambda: _best_seconds(lambda: train.grad_norm(parameters)),
        lambda: _best_seconds(lambda: _looped_norm(parameters)),
        rounds=31,
    )
    name = f"`grad_norm` of {TENSORS} small tensors, against a per-tensor loop"
    return Result(name, ours / loop, 0.4, detail=f"{ours * 1e3:.2f} ms against {loop * 1e3:.2f} ms")


def _time_means() -> list[float]:
    """On each rank: seconds to get ten weighted means, with `Metrics` and by hand."""
    values = {tag: float(index + dist.get_rank()) for index, tag in enumerate(TAGS)}

    def ours() -> dict[str, float]:
        metrics = train.Metrics()
        metrics.update(values, weight=32)
        return metrics.compute()

    def by_hand() -> dict[str, float]:
        means = {}
        for tag, value in values.items():
            total, count = torch.tensor(value * 32), torch.tensor(32.0)
            dist.all_reduce(total)
            dist.all_reduce(count)
            means[tag] = (total / count).item()
        return means

    assert ours() == by_hand()
    return interleaved(lambda: seconds_per_call(ours, 5), lambda: seconds_per_call(by_hand, 5), rounds=21)


def _metrics() -> Result:
    job = nbtrain.spawn(_time_means, 2, device="cpu", live=False, report=False, timeout=300)
    ours, by_hand = job.results[0]
    name = f"`Metrics` with {len(TAGS)} tags on two ranks, against two all-reduces per tag"
    return Result(name, ours / by_hand, 0.2, detail=f"{ours * 1e3:.2f} ms against {by_hand * 1e3:.2f} ms")


def measure() -> list[Result]:
    return [_grad_norm(), _metrics()]
