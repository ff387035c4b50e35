import asyncio
import threading

import pytest
import torch
from pytest import approx  # noqa: PT013

import nbtrain
from tests.loops import quiet


def test_regions_nest_and_self_time_excludes_children(ticking):
    @nbtrain.region("inner")
    def inner(ms):
        """Waits."""
        ticking.wait(ms)
        return ms

    with quiet() as run:
        for ms in (1, 2, 9):
            with nbtrain.region("outer"):
                ticking.wait(10)
                assert inner(ms) == ms
        inner(4)
    regions = run.regions.set_index("path")
    assert regions.index.tolist() == ["outer", "outer/inner", "inner"]
    assert regions.calls.tolist() == [3, 3, 1]
    assert regions.total_ms.tolist() == approx([42, 12, 4])
    assert regions.self_ms.tolist() == approx([30, 12, 4])
    assert regions.median_ms.tolist() == approx([12, 2, 4])
    assert regions.p95_ms["outer/inner"] == approx(8.3)
    assert regions.peak_bytes.isna().all()
    assert (inner.__name__, inner.__doc__, inner(1)) == ("inner", "Waits.", 1)


def test_totals_stay_exact_over_many_calls(ticking):
    with quiet() as run:
        for index in range(30_000):
            with nbtrain.region("often"):
                ticking.wait(index % 100)
    row = run.regions.iloc[0]
    assert (row.calls, row.total_ms) == approx((30_000, 30_000 * 49.5))
    assert (row.median_ms, row.p95_ms) == approx((49.5, 94.5), abs=1.5)


def test_regions_may_end_out_of_order_also_once_traces_are_full(ticking, monkeypatch):
    monkeypatch.setattr("nbtrain.capture.region_stats.MAX_SPANS", 2)
    first, second = nbtrain.region("first"), nbtrain.region("second")
    with quiet() as run:
        for _ in range(3):
            first.__enter__()
            second.__enter__()
            ticking.wait(1)
            first.__exit__(None, None, None)
            ticking.wait(2)
            second.__exit__(None, None, None)
    assert run.regions.path.tolist() == ["first", "first/second"]
    assert run.regions.total_ms.tolist() == approx([3, 9])


def test_a_region_ends_on_an_exception(ticking):
    with quiet() as run:
        with pytest.raises(KeyError), nbtrain.region("failing"):
            raise KeyError
        with nbtrain.region("next"):
            pass
    assert run.regions.path.tolist() == ["failing", "next"]


def test_other_threads_have_trees_of_their_own():
    def work():
        for _ in range(2000):
            with nbtrain.region("decode"):
                pass
        nbtrain.log(decoded=torch.tensor(3))

    with quiet() as run, nbtrain.region("main"):
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert dict(zip(run.regions.path, run.regions.calls, strict=True)) == {"main": 1, "decode": 6000}
    assert run.metrics.value.tolist() == [3, 3, 3]


def test_a_coroutine_is_timed_until_it_returns(ticking):
    @nbtrain.region("fetch")
    async def fetch():
        await asyncio.sleep(0)
        ticking.wait(6)

    with quiet() as run:
        asyncio.run(fetch())
    assert run.regions.total_ms.tolist() == approx([6])


def test_a_region_that_straddles_the_profile_is_left_out():
    early, late = nbtrain.region("early"), nbtrain.region("late", memory=True)
    early.__enter__()
    with quiet() as run:
        early.__exit__(None, None, None)
        late.__enter__()
    late.__exit__(None, None, None)
    assert run.regions.empty


def test_endless_names_stay_bounded():
    with quiet() as run:
        for index in range(1500):
            with nbtrain.region(f"step {index}"):
                pass
    assert len(run.regions) == 1001
    assert run.regions.calls.sum() == 1500


def test_a_decorator_without_a_name_says_so():
    with pytest.raises(TypeError, match=r'region\("augment"\)'):
        nbtrain.region(len)
