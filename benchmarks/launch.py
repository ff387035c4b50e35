"""How long two ranks take from the call through one DDP step and back, and a cell on kept ones."""

from __future__ import annotations

import contextlib
import inspect
import io
import os
import socket
import subprocess
import sys
import tempfile

from benchmarks.harness import Result, interleaved, seconds_per_call


def one_step() -> None:
    import torch

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(8, 16)).sum().backward()
    optimizer.step()


def with_nbtrain() -> None:
    import nbtrain

    nbtrain.spawn(one_step, 2, device="cpu", live=False, report=False)


def with_fresh_processes() -> None:
    with tempfile.TemporaryDirectory() as folder:
        script = (
            f"{inspect.getsource(one_step)}\nimport os, sys, torch.distributed as dist\n"
            f"dist.init_process_group('gloo', 'file://{folder}/store', rank=int(sys.argv[1]), world_size=2)\n"
            # Gloo's threads can abort a Python that shuts down, so the script skips that.
            "one_step()\ndist.destroy_process_group()\nos._exit(0)"
        )
        ranks = [subprocess.Popen([sys.executable, "-c", script, str(rank)]) for rank in range(2)]
        assert [rank.wait() for rank in ranks] == [0, 0]


def _under_accelerate() -> None:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    one_step()
    dist.destroy_process_group()


def with_accelerate() -> None:
    # Warm: it forks this process, which has imported all that a step needs and has run nothing.
    import torch._dynamo  # noqa: F401
    from accelerate import notebook_launcher

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with contextlib.redirect_stdout(io.StringIO()):
        notebook_launcher(_under_accelerate, num_processes=2, use_port=str(port))


def empty_cell_against_a_launch() -> Result:
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "nbtrain")

    def cell() -> None:
        shell.run_cell("%%ranks 2 --keep --device cpu --no-live --no-report\npass").raise_error()

    try:
        kept, launch = interleaved(
            lambda: seconds_per_call(cell), lambda: seconds_per_call(with_nbtrain), rounds=15
        )
    finally:
        shell.run_line_magic("ranks", "stop")
    name = "An empty cell on kept ranks, against a warm launch"
    return Result(name, kept / launch, 0.5, detail=f"{kept:.3f} s, {launch:.3f} s")


def measure() -> list[Result]:
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    ours, fresh = interleaved(
        lambda: seconds_per_call(with_nbtrain), lambda: seconds_per_call(with_fresh_processes), rounds=5
    )
    again, theirs = interleaved(
        lambda: seconds_per_call(with_nbtrain), lambda: seconds_per_call(with_accelerate), rounds=15
    )
    return [
        Result(
            "Warm launch, against fresh processes", ours / fresh, 0.05, detail=f"{ours:.3f} s, {fresh:.2f} s"
        ),
        Result(
            "Warm launch, against accelerate", again / theirs, 1.0, detail=f"{again:.3f} s, {theirs:.3f} s"
        ),
        empty_cell_against_a_launch(),
    ]
