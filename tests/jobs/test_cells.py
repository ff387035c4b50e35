import ast

import pytest
import torch

from nbtrain.jobs.cells import cell_task
from nbtrain.jobs.launch import start_job

NOTEBOOK = dict.fromkeys(("x", "y", "z"), 0)


@pytest.mark.parametrize(
    ("source", "needed", "doubtful"),
    [
        ("x = y", "y", ""),
        ("x = x + 1", "x", ""),
        ("x += 1", "x", ""),
        ("x: int\nx", "x", ""),
        ("del x", "x", ""),
        ("x = 1\nx + y", "y", ""),
        ("import os as x\nx", "", ""),
        ("with y as x:\n    x\nx", "y", ""),
        ("for x in y:\n    x", "y", ""),
        ("for x in y:\n    pass\nx", "y", "x"),
        ("for _ in y:\n    x\n    x = 1", "xy", ""),
        ("if y:\n    x = 1\nx", "y", "x"),
        ("if y:\n    x = 1\nelse:\n    x = 2\nx", "y", ""),
        ("if y:\n    x = 1\nelse:\n    x", "y", "x"),
        ("while y:\n    x = 1\n    x", "y", ""),
        ("try:\n    x = y\nexcept z:\n    x", "yz", "x"),
        ("try:\n    x = y\nfinally:\n    x", "y", "x"),
        ("try:\n    y\nexcept OSError as x:\n    x", "y", ""),
        ("match y:\n    case 1:\n        x = 1\n    case 2:\n        x", "y", "x"),
        ("y and (x := 1)\nx", "y", "x"),
        ("[x for x in y]", "y", ""),
        ("x = [x for _ in y]", "y", "x"),
        ("def f(x):\n    return x + y", "y", ""),
        ("def f():\n    return x\nx = 1", "", "x"),
        ("def f():\n    global x\n    x += 1", "x", ""),
        ("class A:\n    size = x", "x", ""),
        ("x = lambda: y\nx", "y", ""),
        ("z = x if y else 0\nz", "xy", ""),
    ],
)
def test_a_cell_takes_the_variables_that_it_may_read_before_assigning(source, needed, doubtful):
    task = cell_task(ast.parse(source), "<cell>", NOTEBOOK, [])

    assert (set(task.variables) - task.doubtful, task.doubtful & set(NOTEBOOK)) == (
        set(needed),
        set(doubtful),
    )


def test_a_pulled_variable_is_sent_unless_the_cell_surely_assigns_it():
    task = cell_task(ast.parse("x = 1\nif 0:\n    y = 1"), "<cell>", NOTEBOOK, ["x", "y", "z"])

    assert set(task.variables) == {"y", "z"}


def test_a_pulled_value_whose_code_uses_a_lock_is_reported_and_costs_no_other(capsys):
    source = "import threading\nlock = threading.Lock()\nschedule = lambda: lock\nresult = [1, 2]\n'done'"
    notebook = {}
    task = cell_task(ast.parse(source), "<cell>", notebook, ["schedule", "result"])
    options = {"backend": None, "engine": None, "profile": None, "live": False, "report": False}

    job = start_job(
        task, 1, device="cpu", timeout=240, wait=True, init_group=False, namespace=notebook, **options
    ).wait()

    assert (job.results, notebook) == (["done"], {"result": [1, 2]})
    assert "`schedule` was not pulled: `lock`, which <lambda>() uses," in capsys.readouterr().err


def test_a_pulled_model_that_only_a_function_uses_is_linked_to_the_notebooks():
    notebook = {"__name__": "__main__", "model": torch.nn.Linear(1, 1), "other": torch.nn.Linear(1, 1)}
    exec("def train():\n    return model", notebook)

    task = cell_task(ast.parse("model = train()\nother = train()"), "<cell>", notebook, ["model", "other"])

    assert set(task.variables) == {"train", "model"}
