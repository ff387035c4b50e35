"""Plants each fault that only a GPU can have. It must be found, and its healthy twin must not be blamed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from nbtrain.devices import clock
from nbtrain.selftest.base import Check, NotApplicable, column, finding, needs_cuda, quietly
from nbtrain.selftest.models import Loop, busy_model, users_loop
from nbtrain.selftest.workloads import Workloads
from nbtrain.session.run import Run

# Long enough for several of NVML's samples.
SAMPLED_S = 2.6
# It gives the run with the fault, and then its healthy twin.
Plant = Callable[[Workloads, Loop], tuple[Run, Run]]


def _check(kind: str, plant: Plant, work: Workloads) -> tuple[bool, str]:
    needs_cuda(work, "this fault")
    work.wait_until_alone()
    with users_loop(work) as loop:
        found, blamed = (finding(run, kind) for run in plant(work, loop))
    if blamed:
        return False, f"the healthy twin was blamed: {blamed.message}"
    return found is not None, found.message if found else "the planted fault was not found"


def _for_a_while(work: Workloads) -> Iterator[Tensor]:
    x, end = torch.ones(8, 16, device=work.where), clock.now() + SAMPLED_S
    while clock.now() < end:
        yield x


def tiny_kernels(work: Workloads, loop: Loop) -> tuple[Run, Run]:
    thin = nn.Sequential(*(nn.Linear(16, 16) for _ in range(40))).to(work.where)
    loop.train(thin, 2)
    with quietly(work) as faulty:
        loop.train(thin, _for_a_while(work))
    # The launch queue fills, which also keeps the host in step with the GPU.
    with quietly(work) as healthy:
        loop.train(thin.append(busy_model(work, 25)), _for_a_while(work))
    return faulty, healthy


def work_after_a_sync(work: Workloads, loop: Loop) -> tuple[Run, Run]:
    def read_then_log(loss: Tensor) -> None:
        loop.read_loss(loss)
        work.host(10)

    def average_then_read(loss: Tensor) -> None:
        # The same time between the phases, but it is the GPU's own work.
        work.busy(10)
        loop.read_loss(loss)

    with quietly(work) as faulty:
        loop.train(busy_model(work, 25), _for_a_while(work), read_then_log)
    with quietly(work) as healthy:
        loop.train(busy_model(work, 25), _for_a_while(work), average_then_read)
    return faulty, healthy


def slow_loader(work: Workloads, loop: Loop) -> tuple[Run, Run]:
    def load(samples: object) -> Tensor:
        work.host(10)
        return x

    x = torch.ones(8, 16, device=work.where)
    loader: DataLoader[int] = DataLoader(range(25), collate_fn=load)  # type: ignore[arg-type]
    with quietly(work) as faulty:
        loop.train(busy_model(work, 1), loader)
    with quietly(work) as healthy:
        loop.train(busy_model(work, 25), loader)
    return faulty, healthy


def large_batches(work: Workloads, loop: Loop) -> tuple[Run, Run]:
    class FirstRows(nn.Sequential):
        def forward(self, x: Tensor) -> Tensor:
            return super().forward(x[:8])  # type: ignore[no-any-return]

    def run(batch: Tensor) -> Run:
        loader: DataLoader[int] = DataLoader(range(30), collate_fn=lambda _: batch)  # type: ignore[arg-type]
        with quietly(work) as run:
            loop.train(FirstRows(busy_model(work, 5)), loader, blocking=True)
        return run

    faulty = run(torch.ones(work.scale << 19, 16))
    found = finding(faulty, "other_heavy")
    if found and (found.evidence.get("pinned") is not False or "x.to(device" not in found.message):
        raise AssertionError(f"the copy was not named: {found.message}")
    return faulty, run(torch.ones(8, 16))


def float32(work: Workloads, loop: Loop) -> tuple[Run, Run]:
    if torch.cuda.get_device_capability() < (7, 0):
        raise NotApplicable("this GPU has no tensor cores")
    model = busy_model(work, 15)
    with quietly(work) as faulty:
        loop.train(model)
    # Inside `forward`, as Accelerate, Trainer and Fabric enter it.
    model.forward = torch.autocast("cuda", torch.float16)(model.forward)
    with quietly(work) as healthy:
        loop.train(model)
    return faulty, healthy


def kept_tensors(work: Workloads, loop: Loop) -> tuple[Run, Run]:
    kept = []
    with quietly(work) as faulty:
        loop.train(busy_model(work, 1), 40, lambda _: kept.append(work.allocate(4 << 20)))
    with quietly(work) as healthy:
        loop.train(busy_model(work, 1), 40, lambda _: work.allocate(4 << 20))
    return faulty, healthy


def _allocating(work: Workloads, loop: Loop, shares: list[float]) -> Run:
    """Each step briefly takes its share of the GPU's memory."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    if free < (max(shares) + 0.01) * total:
        raise NotApplicable(f"only {free / total:.0%} of the GPU's memory is free")
    sizes = (int(share * total) for share in shares)
    with quietly(work) as run:
        loop.train(busy_model(work, 1), len(shares), lambda _: work.allocate(next(sizes)))
    return run


def nearly_full(work: Workloads, loop: Loop) -> tuple[Run, Run]:
    return _allocating(work, loop, [0.91] * 12), _allocating(work, loop, [0.45] * 12)


def growing_batches(work: Workloads, loop: Loop) -> tuple[Run, Run]:
    growing = [0.2 + 0.005 * step for step in range(20)]
    return _allocating(work, loop, growing), _allocating(work, loop, [0.3] * 20)


def throttled(work: Workloads) -> tuple[bool, str]:
    """Heat cannot be planted. Under full load, the finding must agree with what NVML says."""
    needs_cuda(work, "these sensors")
    work.wait_until_alone()
    size = 256 * work.scale
    matrix = torch.randn(size, size, device=work.where)
    with users_loop(work) as loop, quietly(work) as run:
        loop.train(busy_model(work, 1), _for_a_while(work), lambda _: (matrix @ matrix).sum().item())
    reasons = []
    for bits in column(run, "throttle", "system"):
        with contextlib.suppress(ValueError):  # NaN
            reasons.append(int(bits))
    if not reasons:
        raise NotApplicable("NVML gives no reasons for this GPU's clock")
    limit, default = (column(run, name, "system")[-1] for name in ("power_limit_w", "default_power_limit_w"))
    mask = 0xE8 if limit >= default else 0xEC
    held = sum(bits & mask != 0 for bits in reasons)
    found = finding(run, "throttled")
    passed = held > 0 if found else held < len(reasons)
    said = found.message if found else "no finding"
    return passed, f"held back in {held} of {len(reasons)} samples at a limit of {limit:.0f} W: {said}"


def _checks(**plants: Plant) -> dict[str, Check]:
    return {f"finding {kind}": partial(_check, kind, plant) for kind, plant in plants.items()}


CHECKS = {
    **_checks(
        launch_bound=tiny_kernels,
        host_sync=work_after_a_sync,
        data_bound=slow_loader,
        other_heavy=large_batches,
        precision=float32,
        memory_leak=kept_tensors,
    ),
    "finding throttled": throttled,
}
# These fill the GPU, so no other check's process may be on it.
FILLING_CHECKS = _checks(memory_pressure=nearly_full, fragmentation=growing_batches)
