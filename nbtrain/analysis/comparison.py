"""Holds sides against a baseline: how much faster, how sure that is, and what else changed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from nbtrain.analysis.intervals import Ratio, Statistic, speed_ratio
from nbtrain.analysis.samples import Side
from nbtrain.analysis.window import measured
from nbtrain.record.schema import PHASES

Verdict = Literal["faster", "slower", "same", "unclear"]


@dataclass(frozen=True, eq=False)
class Entry:
    """A side's figures. The baseline's has no `ratio` and no `verdict`."""

    name: str
    side: Side
    ms: float  # of a step or a call
    phases: dict[str, float]  # sums to `ms`
    final_loss: float | None
    ratio: Ratio | None = None
    verdict: Verdict | None = None
    changed_phase: str | None = None

    @property
    def samples_per_second(self) -> float | None:
        return self.side.samples / self.ms * 1e3 if self.side.samples else None


@dataclass(frozen=True, eq=False)
class Contrast:
    """The baseline is the first entry."""

    entries: Sequence[Entry]
    tolerance: float
    per_sample: bool  # batch sizes differ, so speed is in samples per second
    averaged: bool  # steps are compared by their mean, not their median
    differences: dict[str, list[Any]]  # a setting's value on each side, where they are not all alike


def contrast(sides: Sequence[Side], tolerance: float) -> Contrast:
    sizes = [side.samples for side in sides]
    per_sample = all(sizes) and len(set(sizes)) > 1
    work = [side.samples if per_sample and side.samples else 1.0 for side in sides]
    typical, average = _ratios(sides, work, np.median), _ratios(sides, work, np.mean)
    # The median is the steadier, but it is blind to time that is lost in bursts, as to loader workers.
    averaged = any(
        _contradicts(mean, median, tolerance) for mean, median in zip(average, typical, strict=True)
    )
    statistic: Statistic = np.mean if averaged else np.median

    entries = [
        _entry(name, side, statistic, averaged) for name, side in zip(_names(sides), sides, strict=True)
    ]
    for index, ratio in enumerate(average if averaged else typical, 1):
        verdict = judge(ratio, tolerance)
        changed = _changed_phase(entries[0], entries[index], work[0] / work[index], verdict)
        entries[index] = replace(entries[index], ratio=ratio, verdict=verdict, changed_phase=changed)
    return Contrast(entries, tolerance, per_sample, averaged, _differences(sides))


def _ratios(sides: Sequence[Side], work: Sequence[float], statistic: Statistic) -> list[Ratio]:
    """Each later side's speed over the first's, for the same amount of work."""
    return [
        Ratio(*(part * done / work[0] for part in speed_ratio(sides[0].times, side.times, statistic)))
        for side, done in zip(sides[1:], work[1:], strict=True)
    ]


def judge(ratio: Ratio, tolerance: float) -> Verdict:
    """A difference is claimed when the interval leaves out 1 and the estimate is beyond the tolerance."""
    most, least = 1 + tolerance, 1 / (1 + tolerance)
    if least <= ratio.low and ratio.high <= most:
        return "same"
    if ratio.low > 1 and ratio.value > most:
        return "faster"
    return "slower" if ratio.high < 1 and ratio.value < least else "unclear"


def _contradicts(mean: Ratio, median: Ratio, tolerance: float) -> bool:
    """Whether the means differ from the medians by more than the tolerance, and by more than chance."""
    reach = math.log(mean.high / mean.value)
    return abs(math.log(mean.value / median.value)) > max(1.25 * reach, math.log1p(tolerance))


def _names(sides: Sequence[Side]) -> list[str]:
    """Each side's own name, with a letter where it has none or shares it."""
    given = [side.name for side in sides]
    letters = [chr(ord("A") + index) if index < 26 else str(index + 1) for index in range(len(sides))]
    return [
        letter if not name else str(name) if given.count(name) == 1 else f"{name} ({letter})"
        for name, letter in zip(given, letters, strict=True)
    ]


def _entry(name: str, side: Side, statistic: Statistic, averaged: bool) -> Entry:
    ms = math.exp(np.log([statistic(times) for times in side.times]).mean())
    phases = side.mean_phases if averaged else side.phases
    whole = sum(phases.values())
    last = measured(side.losses[-max(len(side.losses) // 10, 1) :])
    scaled = {phase: ms * part / whole for phase, part in phases.items()} if whole else {}
    final_loss = math.nan if side.diverged else float(last.mean()) if len(last) else None
    return Entry(name, side, ms, scaled, final_loss)


def _changed_phase(baseline: Entry, entry: Entry, scale: float, verdict: Verdict) -> str | None:
    """The phase that moved most in the verdict's direction, for the same amount of work."""
    if verdict not in ("faster", "slower") or not (baseline.phases and entry.phases):
        return None
    sign = 1 if verdict == "slower" else -1
    return max(PHASES, key=lambda p: sign * (scale * entry.phases.get(p, 0.0) - baseline.phases.get(p, 0.0)))


def _differences(sides: Sequence[Side]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for side in sides for key in side.settings)
    ordered = sorted(keys, key=lambda key: not key.startswith("config."))
    values = {key: [side.settings.get(key) for side in sides] for key in ordered}
    # By repr, so that NaN equals itself.
    return {key: each for key, each in values.items() if len(set(map(repr, each))) > 1}
