import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from nbtrain import NbtrainError, distributed

TORCHRUN = {"RANK": 5, "LOCAL_RANK": 1, "WORLD_SIZE": 8}
SLURM = {"SLURM_PROCID": 3, "SLURM_LOCALID": 2, "SLURM_NTASKS": 4}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": 6, "OMPI_COMM_WORLD_LOCAL_RANK": 0, "OMPI_COMM_WORLD_SIZE": 7}
JSM = {"JSM_NAMESPACE_RANK": 9, "JSM_NAMESPACE_LOCAL_RANK": 3, "JSM_NAMESPACE_SIZE": 12}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 0, 1)),
        (TORCHRUN, (5, 1, 8)),
        (SLURM, (3, 2, 4)),
        (OPEN_MPI, (6, 0, 7)),
        (JSM, (9, 3, 12)),
        (SLURM | TORCHRUN, (5, 1, 8)),
        (SLURM | {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2}, (0, 0, 2)),
        (SLURM | OPEN_MPI, (3, 2, 4)),
        (SLURM | {"RANK": "", "LOCAL_RANK": " ", "WORLD_SIZE": ""}, (3, 2, 4)),
        (SLURM | {"RANK": 3, "WORLD_SIZE": 4}, (3, 2, 4)),
        ({"RANK": -1, "LOCAL_RANK": -1}, (0, 0, 1)),
        (SLURM | {"SLURM_JOB_ID": 77, "SLURM_STEP_ID": 0}, (3, 2, 4)),
        ({"SLURM_JOB_ID": 77, "SLURM_PROCID": 0, "SLURM_NTASKS": 4}, (0, 0, 1)),
    ],
)
def test_before_a_group_the_launcher_in_charge_is_read(launch, variables, expected):
    launch(**variables)
    assert (distributed.rank(), distributed.local_rank(), distributed.world_size()) == expected
    assert distributed.is_main() == (expected[0] == 0)
    assert not distributed.is_initialized()


def test_a_variable_that_is_no_number_is_named(launch):
    launch(RANK="first")
    with pytest.raises(NbtrainError, match="RANK is 'first'"):
        distributed.rank()


def test_asking_for_the_rank_does_not_import_torch():
    code = "import sys, nbtrain.distributed as d, nbtrain.train; d.rank(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_every_public_name_exists():
    assert all(callable(getattr(distributed, name)) for name in dir(distributed))
    with pytest.raises(AttributeError, match="nope"):
        distributed.nope  # noqa: B018


def test_on_a_second_node_the_card_follows_the_local_rank_and_cuda_does_not_start(launch, card):
    launch(RANK=6, LOCAL_RANK=1, WORLD_SIZE=8)
    assert distributed.device() == torch.device("cuda:1")
    assert distributed.device(0) == torch.device("cuda:0")
    distributed.synchronize()
    assert not card.started
    with pytest.raises(NbtrainError, match="index=2, but this process sees 2 GPUs"):
        distributed.device(2)


@pytest.mark.parametrize(
    ("cards", "mps", "expected"), [(1, False, "cuda:0"), (0, True, "mps"), (0, False, "cpu")]
)
def test_one_visible_card_then_mps_then_the_cpu(launch, monkeypatch, cards, mps, expected):
    launch(RANK=3, LOCAL_RANK=3, WORLD_SIZE=4)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert distributed.device() == torch.device(expected)


def test_synchronize_waits_for_a_card(card):
    torch.ones(1, device="cuda:1")
    before = card.syncs
    distributed.synchronize("cuda:1")
    distributed.synchronize("cpu")
    distributed.synchronize("meta")
    assert card.syncs == before + 1


def test_the_mps_call_gets_no_argument(monkeypatch):
    calls = []
    monkeypatch.setattr("nbtrain.devices.selection.mps_available", lambda: True)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: calls.append("waited"))
    distributed.synchronize(torch.device("mps"))
    assert calls == ["waited"]


def test_with_no_launcher_init_makes_no_group(launch):
    assert distributed.init() == distributed.init() == distributed.device()
    assert not distributed.is_initialized()
    model = torch.nn.Linear(1, 1)
    assert distributed.wrap_ddp(model, distributed.new_group([0])) is model
    with pytest.raises(NbtrainError, match="from 0 to 0"):
        distributed.new_group([0, 1])


def test_init_names_the_missing_address(launch):
    launch(**SLURM)
    with pytest.raises(NbtrainError, match="rank 3 of 4, but MASTER_ADDR and MASTER_PORT"):
        distributed.init()


def test_init_sets_the_card_before_nccl_starts(launch, card, monkeypatch):
    launch(**TORCHRUN, MASTER_ADDR="127.0.0.1", MASTER_PORT=1)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    seen = {}

    def start(backend, method, **options):
        handling = os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]
        seen.update(options, backend=backend, card=torch.cuda.current_device(), handling=handling)

    monkeypatch.setattr(dist, "init_process_group", start)
    distributed.init(timeout=30)
    assert seen == {
        "backend": "nccl",
        "card": 1,
        "handling": "1",
        "rank": 5,
        "world_size": 8,
        "timeout": timedelta(seconds=30),
    }
