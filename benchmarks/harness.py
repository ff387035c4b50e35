"""How every benchmark times its two sides and states its result."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """A figure and its target. `detail` gives the raw figures behind a ratio."""

    name: str
    value: float
    target: float
    unit: str = "×"
    detail: str = ""
    at_least: bool = False

    @property
    def met(self) -> bool:
        return self.value >= self.target if self.at_least else self.value <= self.target

    def __str__(self) -> str:
        target = f"{'≥' if self.at_least else '≤'} {self.target:.3g}{self.unit}"
        verdict = "met" if self.met else "MISSED"
        return f"| {self.name} | {self.value:.3g}{self.unit} | {target} | {verdict} | {self.detail} |"


def seconds_per_call(fn: Callable[[], object], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        fn()
    return (time.perf_counter() - start) / calls


def interleaved(*sides: Callable[[], float], rounds: int = 9) -> list[float]:
    """The median of what each side returns. The sides take turns, so that drift affects all alike."""
    for side in sides:
        side()
    samples = [[side() for side in sides] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def added(plain: Callable[[], float], *sides: Callable[[], float], rounds: int) -> list[float]:
    """The median of `plain`, and of what each side adds to the plain turns just before and after it.

    For differences that are smaller than the machine's drift from one round to the next.
    """
    for side in (plain, *sides):
        side()
    plains, extras = [plain()], [[] for _ in sides]
    for _ in range(rounds):
        for side, extra in zip(sides, extras, strict=True):
            value = side()
            plains.append(plain())
            extra.append(value - statistics.mean(plains[-2:]))
    return [statistics.median(values) for values in (plains, *extras)]
