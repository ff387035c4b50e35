"""The ratio of two runs' average steps, with an interval that allows for rare slow steps.

A run's time is split in three. Usual steps are many, and known as well as the machine's drift allows.
Scheduled work, such as validation, comes as often in the next run. Slow steps that come at random are few,
so their number is far from certain.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from nbtrain.analysis.intervals import BLOCKS, MIN_TIMES, Ratio, speed_ratio, t_quantile
from nbtrain.analysis.window import Flags, Floats

# The operating system can hold up any step for this long. Such stalls differ in length and a program's
# own are alike, so a chance difference in unlike ones is ignored, up to a share of the time.
BRIEF_MS = 100.0
MAX_IGNORED_SHARE = 0.15
# A busy machine can make neighbouring steps up to this many times as long.
_BUSY_FACTOR = 4.0


class Cost(NamedTuple):
    """Milliseconds in an average step, and half the width of their 95% interval."""

    ms: float
    reach: float


class Pace(NamedTuple):
    usual: list[Floats]  # each repeat's steps, with the slow ones cut down to the median
    scheduled: Cost
    slow: Cost
    brief: Cost  # the part of `slow` that is in brief stalls
    sizes: Floats  # what each of the costliest slow steps lost

    @property
    def usual_ms(self) -> float:
        return math.exp(np.log([times.mean() for times in self.usual]).mean())

    @property
    def ms(self) -> float:
        return self.usual_ms + self.scheduled.ms + self.slow.ms


class PaceRatio(NamedTuple):
    ratio: Ratio
    ignored_stalls: bool
    # Chance in the number of slow steps is most of the interval.
    rests_on_slow_steps: bool


def pace_of(repeats: Sequence[Floats], scheduled_ms: Sequence[float] = ()) -> Pace:
    """`scheduled_ms` is what each repeat's average step holds beside its `times`."""
    usual, scheduled, slow = [], [], []
    for times, beside in zip(repeats, scheduled_ms or [0.0] * len(repeats), strict=True):
        middle = float(np.median(times))
        spread = float(np.median(np.abs(times - middle)))
        excess = np.where(times > middle + max(0.25 * middle, 9 * spread), times - middle, 0.0)
        periodic = _periodic(excess)
        usual.append(times - excess)
        scheduled.append(beside + periodic.mean())
        slow.append(_join_episodes(excess - periodic, (_BUSY_FACTOR - 1) * middle))
    reach = _reach(np.array(scheduled)) if len(scheduled) >= MIN_TIMES else 0.0
    everything = np.concatenate(slow)
    sizes = everything[_costliest(everything)]
    alike = len(sizes) >= MIN_TIMES and np.ptp(sizes) <= 0.2 * sizes.max()
    brief = [np.where(each < min(BRIEF_MS, sizes.min() if alike else math.inf), each, 0.0) for each in slow]
    return Pace(usual, Cost(float(np.mean(scheduled)), reach), _cost(slow), _cost(brief), sizes)


def _costliest(excess: Floats) -> Flags:
    return excess >= (0.5 * np.average(excess, weights=excess) if excess.any() else math.inf)


def _periodic(excess: Floats) -> Floats:
    """The excess of the costliest slow steps, if they come at a fixed distance."""
    large = _costliest(excess)
    gaps = np.diff(np.flatnonzero(large))
    regular = len(gaps) >= 2 and (period := np.median(gaps)) > 1 and (gaps == period).mean() >= 0.8
    return np.where(large & regular, excess, 0.0)


def _join_episodes(excess: Floats, busy_ms: float) -> Floats:
    """Neighbouring steps that a busy machine could have slowed are one event, which the first one holds."""
    mild = (excess > 0) & (excess < busy_ms)
    follows = np.concatenate([[False], mild[1:] & mild[:-1]])
    firsts = np.maximum.accumulate(np.where(follows, 0, np.arange(len(excess))))
    return np.bincount(firsts, excess, len(excess)).astype(float)


def _reach(means: Floats) -> float:
    return t_quantile(len(means) - 1) * math.sqrt(means.var(ddof=1) / len(means))


def _cost(repeats: Sequence[Floats]) -> Cost:
    """The events are taken to come at random, unless repeats or many of them show how regular they are."""
    events = np.concatenate(repeats)
    # As if there had been one more, since a small count understates its own spread.
    reach = t_quantile(math.inf) * math.sqrt(float(events @ events + events.max() ** 2)) / len(events)
    if len(repeats) >= MIN_TIMES:
        reach = min(reach, _reach(np.array([each.mean() for each in repeats])))
    elif _costliest(events).sum() >= 2 * BLOCKS:
        reach = _reach(np.array([block.mean() for block in np.array_split(events, BLOCKS)]))
    return Cost(float(np.mean([each.mean() for each in repeats])), reach)


def pace_ratio(a: Pace, b: Pace, work: float = 1.0) -> PaceRatio:
    """How many times faster b is than a, when its step does `work` times as much."""
    usual = speed_ratio(a.usual, b.usual, np.mean)
    if math.isinf(usual.high):
        return PaceRatio(Ratio(a.ms / b.ms * work, 0.0, math.inf), False, False)
    # From here on, b's times are for the work of one of a's steps.
    ours, theirs = a.slow, Cost(*(ms / work for ms in b.slow))
    brief = a.brief.ms - b.brief.ms / work
    # Three standard errors, since a machine's stalls come in clusters.
    by_chance = abs(brief) <= 1.5 * math.hypot(a.brief.reach, b.brief.reach / work)
    # Ignoring them may bring the runs closer, never further apart: a few of a program's own look the same.
    brief = sorted((0.0, brief, ours.ms - theirs.ms))[1]
    ignored = by_chance and abs(brief) <= MAX_IGNORED_SHARE * min(a.ms, b.ms / work)
    if ignored:
        ours, theirs = ours._replace(ms=ours.ms - brief / 2), theirs._replace(ms=theirs.ms + brief / 2)
    rest = a.usual_ms + a.scheduled.ms, (b.usual_ms + b.scheduled.ms) / work
    value = (rest[0] + ours.ms) / (rest[1] + theirs.ms)
    # Larger batches make for longer slow steps, and fewer.
    by_size = _by_size(a, b) if abs(math.log(work)) < 0.05 else 0.0
    ends = [(rest[0] + one) / (rest[1] + other) for one, other in _plausible(ours, theirs, by_size)]
    drift = math.hypot(math.log(usual.high / usual.value), a.scheduled.reach / a.ms, b.scheduled.reach / b.ms)
    ratio = Ratio(value, min(ends) / math.exp(drift), max(ends) * math.exp(drift))
    changed = abs(math.log(value / (a.ms / b.ms * work))) >= 0.005
    return PaceRatio(ratio, changed, math.log(max(ends) / min(ends)) > 2 * drift)


def _by_size(a: Pace, b: Pace) -> float:
    """The share of the costlier side's slow time that is owed to longer slow steps, and not to more."""
    longer, shorter = (a.sizes, b.sizes) if a.slow.ms >= b.slow.ms else (b.sizes, a.sizes)
    if min(len(longer), len(shorter)) < MIN_TIMES:
        return 0.0
    return max(1 - float(shorter.max() / longer.min()), 0.0)


def _plausible(a: Cost, b: Cost, by_size: float) -> list[tuple[float, float]]:
    """The extremes of what slow steps may cost each side in the long run.

    A difference that chance could explain may be none at all, or much larger. Runs that lost the same time
    are taken to share its cause, since most changes leave that alone; how much it costs is still uncertain.
    """
    reach, difference, shared = math.hypot(a.reach, b.reach), abs(a.ms - b.ms), min(a.ms, b.ms)
    least = max(difference - reach, min(0.5 * by_size * max(a.ms, b.ms), difference))
    # A count's interval reaches further up than down.
    most = difference + min(1.5 * reach, 3 * difference)
    pairs = product((max(shared - reach / 2, 0.0), shared + min(reach, 2 * shared)), (least, most))
    return [(low + more, low) if a.ms >= b.ms else (low, low + more) for low, more in pairs]
