"""The report of a job tells its ranks apart."""

from nbtrain.views.report.text import render_text
from tests.records import join_ranks, make_rank


def stopped(rank, **error):
    return make_rank(
        rank, 20, state={"status": "interrupted", "error": {"type": "KeyboardInterrupt", **error}}
    )


def test_each_interrupted_rank_has_its_own_phase_and_line():
    waiting = {"step": 5, "phase": "comm", "location": "cell 3, line 8", "code": "loss.backward()"}
    asleep = {"step": 4, "phase": "other", "location": "cell 3, line 7", "code": "time.sleep(100)"}

    text = render_text(join_ranks(stopped(0, **waiting), stopped(1, **asleep), stopped(2, **waiting)))

    lines = [" ".join(line.split()) for line in text.splitlines()]
    at = lines.index("rank 1 in step 4, between phases cell 3, line 7 time.sleep(100)")
    assert lines[at + 1] == "ranks 0 and 2 in step 5, during comm cell 3, line 8 loss.backward()"
    assert "Ranks 0, 1 and 2 were interrupted." in text


def with_syncs(rank, code, **phases):
    made = make_rank(rank, phases=phases, state={"dives": {"syncs": {"turn": 0, "steps": 0}}})
    made["syncs"].extend({"label": ["cell 1"], "line": [2], "code": [code], "calls": [1], "host_ms": [1.0]})
    return made


def test_dives_show_the_rank_that_the_findings_name():
    text = render_text(
        join_ranks(with_syncs(0, "waits()", comm=31), with_syncs(1, "lags()", comm=1, other=31))
    )

    assert "straggler" in text
    assert ("lags()" in text, "waits()" in text) == (True, False)
    assert "rank 1" in next(line for line in text.splitlines() if line.startswith("Syncs"))


def test_dives_show_the_first_rank_when_no_finding_names_one():
    text = render_text(join_ranks(with_syncs(0, "first()", comm=1), with_syncs(1, "second()", comm=1)))

    assert ("first()" in text, "second()" in text) == (True, False)
