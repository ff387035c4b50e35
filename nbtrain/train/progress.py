"""One line of progress: the step, the meters and the time left."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sized
from typing import Any

from nbtrain.devices import clock
from nbtrain.distributed.ranks import Group, is_main
from nbtrain.errors import ArgumentError
from nbtrain.train.meters import format_duration


class ProgressMeter:
    """Formats lines such as ``Epoch 3 [ 12/500]  loss 0.52 (0.61)  ETA 1 min 20 s``.

    `total` is a number of steps, a loader, or None. `meters` is a list, or a dict by label, of meters and of
    objects with `compute()`. `start` is the number of steps done before now, as after resuming.

        progress = ProgressMeter(loader, [loss_meter, accuracy], prefix="Epoch 3")
        progress.display(step + 1)
    """

    def __init__(
        self,
        total: int | Iterable[Any] | None = None,
        meters: Iterable[Any] | Mapping[str, Any] = (),
        *,
        prefix: str = "",
        start: int = 0,
        group: Group = None,
    ) -> None:
        self.total = _length(total)
        self.prefix = prefix
        if hasattr(meters, "compute"):
            meters = [meters]
        self._meters = list(meters.items()) if isinstance(meters, Mapping) else [("", one) for one in meters]
        self._group = group
        self._since = (clock.now(), start)
        self._step = start

    def line(self, step: int) -> str:
        """The line after `step` steps."""
        total = "?" if self.total is None else str(self.total)
        counter = f"{self.prefix} [{step:>{len(total)}}/{total}]".lstrip()
        parts = [counter, *(_shown(label, meter) for label, meter in self._meters), self._eta(step)]
        return "  ".join(filter(None, parts))

    def display(self, step: int) -> None:
        """Print the line on rank 0. Call it on every rank, since a `compute()` may be a collective."""
        line = self.line(step)
        if is_main(self._group):
            print(line, flush=True)

    def _eta(self, step: int) -> str:
        if step < self._step:
            # A new epoch with the same meter.
            self._since = (clock.now(), step)
        self._step = step
        started, first = self._since
        if self.total is None or not first < step < self.total:
            return ""
        return f"ETA {format_duration((clock.now() - started) / (step - first) * (self.total - step))}"


def _length(total: int | Iterable[Any] | None) -> int | None:
    if isinstance(total, Iterable) and not isinstance(total, str):
        try:
            return len(total) if isinstance(total, Sized) else None
        except TypeError:  # a DataLoader over an IterableDataset
            return None
    if isinstance(total, str) or not (total is None or (total >= 0 and float(total).is_integer())):
        raise ArgumentError(f"total={total!r}; pass a number of steps, a loader, or None")
    return None if total is None else int(total)


def _shown(label: str, meter: Any) -> str:
    if not hasattr(meter, "compute"):
        return f"{label} {meter}" if label and label != getattr(meter, "name", None) else str(meter)
    result = meter.compute()
    if not isinstance(result, Mapping):
        return f"{label or type(meter).__name__} {_number(result)}"
    prefix = f"{label}/" if label else ""
    return "  ".join(f"{prefix}{name} {_number(value)}" for name, value in result.items())


def _number(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return f"[{', '.join(map(_number, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
