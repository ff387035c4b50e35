"""Downsampling: series of any length, kept in a fixed number of buckets as their values arrive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# A bucket is a few sums and a few minima, so two buckets merge exactly.
_TOTAL, _COUNT, _X_TOTAL = range(3)
_LOW, _MINUS_HIGH, _FIRST_NAN, _FIRST_INF = range(4)
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass
class Points:
    """A series as drawn: each bucket's mean, and its extremes where any differ from the mean.

    `nan` and `inf` hold the x of the first such value in each bucket that had one.
    """

    x: Array
    y: Array
    low: Array | None = None
    high: Array | None = None
    nan: Array | None = None
    inf: Array | None = None


class Buckets:
    """When the values outgrow `capacity` buckets, neighbours merge; with `sliding`, old ones are dropped.

    Edges are multiples of the width, so the result does not depend on how the values were batched.
    """

    def __init__(self, capacity: int, *, width: float = 1.0, sliding: bool = False) -> None:
        self.capacity, self.width = capacity, width
        self._sliding = sliding
        self._start = self._used = 0
        self._non_finite: set[int] = set()
        self._sums, self._minima = _blank(0, capacity)

    def add(self, series: Array, x: Array, values: Array) -> None:
        """Add `values[i]` at `x[i]` to the series numbered `series[i]`."""
        if not len(values):
            return
        self._make_room(int(series.max()) + 1, float(x.min()), float(x.max()))
        column = (x / self.width - self._start).astype(np.intp)
        if self._sliding and not (kept := x >= self._start * self.width).all():
            series, x, values, column = series[kept], x[kept], values[kept], column[kept]
        cell = series * self.capacity + column
        sums, minima = self._sums.reshape(3, -1), self._minima.reshape(4, -1)
        finite = np.isfinite(values)
        if not finite.all():
            for plane, found in ((_FIRST_NAN, np.isnan(values)), (_FIRST_INF, np.isinf(values))):
                np.minimum.at(minima[plane], cell[found], x[found])
            self._non_finite.update(np.unique(series[~finite]).tolist())
            cell, x, values = cell[finite], x[finite], values[finite]
        values = np.minimum(np.maximum(values, -_FLOAT32_MAX), _FLOAT32_MAX)
        np.add.at(sums[_TOTAL], cell, values)
        np.add.at(sums[_COUNT], cell, 1.0)
        np.add.at(sums[_X_TOTAL], cell, x)
        np.minimum.at(minima[_LOW], cell, values)
        np.minimum.at(minima[_MINUS_HIGH], cell, -values)

    def points(self, series: Sequence[int], limit: int) -> list[Points]:
        """Each series in at most `limit` points: wider buckets, or with `sliding` the latest ones."""
        sums, minima = self._select(series, limit)
        filled = sums[_COUNT] > 0
        count = np.maximum(sums[_COUNT], 1)
        x, y = sums[_X_TOTAL] / count, (sums[_TOTAL] / count).astype(np.float32)
        result = [
            Points(x[row], y[row]) if dense else Points(x[row][filled[row]], y[row][filled[row]])
            for row, dense in enumerate(filled.all(1).tolist())
        ]
        low, high = minima[_LOW].astype(np.float32), -minima[_MINUS_HIGH].astype(np.float32)
        for row in (low < high).any(1).nonzero()[0].tolist():
            result[row].low, result[row].high = low[row][filled[row]], high[row][filled[row]]
        for row, number in enumerate(series):
            if number in self._non_finite:
                nan, inf = (first[np.isfinite(first)] for first in minima[_FIRST_NAN:, row])
                result[row].nan, result[row].inf = nan if len(nan) else None, inf if len(inf) else None
        return result

    def totals(self, series: Sequence[int], limit: int) -> tuple[Array, Array, Array]:
        """Series by bucket: the sum of the finite values, their count, and whether any was not finite."""
        sums, minima = self._select(series, limit)
        return sums[_TOTAL], sums[_COUNT], np.isfinite(minima[_FIRST_NAN:].min(0))

    def _select(self, series: Sequence[int], limit: int) -> tuple[Array, Array]:
        rows = np.asarray(series, np.intp)
        self._grow(max(series, default=-1) + 1)
        span = slice(max(self._used - limit, 0) if self._sliding else 0, self._used)
        sums, minima = self._sums.take(rows, 1)[..., span], self._minima.take(rows, 1)[..., span]
        if self._sliding:
            return sums, minima
        factor = _factor(self._start, self._start + self._used - 1, limit)
        return _merge(sums, minima, self._start, factor)

    def _grow(self, series: int) -> None:
        have = self._sums.shape[1]
        if series > have:
            sums, minima = _blank(max(series, have * 3 // 2), self.capacity)
            sums[:, :have], minima[:, :have] = self._sums, self._minima
            self._sums, self._minima = sums, minima

    def _make_room(self, series: int, lowest: float, highest: float) -> None:
        self._grow(series)
        first, last = int(lowest // self.width), int(highest // self.width)
        if self._used:
            first = self._start if self._sliding else min(first, self._start)
            last = max(last, self._start + self._used - 1)
        factor = 1
        if not self._sliding:
            factor = _factor(first, last, self.capacity)
        elif last - first >= self.capacity:
            # Sliding by half at once makes the copy rare.
            first = last - self.capacity // 2 + 1
        if self._used and (factor > 1 or first != self._start):
            self._move(first // factor, factor)
        self.width *= factor
        self._start, self._used = first // factor, last // factor - first // factor + 1

    def _move(self, start: int, factor: int) -> None:
        old = _merge(self._sums[..., : self._used], self._minima[..., : self._used], self._start, factor)
        self._sums, self._minima = _blank(self._sums.shape[1], self.capacity)
        shift = self._start // factor - start
        for target, source in zip((self._sums, self._minima), old, strict=True):
            kept = source[..., max(-shift, 0) :]
            target[..., max(shift, 0) : max(shift, 0) + kept.shape[-1]] = kept


def _blank(series: int, capacity: int) -> tuple[Array, Array]:
    return np.zeros((3, series, capacity)), np.full((4, series, capacity), np.inf)


def _factor(first: int, last: int, limit: int) -> int:
    """The power of two by which buckets `first` to `last` must widen to be at most `limit`."""
    factor = 1
    while last // factor - first // factor >= max(limit, 2):
        factor *= 2
    return factor


def _merge(sums: Array, minima: Array, start: int, factor: int) -> tuple[Array, Array]:
    if factor == 1:
        return sums, minima
    edges = np.maximum(np.arange(-(start % factor), sums.shape[-1], factor), 0)
    return np.add.reduceat(sums, edges, -1), np.minimum.reduceat(minima, edges, -1)
