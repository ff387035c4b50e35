"""Holds sides against a baseline: how much faster, how sure that is, and what else changed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from nbtrain.analysis.intervals import Ratio, speed_ratio
from nbtrain.analysis.pace import Pace, PaceRatio, pace_of, pace_ratio
from nbtrain.analysis.samples import Side
from nbtrain.record.schema import PHASES

Verdict = Literal["faster", "slower", "same", "unclear"]
# Batches whose sequences differ by more than this are compared by their tokens.
_TOKENS_DIFFER = 1.1


@dataclass(frozen=True, eq=False)
class Entry:
    """A side's figures. The baseline's has no `ratio` and no `verdict`."""

    name: str
    side: Side
    ms: float  # of an average step, or of the median call
    phases: dict[str, float]  # sums to `ms`
    ratio: Ratio | None = None
    verdict: Verdict | None = None
    changed_phase: str | None = None
    ignored_stalls: bool = False
    rests_on_slow_steps: bool = False

    def per_second(self, unit: str) -> float | None:
        """Of "sample" or "token"."""
        return self.side.work[unit] / self.ms * 1e3 if unit in self.side.work else None

    @property
    def one_off_ms(self) -> float:
        """Set-up, warm-up and whatever else a longer run would pay only once."""
        side = self.side
        return max((side.wall_ms or 0.0) - sum(side.phases.values()) * (side.steps or 0), 0.0)


@dataclass(frozen=True, eq=False)
class Contrast:
    """The baseline is the first entry."""

    entries: Sequence[Entry]
    tolerance: float
    per: str | None  # "sample" or "token", when the sides' steps hold different amounts of them
    differences: dict[str, list[Any]]  # a setting's value on each side, where they are not all alike

    def work(self, entry: Entry) -> float:
        """How much one of its steps does."""
        return entry.side.work[self.per] if self.per else 1.0


def contrast(sides: Sequence[Side], tolerance: float) -> Contrast:
    per = _unit_of_work(sides)
    paces = [pace_of(side.times, side.scheduled_ms) if side.unit == "step" else None for side in sides]
    baseline, *others = (_entry(*each) for each in zip(_names(sides), sides, paces, strict=True))
    entries = [baseline]
    for entry, pace in zip(others, paces[1:], strict=True):
        work = entry.side.work[per] / baseline.side.work[per] if per else 1.0
        if paces[0] and pace:
            found = pace_ratio(paces[0], pace, work)
        else:
            # Every call does the same, so a slow one is the machine's doing.
            found = PaceRatio(speed_ratio(baseline.side.times, entry.side.times, np.median), False, False)
        verdict = judge(found.ratio, tolerance)
        changed = _changed_phase(baseline, entry, 1 / work, verdict)
        entries.append(replace(entry, **found._asdict(), verdict=verdict, changed_phase=changed))
    return Contrast(entries, tolerance, per, differing([side.settings for side in sides]))


def _unit_of_work(sides: Sequence[Side]) -> str | None:
    counted = all("sample" in side.work for side in sides)
    if all("token" in side.work for side in sides):
        lengths = [side.work["token"] / (side.work["sample"] if counted else 1) for side in sides]
        if max(lengths) > _TOKENS_DIFFER * min(lengths):
            return "token"
    return "sample" if counted and len({side.samples for side in sides}) > 1 else None


def judge(ratio: Ratio, tolerance: float) -> Verdict:
    """A difference is claimed when the interval leaves out 1 and the estimate is beyond the tolerance."""
    most, least = 1 + tolerance, 1 / (1 + tolerance)
    if least <= ratio.low and ratio.high <= most:
        return "same"
    if ratio.low > 1 and ratio.value > most:
        return "faster"
    return "slower" if ratio.high < 1 and ratio.value < least else "unclear"


def _names(sides: Sequence[Side]) -> list[str]:
    """Each side's own name. One that has none or shares it goes by its folder, or else gets a letter."""
    names = [side.name for side in sides]
    given = [
        name if name and names.count(name) == 1 else side.folder or name
        for name, side in zip(names, sides, strict=True)
    ]
    letters = [chr(ord("A") + index) if index < 26 else str(index + 1) for index in range(len(sides))]
    return [
        letter if not name else str(name) if given.count(name) == 1 else f"{name} ({letter})"
        for name, letter in zip(given, letters, strict=True)
    ]


def _entry(name: str, side: Side, pace: Pace | None) -> Entry:
    ms = pace.ms if pace else math.exp(np.log([np.median(times) for times in side.times]).mean())
    whole = sum(side.phases.values())
    return Entry(name, side, ms, {phase: ms * part / whole for phase, part in side.phases.items() if whole})


def _changed_phase(baseline: Entry, entry: Entry, scale: float, verdict: Verdict) -> str | None:
    """The phase that moved most in the verdict's direction, for the same amount of work."""
    if verdict not in ("faster", "slower") or not (baseline.phases and entry.phases):
        return None
    sign = 1 if verdict == "slower" else -1
    return max(PHASES, key=lambda p: sign * (scale * entry.phases.get(p, 0.0) - baseline.phases.get(p, 0.0)))


def differing(settings: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each side's value of the settings that are not all alike, with the user's config first."""
    keys = dict.fromkeys(key for side in settings for key in side)
    found = {}
    for key in sorted(keys, key=lambda key: not key.startswith("config.")):
        # An optimizer's setting that was not recorded, or that its class lacks, is no difference.
        known = [side.get(key) for side in settings if key in side or not key.startswith("optimizer")]
        if len(set(map(_comparable, known))) > 1:
            found[key] = [side.get(key) for side in settings]
    return found


def _comparable(value: Any) -> str:
    """By repr, so that NaN equals itself. A tuple that was saved comes back as a list, and 0 is 0.0."""
    if isinstance(value, list | tuple):
        return repr([_comparable(item) for item in value])
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
