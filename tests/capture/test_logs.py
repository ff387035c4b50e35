import gc
import math
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch

import nbtrain
from tests.loops import quiet


def test_every_kind_of_number():
    values = [1, 2.5, True, np.float32(4), np.int64(5), np.True_, np.array([7.0]), Fraction(1, 2)]
    values += [torch.tensor(9), torch.ones(1, 1, dtype=torch.bfloat16), torch.tensor(False)]
    with quiet() as run:
        for value in values:
            nbtrain.log({"a/b": value})
    assert run.metrics.value.tolist() == [1, 2.5, 1, 4, 5, 1, 7, 0.5, 9, 1, 0]


def test_a_step_has_the_mean_and_a_nan_is_not_hidden():
    with quiet() as run:
        for values in ((1, 3), (1, math.nan)):
            for value in values:
                nbtrain.log(values=value, loss=value)
            nbtrain.step()
    assert run.steps["values"].tolist() == pytest.approx([2, math.nan], nan_ok=True)
    assert run.steps.loss.tolist() == pytest.approx([2, math.nan], nan_ok=True)


def test_a_tensor_keeps_its_value_and_is_not_kept():
    with quiet() as run:
        tensor = torch.ones((), requires_grad=True) * 2
        nbtrain.log(x=tensor)
        tensor.add_(5)
        reference = weakref.ref(tensor)
        del tensor
        gc.collect()
        assert reference() is None
    assert run.metrics.value.tolist() == [2]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"note": "0.5"}, "'note'.*log_text"),
        ({"nothing": None}, "'nothing'.*not a number"),
        ({"many": torch.ones(3)}, r"'many'.*\(3,\).*mean"),
        ({"empty": np.ones(0)}, "'empty'"),
        ({"wave": 1j}, "'wave'"),
        ({"forward_ms": 1}, "'forward_ms'.*built-in"),
        ({"step": 1}, "'step'.*built-in"),
        ({3: 1}, "names that are text"),
        (0.5, r"log\(loss=0.5\)"),
    ],
)
def test_bad_values_are_named_and_nothing_of_the_call_is_kept(values, words):
    with quiet() as run, pytest.raises(nbtrain.NbtrainError, match=words):
        nbtrain.log(values, good=1)
    assert run.metrics.empty


def test_other_built_in_names_are_not_refused():
    with quiet() as run:
        nbtrain.log(peak_bytes=1, skipped=2)
        nbtrain.step()
    assert run.metrics.value.tolist() == [1, 2]
    assert run.steps.peak_bytes[0] > 1


def test_logs_show_while_a_loop_without_steps_runs():
    with quiet() as run:
        for index in range(2000):
            nbtrain.log(index=index)
        assert len(run.metrics) > 1000
    assert run.metrics.value.tolist() == list(range(2000))
