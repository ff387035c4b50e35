"""Views outside a notebook, the pace of every view, and the figures in the header."""

import io
import subprocess
import sys

import numpy as np
import pytest

from nbtrain.errors import ArgumentError
from nbtrain.record.model import RankRecord, Record
from nbtrain.views.charts import assets
from nbtrain.views.charts.progress import progress_line, progress_of
from nbtrain.views.charts.status import status_of
from nbtrain.views.live import pacing
from nbtrain.views.live.view import open_view
from nbtrain.views.live.widget import Feed
from nbtrain.views.report.text import render_short_text
from tests.records import join_ranks, make_rank, make_record


class Clock:
    seconds = 0.0

    def __call__(self):
        return self.seconds


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(pacing, "now", virtual := Clock())
    return virtual


def running(steps=100, rank=0, **state):
    """Steps of exactly 20 ms."""
    state = {"status": "running", "total_steps": 400, **state}
    made = make_rank(rank, steps, noise=0, warmup=0, columns={"loss": 0.5}, state=state)
    made.state["wall_ms"] = 0.0
    return made


def test_progress_gives_the_rate_and_the_time_left():
    line = progress_line(join_ranks(running()))
    assert line == "baseline: step 100/400, loss 0.5, 50.0 steps/s, 2.05 s, 6.00 s left"


@pytest.mark.parametrize(("epoch_steps", "eval_ms"), [(50, 3000), (300, 9000), (7, 100)])
def test_the_time_left_counts_the_validations_to_come_and_no_warm_up(epoch_steps, eval_ms):
    total = 6 * epoch_steps
    whole = make_rank(steps=total, noise=0, epoch_steps=epoch_steps, eval_ms=eval_ms)["steps"].columns()
    record = join_ranks(rank := RankRecord(0, {"status": "running", "total_steps": total}))
    done = 0
    for upto in range(2 * epoch_steps, total, epoch_steps // 3):
        rank["steps"].extend({name: column[done:upto] for name, column in whole.items()})
        done, progress = upto, progress_of(record)
        assert progress.left_ms == pytest.approx(whole["step_ms"][done:].sum())
        assert progress.rate == pytest.approx(50)


def test_one_validation_gives_a_forecast_until_the_next_is_long_overdue():
    def left_ms(steps):
        phases = {"eval": 3000.0 * (np.arange(steps) == 49)}
        state = {"status": "running", "total_steps": 400}
        return progress_of(make_record(steps, noise=0, phases=phases, state=state)).left_ms

    assert left_ms(60) == pytest.approx(340 * 20 + 7 * 3000)
    assert left_ms(200) == pytest.approx(200 * 20)


def test_a_total_that_was_passed_is_dropped():
    progress = progress_of(join_ranks(running(total_steps=50)))
    assert (progress.total, progress.left_ms) == (None, None)


def test_a_job_has_come_as_far_as_its_slowest_rank_and_shows_its_notes():
    meta = {"world_size": 3, "notes": ["No progress for 60 s"]}
    record = join_ranks(running(), running(40, 1, notes=["No NVML"]), meta=meta)
    status = status_of(record, progress_of(record))
    assert status.figures == [
        ("step", "40", " / 400"),
        ("rate", "50.0", " steps/s"),
        ("elapsed", "0:01", ""),
        ("left", "0:07", ""),
    ]
    assert (status.done, status.detail) == (0.1, "running · 2 of 3 ranks · CPU")
    assert [banner.message for banner in status.banners] == ["No progress for 60 s", "No NVML"]
    assert progress_line(record).endswith("; No progress for 60 s")


def test_a_name_cannot_steer_the_terminal():
    assert progress_line(Record({"name": "a\x1b[2J\nb"}, [RankRecord()])) == "a [2J b: step 0"


def test_work_that_stays_costly_is_spaced_to_its_share_but_one_slow_turn_is_forgiven(clock):
    pace, waits = pacing.Pace(1.0, share=0.125), []
    for cost in (4, 0, 2, 2, 0):
        with pace:
            clock.seconds += cost
        ended = clock.seconds
        while not pace.due():
            clock.seconds += 0.5
        waits.append(clock.seconds - ended)
    assert waits == [1, 1, 1, 16, 1]


def test_a_wrong_mode_is_named():
    with pytest.raises(ArgumentError, match=r"live='html'.*\"widget\""):
        open_view(Record(), "html", report=True)


@pytest.mark.parametrize("live", ["auto", False])
def test_a_log_file_gets_only_the_report_and_only_once(clock, capsys, live):
    record = make_record(20)
    view = open_view(record, live, report=True)
    clock.seconds = 100
    view.refresh()
    view.close()
    view.close()
    assert capsys.readouterr() == (render_short_text(record) + "\n", "")


@pytest.mark.parametrize("live", ["text", "widget", "image"])
def test_a_view_that_was_asked_for_gives_a_log_file_a_line_now_and_then(clock, capsys, live):
    record = join_ranks(running())
    view = open_view(record, live, report=False)
    for second in range(25):
        clock.seconds = second
        view.refresh()
    view.close()
    assert capsys.readouterr() == ("", f"{progress_line(record)}\n" * 3)


def test_on_a_terminal_the_line_comes_after_a_second_and_is_erased(clock, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    view = open_view(join_ranks(running()), "auto", report=False)
    view.refresh()
    assert terminal.getvalue() == ""
    clock.seconds = 1
    view.refresh()
    view.close()
    *_, line, erased, rest = terminal.getvalue().split("\r")
    assert "step 100/400" in line
    assert (erased.strip(), rest) == ("", "")


def test_terminal_ipython_gets_the_text_report(shell, capsys):
    record = make_record(20)
    open_view(record, "auto", report=True).close()
    assert capsys.readouterr().out == render_short_text(record) + "\n"


def test_the_text_view_imports_nothing_heavy():
    code = (
        "import sys; from tests.records import make_record; from nbtrain.views.live.view import open_view;"
        "view = open_view(make_record(5), 'text', report=True); view.refresh(); view.close();"
        "assert not {'IPython', 'ipywidgets', 'anywidget', 'matplotlib', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=assets.STATIC.parents[2])


def test_the_header_and_the_line_say_what_the_loop_is_doing_in_place_of_an_old_rate():
    record = join_ranks(rank := running(epoch=1, total_epochs=8))
    assert progress_line(record).startswith("baseline: step 100/400, epoch 2/8, loss 0.5, 50.0 steps/s")
    rank.state.update(activity="validation", wall_ms=2_300.0)
    assert progress_line(record).endswith("in validation, 2.30 s, 6.00 s left")
    assert status_of(record, progress_of(record)).figures[-1] == ("left", "0:06", "")
    rank.state.update(wall_ms=14_050.0)
    status = status_of(record, progress_of(record))
    assert status.detail == "in validation, 12.0 s since the last step · CPU"
    assert status.figures[1:] == [
        ("epoch", "2", " / 8"),
        ("rate", "–", ""),
        ("elapsed", "0:14", ""),
        ("left", "–", ""),
    ]
    del rank.state["activity"]
    assert progress_line(record).endswith("loss 0.5, 12.0 s since the last step, 14.1 s")
    rank.state.update(activity="validation", status="interrupted")
    assert status_of(record, progress_of(record)).detail == "interrupted · CPU"


@pytest.mark.parametrize("steps_between_checks", [100, 2000])
def test_the_banner_never_forgets_the_first_non_finite_step(clock, steps_between_checks):
    record = join_ranks(rank := running())
    feed = Feed(record)
    for start in range(100, 4100, steps_between_checks):
        step = np.arange(start, start + steps_between_checks)
        bad = (step == 137) | (step == 3000)
        rank["steps"].extend({"step": step, "loss": np.where(bad, np.nan, 0.5), "nan_loss": bad})
        clock.seconds += 5
        feed.refresh(record)
    feed.widget.close()
    assert feed.status.banners[0].kind == "non_finite"
    assert "step 137" in feed.status.banners[0].message


def test_a_frame_says_how_long_a_stuck_job_has_shown_no_change(clock):
    record = join_ranks(rank := running())
    feed = Feed(record)
    clock.seconds = 12
    feed.refresh(record)
    assert feed.status.heartbeat.idle_ms == 12_000
    rank.state["wall_ms"] = clock.seconds = 14_000
    feed.refresh(record)
    feed.widget.close()
    assert (feed.status.heartbeat.idle_ms, feed.status.heartbeat.elapsed_ms) == (0, 14_000)
