"""Meters of one quantity each: a value, memory, and time."""

from __future__ import annotations

import math
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from nbtrain import devices
from nbtrain.devices import clock
from nbtrain.devices.base import MemoryWatch
from nbtrain.errors import ArgumentError
from nbtrain.train.reporting import checked_name, publish
from nbtrain.train.sums import Scalar, WeightedSum, checked_weight, mean_of, scalar
from nbtrain.units import MISSING, format_bytes, format_ms


def format_duration(seconds: float | timedelta | None) -> str:
    """A duration in its natural unit: ``format_duration(3725)`` is ``"1 h 02 min"``."""
    if isinstance(seconds, timedelta):
        seconds = seconds.total_seconds()
    return format_ms(None if seconds is None else seconds * 1e3)


class _Meter:
    """A name, under which a profile logs what the meter is given."""

    def __init__(self, name: str | None) -> None:
        self.name = checked_name(name)

    def _publish(self, value: Scalar) -> None:
        if self.name:
            publish({self.name: value})

    def _summary(self) -> str:
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self.name} {self._summary()}" if self.name else self._summary()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"


class AverageMeter(_Meter):
    """The last value, the weighted mean and the count. Updating never waits for a device; reading does.

    loss_meter = AverageMeter("loss")
    loss_meter.update(loss, weight=len(batch))
    """

    def __init__(self, name: str | None = None, *, fmt: str = ".4g") -> None:
        super().__init__(name)
        self._fmt = fmt.removeprefix(":")
        try:
            format(0.0, self._fmt)
        except ValueError:
            raise ArgumentError(f'fmt={fmt!r}; pass a format for floats, such as ".3f"') from None
        self.reset()

    def reset(self) -> None:
        """Forget every value."""
        self._sum = WeightedSum()
        self._last: Scalar = math.nan

    def update(self, value: float | Tensor, weight: float | Tensor = 1) -> None:
        """Count a value, usually a batch's mean weighted by its size. With weight 0 it is ignored."""
        value, weight = scalar(value, self.name or "the value"), checked_weight(weight)
        if isinstance(weight, Tensor) or weight:
            self._sum.add(value, weight)
            self._last = value
            self._publish(value)

    @property
    def last(self) -> float:
        """NaN while the meter is empty."""
        return float(self._last)

    @property
    def mean(self) -> float:
        """NaN while the meter is empty."""
        return mean_of(*self._sum.read())

    @property
    def count(self) -> float:
        """The sum of the weights."""
        return self._sum.read()[1]

    def _summary(self) -> str:
        return f"{self.last:{self._fmt}} ({self.mean:{self._fmt}})" if self.count else MISSING


class MemoryMeter(_Meter):
    """The last, mean and highest peak of an iteration: the allocator's on a GPU, the process's on the CPU.

    Put each iteration in a block, or the whole loop in one and call `update()` after each iteration.
    The figures are None while the meter is empty.

        with memory:
            train_step()
        memory.peak_bytes
    """

    def __init__(self, name: str | None = None, *, device: str | int | torch.device | None = None) -> None:
        super().__init__(name)
        self._device = device
        self._watch: MemoryWatch | None = None
        self._lapped = False
        self.reset()

    def reset(self) -> None:
        """Forget every iteration."""
        self.last_bytes: int | None = None
        self.peak_bytes: int | None = None
        self.count = 0
        self._total_bytes = 0

    @property
    def mean_bytes(self) -> float | None:
        return self._total_bytes / self.count if self.count else None

    def update(self) -> None:
        """End an iteration, inside the meter's block."""
        if self._watch is None:
            raise ArgumentError("this MemoryMeter is not measuring; call update() inside `with meter:`")
        self._lapped = True
        self._count(self._watch.lap().peak_bytes)

    def __enter__(self) -> MemoryMeter:
        if self._watch is not None:
            raise ArgumentError("this MemoryMeter is already measuring; use a second one for an inner block")
        self._watch, self._lapped = devices.resolve(self._device).watch_memory(), False
        return self

    def __exit__(self, *_error: Any) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            reading = watch.close()
            if not self._lapped:
                self._count(reading.peak_bytes)

    def _count(self, peak_bytes: int) -> None:
        self.last_bytes = peak_bytes
        self.peak_bytes = max(self.peak_bytes or 0, peak_bytes)
        self.count += 1
        self._total_bytes += peak_bytes
        self._publish(peak_bytes)

    def _summary(self) -> str:
        last, mean, peak = map(format_bytes, (self.last_bytes, self.mean_bytes, self.peak_bytes))
        return f"{last} (mean {mean}, peak {peak})" if self.count else MISSING


class DurationMeter(_Meter):
    """A running total of `seconds`. A block adds its time on the host, or with `sync=True`, the device's too.

    with waiting:
        batch = next(batches)
    """

    def __init__(self, name: str | None = None, *, sync: bool = False) -> None:
        super().__init__(name)
        self._sync = sync
        self._starts: list[float] = []
        self.seconds = 0.0

    def reset(self) -> None:
        """Go back to 0."""
        self.seconds = 0.0

    def set(self, seconds: float | timedelta) -> None:
        """Replace the total."""
        self.seconds = _seconds(seconds)
        self._publish(self.seconds)

    def add(self, seconds: float | timedelta) -> None:
        """Add to the total. A profile logs the amount added."""
        amount = _seconds(seconds)
        self.seconds += amount
        self._publish(amount)

    def __enter__(self) -> DurationMeter:
        self._starts.append(self._now())
        return self

    def __exit__(self, *_error: Any) -> None:
        start = self._starts.pop()
        # An inner block's time is already part of the outer one's.
        if not self._starts:
            self.add(self._now() - start)

    def _now(self) -> float:
        if self._sync:
            devices.synchronize_all()
        return clock.now()

    def _summary(self) -> str:
        return format_duration(self.seconds)


def _seconds(value: float | timedelta) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else float(scalar(value, "seconds"))
    if not 0 <= seconds < math.inf:
        raise ArgumentError(f"seconds={value!r}; pass a finite duration, 0 or more")
    return seconds
