import gc
import sys
import types
import weakref

import pytest
import torch

from nbtrain.train import with_cleanup


@pytest.fixture
def emptied(monkeypatch):
    calls = []
    module = types.SimpleNamespace(free_temporary_memory=lambda: calls.append("pool"))
    monkeypatch.setitem(sys.modules, "tinycudann", module)
    return calls


def test_a_decorated_function_keeps_its_face_and_leaves_no_garbage(emptied):
    @with_cleanup
    def evaluate(size):
        """Scores the model."""
        cycle = [torch.ones(size)]
        cycle.append(cycle)
        return weakref.ref(cycle[0])

    gc.disable()
    try:
        assert evaluate(3)() is None
        assert evaluate(size=4)() is None
    finally:
        gc.enable()
    assert (evaluate.__name__, evaluate.__doc__, emptied) == ("evaluate", "Scores the model.", ["pool"] * 2)


def test_it_also_cleans_up_after_an_error(emptied):
    with pytest.raises(KeyboardInterrupt), with_cleanup():
        raise KeyboardInterrupt
    with pytest.raises(ZeroDivisionError):
        with_cleanup()(lambda: 1 / 0)()
    assert emptied == ["pool"] * 2


def test_a_failing_clean_up_does_not_hide_the_users_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "tinycudann", types.SimpleNamespace(free_temporary_memory=lambda: 1 / 0))
    with pytest.raises(KeyError), with_cleanup():
        raise KeyError
