import pytest
from pytest import approx  # noqa: PT013

import nbtrain
from tests.loops import quiet, touch_pages


def test_a_block(ticking):
    with nbtrain.timed("fill") as timing:
        assert timing.ms is None
        ticking.wait(12)
        touch_pages(100_000_000)
    assert (timing.ms, timing.host_ms) == approx((12, 12))
    assert timing.peak_increase_bytes == approx(1e8, abs=8e6)
    assert timing.peak_bytes > timing.peak_increase_bytes
    assert "12.0 ms" in repr(timing)
    assert "host clock" in repr(timing)


def test_across_callbacks_and_as_a_region(ticking):
    with quiet() as run:
        first, second = nbtrain.timed("first").start(), nbtrain.timed("second").start()
        ticking.wait(3)
        first.stop()
        ticking.wait(4)
        second.stop()
    assert (first.ms, second.ms) == approx((3, 7))
    assert run.regions.total_ms.tolist() == approx([3, 7])


def test_a_recursive_decorated_function(ticking):
    @nbtrain.timed()
    def countdown(n):
        ticking.wait(1)
        return n and countdown(n - 1) + 1

    assert countdown.timing is None
    assert countdown(3) == 3
    assert (countdown.timing.name, countdown.timing.ms) == ("countdown", approx(4))


def test_an_exception_passes_through_and_the_time_is_kept(ticking):
    with pytest.raises(KeyError), nbtrain.timed() as timing:  # noqa: PT012
        ticking.wait(2)
        raise KeyError
    assert timing.ms == approx(2)


def test_misuse_is_explained():
    timing = nbtrain.timed()
    with pytest.raises(nbtrain.NbtrainError, match="not started"):
        timing.stop()
    with timing, pytest.raises(nbtrain.NbtrainError, match="already started"):
        timing.start()
    with pytest.raises(TypeError, match=r"@timed\(\)"):
        nbtrain.timed(len)
