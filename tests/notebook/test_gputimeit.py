"""`%gputimeit` and `%%gputimeit` behave as `%timeit` does."""

import re
import traceback

import pytest
from IPython.core.error import UsageError


def run(shell, code):
    shell.run_cell(code, store_history=True).raise_error()


def test_the_line_form_times_the_card_and_stores_the_result(card, shell, capsys):
    shell.user_ns["card"] = card
    run(shell, "%gputimeit -r 5 -o result card.kernel(3)")
    assert shell.user_ns["result"].samples_ms == [3] * 5
    assert "result: 3.00 ms per call on cuda:0" in capsys.readouterr().out


def test_setup_runs_once_and_no_name_leaks(shell, capsys):
    run(shell, "seen, x = [], 10")
    run(
        shell,
        "%%gputimeit -q -n2 -r 2 --warmup=1 n = 0; seen.append('setup')\n"
        "n += 1\nx: int = x + 1\nseen.append((n, x))",
    )
    assert shell.user_ns["seen"] == ["setup", *((n, 10 + n) for n in range(1, 7))]
    assert (shell.user_ns["x"], "n" in shell.user_ns) == (10, False)
    assert capsys.readouterr().out == ""


def test_the_code_is_left_as_typed(shell):
    run(shell, "seen, a = [], 1")
    run(shell, "%gputimeit -q -r 1 -w 0 seen.append(({a}, '$a  -o', -a))")
    run(shell, '%%gputimeit -q -r 1 -w 0\nseen.append("""x\n  y""")\n%xmode Plain')
    run(shell, "%gputimeit -q -r 1 -- -a")
    assert shell.user_ns["seen"] == [({1}, "$a  -o", -1)] * 2 + ["x\n  y"] * 2


def test_inside_a_function_it_sees_the_local_variables(shell):
    run(
        shell,
        "def f(seen):\n    %gputimeit -q -r 1 -w 0 seen.extend(len(seen) for _ in 'a')\n"
        "    return seen\ngot = f([])",
    )
    assert (shell.user_ns["got"], "seen" in shell.user_ns) == ([0, 1], False)


def test_an_error_shows_the_cells_own_line(shell):
    error = shell.run_cell("%%gputimeit -o result\n\nx = 1\nnext(iter([]))").error_in_exec
    last = traceback.extract_tb(error.__traceback__)[-1]
    assert (type(error), last.lineno, last.line) == (StopIteration, 4, "next(iter([]))")
    assert "result" not in shell.user_ns


@pytest.mark.kernel
def test_a_kernels_traceback_points_at_the_failing_line(kernel):
    cells = {
        "%%gputimeit\nb = 1\nb / 0": 3,
        "%gputimeit b = 1; b / 0": 1,
        "%%gputimeit b = 1; b / 0\npass": 1,
    }
    for cell, line in cells.items():
        last_frame = kernel.run(cell).traceback.rpartition("--> ")[2]
        assert re.match(rf"{line} (b = 1; )?b / 0", last_frame)


@pytest.mark.parametrize("code", ["return 1", "yield", "1 +"])
def test_what_a_cell_could_not_hold_is_a_syntax_error(shell, code):
    with pytest.raises(SyntaxError):
        shell.run_cell_magic("gputimeit", "", code)


@pytest.mark.parametrize(
    "line", ["--fast 1", "-r 0 1", "-r many 1", "-w -1 1", "-o a+b 1", "-o", "", "-r 3", "--device tpu 1"]
)
def test_wrong_flags_are_a_usage_error(shell, line):
    with pytest.raises(UsageError):
        shell.run_line_magic("gputimeit", line)
