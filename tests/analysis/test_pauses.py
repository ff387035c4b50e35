"""Garbage collections and compilations are booked to the steps that they fell in."""

import gc
import subprocess
import sys
import time

import pytest
import torch

import nbtrain


def train(model, sizes, before_step=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with nbtrain.profile(live=False, report=False) as run:
        for step, size in enumerate(sizes):
            loss = model(torch.ones(size, 4)).sum()
            before_step(step)
            loss.backward()
            optimizer.step()
    return run


@pytest.fixture
def no_automatic_collections():
    gc.unfreeze()  # so that a collection is long beside any jitter
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("when", [0, 2, 4])
def test_a_collection_is_booked_to_its_step(no_automatic_collections, when):
    spent = []

    def collect(step):
        if step == when:
            began = time.perf_counter()
            gc.collect()
            spent.append((time.perf_counter() - began) * 1e3)

    steps = train(torch.nn.Linear(4, 1), [2] * 5, collect).steps
    assert list(steps["gc_ms"] > 0) == [step == when for step in range(5)]
    assert 0.5 * spent[0] < steps["gc_ms"][when] <= spent[0]
    assert list(steps["compiles"]) == [0] * 5


def test_the_callback_is_removed():
    before = list(gc.callbacks)
    with pytest.raises(ZeroDivisionError):
        train(torch.nn.Linear(4, 1), [2], lambda step: 1 / 0)
    assert gc.callbacks == before


def test_a_collection_runs_none_of_our_code_which_would_swallow_an_interrupt():
    called = []
    with nbtrain.profile(live=False, report=False):
        sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_filename))
        try:
            gc.collect(0)
        finally:
            sys.setprofile(None)
    assert not [name for name in called if name.endswith("capture/probes/gc_and_compile.py")]


class Scaled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def test_compilations_are_counted_with_their_reasons():
    torch.compiler.reset()
    run = train(torch.compile(Scaled(4, 1), backend="eager", dynamic=False), [2, 2, 3, 3, 2, 5])
    assert list(run.steps["compiles"]) == [1, 0, 1, 0, 0, 1]
    recompiles = run._record.ranks[0].state["recompiles"]
    assert len(recompiles) == 2
    assert "size mismatch" in recompiles[0]["reason"]
    assert recompiles[0]["location"] == f"test_pauses.py, line {Scaled.forward.__code__.co_firstlineno}"


@pytest.mark.slow
def test_a_profile_does_not_import_the_compiler():
    code = (
        "import sys, torch, nbtrain\n"
        "with nbtrain.profile(live=False, report=False):\n"
        "    torch.nn.Linear(1, 1)(torch.ones(1)).backward()\n"
        "print('torch._dynamo' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_collection_is_timed_on_the_same_clock_as_its_step(ticking):
    """Or a real collection on a busy machine would be blamed for a step that is slow on a test's clock."""
    steps = train(torch.nn.Linear(4, 1), [2] * 3, lambda step: gc.collect()).steps
    assert list(steps["gc_ms"]) == [0] * 3
