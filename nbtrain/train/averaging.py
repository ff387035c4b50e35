"""Means of many named values, over steps and ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from nbtrain.distributed.collectives import gather_objects
from nbtrain.distributed.ranks import Group
from nbtrain.errors import ArgumentError, ArgumentTypeError
from nbtrain.train.reporting import checked_name, publish
from nbtrain.train.sums import WeightedSum, checked_weight, mean_of, scalar


class Metrics:
    """Weighted means by tag, over steps and ranks. Ranks may have different tags.

    A profile logs each update as "name/tag", and each result of `compute` as "name/tag_mean".

        metrics = Metrics(Phase.VAL)
        metrics.update(loss=loss, accuracy=accuracy, weight=len(batch))
        metrics.compute()
    """

    def __init__(self, name: str | None = None, *, group: Group = None) -> None:
        self.name = checked_name(name)
        self._group = group
        self._sums: dict[str, WeightedSum] = defaultdict(WeightedSum)

    def reset(self) -> None:
        """Forget every value, as at the start of an epoch."""
        self._sums.clear()

    def update(
        self, values: Mapping[str, Any] | None = None, /, *, weight: float | Tensor = 1, **named: Any
    ) -> None:
        """Count a batch's means, weighted by its size. This waits for neither the device nor other ranks."""
        weight = checked_weight(weight)
        batch = _scalars({} if values is None else values) | _scalars(named)
        for tag, value in batch.items():
            self._sums[tag].add(value, weight)
        if isinstance(weight, Tensor) or weight:
            self._publish(batch, "")

    def compute(self) -> dict[str, float]:
        """The mean of each tag since the last `reset`, over all ranks. Every rank must call it."""
        totals: dict[str, list[float]] = {}
        # In rank order on every rank, so that all get the same bits.
        for sums in gather_objects({tag: held.read() for tag, held in self._sums.items()}, self._group):
            for tag, (total, weight) in sums.items():
                pair = totals.setdefault(tag, [0, 0])
                pair[0] += total
                pair[1] += weight
        means = {tag: mean_of(*pair) for tag, pair in totals.items()}
        self._publish({tag: mean for tag, mean in means.items() if totals[tag][1]}, "_mean")
        return means

    def _publish(self, values: Mapping[str, Any], suffix: str) -> None:
        prefix = f"{self.name}/" if self.name else ""
        publish({f"{prefix}{tag}{suffix}": value for tag, value in values.items()})

    def __repr__(self) -> str:
        # No values: showing them would take a collective.
        return f"<{' '.join(filter(None, ['Metrics', self.name]))}: {', '.join(self._sums) or 'empty'}>"


def _scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise ArgumentTypeError(f'expected a dict such as {{"loss": 0.5}}, but got {values!r:.60}')
    for tag in values:
        if not isinstance(tag, str) or not tag:
            raise ArgumentTypeError(f"the tag {tag!r} is not a name; pass text")
    return {str(tag): scalar(value, tag) for tag, value in values.items()}


def average_metrics(
    batches: Iterable[Mapping[str, Any]], *, weights: Iterable[float] | None = None
) -> dict[str, float]:
    """The mean of each key over the dicts that have it, in this process.

    average_metrics([{"loss": 0.4}, {"loss": 0.6}])
    """
    batches = list(batches)
    shares = [1] * len(batches) if weights is None else [checked_weight(weight) for weight in weights]
    if len(shares) != len(batches):
        raise ArgumentError(f"there are {len(batches)} dicts and {len(shares)} weights; pass one for each")
    sums: dict[str, WeightedSum] = defaultdict(WeightedSum)
    for batch, weight in zip(batches, shares, strict=True):
        for tag, value in _scalars(batch).items():
            sums[tag].add(value, weight)
    return {tag: mean_of(*held.read()) for tag, held in sums.items()}
