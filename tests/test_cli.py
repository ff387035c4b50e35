import signal
import subprocess
import sys
from pathlib import Path

import pytest

import nbtrain
from nbtrain.cli import main
from nbtrain.session.run import Run
from tests.loops import Net, loader, quiet, train
from tests.records import make_record

SCRIPT = """
import sys, time, torch
import sibling
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if __name__ == "__main__":
    for _ in range(sibling.STEPS):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    print("arguments", sys.argv[1:], flush=True)
    {ending}
"""


@pytest.fixture
def start(tmp_path):
    def start(ending, *flags, prelude="pass"):
        (tmp_path / "code").mkdir()
        (tmp_path / "code" / "sibling.py").write_text("STEPS = 7")
        (tmp_path / "code" / "train.py").write_text(SCRIPT.format(ending=ending))
        launcher = f"import sys, runpy; {prelude}; runpy.run_module('nbtrain', run_name='__main__')"
        command = [sys.executable, "-c", launcher, "run", *flags, "code/train.py", "--save", "x y"]
        return subprocess.Popen(
            command, cwd=tmp_path, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )

    return start


@pytest.mark.slow
def test_run_works_with_no_ipython_or_widgets(start, tmp_path):
    absent = ("IPython", "ipywidgets", "anywidget", "matplotlib", "pandas", "pyarrow")
    process = start("pass", prelude=f"sys.modules.update(dict.fromkeys({absent}))")
    out, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    assert "arguments ['--save', 'x y']" in out
    assert "7 steps" in out
    assert [path.name for path in tmp_path.iterdir()] == ["code"]


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "code", "status"), [("1 / 0", 1, "failed"), ("sys.exit(3)", 3, "failed")])
def test_a_failing_script_keeps_its_status_traceback_and_run(start, tmp_path, ending, code, status):
    process = start(ending, "--save", "runs", "--html", "report.html")
    _, errors = process.communicate(timeout=120)
    assert process.returncode == code
    assert ('train.py", line 11' in errors) == (code == 1)
    assert "nbtrain/" not in errors
    run = nbtrain.load(tmp_path / "runs")
    assert (run.status, len(run.steps)) == (status, 7)
    assert "7 steps" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_script_saves_on_sigterm_and_still_dies_of_it(start, tmp_path):
    process = start("time.sleep(100)", "--save", "runs")
    assert "arguments" in process.stdout.readline()
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=60)
    assert process.returncode == -signal.SIGTERM
    run = nbtrain.load(tmp_path / "runs")
    assert (run.status, len(run.steps)) == ("interrupted", 7)


def saved(ticking, folder, forward_ms):
    with quiet(save=folder):
        train(Net(ticking.wait, forward_ms), loader(200))
    return str(folder)


def test_report_prints_and_exports(ticking, tmp_path, capsys):
    page, trace = tmp_path / "page.html", tmp_path / "trace.json"
    assert (
        main(["report", saved(ticking, tmp_path / "a", 10), "--html", str(page), "--trace", str(trace)]) == 0
    )
    assert "200 steps" in capsys.readouterr().out
    assert "200 steps" in page.read_text()
    assert "traceEvents" in trace.read_text()


def test_compare_fails_only_beyond_the_limit(ticking, tmp_path):
    a, b = saved(ticking, tmp_path / "a", 10), saved(ticking, tmp_path / "b", 13)
    assert main(["compare", a, b]) == 0
    assert main(["compare", a, b, "--max-slowdown", "10%"]) == 1
    assert main(["compare", a, b, "--max-slowdown", "50"]) == 0
    assert main(["compare", b, a, "--max-slowdown", "10"]) == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": 2}, "has 2 timed steps"),
        ({"steps": 50, "state": {"status": "failed"}}, "its status is failed"),
    ],
)
def test_compare_does_not_pass_a_run_that_it_cannot_judge(tmp_path, capsys, options, words):
    good, bad = str(tmp_path / "good"), str(tmp_path / "bad")
    Run(make_record(50)).save(good)
    Run(make_record(**options)).save(bad)

    assert main(["compare", good, bad]) == 0
    assert [main(["compare", *pair, "--max-slowdown", "5"]) for pair in ((good, bad), (bad, good))] == [3, 3]
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "missing.py"], "missing.py"),
        (["run", "a.ipynb"], "%%gputime"),
        (["run", "--html", "no/such/a.html", __file__], "does not exist"),
        (["report", str(Path(__file__).parent)], "tests"),
    ],
)
def test_bad_input_is_one_clear_line(arguments, words, capsys):
    assert main(arguments) == 2
    assert words in capsys.readouterr().err
