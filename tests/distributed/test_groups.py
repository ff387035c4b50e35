import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import nbtrain
from nbtrain import NbtrainWarning, distributed, train

# torchrun's store would listen on every interface, but it shares one that is already open on its port.
TORCHRUN = """
import socket
from torch.distributed import TCPStore, run

listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
options = {"multi_tenant": True, "master_listen_fd": listener.detach(), "use_libuv": False}
store = TCPStore("127.0.0.1", port, is_master=True, **options)
run.main(["--master-addr=127.0.0.1", f"--master-port={port}", "--nproc-per-node=2", "work.py"])
"""
WORK = """
import json, os, pathlib, psutil, torch
from nbtrain import distributed

before = distributed.is_initialized(), distributed.rank(), distributed.local_rank(), distributed.world_size()
distributed.init(timeout=120)
model = distributed.wrap_ddp(torch.nn.Linear(1, 1))
model(torch.tensor([float(distributed.rank())])).backward()
sockets = getattr(psutil.Process, "net_connections", None) or psutil.Process.connections
processes = psutil.Process(), psutil.Process().parent()
addresses = {one.laddr.ip for each in processes for one in sockets(each) if one.status == "LISTEN"}
result = [*before, model.module.weight.grad.item(), distributed.all_reduce_mean(before[1]), *addresses]
pathlib.Path(f"{distributed.rank()}.json").write_text(json.dumps(result))
distributed.barrier()
torch.distributed.destroy_process_group()
# On a busy machine, a thread of gloo's may ask for the GIL while Python exits, which aborts the process.
os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_init_starts_the_group_under_torchrun(launch, tmp_path):
    # In torch 2.6, only the store without libuv takes an open socket.
    launch(USE_LIBUV=0, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    (tmp_path / "work.py").write_text(WORK)
    environment = {**os.environ, "PYTHONPATH": str(Path(nbtrain.__file__).parents[1])}
    with subprocess.Popen([sys.executable, "-c", TORCHRUN], cwd=tmp_path, env=environment) as job:
        try:
            assert job.wait(240) == 0
        finally:
            job.terminate()
    for rank in range(2):
        result = json.loads((tmp_path / f"{rank}.json").read_text())
        assert result == [False, rank, rank, 2, 0.5, 0.5, "127.0.0.1"]


@pytest.mark.parametrize(
    "call",
    [
        lambda _: distributed.wrap_ddp(torch.nn.Linear(1, 1)),
        lambda _: distributed.barrier(),
        lambda _: distributed.broadcast(1),
        lambda _: distributed.all_reduce_mean(1),
        lambda _: distributed.gather(torch.ones(1)),
        lambda _: train.Metrics().compute(),
        lambda folder: distributed.save_on_main(1, folder / "x.pt"),
        lambda folder: train.save_checkpoint(folder, 1),
    ],
)
def test_a_launched_rank_with_no_group_is_warned_unless_it_works_alone(launch, tmp_path, call):
    launch(SLURM_PROCID=1, SLURM_NTASKS=4)
    with pytest.warns(NbtrainWarning, match="rank 1 of 4, but there is no process group"):
        call(tmp_path)
    launch(RANK=0, WORLD_SIZE=1)
    saved = call(tmp_path)
    assert not isinstance(saved, Path) or saved.exists()


@pytest.mark.parametrize(("rank", "current", "bound"), [(1, 0, None), (0, 1, None), (0, 0, "cuda:1")])
def test_under_another_starters_nccl_group_init_returns_the_card_that_collectives_use(
    launch, card, monkeypatch, rank, current, bound
):
    launch(LOCAL_RANK=rank)
    torch.cuda.set_device(current)
    world = SimpleNamespace(bound_device_id=bound and torch.device(bound))
    used = []
    for name, value in {
        "is_initialized": lambda: True,
        "get_rank": lambda group: rank,
        "get_world_size": lambda group: 2,
        "get_backend_config": lambda group=None: "cuda:nccl",
        "group": SimpleNamespace(WORLD=world),
        "barrier": lambda group, device_ids: used.extend(device_ids),
    }.items():
        monkeypatch.setattr(dist, name, value)
    assert distributed.init() == torch.device("cuda:1")
    distributed.barrier()
    assert used == [torch.cuda.current_device()] == [1]
