"""Settings for every test."""

import pytest
import torch

from tests.footprint import footprint

pytest_plugins = ["tests.clones", "tests.kernels"]


def pytest_collection_modifyitems(items):
    needing_a_card = [item for item in items if item.get_closest_marker("gpu")]
    if needing_a_card and not torch.cuda.is_available():
        for item in needing_a_card:
            item.add_marker(pytest.mark.skip(reason="no CUDA card"))


@pytest.fixture
def card():
    """Two simulated CUDA cards on a virtual clock; `tests.simulated` says how to use them."""
    from tests.simulated import simulated_card

    with simulated_card() as simulated:
        yield simulated


@pytest.fixture
def ticking(monkeypatch):
    """A host clock that moves only when the test calls `ticking.wait(ms)`."""
    from tests.loops import FakeClock

    fake = FakeClock()
    monkeypatch.setattr("nbtrain.devices.clock.now", fake)
    return fake


@pytest.fixture(autouse=True)
def _nothing_outlives_a_test():
    before = footprint()
    yield
    assert footprint() == before
