"""A rank's steps as arrays, with warm-up and instrumented steps told apart from steady ones."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtrain.record.model import RankRecord
from nbtrain.record.state import RankState
from nbtrain.record.table import Arrays

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

# Above this many rows, copying only the columns that are used beats one call for them all.
_EAGER_ROWS = 20_000
# Warm-up is looked for among this many first steps.
_WARMUP_HORIZON = 400
# torch.compile and CUDA graphs do part of their work in the second and third steps.
_EARLY_STEPS = 5


class Window:
    """The steps that a rank had when the window was made: all of them, or the last `recent`.

    `neighbours` counts the ranks that share this one's machine, itself included.
    """

    def __init__(self, rank: RankRecord, recent: int | None = None, neighbours: int = 1) -> None:
        self.rank = rank
        self.neighbours = neighbours
        self.recent = recent
        total = len(rank["steps"])
        self.start = 0 if recent is None else max(total - recent, 0)
        self._rows = total - self.start
        self._columns: Arrays = {}
        if self._rows <= _EAGER_ROWS:
            self._columns = rank["steps"].columns(start=self.start)
            self._rows = len(self._columns["step"])

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, column: str) -> NDArray[Any]:
        if column not in self._columns:
            # The run may have grown since the window was made.
            self._columns[column] = self.rank["steps"].columns([column], self.start)[column][: self._rows]
        return self._columns[column]

    @property
    def state(self) -> RankState:
        return self.rank.state

    @property
    def on_cuda(self) -> bool:
        return self.state.get("device", {}).get("id", "").startswith("cuda")

    @cached_property
    def train_ms(self) -> Floats:
        """Each step's time without the validation that fell inside it."""
        return without(self["step_ms"], self["eval_ms"])

    @cached_property
    def warmup(self) -> int:
        """How many of the run's first steps, among those in the window, were slow for being first."""
        if self.start:
            return max(_EARLY_STEPS - self.start, 0) if self._rows > 2 * _EARLY_STEPS else 0
        head = slice(_WARMUP_HORIZON)
        times = np.where(self["instrumented"][head], np.nan, self.train_ms[head])
        return count_warmup(times, self["compiles"][head] > 0)

    @cached_property
    def steady(self) -> Flags:
        """The steps that stand for the run: timed, past warm-up, and not slowed by a deep dive."""
        steady: Flags = np.isfinite(self.train_ms) & ~self["instrumented"]
        steady[: self.warmup] = False
        return steady

    @cached_property
    def steady_count(self) -> int:
        return int(self.steady.sum())

    @cached_property
    def typical_ms(self) -> float | None:
        return median(self.train_ms[self.steady])

    def of_steady(self, column: str) -> NDArray[Any]:
        values: NDArray[Any] = self[column][self.steady]
        return values

    @cached_property
    def system(self) -> Arrays:
        """The system samples that were taken between the first steady step and the end of the last."""
        table = self.rank["system"]
        start = 0 if self.recent is None else max(len(table) - self.recent, 0)
        samples = table.columns(start=start)
        starts = self.of_steady("start_s")
        inside = np.zeros(len(samples["time_s"]), bool)
        if len(starts):
            end = starts[-1] + self.of_steady("step_ms")[-1] / 1e3
            inside = (samples["time_s"] >= starts[0]) & (samples["time_s"] <= end)
        return {name: column[inside] for name, column in samples.items()}


def without(whole: Floats, part: Floats) -> Floats:
    """`whole` less `part`, where a part that was not measured takes nothing away."""
    return whole - np.where(np.isnan(part), 0.0, part)


def measured(values: Floats) -> Floats:
    return values[np.isfinite(values)]


def median(values: Floats) -> float | None:
    """The median of what was measured. On short arrays this is several times faster than NumPy's."""
    known = measured(values)
    if not len(known):
        return None
    low, high = (len(known) - 1) // 2, len(known) // 2
    known.partition(high if low == high else (low, high))
    return float(known[low] + known[high]) / 2


def largest(values: Floats) -> float | None:
    known = measured(values)
    return float(known.max()) if len(known) else None


def total(values: Floats) -> float | None:
    known = measured(values)
    return float(known.sum()) if len(known) else None


def count_warmup(times: Floats, compiled: Flags | None = None) -> int:
    """The length of the slow start of a series of times. It is never more than half of the series."""
    half = len(times) // 2
    later = times[half:]
    usual = median(later)
    if usual is None or not half:
        return 0
    spread = median(np.abs(later - usual)) or 0.0
    limit = usual + min(max(0.3 * usual, 6 * spread), usual)
    count = 0
    if compiled is not None and (early := np.flatnonzero(compiled[: min(_EARLY_STEPS, half)])).size:
        count = int(early[-1]) + 1
    # A step with no time neither ends the warm-up nor belongs to it by itself.
    for index in range(count, half):
        if times[index] > limit:
            count = index + 1
        elif times[index] <= limit:
            break
    return count
