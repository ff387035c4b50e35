"""The environment is plain JSON, holds no secret, and knows the process's limits."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from nbtrain.devices import machine
from nbtrain.devices.environment import environment, redact, usable_cores

SECRET = "hunter2"


@dataclasses.dataclass
class Settings:
    lr: float
    wandb_api_key: str


@pytest.mark.parametrize(
    "value",
    [
        {"HF_TOKEN": SECRET},
        {"db": {"dbPassword": SECRET}},
        {"credentials": {"user": SECRET}},
        {"AWS_SECRET_ACCESS_KEY": SECRET},
        {"headers": [("X-Api-Key", SECRET)]},
        ["train.py", "--token", SECRET],
        ["train.py", f"--hub-token=two {SECRET}"],
        ["train.py", f"logger.wandb.key={SECRET}"],
        f"python train.py --password '{SECRET} {SECRET}' --lr 1",
        f"postgres://me:{SECRET}@db.example/x",
        f"postgres://me:a/b@{SECRET}@db.example/x",
        f"https://{SECRET}@git.example/x",
        f"https://store.example/x?v=1&X-Amz-Signature={SECRET}&y=2",
        f"url=https://store.example/x?access_token={SECRET}",
        f"Authorization: Bearer {SECRET}",
        f"Authorization: Token {SECRET}",
        f'{{"password": "{SECRET}"}}',
        {"note": f"hf_{SECRET * 5}"},
        Settings(0.1, SECRET),
        [repr(Settings(0.1, SECRET))],
        argparse.Namespace(auth=SECRET),
    ],
    ids=str,
)
def test_no_secret_survives(value):
    assert SECRET not in json.dumps(redact(value))


def test_ordinary_settings_survive():
    config = {
        "tokenizer": "gpt2",
        "max_tokens": 512,
        "eos_token": "</s>",
        "use_auth_token": False,
        "label_key": "y",
        "data": "https://data.example:8080/a@b?rev=3",
        "argv": ["--lr", "0.1", "--no-auth", "input.txt"],
        "columns": ["key", "value"],
    }
    assert redact(config) == config


def test_anything_becomes_strict_json():
    loop = [1]
    loop.append(loop)
    odd = {
        1: Path("a"),
        "nan": float("nan"),
        "n": np.int8(3),
        "t": torch.ones(2),
        "loop": loop,
        "f": torch.optim.SGD,
    }
    assert json.loads(json.dumps(redact(odd), allow_nan=False)) == {
        "1": "a",
        "nan": "nan",
        "n": 3,
        "t": [1, 1],
        "loop": [1, "..."],
        "f": "SGD",
    }


def test_the_environment_holds_no_secret_and_does_not_start_cuda(card, monkeypatch):
    for name in ("HF_TOKEN", "TORCH_HUB_TOKEN", "MY_OWN_NAME"):
        monkeypatch.setenv(name, SECRET)
    monkeypatch.setenv("TORCH_INDEX", f"https://me:{SECRET}@index.example")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setattr(sys, "argv", ["train.py", "--api-key", SECRET])
    described = environment()
    assert SECRET not in json.dumps(described)
    assert (described["variables"]["NCCL_DEBUG"], card.started) == ("INFO", False)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/job/task",
            {"job/cpu.max": "300000 100000", "job/task/cpu.max": "max 100000", "memory.max": "5000"},
        ),
        (
            "4:cpu,cpuacct:/job\n3:memory:/job",
            {
                "cpu,cpuacct/job/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
                "memory/job/memory.limit_in_bytes": "5000",
            },
        ),
    ],
)
def test_cgroups_and_affinity_limit_the_machine(monkeypatch, tmp_path, own, files):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_core_quota", machine._core_quota.__wrapped__)
    for allowed, expected in ((64, 3), (2, 2)):
        monkeypatch.setattr(machine.os, "sched_getaffinity", lambda pid, n=allowed: range(n), raising=False)
        assert usable_cores() == expected
    assert machine.usable_memory.__wrapped__() == 5000
