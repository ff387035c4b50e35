import os

from nbtrain.jobs.output import echo, logs
from tests.jobs.support import spawn, train


def test_a_log_keeps_its_start_and_end_and_says_what_it_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "PART_BYTES", 10)
    writer, follower = logs.LogWriter(tmp_path / "0.log"), logs.LogReader(tmp_path / "0.log")
    assert follower.read() == ""
    writer.write("123456789é".encode()[:10])
    assert follower.read() == "123456789"
    writer.write("é".encode()[1:])
    assert follower.read() == "é"
    writer.write(b"x" * 39 + b"0123456789end")

    assert follower.read() == "\n[39 B of output left out]\n0123456789end"
    assert follower.read() == ""
    assert len(list(tmp_path.iterdir())) == 3


def test_a_flood_does_not_harm_the_job(capsys):
    def flood():
        print("first")
        for _ in range(500):
            os.write(1, b"\xff" + b"0123456789" * 10_000 + b"\n")
        train()
        print("last")

    job = spawn(flood)

    assert len(job.run.steps) == 10
    for log in job.logs:
        assert log.startswith("first\n")
        assert log.endswith("last\n")
        assert "MB of output left out" in log
        assert len(log) < 3.1 * logs.PART_BYTES
    assert capsys.readouterr().out.endswith("last\n")


def test_a_notebook_gets_a_bounded_share_and_the_last_lines(tmp_path, capsys):
    writer, shown = logs.LogWriter(tmp_path / "0.log"), echo.LimitedEcho(tmp_path / "0.log")
    for batch in range(50):
        writer.write("".join(f"line {batch}.{n}\n" for n in range(2000)).encode())
        shown.refresh()
    shown.close()

    text = capsys.readouterr().out
    assert len(text) < 1.1 * echo.BURST_CHARACTERS
    assert text.startswith("line 0.0\n")
    assert text.endswith("line 49.1998\nline 49.1999\n")
    assert "characters not shown; see job.logs[0]]" in text


def test_a_progress_bar_never_uses_up_a_notebooks_share(tmp_path, capsys):
    writer, shown = logs.LogWriter(tmp_path / "0.log"), echo.LimitedEcho(tmp_path / "0.log")
    for step in range(1500):
        writer.write(f"\rhidden\r{step:100}".encode())
        shown.refresh()

    text = capsys.readouterr().out
    assert text.endswith(f"\r{1499:100}")
    assert "hidden" not in text
