"""Real training processes that are killed, or run out of disk, while they save."""

import subprocess
import sys
import time

import pytest

import nbtrain
from tests.record.runs import eventually

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")

TRAIN = """
import sys, time, torch, nbtrain
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def train(steps, pause):
    for step in range(steps):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        nbtrain.log(double=2 * step)
        print(step, time.time(), flush=True)
        time.sleep(pause)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "then"), [(10**9, ""), (3, "time.sleep(600)")], ids=["training", "stuck"])
def test_a_killed_process_loses_two_seconds_at_most(tmp_path, steps, then):
    code = f"{TRAIN}\nwith nbtrain.profile(save=sys.argv[1], live=False):\n train({steps}, 0.02); {then}"
    log = tmp_path / "log"
    with (
        log.open("w") as out,
        subprocess.Popen([sys.executable, "-c", code, tmp_path], stdout=out) as process,
    ):
        try:
            eventually(lambda: log.read_text().count("\n") >= 3, 200)
            time.sleep(3)
            assert nbtrain.load(tmp_path).status == "running"
        finally:
            killed = time.time()
            process.kill()
        # It is not reaped yet, and its heartbeat is still fresh.
        eventually(lambda: nbtrain.load(tmp_path).status == "incomplete", 15)
    run = nbtrain.load(tmp_path)
    due = [line for line in log.read_text().split("\n")[:-1] if float(line.split()[1]) < killed - 2]
    assert run.steps["step"].tolist() == [*range(len(run.steps))]
    assert len(run.steps) >= len(due) >= 3
    assert run.steps["double"].tolist()[: len(due)] == [2 * step for step in range(len(due))]
    assert "the process died" in str(run)


@pytest.mark.slow
def test_training_carries_on_when_the_disk_takes_no_more(tmp_path):
    code = f"""{TRAIN}
import resource
with nbtrain.profile(save=sys.argv[1], live=False, report=False) as run:
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
    train(300, 0.004)
print(run.status, len(run.steps))
"""
    done = subprocess.run(
        [sys.executable, "-B", "-c", code, tmp_path], capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines()[-1] == "finished 300"
    assert done.stderr.count("NbtrainWarning") == 1
    assert "File too large" in done.stderr
    assert nbtrain.load(tmp_path).status == "incomplete"


IN_A_THREAD = """
thread = threading.Thread(target=tick_for_ever)
thread.start()
thread.join()
"""
IN_ONE_FORWARD = """
model.forward = lambda x: tick_for_ever()
model(None)
"""


@pytest.mark.slow
@pytest.mark.parametrize("where", [IN_A_THREAD, IN_ONE_FORWARD], ids=["thread", "forward"])
def test_values_logged_outside_any_finished_step_survive_a_kill(tmp_path, where):
    code = f"""{TRAIN}
import itertools, threading

def tick_for_ever():
    for tick in itertools.count():
        nbtrain.log({{f"other{{index}}": 1.0 for index in range(40)}}, tick=tick)
        print(tick, time.time(), file=sys.stderr, flush=True)
        time.sleep(0.01)

with nbtrain.profile(save=sys.argv[1], live=False):
    train(3, 0)
    exec({where!r})
"""
    log = tmp_path / "log"
    with (
        log.open("w") as out,
        subprocess.Popen([sys.executable, "-c", code, tmp_path], stderr=out) as process,
    ):
        try:
            eventually(lambda: log.read_text().count("\n") >= 100, 200)
            due = int(log.read_text().split("\n")[-2].split()[0])
            eventually(lambda: due in set(nbtrain.load(tmp_path).metrics.query("name == 'tick'").value), 30)
        finally:
            process.kill()
    ticks = nbtrain.load(tmp_path).metrics.query("name == 'tick'").value.tolist()
    assert len(ticks) > due
    assert ticks == [*range(len(ticks))]
