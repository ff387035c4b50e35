"""A 95% interval for the ratio of two series of times, whose neighbouring values are correlated."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrain.analysis.window import Floats

Statistic = Callable[..., Any]

MIN_TIMES = 3
# However steady a run looks, the next one differs a little: memory layout, clocks, temperature.
DRIFT = 0.005
# Short runs underestimate drift, so add this share of the steps' spread. It fades as the run gets longer.
UNSEEN_DRIFT = 0.35
_SHORT_RUN_MS = 1000.0
BLOCKS = 10
_SHUFFLES = 8
# In a longer series, the noise of single steps is nothing beside a block's.
_SHUFFLED_TIMES = 20_000
# Student's t at 97.5%, by degrees of freedom.
_FREEDOMS = (1, 2, 3, 4, 5, 6, 8, 10, 15, 30, 120, 1e9)
_QUANTILES = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.306, 2.228, 2.131, 2.042, 1.980, 1.960)


class Level(NamedTuple):
    """The logarithm of a time, and how well it is known."""

    log_ms: float
    variance: float
    freedom: int


class Ratio(NamedTuple):
    value: float
    low: float
    high: float


def t_quantile(freedom: float) -> float:
    """Half the width of a 95% interval, in standard errors."""
    return float(np.interp(freedom, _FREEDOMS, _QUANTILES))


def _block_variance(times: Floats, blocks: int, statistic: Statistic) -> float:
    levels = [statistic(block) for block in np.array_split(times, blocks)]
    return float(np.log(levels).var(ddof=1))


def level_of_run(times: Floats, statistic: Statistic) -> Level:
    """One run's level.

    The run is cut into blocks. Part of the spread between them is the noise of single steps, which averages
    out and is all that is left once the steps are shuffled. The rest is the machine's drift. That does not
    average out, because another run may sit anywhere that this one has drifted to.
    """
    log_ms = math.log(statistic(times))
    if len(times) < MIN_TIMES:
        return Level(log_ms, math.inf, 1)
    blocks = min(max(len(times) // 3, MIN_TIMES), BLOCKS)
    spread = _block_variance(times, blocks, statistic)
    noise = 0.0
    if len(times) <= _SHUFFLED_TIMES:
        # A generator of its own: the result is repeatable, and nobody's random state moves.
        random = np.random.default_rng(0)
        noise = float(
            np.mean([_block_variance(random.permutation(times), blocks, statistic) for _ in range(_SHUFFLES)])
        )
    low, high = np.log(np.percentile(times, [25, 75]))
    jitter = float(high - low) / 1.35  # as a standard deviation
    unseen = (UNSEEN_DRIFT * jitter) ** 2 * min(_SHORT_RUN_MS / float(times.sum()), 1.0)
    return Level(log_ms, noise / blocks + max(spread - noise, 0.0) + unseen, blocks - 1)


def _level_of_repeats(logs: Floats) -> Level:
    return Level(float(logs.mean()), float(logs.var(ddof=1)) / len(logs), len(logs) - 1)


def _level(runs: Sequence[Floats], statistic: Statistic) -> Level:
    if len(runs) >= MIN_TIMES:
        return _level_of_repeats(np.log([statistic(times) for times in runs]))
    levels = [level_of_run(times, statistic) for times in runs]
    logs = np.array([level.log_ms for level in levels])
    within = float(np.mean([level.variance for level in levels]))
    return Level(float(logs.mean()), max(within, float(logs.var()) * 2), levels[0].freedom)


def speed_ratio(a: Sequence[Floats], b: Sequence[Floats], statistic: Statistic) -> Ratio:
    """How many times faster b's runs are than a's. Equally many repeats are taken as pairs."""
    if len(a) == len(b) >= MIN_TIMES:
        logs = np.log([statistic(ours) / statistic(theirs) for ours, theirs in zip(a, b, strict=True)])
        levels = [_level_of_repeats(logs)]
        difference = levels[0].log_ms
    else:
        levels = [_level(a, statistic), _level(b, statistic)]
        difference = levels[0].log_ms - levels[1].log_ms
    variance = sum(level.variance for level in levels) + 2 * DRIFT**2
    if math.isinf(variance):
        return Ratio(math.exp(difference), 0.0, math.inf)
    # Welch and Satterthwaite's degrees of freedom.
    freedom = variance**2 / max(sum(level.variance**2 / level.freedom for level in levels), 1e-30)
    reach = t_quantile(freedom) * math.sqrt(variance)
    return Ratio(math.exp(difference), math.exp(difference - reach), math.exp(difference + reach))
