"""Work whose time and size are known without nbtrain's own measuring."""

from __future__ import annotations

import contextlib
import mmap
import time
from collections.abc import Callable, Iterator

import torch
from torch import nn

from nbtrain.devices import clock, torch_compat
from nbtrain.devices.base import Device


class Workloads:
    """For the CPU and MPS, where the host's clock is the only one."""

    # The size of the CNN and the transformer, in which 16 keeps a large GPU busy.
    scale = 1

    def __init__(self, device: Device) -> None:
        self.device = device
        self.where = device.torch_device
        # Checks get ready side by side. One calls this before it times anything, and then runs alone.
        self.wait_until_alone: Callable[[], None] = lambda: None

    def host(self, ms: float) -> None:
        """Hold the host up for about this long."""
        time.sleep(ms / 1e3)

    def busy(self, ms: float) -> None:
        """Keep the device busy for about this long."""
        self.host(ms)

    def allocate(self, nbytes: int) -> torch.Tensor:
        if self.where.type != "cpu":
            return torch.empty(nbytes, dtype=torch.uint8, device=self.where)
        # Straight from the kernel: the C library may serve a tensor from pages that it already holds.
        return torch.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), dtype=torch.uint8).fill_(1)

    def stopwatch_ms(self, work: Callable[[], object]) -> float:
        """The host's time for some work, between two waits for the device."""
        self.device.synchronize()
        began = clock.now()
        work()
        self.device.synchronize()
        return (clock.now() - began) * 1e3

    def training_step(self) -> Callable[[], torch.Tensor]:
        """One step of a small model, which never waits for the device. It gives the loss."""
        model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1)).to(self.where)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        x = torch.ones(8, 16, device=self.where)

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            loss: torch.Tensor = (model(x) - 1).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step


class GpuWorkloads(Workloads):
    """A kernel that spins for a number of cycles, which the host's clock has calibrated."""

    scale = 16

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._spin, self._cycles_per_ms = torch_compat.SPIN.get(), 0.0

    def busy(self, ms: float) -> None:
        if not self._cycles_per_ms:
            self._calibrate()
        self._spin(round(ms * self._cycles_per_ms))

    def _calibrate(self) -> None:
        cycles = 100_000_000
        # The first rounds load the kernel and wake the GPU's clock.
        rounds = [self.stopwatch_ms(lambda: self._spin(cycles)) for _ in range(4)]
        self._cycles_per_ms = cycles / min(rounds)


@contextlib.contextmanager
def workloads_for(device: Device) -> Iterator[Workloads]:
    if device.torch_device.type != "cuda":
        yield Workloads(device)
        return
    with torch.cuda.device(device.torch_device):
        torch.zeros(1, device=device.torch_device)
        yield GpuWorkloads(device)
