"""What the tests of jobs share. Ranks import this module, so it stays light."""

import os
import time
from pathlib import Path

import psutil

import nbtrain


def spawn(fn, nprocs=2, **options):
    """A quiet job on the CPU, which cannot hang a test."""
    defaults = {"device": "cpu", "live": False, "report": False, "timeout": 240}
    return nbtrain.spawn(fn, nprocs, **(defaults | options))


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def hold_the_gil():
    """Never returns, and lets no signal handler or other thread of this process run."""
    import ctypes

    while True:
        lock = ctypes.pythonapi.PyThread_allocate_lock
        lock.restype = ctypes.c_void_p
        held = ctypes.c_void_p(lock())
        ctypes.pythonapi.PyThread_acquire_lock(held, 1)
        ctypes.pythonapi.PyThread_acquire_lock(held, 1)


def get_stuck_with_workers(folder):
    """Leaves a file named after each process: the rank, a DataLoader's worker, and one in its own session."""
    import subprocess
    import sys

    import torch

    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
    next(batches)
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"], start_new_session=True)
    for pid in (os.getpid(), *(child.pid for child in psutil.Process().children())):
        (Path(folder) / f"{pid}.pid").touch()
    hold_the_gil()


def stuck_processes(folder, ranks=2):
    eventually(lambda: len(list(Path(folder).glob("*.pid"))) == 3 * ranks)
    return [int(path.stem) for path in Path(folder).glob("*.pid")]


def train(steps=5):
    import torch

    model = nbtrain.distributed.wrap_ddp(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    return model
