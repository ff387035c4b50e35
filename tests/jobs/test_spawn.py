import importlib.util
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
from datetime import timedelta
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import nbtrain
from nbtrain.devices.machine import usable_cores
from nbtrain.errors import ArgumentError, ArgumentTypeError
from nbtrain.jobs.supervisor import client
from tests.jobs.support import eventually, is_alive, spawn, train


def total(scale, *, offset=0):
    value = torch.tensor([float(dist.get_rank() + 1)])
    dist.all_reduce(value)
    return dist.get_rank(), dist.get_backend(), scale * value.item() + offset


def test_ranks_form_a_real_group_and_results_come_by_rank():
    job = spawn(total, 3, args=(10,), kwargs={"offset": 1})

    assert job.results == [(rank, "gloo", 61.0) for rank in range(3)]
    assert job.status == "finished"
    assert repr(job) == "<Job of 3 ranks: finished>"


def test_a_job_has_one_run_which_outlives_its_temporary_folder():
    job = spawn(train, profile={"name": "pair", "first_step": 10})

    run = job.run
    assert run is nbtrain.last_run()
    assert (run.status, run.path, run.meta["name"], run.meta["world_size"]) == ("finished", None, "pair", 2)
    assert list(zip(run.steps["rank"], run.steps.step, strict=True)) == [
        (rank, step) for rank in range(2) for step in range(10, 15)
    ]
    assert run.steps.loss.notna().all()


def test_saved_jobs_get_a_numbered_folder_each_without_pickles(tmp_path):
    first, second = (spawn(train, save=tmp_path).run for _ in range(2))

    assert [first.path.name, second.path.name] == ["0001", "0002"]
    assert nbtrain.load(tmp_path).steps.equals(second.steps)
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".json", ".arrows"}


def test_the_report_and_the_first_ranks_output_are_shown(capsys):
    def speak():
        print("out of", dist.get_rank(), "é")
        os.write(2, b"native\n")
        train()

    job = spawn(speak, report=True)

    assert job.logs == ["out of 0 é\nnative\n", "out of 1 é\nnative\n"]
    shown = "".join(capsys.readouterr())
    assert shown.count("out of 0") == 1
    assert "out of 1" not in shown
    assert re.search(r"^Wall time .* 5 steps", shown, re.MULTILINE)
    assert re.search(r"^Samples a second .* 2 ranks together", shown, re.MULTILINE)


def test_a_fault_in_the_view_does_not_end_the_job(monkeypatch):
    monkeypatch.setattr("nbtrain.views.live.terminal.TerminalView.refresh", lambda self: 1 / 0)

    with pytest.warns(nbtrain.NbtrainWarning, match="The live view was turned off") as caught:
        job = spawn(total, args=(1,))

    assert (job.status, len(caught)) == ("finished", 1)
    assert "ZeroDivisionError" in job.run.meta["notes"][0]


def draw():
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_rank_seeds_derive_from_the_launchers_and_differ():
    torch.manual_seed(0)
    before = torch.get_rng_state(), random.getstate()
    first, again = spawn(draw).results, spawn(draw).results
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    torch.manual_seed(1)
    other = spawn(draw).results

    assert first == again
    assert len({value for values in first + other for value in values}) == 12


def test_each_job_gets_the_current_environment_folder_and_path(tmp_path, monkeypatch):
    spawn(os.getpid)
    server = client.server_for(client.start_mode())
    (tmp_path / "made_later.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MY_SETTING", "new")

    def look():
        import made_later

        return made_later.ANSWER, Path.cwd(), os.environ["MY_SETTING"], "OPENBLAS_NUM_THREADS" in os.environ

    assert spawn(look).results[1] == (42, tmp_path, "new", "OPENBLAS_NUM_THREADS" in os.environ)
    assert client.server_for(client.start_mode()) is server


def test_torchs_switches_carry_over():
    torch.set_default_dtype(torch.float64)
    torch.use_deterministic_algorithms(True)
    try:
        job = spawn(lambda: (torch.ones(1).dtype, torch.are_deterministic_algorithms_enabled()), 1)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)
    assert job.results == [(torch.float64, True)]


def test_ranks_see_what_torchrun_would_set(monkeypatch):
    monkeypatch.setenv("RANK", "7")
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")

    def look():
        return [os.environ[name] for name in names], dist.is_torchelastic_launched(), dist.is_initialized()

    assert spawn(look, init_group=False).results[1] == (["1", "1", "2", "2", "127.0.0.1"], True, False)


@pytest.mark.parametrize("init_group", [True, False])
def test_code_written_for_torchrun_may_start_its_own_group(init_group):
    from torch.distributed import init_process_group

    def script():
        os.environ["MASTER_PORT"] = "12355"
        sums = []
        for start in (init_process_group, dist.init_process_group):
            start("gloo", timeout=timedelta(seconds=200))
            # Kept alive: torch 2.6 can deadlock if gloo frees a tensor while its group is destroyed.
            sums.append(torch.tensor(dist.get_rank() + 1.0))
            dist.all_reduce(sums[-1])
            with pytest.raises(ValueError, match="twice"):
                start("gloo")
            dist.destroy_process_group()
        return sums

    assert spawn(script, init_group=init_group).results == [[3.0, 3.0]] * 2


@pytest.mark.frameworks
@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs Lightning")
def test_lightning_joins_the_jobs_group():
    def fit():
        import lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)

            def training_step(self, batch):
                return self.layer(batch).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        model = Model()
        trainer = lightning.Trainer(max_epochs=1, devices=2, strategy="ddp", barebones=True)
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(16, 4), 4))
        return model.layer.weight

    job = spawn(fit)

    assert torch.equal(*job.results)
    assert job.run.steps.groupby("rank").size().tolist() == [2, 2]


def test_a_local_job_listens_on_loopback_only_and_its_folder_is_private(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    monkeypatch.setenv("MY_TOKEN", os.urandom(8).hex())

    def look():
        dist.init_process_group("gloo")
        dist.barrier()
        folder = Path(tempfile.gettempdir()) / os.environ["TORCHELASTIC_RUN_ID"]
        secret = os.environ["MY_TOKEN"].encode()
        leaked = [path.name for path in (folder / "spec", folder / "task.pt") if secret in path.read_bytes()]
        sockets = [
            one for process in (psutil.Process(), psutil.Process().parent()) for one in listening(process)
        ]
        dist.barrier()
        return sockets, folder.stat().st_mode & 0o777, leaked

    def listening(process):
        connections = getattr(process, "net_connections", None) or process.connections
        return [one.laddr.ip for one in connections() if one.status == "LISTEN"]

    for sockets, mode, leaked in spawn(look).results:
        assert set(sockets) == {"127.0.0.1"}
        assert (mode, leaked) == (0o700, [])


def test_a_background_job_can_be_watched_and_waited_for(tmp_path):
    def wait_for_the_go():
        train(30)
        print("waiting")
        eventually((tmp_path / "go").exists)
        return "done"

    job = spawn(wait_for_the_go, wait=False)
    eventually(lambda: job.logs == ["waiting\n"] * 2 and len(job.run.steps) >= 20)
    assert (job.status, job.run.status) == ("running", "running")
    with pytest.raises(nbtrain.NbtrainError, match=r"job.wait\(\).results"):
        job.results  # noqa: B018
    with pytest.raises(TimeoutError, match="still running"):
        job.wait(0.05)
    (tmp_path / "go").touch()

    assert job.wait().results == ["done", "done"]
    assert len(job.run.steps) == 60


def test_jobs_can_start_from_threads_that_end_before_them(tmp_path):
    jobs = []

    def late():
        eventually((tmp_path / "go").exists)
        return total(1)[2]

    threads = [threading.Thread(target=lambda: jobs.append(spawn(late, wait=False))) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    (tmp_path / "go").touch()

    assert [job.wait().results for job in jobs] == [[3.0, 3.0]] * 2


def test_a_rank_ends_as_a_script_would(tmp_path):
    def untidy():
        import atexit

        atexit.register((tmp_path / "atexit").touch)
        threading.Timer(0.1, (tmp_path / "thread").touch).start()
        sys.kept = (tmp_path / "unclosed").open("w")
        sys.kept.write("text")

    spawn(untidy, 1)

    assert sorted(path.name for path in tmp_path.iterdir()) == ["atexit", "thread", "unclosed"]
    assert (tmp_path / "unclosed").read_text() == "text"


def test_a_hundred_jobs_leak_no_process_descriptor_or_folder(tmp_path, monkeypatch):
    def fail_now_and_then(index):
        if index % 25 == 1 and dist.get_rank():
            raise ValueError(index)

    spawn(os.getpid)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    own, server = psutil.Process(), psutil.Process(client.server_for(client.start_mode()).process.pid)

    def held():
        return own.num_fds(), server.num_fds(), len(own.children(recursive=True)), threading.active_count()

    before, failures = held(), 0
    for index in range(100):
        try:
            spawn(fail_now_and_then, args=(index,))
        except nbtrain.RankError:
            failures += 1

    assert failures == 4
    assert all(now <= then for now, then in zip(held(), before, strict=True))
    assert server.children() == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="ranks are forked on Linux only")
def test_a_warm_rank_imports_next_to_nothing():
    def first_step():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        before = set(sys.modules)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(2, 2)).sum().backward()
        optimizer.step()
        return set(sys.modules) - before, psutil.Process().cmdline()

    imported, command = spawn(first_step).results[0]

    assert len(imported) < 10
    assert "nbtrain.jobs.supervisor.server" in " ".join(command)


def test_a_variable_read_at_import_replaces_the_server_and_spares_its_jobs(tmp_path, monkeypatch):
    old = spawn(lambda: eventually((tmp_path / "go").exists) and os.getppid(), 1, wait=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", "ERROR")

    server, threads = spawn(lambda: (os.getppid(), torch.get_num_threads())).results[0]
    (tmp_path / "go").touch()

    assert threads == max(1, usable_cores() // 2)
    assert old.wait().results[0] != server
    eventually(lambda: not is_alive(old.results[0]))


def test_fresh_processes_do_the_same(monkeypatch):
    monkeypatch.setenv("NBTRAIN_START", "fresh")

    results = spawn(lambda: (total(1)[2], " ".join(psutil.Process().cmdline()))).results

    assert [value for value, _ in results] == [3.0, 3.0]
    assert "nbtrain.jobs.worker.rank" in results[0][1]


SCRIPT = """
import sys, torch, nbtrain

class Net(torch.nn.Linear):
    pass

def train():
    return Net(1, 1)

assert type(nbtrain.spawn(train, 1, device="cpu", report=False).results[0]) is Net
print(*nbtrain.last_run().meta["notes"])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ranks are forked on Linux only")
def test_a_script_needs_no_main_guard_and_a_server_with_threads_is_not_forked(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import threading, time; threading.Thread(target=time.sleep, args=(300,), daemon=True).start()"
    )
    path = os.pathsep.join([str(tmp_path / "site"), str(Path(nbtrain.__file__).parents[1])])
    environment = {**os.environ, "PYTHONPATH": path, "TMPDIR": str(tmp_path)}

    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], env=environment, capture_output=True, text=True
    )

    assert (done.returncode, done.stderr) == (0, "")
    assert "as fresh processes, because a library starts a thread" in done.stdout
    assert not list(tmp_path.glob("nbtrain-job-*"))


async def awaited():
    pass


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (None, {}, "pass the function itself"),
        (awaited, {}, "would not run it"),
        (lambda rank: 0, {}, r"missing a required argument: 'rank'.*distributed.rank\(\)"),
        (print, {"args": "text"}, r"args is a str; pass a tuple"),
        (print, {"nprocs": 0}, "nprocs=0"),
        (print, {"nprocs": "2"}, "nprocs='2'"),
        (print, {"nprocs": True}, "nprocs=True"),
        (print, {"device": "gpu"}, "device='gpu'"),
        (print, {"backend": "nccl"}, "needs a GPU per rank"),
        (print, {"backend": "glue"}, "backend='glue'"),
        (print, {"timeout": 0}, "timeout=0"),
        (print, {"timeout": float("nan")}, "timeout=nan"),
        (print, {"live": "loud"}, "live='loud'"),
        (print, {"profile": True}, "pass a dict"),
        (print, {"profile": {"synk": True}}, "'synk', which is not an option"),
        (print, {"profile": {"save": "x"}}, r"spawn\(save=...\)"),
        (print, {"profile": {"memory": "all"}}, "memory='all'"),
        (print, {"engine": "kubernetes"}, "engine='kubernetes'"),
    ],
)
def test_bad_arguments_are_named_before_anything_starts(fn, options, message):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
        spawn(fn, **options)


def test_a_save_folder_that_cannot_be_used_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "file").touch()

    with pytest.raises(nbtrain.NbtrainError, match="is a file"):
        spawn(print, save=tmp_path / "file")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
