"""`lines=True`: time and memory for each line of the user's source."""

import gc
import subprocess
import sys
import time
import weakref

import pytest
import torch

import nbtrain
from nbtrain.capture.dives.lines import timer
from tests.capture.dives.support import info, line_of, report
from tests.loops import Net, loader, mse, quiet

approx = pytest.approx


def own(run):
    return run.lines[run.lines.label == "test_lines.py"]


def test_a_planted_slow_line_ranks_first():
    def augment(x):
        time.sleep(0.1)
        return x

    model = Net()
    with quiet(lines=True) as run:
        for x, y in loader(8):
            mse(model, augment(x), y).backward()
    assert run.lines.code[0] == "time.sleep(0.1)"
    assert 100 <= run.lines.self_host_ms[0] <= line_of(own(run), "augment(x)").host_ms


def test_times_are_for_one_step_and_the_set_up_is_shown_once(ticking):
    model = Net(ticking.wait, forward_ms=3, backward_ms=5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with quiet(lines=True) as run:
        ticking.wait(500)
        for x, y in loader(20, ticking.wait, 2):
            loss = mse(
                model,
                x,
                y,
            )
            loss.backward()
            optimizer.step()
    table = own(run)
    columns = ["in_step", "calls", "host_ms"]
    assert line_of(table, "wait(500)")[columns].tolist() == [False, 1, approx(500)]
    assert line_of(table, "for x, y")[columns].tolist() == [True, 1, approx(2)]
    assert line_of(table, "loss = mse(")[columns].tolist() == [True, 1, approx(3)]
    assert line_of(table, "backward")[columns].tolist() == [True, 1, approx(5)]
    assert run.lines[run.lines.in_step].self_host_ms.sum() == approx(10)
    assert run.lines.device_ms.isna().all()


def test_the_code_after_a_short_loop_is_not_part_of_a_step(ticking):
    model = Net()
    with quiet(lines=True) as run:
        for _ in range(5):
            model(torch.ones(4)).backward()
        ticking.wait(40)
    assert line_of(own(run), "wait(40)")[["in_step", "host_ms"]].tolist() == [False, approx(40)]


def test_a_slow_line_after_a_long_loop_is_found_by_sampling():
    def evaluate():
        time.sleep(0.6)

    model = Net()
    with quiet(lines=True) as run:
        for _ in range(12):
            model(torch.ones(4)).backward()
        evaluate()
    row = line_of(own(run), "sleep(0.6)")
    assert (row.sampled, row.in_step) == (True, False)
    assert 100 < row.self_host_ms <= line_of(own(run), "evaluate()").host_ms <= run.wall_ms
    assert "sampled" in report(run).partition("Lines (")[2][:1000]


def test_nbtrains_own_work_is_not_blamed_on_a_line(ticking):
    with quiet(lines=True) as run:
        with nbtrain.capture.active.recorders[0].own_work():
            ticking.wait(50)
        ticking.wait(2)
    assert run.lines.self_host_ms.sum() == approx(2)


def test_recursion_generators_and_exceptions(ticking):
    def down(depth):
        ticking.wait(1)
        if depth:
            down(depth - 1)

    def items():
        for _ in range(3):
            yield ticking.wait(4)

    def broken():
        ticking.wait(7)
        raise KeyError

    with quiet(lines=True) as run:
        down(3)
        list(items())
        with pytest.raises(KeyError):
            broken()
        ticking.wait(100)
    times = own(run).groupby("code").host_ms.sum()
    expected = {
        "down(3)": 4,
        "down(depth - 1)": 3,
        "list(items())": 12,
        "broken()": 7,
        "ticking.wait(100)": 100,
    }
    assert times[list(expected)].tolist() == approx(list(expected.values()))


def test_memory_is_exact_when_asked_for():
    with quiet(lines=True, memory="exact") as run:
        kept = torch.ones(1000)
        torch.ones(5000)
        del kept
    figures = own(run).set_index("code")[["peak_increase_bytes", "net_bytes"]]
    assert figures.loc["kept = torch.ones(1000)"].tolist() == [4000, 4000]
    assert figures.loc["torch.ones(5000)"].tolist() == [20_000, 0]
    assert figures.loc["del kept"].tolist() == [0, -4000]


def test_memory_is_missing_when_it_is_not_measured():
    with quiet(lines=True, memory=False) as run:
        torch.ones(5)
    assert own(run).peak_increase_bytes.isna().all()


def test_a_long_loop_of_plain_python_is_not_followed_for_ever(monkeypatch):
    monkeypatch.setattr(timer, "_MAX_LINES", 1000)
    before = sys.gettrace()
    with quiet(lines=True) as run:
        for _ in range(5000):
            pass
        assert sys.gettrace() is before
    assert "stopped after 1,000 lines" in report(run)


def test_a_local_variable_is_freed_after_the_dive():
    with quiet(lines=True):
        tensor = torch.ones(3)
        alive = weakref.ref(tensor)
        for _ in nbtrain.steps(range(12)):
            pass
        del tensor
        gc.collect()
        freed = alive() is None
    assert freed or sys.gettrace() is not None  # another tool's tracing keeps a copy too


def test_another_trace_function_sees_the_same_events():
    def work():
        for _ in nbtrain.steps(range(10)):
            inner()

    def inner():
        return 1

    def events_under(**options):
        seen = []

        def trace(frame, event, arg):
            if frame.f_code in (work.__code__, inner.__code__):
                seen.append((event, frame.f_lineno))
                return trace
            return None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            with quiet(**options) as run:
                work()
            assert sys.gettrace() is trace
        finally:
            sys.settrace(before)
        return seen, run

    traced, run = events_under(lines=True)
    assert traced == events_under()[0]
    assert line_of(own(run), "return 1").calls == 1


def test_a_debugger_that_starts_meanwhile_is_left_in_place():
    def debugger(frame, event, arg):
        return None

    before = sys.gettrace()
    try:
        with quiet(lines=True) as run:
            sys.settrace(debugger)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert "took over Python's tracing" in report(run)


def test_a_cell_and_a_function_from_an_earlier_cell(ticking, shell, tmp_path):
    shell.user_ns["wait"] = ticking.wait
    for cell in (
        "def prepare():\n    # <b>slowly</b>\n    wait(30)",
        "%%gputime --lines --no-live --no-report -o run\nwait(10)\nif False:\n    wait(1)\nprepare()",
    ):
        shell.run_cell(cell, store_history=True).raise_error()
    run = shell.user_ns["run"]
    rows = run.lines[run.lines.label.str.startswith("cell") & (run.lines.host_ms > 0)]
    assert set(zip(rows.label, rows.line, rows.host_ms.round(), strict=True)) == {
        ("cell 1", 3, 30),
        ("cell 2", 2, 10),
        ("cell 2", 5, 30),
    }
    assert "1 │ def prepare():" in report(run)
    assert "4 │ wait(1)" in report(run)
    page = run.to_html(tmp_path / "report.html").read_text()
    assert "    # &lt;b&gt;slowly&lt;/b&gt;</code>" in page
    assert info(run, "lines")["steps"] == 0


@pytest.mark.kernel
def test_a_cell_that_awaits_in_a_real_kernel(kernel):
    kernel.ok("import asyncio, time\ndef slow():\n    time.sleep(0.5)")
    reply = kernel.ok("%%gputime --lines --no-live -o run\nawait asyncio.sleep(0)\nslow()")
    assert kernel.value("run.lines.code[0]") == "time.sleep(0.5)"
    assert kernel.value("all(run.lines.label.str.startswith('cell '))")
    assert "nbt-listing" in reply.displays[-1]["text/html"]
    assert reply.stderr == ""


def test_a_script(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import time\n\ntime.sleep(0.3)\nprint('done')\n")
    command = [sys.executable, "-m", "nbtrain", "run", "--lines", "--no-live", str(script)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "is in train.py, line 3" in result.stdout + result.stderr
