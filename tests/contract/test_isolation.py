"""On a machine with a GPU, only the tests that are marked for it can see it."""

import os
from types import SimpleNamespace

import pytest

from tests import conftest


@pytest.mark.parametrize(
    ("marks", "visible"),
    [("", ""), ("not gpu", ""), ("gpu or slow", ""), ("gpu", "3"), ("gpu and slow", "3")],
)
def test_only_a_run_of_gpu_tests_alone_sees_the_gpus(monkeypatch, marks, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    conftest.pytest_configure(SimpleNamespace(option=SimpleNamespace(markexpr=marks)))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible
