"""Settings for every test."""

import gc
import os
import re
import signal

import pytest
import torch

from tests.footprint import footprint

pytest_plugins = ["tests.clones", "tests.kernels"]

# These start other processes or import large libraries, so all their tests count as slow.
SLOW_FOLDERS = {"browser", "frameworks", "jobs", "tutorials"}
SLOW_MARKERS = {"browser", "frameworks", "kernel", "packaging"}
SLOW_FIXTURES = {"kernel", "shared_kernel"}


def pytest_configure(config):
    # No test's findings may depend on the machine's load. Kernels and subprocesses inherit this.
    os.environ["NBTRAIN_CORE_WAITS"] = "0"
    # Only `-m gpu` sees the machine's GPUs, so every other test runs the same everywhere.
    if not re.fullmatch(r"gpu( and .*)?", config.option.markexpr):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        if (
            item.path.parent.name in SLOW_FOLDERS
            or markers & SLOW_MARKERS
            or SLOW_FIXTURES & {*item.fixturenames}
        ):
            item.add_marker(pytest.mark.slow)
    # So that no worker is left alone with a long file at the end.
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)
    needing_a_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_a_gpu and not torch.cuda.device_count():
        for item in needing_a_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU, and `-m gpu`"))


@pytest.fixture
def card(monkeypatch):
    """Two simulated CUDA GPUs on a virtual clock; `tests.simulated` says how to use them."""
    from tests.simulated import simulated_card

    with simulated_card() as simulated:
        yield simulated
        # Undone later, a test's patch on top of a stand-in would put that stand-in back for good.
        monkeypatch.undo()


@pytest.fixture
def apple_gpu(monkeypatch):
    """The same simulator, as "mps"."""
    from tests.simulated import simulated_card

    with simulated_card(1, "mps") as simulated:
        yield simulated
        monkeypatch.undo()


@pytest.fixture
def ticking(monkeypatch):
    """A host clock that moves only when the test calls `ticking.wait(ms)`."""
    from tests.loops import FakeClock

    fake = FakeClock()
    monkeypatch.setattr("nbtrain.devices.clock.now", fake)
    return fake


@pytest.fixture(autouse=True, scope="module")
def _earlier_objects_are_frozen():
    """The libraries and the earlier files leave millions, and a collection would take a second over them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _nothing_outlives_a_test(monkeypatch):
    # Where warnings are errors, as here, nbtrain shows its own and lets the training go on.
    unexpected = []
    monkeypatch.setattr("nbtrain.errors._show_anyway", unexpected.append)
    before = footprint()
    yield
    assert not unexpected
    assert footprint() == before


def pytest_sessionstart():
    # A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C need it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
