import os
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import nbtrain
from nbtrain.record import writer
from nbtrain.record.folder import new_launch
from nbtrain.record.model import RankRecord, Record
from nbtrain.session import following
from tests.jobs.support import eventually

QUIET = {"live": False, "report": False}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_S", 0.02)
    monkeypatch.setattr(following, "_POLL_S", 0.02)
    monkeypatch.setattr(following, "_TICK_S", 0.02)


class Rank:
    """Writes one rank's files, as another process would."""

    def __init__(self, launch, rank, world_size=2):
        self.record = RankRecord(rank, {"status": "running", "started": time.time()})
        self._writer = writer.Writer(Record({"world_size": world_size}, [self.record]), self.record, launch)
        self._writer.start()

    def step(self):
        self.record["steps"].add(step=len(self.record["steps"]), step_ms=1.0, other_ms=1.0, loss=1.0)

    def finish(self):
        self.record.state["status"] = "finished"
        self._writer.close()


def followers():
    return [thread for thread in threading.enumerate() if thread.name == "nbtrain-follower"]


def test_an_attached_run_grows_until_every_rank_has_ended(tmp_path, capsys):
    run = nbtrain.attach(tmp_path, live=False)
    assert nbtrain.last_run() is run
    assert f"Waiting for a run in {tmp_path}" in capsys.readouterr().out
    launch = new_launch(tmp_path)
    first = Rank(launch, 0)
    first.step()
    first.finish()
    eventually(lambda: len(run.steps) == 1)

    second = Rank(launch, 1)
    second.step()
    eventually(lambda: len(run.steps) == 2)
    assert run.status == "running"
    second.finish()

    eventually(lambda: not followers())
    assert (run.status, run.path) == ("finished", launch.path)
    assert "step" in "".join(capsys.readouterr())


def test_a_stall_is_told_and_taken_back(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "STALL_S", 0.3)
    rank = Rank(new_launch(tmp_path), 0, 1)
    rank.step()
    run = nbtrain.attach(tmp_path, **QUIET)
    try:
        (note,) = eventually(lambda: run.meta.get("notes"))
        assert note.startswith("No progress")
        eventually(lambda: rank.step() or not run.meta["notes"])
    finally:
        rank.finish()
    eventually(lambda: not followers())


def test_attaching_and_loading_never_unpickle(tmp_path, monkeypatch):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    launch = new_launch(tmp_path)
    rank = Rank(launch, 0, 1)
    rank.step()
    rank.finish()
    for name in ("task.pt", "0.result.pt", "rank-0/run.pkl"):
        (launch.path / name).write_bytes(pickle.dumps(Trap()))

    assert len(nbtrain.attach(tmp_path, wait=True, **QUIET).steps) == len(nbtrain.load(tmp_path).steps) == 1
    assert not (tmp_path / "sprung").exists()


def test_a_path_that_cannot_hold_a_run_is_an_error(tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(nbtrain.NbtrainError, match=r"does not exist.*wait=True"):
        nbtrain.attach(tmp_path / "typo")
    with pytest.raises(nbtrain.NbtrainError, match="is a file"):
        nbtrain.attach(tmp_path / "file", wait=True)
    with pytest.raises(nbtrain.NbtrainError, match="live='loud'"):
        nbtrain.attach(tmp_path, live="loud")


SCRIPT = """
import os, time, torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(40):
    optimizer.zero_grad()
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    while step == 30 and not os.path.exists("go"):
        time.sleep(0.05)
torch.distributed.destroy_process_group()
time.sleep(0.5)  # a thread of gloo's that still wants the GIL when Python exits would abort the process
"""


@pytest.mark.kernel
def test_a_notebook_follows_a_job_that_torchrun_started(kernel, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "runs").mkdir()
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path}/meet", "--rdzv-conf=store_type=file"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting, "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "nbtrain", "run", "--save", "runs", "train.py"]
    environment = {
        **os.environ,
        "PYTHONPATH": str(Path(nbtrain.__file__).parents[1]),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.DEVNULL) as job:
        try:
            kernel.ok("import nbtrain\nrun = nbtrain.attach('runs', live='text')")
            eventually(lambda: time.sleep(0.3) or kernel.value("run.steps['rank'].nunique()") == 2)
            assert kernel.value("run.status") == "running"
            (tmp_path / "go").touch()
            # The kernel is idle, so the report can only come from its event loop.
            while "text/html" not in kernel.client.get_iopub_msg(timeout=120)["content"].get("data", {}):
                pass
            assert job.wait(120) == 0
        finally:
            job.terminate()

    assert kernel.value("run.status, run.steps.groupby('rank').size().tolist()") == ("finished", [40, 40])
