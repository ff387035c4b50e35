"""Buckets hold exactly what a direct calculation gives, however the values arrive."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbtrain.views.charts.decimation import Buckets

VALUES = st.one_of(st.integers(-50, 50).map(float), st.sampled_from([math.nan, math.inf, -math.inf]))
BATCHES = st.lists(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 300), VALUES), min_size=1, max_size=20),
    min_size=1,
    max_size=6,
)


def filled(buckets, batches, offset=0):
    for batch in batches:
        series, x, values = zip(*batch, strict=True)
        buckets.add(np.array(series), np.array(x, float) + offset, np.array(values))
    return [(series, x + offset, value) for batch in batches for series, x, value in batch]


def check(points, pairs, width):
    groups = [[p for p in pairs if p[0] // width == at] for at in sorted({x // width for x, _ in pairs})]
    finite = [kept for group in groups if (kept := [p for p in group if math.isfinite(p[1])])]
    assert points.x.tolist() == pytest.approx([np.mean([x for x, _ in group]) for group in finite], rel=1e-14)
    assert points.y.tolist() == pytest.approx([np.mean([y for _, y in group]) for group in finite])
    for edge, extreme in ((points.low, min), (points.high, max)):
        assert (points.y if edge is None else edge).tolist() == [extreme(y for _, y in g) for g in finite]
    for marks, is_bad in ((points.nan, math.isnan), (points.inf, math.isinf)):
        firsts = [min(bad) for group in groups if (bad := [x for x, y in group if is_bad(y)])]
        assert ([] if marks is None else marks.tolist()) == firsts


@settings(derandomize=True, deadline=None, max_examples=60)
@given(BATCHES, st.sampled_from([3, 8, 16]), st.sampled_from([0, 2**31 + 5]))
def test_merged_buckets_keep_the_mean_the_extremes_and_what_was_not_finite(batches, limit, offset):
    buckets = Buckets(16)
    rows = filled(buckets, batches, offset)
    steps = [x for _, x, _ in rows]
    width = next(2**n for n in range(40) if max(steps) // 2**n - min(steps) // 2**n < limit)
    for series, points in enumerate(buckets.points([0, 1, 2], limit)):
        check(points, [(x, value) for owner, x, value in rows if owner == series], width)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(BATCHES)
def test_sliding_buckets_keep_the_latest_values_one_by_one(batches):
    buckets = Buckets(80, sliding=True)
    batches = sorted(([(0, 0, 0.0)], *batches), key=lambda batch: min(x for _, x, _ in batch))
    rows = filled(buckets, batches)
    last = max(x for _, x, _ in rows)
    for series, points in enumerate(buckets.points([0, 1, 2], 40)):
        check(points, [(x, value) for owner, x, value in rows if owner == series and x > last - 40], 1)


def test_a_value_too_large_for_float32_stays_finite():
    buckets = Buckets(4)
    buckets.add(np.zeros(2, int), np.zeros(2), np.array([1e308, 1e308]))
    (points,) = buckets.points([0], 4)
    assert points.y.tolist() == [np.finfo(np.float32).max]
