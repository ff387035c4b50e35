"""Whether `tune` finds planted faults and their true gain, how often it errs, and how long it takes.

A claim is held against the script as written and the script with `code` pasted in, which take turns in
plain processes and time their own epochs after the first.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.harness import Result, interleaved
from nbtrain import Tuning
from nbtrain.session.scripts import Script
from nbtrain.tuning.launcher import ScriptTask
from nbtrain.tuning.tuner import tune_task
from tests.tuning.support import pasted

TRIES = 20

SCRIPT = """\
import sys, time
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads({threads})

class Waiting(TensorDataset):
    def __getitem__(self, index):
        time.sleep(0.002)
        return super().__getitem__(index)

class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4096))

    def forward(self, x):
        x = x.repeat(1, 64) * self.scale
        for _ in range(12):
            x = torch.relu(x * 1.01 + 0.1) - 0.05
        return x.mean(1, keepdim=True)

def mlp(width, layers):
    hidden = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)]
    return nn.Sequential(nn.Linear(64, width), *hidden, nn.Linear(width, 1))

def connect(worker):
    time.sleep(0.3)

x = torch.randn({batches} * 32, 64)
y = x[:, :1].square()
loader = DataLoader({dataset}(x, y), batch_size=32{loading})
model = {model}
optimizer = torch.optim.{optimizer}
ends = []
for epoch in range(int(sys.argv[1])):
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
    ends.append(time.perf_counter())
print(ends[-1] - ends[0])
"""
PLAIN = {
    "threads": 1,
    "batches": 100,
    "dataset": "TensorDataset",
    "loading": "",
    "model": "mlp(256, 2)",
    "optimizer": "AdamW(model.parameters(), fused=True)",
}
# For each fault: the setting that fixes it, how it is planted, and the epochs of a run that checks the claim.
FAULTS = {
    "a waiting loader": ("num_workers", {"dataset": "Waiting"}, 2),
    "workers restarted each epoch": (
        "persistent_workers",
        {"dataset": "Waiting", "batches": 32, "loading": ", num_workers=8, worker_init_fn=connect"},
        10,
    ),
    "too many threads": ("threads", {"threads": 16 * (os.cpu_count() or 1)}, 4),
    "an unfused optimizer": (
        "fused_optimizer",
        {"model": "mlp(16, 50)", "optimizer": "AdamW(model.parameters())"},
        4,
    ),
    "an elementwise chain": ("compile", {"model": "Chain()"}, 6),
}


def tuned(script: Path, **options: object) -> Tuning:
    return tune_task(ScriptTask(Script(str(script), ["1000"])), device="cpu", live=False, **options)


def seconds_of(script: Path, epochs: int) -> float:
    return float(subprocess.check_output([sys.executable, script, str(epochs)]))


def planted(folder: Path, fault: str) -> list[Result]:
    fix, changes, epochs = FAULTS[fault]
    before, after = folder / "before.py", folder / "after.py"
    before.write_text(SCRIPT.format(**PLAIN | changes))
    tuning = tuned(before)
    found = Result(f"`tune` finds {fault}", fix in tuning.best, 1, "", str(tuning.best), at_least=True)
    after.write_text(pasted(tuning.code, before.read_text(), before.name))
    slow_s, fast_s = interleaved(
        lambda: seconds_of(before, epochs), lambda: seconds_of(after, epochs), rounds=3
    )
    miss = 100 * abs(slow_s / fast_s / tuning.speedup - 1)
    detail = f"claimed {tuning.speedup:.2f}×, pasted {slow_s / fast_s:.2f}×"
    return [found, Result(f"`tune`: the pasted code against the claim, {fault}", miss, 15, "%", detail)]


def simple_cell(script: Path) -> Result:
    script.write_text(SCRIPT.format(**PLAIN | {"optimizer": "AdamW(model.parameters())"}))
    # With an empty cache, as at a user's first try.
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache):
        began = time.perf_counter()
        trials = tuned(script).table.trials.sum()
        return Result("`tune`: a simple loop", time.perf_counter() - began, 60, " s", f"{trials} trials")


def already_tuned(script: Path) -> Result:
    """The loop is first given whatever this machine really gains from."""
    script.write_text(SCRIPT.format(**PLAIN))
    first = tuned(script)
    script.write_text(pasted(first.code, script.read_text(), script.name))
    changes = [best for _ in range(TRIES) if (best := tuned(script, time_limit=60).best)]
    detail = f"tuned with {first.best}; then recommended {changes}"
    return Result(
        f"`tune`: changes recommended in {TRIES} tries on a tuned loop", len(changes), 1, "", detail
    )


def measure() -> list[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        results = [simple_cell(folder / "simple.py")]
        results += [result for fault in FAULTS for result in planted(folder, fault)]
        return [*results, already_tuned(folder / "tuned.py")]
