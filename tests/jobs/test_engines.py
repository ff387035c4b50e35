import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import nbtrain
from nbtrain.errors import ArgumentError
from nbtrain.jobs.engines import choose_engine
from nbtrain.jobs.folder import JobFolder, Spec
from tests.jobs.support import eventually, get_stuck_with_workers, is_alive, spawn, stuck_processes, train

TRIAL = {"name": "slurm", "cluster": "local"}


def place_and_weights():
    print("hello from", dist.get_rank())
    return os.environ["GROUP_RANK"], os.environ["LOCAL_RANK"], train().module.weight


def test_torchrun_joins_two_agents_into_one_job(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    monkeypatch.setenv("PYTHONPATH", str(Path(nbtrain.__file__).parents[1]))
    engine = {"name": "torchrun", "nnodes": 2, "local_addr": "127.0.0.1"}
    job = spawn(place_and_weights, 1, engine=engine, save=tmp_path, wait=False)
    (command,) = job.commands
    with subprocess.Popen(shlex.split(command), stderr=subprocess.DEVNULL) as other:
        try:
            first, second = job.wait().results
            assert other.wait(120) == 0
        finally:
            job.stop()
            other.terminate()

    assert command in capsys.readouterr().out
    assert (first[:2], second[:2]) == (("0", "0"), ("1", "0"))
    assert torch.equal(first[2], second[2])
    assert job.logs[1].endswith("hello from 1\n")
    assert nbtrain.load(tmp_path).steps.groupby("rank").size().tolist() == [5, 5]
    assert [path.name for path in tmp_path.iterdir()] == ["0001"]


def test_torchrun_ranks_show_their_stacks_and_can_be_stopped(tmp_path):
    job = spawn(get_stuck_with_workers, 1, args=(tmp_path,), engine="torchrun", wait=False)
    try:
        pids = stuck_processes(tmp_path, ranks=1)
        eventually(lambda: "hold_the_gil()" in job.stacks()[0])
    finally:
        job.stop()

    eventually(lambda: not any(map(is_alive, pids)), 5)
    assert job.status == "interrupted"


def test_torchruns_own_error_is_passed_on():
    with pytest.raises(nbtrain.RankError, match=r"never started: torchrun ended with code 2[\s\S]*--no-such"):
        spawn(print, engine={"name": "torchrun", "no_such": 1})


def test_each_machine_gets_its_own_node_rank_in_a_static_rendezvous(tmp_path):
    options = {"name": "torchrun", "nnodes": 3, "--master-addr": "127.0.0.1", "node_rank": 1}
    engine = choose_engine(options, tmp_path)

    commands = [engine._command(JobFolder(tmp_path), Spec(4, 12, None), node) for node in range(3)]

    assert [[word for word in command if "node-rank" in word] for command in commands] == [
        [f"--node-rank={rank}"] for rank in (1, 0, 2)
    ]
    assert {"--nproc-per-node=4", "--master-addr=127.0.0.1"} <= set(commands[2])


def test_slurm_runs_a_job_through_submitit(tmp_path):
    pytest.importorskip("submitit")
    job = spawn(place_and_weights, engine=TRIAL | {"folder": tmp_path})

    first, second = job.results
    assert (first[1], second[1]) == ("0", "1")
    assert torch.equal(first[2], second[2])
    assert job.run.path == tmp_path / "0001"
    assert not list(tmp_path.glob("nbtrain-job-*"))


def test_slurm_names_a_killed_rank(tmp_path):
    pytest.importorskip("submitit")

    def die():
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    with pytest.raises(nbtrain.RankError, match=r"^rank 1 was killed by SIGKILL"):
        spawn(die, engine=TRIAL, save=tmp_path)


LAUNCHER = """
import os, sys, nbtrain
from tests.jobs.support import train
engine = {"name": "slurm", "cluster": "local"}
nbtrain.spawn(train, 1, device="cpu", engine=engine, save=sys.argv[1], wait=False)
os.kill(os.getpid(), 9)
"""


def test_a_slurm_job_outlives_its_launcher(tmp_path):
    pytest.importorskip("submitit")
    subprocess.run([sys.executable, "-c", LAUNCHER, tmp_path], cwd=Path(__file__).parents[2], check=False)

    eventually(lambda: list(tmp_path.glob("nbtrain-job-*/0.exit")))
    run = nbtrain.attach(tmp_path, wait=True, live=False, report=False)

    assert (run.status, len(run.steps)) == ("finished", 5)


def test_slurm_is_asked_for_a_task_and_a_card_per_rank(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    # Stand-ins for Slurm's commands: the job is accepted, and then waits in the queue.
    for name, text in {"srun": "", "sacct": "", "sbatch": "echo Submitted batch job 7"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
    (tmp_path / "scancel").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/cancelled\n')
    for path in tmp_path.iterdir():
        path.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    engine = {"name": "slurm", "nodes": 2, "slurm_partition": "gpu"}

    job = spawn(print, 4, device=None, engine=engine, save=tmp_path / "runs", wait=False, timeout=600)
    assert job.stacks() == ["  has not started"] * 8
    job.stop()

    script = tmp_path / "runs" / "slurm" / "7_submission.sh"
    asked = {line.removeprefix("#SBATCH --") for line in script.read_text().splitlines()}
    assert {"nodes=2", "ntasks-per-node=4", "gpus-per-node=4", "partition=gpu", "time=12"} <= asked
    assert "7" in (tmp_path / "cancelled").read_text()
    assert job.status == "interrupted"


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ({"name": "torchrun", "nnodes": 2}, "a folder that every machine can see"),
        ({"name": "torchrun", "nnodes": "1:4"}, "fixed number of machines"),
        ({"name": "torchrun", "max_restarts": 3}, "'max_restarts' cannot be used"),
        ({"nnodes": 2}, "is not an engine"),
        ("slurm", "a folder that every machine can see"),
        (TRIAL | {"folder": ".", "partitionn": "x"}, "partitionn"),
        (TRIAL | {"folder": ".", "tasks_per_node": 2}, "nprocs"),
    ],
)
def test_bad_engine_options_are_named(engine, message, tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ArgumentError, match=message):
        spawn(print, engine=engine)
    assert not [*tmp_path.glob("nbtrain-job-*"), *tmp_path.glob("0001")]
