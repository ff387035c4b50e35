import math
import os
import signal
import time

import pytest
import torch

import nbtrain
from nbtrain.errors import ArgumentError, ArgumentTypeError
from nbtrain.tuning.sweeps import Sweep
from nbtrain.views.report.sweep import Trial
from tests.jobs.support import eventually, hold_the_gil, is_alive


def sweep(make_step, grid, **options):
    return nbtrain.sweep(make_step, grid, **({"steps": 3, "device": "cpu", "live": False} | options))


def test_every_combination_is_measured_in_a_process_of_its_own(capsys):
    def make_step(batch_size, slow):
        print(os.getpid(), "RANK" in os.environ, torch.rand(1).item())
        held = torch.ones(batch_size * 10**6)
        return lambda: time.sleep(0.3 if slow else 0.002) or held

    result = sweep(
        make_step, {"batch_size": torch.tensor([1, 25]), "slow": [False, True]}, live=True, steps=2
    )

    table = result.table
    assert table[["batch_size", "slow"]].to_numpy().tolist() == [
        [1, False],
        [1, True],
        [25, False],
        [25, True],
    ]
    assert set(table.status) == {"ok"}
    assert result.best == {"batch_size": 25, "slow": False}
    assert list(table.samples_per_s) == pytest.approx(list(1000 * table.batch_size / table.step_ms))
    assert table.step_ms[1] >= 300 > table.step_ms[0]
    assert table.first_step_ms[1] >= 300
    assert table.peak_bytes[2] - table.peak_bytes[0] == pytest.approx(96e6, rel=0.2)
    pids, launched, draws = zip(*(log.split() for log in result.logs), strict=True)
    assert (len(set(pids)), set(launched), len(set(draws))) == (4, {"False"}, 1)
    assert "Measuring 4 of 4: batch_size=25, slow=True" in capsys.readouterr().err


def test_a_token_in_a_choice_or_in_its_error_is_not_shown():
    token = "hf_" + "Ab1" * 12

    def make_step(key):
        raise ValueError(f"{key} was refused")

    result = sweep(make_step, {"key": [token]})

    assert result.table.error[0] == "ValueError: <redacted> was refused"
    assert token[:12] not in repr(result) + result._repr_html_() + result.logs[0]


def test_a_choice_that_fails_is_a_row():
    def make_step(how):
        return {
            "memory": lambda: torch.empty(2**60, dtype=torch.uint8),
            "crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "error": lambda: 1 / 0,
            "nothing": None,
            "fine": lambda: None,
        }[how]

    result = sweep(make_step, {"how": ["memory", "crash", "error", "nothing", "fine"]})

    table = result.table
    assert list(table.status) == ["out of memory", "crashed", "failed", "failed", "ok"]
    assert "SIGKILL" in table.error[1]
    assert table.error[2] == "ZeroDivisionError: division by zero"
    assert "return a function that does one step" in table.error[3]
    assert "lambda: 1 / 0" in result.logs[2]
    assert table.step_ms[:4].isna().all()
    assert table.samples_per_s.isna().all()
    assert result.best == {"how": "fine"}


def test_a_choice_that_hangs_times_out():
    result = sweep(lambda size: hold_the_gil, [{"size": 1}], timeout=0.5)

    assert list(result.table.status) == ["timeout"]
    assert result.best is None
    assert repr(result).startswith("None of 1 choice ran")
    assert result.plot()._repr_png_().startswith(b"\x89PNG")


def test_an_interrupt_ends_the_choice_and_shows_what_was_measured(tmp_path, capsys):
    launcher = os.getpid()

    def make_step(rows):
        if rows == 2:
            (tmp_path / str(os.getpid())).touch()
            os.kill(launcher, signal.SIGINT)
            hold_the_gil()
        return lambda: None

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sweep(make_step, {"rows": [1, 2, 3]}, live=True, samples=lambda rows: 8 * rows)
    finally:
        signal.signal(signal.SIGINT, previous)

    shown = capsys.readouterr().err
    assert "Stopped after 1 of 3\nFastest: rows=1, at " in shown
    assert "samples/s" in shown
    eventually(lambda: not is_alive(int(next(tmp_path.iterdir()).name)), 5)


def measured(step_ms, first_ms, **choice):
    return Trial(choice, "ok", None, choice["batch_size"], step_ms, 0.1, 2e9, 10.0, first_ms)


TRIALS = [
    measured(10, 30, batch_size=8, amp=False, compile=False),
    measured(8, 2028, batch_size=8, amp=False, compile=True),
    measured(5, 25, batch_size=8, amp=True, compile=False),
    measured(4, 3024, batch_size=8, amp=True, compile=True),
    measured(9, 900, batch_size=16, amp=True, compile=False),
    measured(9.5, 5000, batch_size=16, amp=True, compile=True),
    Trial({"batch_size": 32, "amp": "<b>$^$", "compile": True}, "out of memory", "<script>"),
]


def test_a_dear_start_breaks_even_against_its_cheap_neighbour():
    table = Sweep(TRIALS, []).table

    expected = [math.nan, 1000, math.nan, 3000, math.nan, math.inf, math.nan]
    assert list(table.break_even_steps) == pytest.approx(expected, nan_ok=True)
    assert list(table.break_even_against.dropna()) == ["compile=False"] * 3


def test_the_table_and_the_plot_lead_with_the_fastest_and_keep_text_as_text():
    result = Sweep(TRIALS, [])

    lines = repr(result).splitlines()
    assert lines[0] == "Fastest: batch_size=8, amp=True, compile=True, at 2,000 samples/s"
    assert (
        " ".join(lines[5].split())
        == "8 True True 2,000 4.00 ms 2.00 GB 3.02 s 3,000 steps against compile=False"
    )
    assert "out of memory: &lt;script&gt;" in result._repr_html_()
    assert "<b>$" not in result._repr_html_()
    figure = result.plot()
    assert [bar.get_width() for bar in figure.axes[0].patches] == [trial.throughput for trial in TRIALS[:-1]]
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({}, {}, "has no choice"),
        ({"size": []}, {}, "has no choice"),
        ({"size": 8}, {}, r"grid\['size'\] is 8; pass a list"),
        ({"size": "big"}, {}, "pass a list"),
        ([8, 16], {}, "a dict of lists, or a list of dicts"),
        ({"sise": [8]}, {}, "cannot take sise=8"),
        ({"status": [8]}, {}, "column"),
        ({"size": [8]}, {"steps": 0}, "steps=0"),
        ({"size": [8]}, {"timeout": -1}, "timeout=-1"),
        ({"size": [8]}, {"device": "tpu"}, "device='tpu'"),
        ({"size": [8]}, {"samples": 8}, "samples=8"),
    ],
)
def test_bad_arguments_are_named(grid, options, message):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
        sweep(lambda size: print, grid, **options)


def test_a_winner_within_the_noise_is_called_so():
    def jittery(step_ms, size):
        times = tuple(step_ms * factor for factor in (0.9, 1.1, 1.0, 0.95, 1.05) * 4)
        return Trial({"batch_size": size}, "ok", None, size, step_ms, 1.0, 1e9, 1.0, step_ms, times_ms=times)

    result = Sweep([jittery(10, 8), jittery(19.8, 16), jittery(10, 4)], [])

    assert (result.best, result.ties) == ({"batch_size": 16}, [{"batch_size": 8}])
    assert repr(result).splitlines()[0].endswith("samples/s; that is within the noise of batch_size=8")
    assert Sweep([jittery(10, 8), jittery(10, 4)], []).ties == []
