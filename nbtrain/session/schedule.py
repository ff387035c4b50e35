"""`Schedule`: a value that changes as training goes."""

from __future__ import annotations

import math
from bisect import bisect_right
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch.compiler import is_dynamo_compiling

from nbtrain.capture import active
from nbtrain.errors import ArgumentError, ArgumentTypeError
from nbtrain.record.schema import RESERVED_NAMES
from nbtrain.session.schedule_logging import log_schedule
from nbtrain.session.schedule_preview import future_rates
from nbtrain.session.schedule_spec import read_spec

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Interpolation = Literal["linear", "exp", "cosine", "step"]

_INTERPOLATIONS = ("linear", "exp", "cosine", "step")
_CURVE_POINTS = 240


class Schedule:
    """A value as a function of the step or the epoch. In a profile, a named one logs itself when called.

    `spec` is a number, `{step: value}`, `[value0, value1, end]`, `[start, value0, value1, end]`, or that
    followed by more `value, end` pairs. The value holds before the start and after the last end. In a list,
    an int end counts steps and a float end counts epochs, unless `unit` says otherwise.

        kl_weight = nbtrain.Schedule({0: 0.0, 1000: 1.0}, name="kl_weight")
        loss = reconstruction + kl_weight(step) * kl
    """

    def __init__(
        self,
        spec: Any,
        *,
        name: str | None = None,
        unit: Literal["step", "epoch"] | None = None,
        interpolation: Interpolation = "linear",
    ) -> None:
        if name is not None and (not isinstance(name, str) or not name or name in RESERVED_NAMES):
            raise ArgumentError(f"name={name!r}; pass text that is not the name of a column of run.steps")
        if interpolation not in _INTERPOLATIONS:
            raise ArgumentError(f"interpolation={interpolation!r}; pass one of {', '.join(_INTERPOLATIONS)}")
        self._positions, self._values, self.unit = read_spec(spec, unit)
        if interpolation == "exp" and min(self._values) <= 0:
            raise ArgumentError(
                f'interpolation="exp" needs positive values, but {spec!r} has {min(self._values):g}; '
                "use a small positive value, or another interpolation"
            )
        self.name = name
        self.interpolation = interpolation

    def __call__(self, step: float, epoch: float | None = None) -> float:
        """The value at this step, or for a schedule that counts epochs, at this epoch."""
        position = step if self.unit == "step" else epoch
        if position is None and self.unit == "epoch":
            if len(self._positions) == 1:
                return self(step, 0)
            end = self._positions[-1]
            raise ArgumentError(
                f"this schedule counts epochs, up to {end!r}, but was called with no epoch; call it as "
                "schedule(step, epoch). In a list, a float end means epochs, and 1e4 is a float: "
                f'for steps, write {round(end)} or pass unit="step"'
            )
        try:
            at = float(position)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise ArgumentTypeError(f"the {self.unit} is {position!r}; pass a number") from None
        if not is_dynamo_compiling() and math.isnan(at):
            raise ArgumentError(f"the {self.unit} is NaN; pass a number")
        value = self._at(at)
        if self.name is not None and not is_dynamo_compiling() and active.recorders:
            log_schedule(self.name, value, at if self.unit == "step" else None, self._plan)
        return value

    def apply(self, optimizer: torch.optim.Optimizer, step: float, epoch: float | None = None) -> float:
        """Set each group's rate to the value times the group's `lr_scale`, and return the value.

        warmup.apply(optimizer, step)
        """
        value = self(step, epoch)
        for group in optimizer.param_groups:
            rate = value * group.get("lr_scale", 1.0)
            if isinstance(group["lr"], torch.Tensor):
                # A compiled or captured optimizer keeps reading this tensor, so change it in place.
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
        return value

    def plot(self) -> Figure:
        """The curve as a matplotlib figure, which is also how a notebook shows the schedule."""
        from nbtrain.views.charts.curves import plot_curves

        first, last = min(self._positions[0], 0.0), self._positions[-1]
        curve = self._curve(first, last + ((last - first) / 10 or 1.0))
        title = self.name or "Schedule"
        return plot_curves({title: curve}, title=title, unit=self.unit, log=self.interpolation == "exp")

    @staticmethod
    def preview(scheduler: torch.optim.lr_scheduler.LRScheduler, steps: int) -> Figure:
        """Plot a torch scheduler's next `steps` rates, without advancing it.

        nbtrain.Schedule.preview(torch.optim.lr_scheduler.StepLR(optimizer, 30), 100)
        """
        from nbtrain.views.charts.curves import plot_curves

        rates = future_rates(scheduler, steps)
        start = max(scheduler.last_epoch, 0) if hasattr(scheduler, "last_epoch") else 0
        curves = {name: (range(start, start + steps), values) for name, values in rates.items()}
        return plot_curves(curves, title=f"{type(scheduler).__name__}: learning rate", unit="scheduler step")

    def __repr__(self) -> str:
        points = ", ".join(
            f"{value:g} at {at:g}" for at, value in zip(self._positions, self._values, strict=True)
        )
        shape = f"{points}; {self.interpolation}, by {self.unit}"
        label = f"Schedule {self.name}" if self.name else "Schedule"
        return f"<{label}: {shape if len(self._values) > 1 else format(self._values[0], 'g')}>"

    def _repr_png_(self) -> bytes:
        return self.plot()._repr_png_()  # type: ignore[attr-defined, no-any-return]

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return self.plot()._repr_mimebundle_()  # type: ignore[attr-defined, no-any-return]

    def _at(self, position: float) -> float:
        # Bisect to the right, so that the new value holds at a jump.
        if is_dynamo_compiling():
            # Dynamo cannot trace `bisect`.
            index = len([at for at in self._positions if at <= position])
        else:
            index = bisect_right(self._positions, position)
        if index == 0:
            return self._values[0]
        if index == len(self._positions) or self.interpolation == "step":
            return self._values[index - 1]
        start, end = self._positions[index - 1 : index + 1]
        before, after = self._values[index - 1 : index + 1]
        share = (position - start) / (end - start)
        if self.interpolation == "exp":
            return before * math.pow(after / before, share)
        if self.interpolation == "cosine":
            share = (1 - math.cos(math.pi * share)) / 2
        return before + (after - before) * share

    def _curve(self, first: float, last: float, *, whole: bool = False) -> tuple[list[float], list[float]]:
        """Points that trace the curve, with `whole` at whole steps only."""
        corners = [first, *(at for at in self._positions if first < at <= last), last]
        if len(corners) > _CURVE_POINTS // 4:
            corners = [first, last]
        each = _CURVE_POINTS // len(corners)
        points = {start + (end - start) * n / each for start, end in pairwise(corners) for n in range(each)}
        # The point just before a corner draws a jump as a vertical line.
        points |= {max(at - 1 if whole else math.nextafter(at, -math.inf), first) for at in corners} | {last}
        positions = sorted({float(math.ceil(at)) for at in points} if whole else points)
        return positions, [self._at(at) for at in positions]

    def _plan(self, first: int) -> tuple[list[float], list[float]] | None:
        """The curve from step `first` to its last point, if that is still ahead."""
        known = len(self._positions) > 1 and first < self._positions[-1]
        return self._curve(first, self._positions[-1], whole=True) if known else None
