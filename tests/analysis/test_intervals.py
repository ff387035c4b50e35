"""The interval of a speed ratio keeps its promise when steps are correlated and the machine drifts."""

import numpy as np
import pytest

from nbtrain.analysis.comparison import contrast, judge
from nbtrain.analysis.intervals import Ratio
from nbtrain.analysis.samples import Side


def series(random, steps, correlation, noise=0.03, drift=0.005):
    """Times near 10 ms: an autoregressive wander, a level of the run's own, and the odd hiccup."""
    shocks = random.normal(0, noise * np.sqrt(1 - correlation**2), steps)
    wander = np.empty(steps)
    level = random.normal(0, noise)
    for step, shock in enumerate(shocks):
        level = wander[step] = correlation * level + shock
    hiccups = (random.random(steps) < 0.02) * random.exponential(20, steps)
    return 10 * np.exp(wander + random.normal(0, drift)) + hiccups


def held_against(a, b):
    return contrast([Side(None, "step", a), Side(None, "step", b)], 0.03).entries[1]


@pytest.mark.parametrize(("steps", "correlation"), [(12, 0.0), (60, 0.5), (200, 0.9), (300, 0.98)])
def test_identical_runs_are_rarely_told_apart_and_the_interval_covers_the_truth(steps, correlation):
    random = np.random.default_rng(steps)
    entries = [held_against(*([series(random, steps, correlation, 0.06)] for _ in "ab")) for _ in range(100)]
    assert sum(entry.verdict in ("faster", "slower") for entry in entries) <= 5
    assert sum(entry.ratio.low <= 1 <= entry.ratio.high for entry in entries) >= 93


@pytest.mark.parametrize(("steps", "correlation"), [(60, 0.5), (200, 0.9)])
def test_a_slowdown_of_a_tenth_is_found(steps, correlation):
    random = np.random.default_rng(steps)
    pairs = ([[scale * series(random, steps, correlation)] for scale in (1, 1.1)] for _ in range(100))
    assert sum(held_against(*pair).verdict == "slower" for pair in pairs) >= 90


@pytest.mark.parametrize(
    ("a", "b"),
    [((10, 3), (10, 3)), ((10, 6), (10, 6)), ((30, 6), (8, 6)), ((10, 6), (10, 0)), ((10, 4), (5, 4))],
)
def test_the_interval_allows_for_slow_steps_that_come_at_random(a, b):
    """Each side has a usual step in milliseconds, and a chance in 100 that a step takes 300 ms more."""
    random = np.random.default_rng(0)

    def times(ms, chance):
        return [ms * random.lognormal(0, 0.03, 100) + 300 * (random.random(100) < chance / 100)]

    truth = (a[0] + 3 * a[1]) / (b[0] + 3 * b[1])
    entries = [held_against(times(*a), times(*b)) for _ in range(100)]
    assert sum(entry.ratio.low <= truth <= entry.ratio.high for entry in entries) >= 90
    assert a != b or sum(entry.verdict in ("faster", "slower") for entry in entries) <= 5


def test_repeats_in_turns_see_through_a_machine_that_drifts_more_than_the_change():
    random = np.random.default_rng(0)
    verdicts = {1.0: [], 1.1: []}
    for scale, seen in verdicts.items():
        for _ in range(100):
            machine = np.exp(np.cumsum(random.normal(0, 0.05, 16)))
            runs = [speed * series(random, 10, 0.5) for speed in machine]
            seen.append(held_against(runs[::2], [scale * times for times in runs[1::2]]).verdict)
    assert sum(verdict in ("faster", "slower") for verdict in verdicts[1.0]) <= 5
    assert verdicts[1.1].count("slower") >= 90


def test_two_repeats_that_disagree_widen_the_interval():
    steady = np.full(50, 10.0)
    assert held_against([steady], [1.1 * steady]).verdict == "slower"
    assert held_against([steady], [0.9 * steady, 1.3 * steady]).verdict == "unclear"


def test_numpys_random_state_is_left_alone():
    before = np.random.get_state()[1].copy()
    held_against([np.linspace(1, 2, 50)], [np.linspace(1, 2, 50)])
    assert (np.random.get_state()[1] == before).all()


@pytest.mark.parametrize(
    ("ratio", "verdict"),
    [
        ((1.02, 1.01, 1.029), "same"),
        ((1.02, 1.005, 1.04), "unclear"),
        ((1.05, 1.01, 1.09), "faster"),
        ((1.3, 0.9, 1.9), "unclear"),
        ((0.9, 0.85, 0.96), "slower"),
    ],
)
def test_the_verdict_follows_the_interval(ratio, verdict):
    assert judge(Ratio(*ratio), 0.03) == verdict
