"""`%gpumem` shows who holds memory, and `%gpufree` really releases it."""

import gc

import pytest
from IPython.core.error import UsageError

import nbtrain
from nbtrain.memory import roots

SETUP = """
import torch, weakref
alive = {}
def make(name, megabytes=1, device="cpu"):
    tensor = torch.empty(megabytes * 10**6, dtype=torch.uint8, device=device)
    alive[name] = weakref.ref(tensor)
    return tensor
def fail(device="cpu"):
    activations = make("activations", 200, device).fill_(1)
    raise RuntimeError("failed")
def living():
    return sorted(name for name, reference in alive.items() if reference() is not None)
"""


def cells(shell, *sources):
    gc.collect()
    for source in (SETUP, *sources):
        shell.run_cell(source, store_history=True)


@pytest.mark.kernel
def test_in_a_real_kernel_a_failed_cell_and_old_outputs_are_freed_and_variables_kept(kernel):
    kernel.ok(SETUP)
    kernel.ok("mine = make('mine', 3)")
    kernel.ok("[make('shown', 5)]")
    for failing in (
        "fail()",
        "%%gputime --live off\nfail()",
        "%gputimeit fail()",
        "with nbtrain.timed(): fail()",
    ):
        kernel.ok("import nbtrain, psutil")
        assert kernel.run(failing).error == "RuntimeError"
        table = kernel.ok("%gpumem").stdout
        assert "200 MB  activations in fail()  traceback  cpu" in table
        before = kernel.value("psutil.Process().memory_info().rss")
        assert "Freed 20" in kernel.ok("%gpufree").stdout
        assert kernel.value("living()") == ["mine"]
        assert before - kernel.value("psutil.Process().memory_info().rss") > 150e6
    assert kernel.ok("6 * 7").result == "42"
    assert kernel.value("_") == 42


def test_the_table_names_variables_outputs_and_tracebacks(shell, capsys):
    cells(shell, "model = torch.nn.Linear(1000, 1000)", "w = model.weight", "make('shown', 9)", "fail()")
    capsys.readouterr()
    shell.run_line_magic("gpumem", "")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[3:]]
    assert rows[0] == ["200", "MB", "activations", "in", "fail()", "traceback", "cpu"]
    assert rows[1] == ["9.00", "MB", "Out[4]", "output", "cpu"]
    assert rows[2] == ["4.00", "MB", "model", "model", "cpu", "w"]
    assert rows[3][:5] == ["%gpufree", "would", "release", "209", "MB"]


def test_no_variable_and_no_harmless_output_is_dropped(shell):
    cells(
        shell,
        "'text'",
        "kept = make('kept'); kept",
        "make('shown')",
        "[Out[4]]",
        "_, _4 = make('underscore'), make('numbered')",
        "try: fail()\nexcept RuntimeError as e: saved = e; raise",
    )
    names = set(shell.user_ns) - {"_5"}
    freed = nbtrain.free_memory()
    assert shell.user_ns["living"]() == ["activations", "kept", "numbered", "underscore"]
    assert (list(shell.user_ns["Out"]), set(shell.user_ns)) == ([2, 3], names)
    assert (freed.tensor_bytes, freed.dropped) == (10**6, ("the last traceback", "Out[4]", "Out[5]"))


def test_an_earlier_errors_tensors_are_freed_and_counted(shell):
    cells(shell)
    gc.disable()
    try:
        shell.run_cell("fail()")
        shell.run_cell("1 / 0")
        assert nbtrain.free_memory().tensor_bytes == 200 * 10**6
    finally:
        gc.enable()


def test_what_resetting_the_outputs_leaves_behind_is_found(shell):
    cells(shell, "make('shown')", "%reset -f out", "%gpufree")
    assert shell.user_ns["living"]() == []


def test_a_cards_cache_goes_back_to_the_driver(card, shell, capsys):
    cells(shell, "mine = make('mine', 1, 'cuda:1')", "fail('cuda:1')")
    freed = nbtrain.free_memory()
    assert (freed.tensor_bytes, freed.device_bytes) == (200 * 10**6, 192 << 20)
    assert (freed.after.devices["cuda:1"].reserved_bytes, card.contexts) == (2 << 20, {1})
    assert "Variables are never deleted" in repr(nbtrain.free_memory())


@pytest.mark.parametrize(
    ("magic", "line"),
    [("gpumem", "--all"), ("gpumem", "-n 0"), ("gpumem", "-d gpu"), ("gpumem", "x"), ("gpufree", "x")],
)
def test_wrong_flags_are_a_usage_error(shell, magic, line):
    with pytest.raises(UsageError):
        shell.run_line_magic(magic, line)


def test_earlier_errors_are_listed_and_counted_even_if_a_collection_is_due(shell, capsys, monkeypatch):
    def barriers_with_a_collection(shell, barriers=roots.barriers):
        if gc.isenabled():
            gc.collect()
        return barriers(shell)

    cells(shell)
    monkeypatch.setattr(roots, "barriers", barriers_with_a_collection)
    thresholds = gc.get_threshold()
    gc.set_threshold(10**9)
    try:
        shell.run_cell("fail()", store_history=True)
        shell.run_cell("1 / 0", store_history=True)
        shell.run_cell("%gpumem\n%gpufree")
    finally:
        gc.set_threshold(*thresholds)

    shown = capsys.readouterr().out
    assert "200 MB  activations in fail(), cell 2  traceback" in shown
    assert "%gpufree would release 200 MB" in shown
    assert "Freed 200 MB of tensors. Dropped the last traceback, the traceback of cell 2." in shown
    assert (shell.user_ns["living"](), gc.isenabled()) == ([], True)
