"""What torchrun or Slurm starts for each rank: a supervisor of that one rank, on the rank's machine."""

from __future__ import annotations

import os
import socket
import sys
import time
from pathlib import Path

from nbtrain.jobs import variables
from nbtrain.jobs.folder import JobFolder, Spec
from nbtrain.jobs.supervisor.monitor import TICK_S, Supervisor, listen
from nbtrain.jobs.supervisor.processes import execute, python_command


def under_torchrun(path: str) -> int:
    folder = JobFolder(Path(path))
    if not folder.has("spec"):
        sys.exit(f"there is no job in {path}: it has ended, or this machine does not share that folder")
    spec = folder.spec()
    local = variables.loopback_only() if spec.world_size == spec.nprocs else {}
    return _supervise(folder, spec, {**os.environ, **local}, None)


def under_submitit(path: str) -> int:
    import submitit

    folder = JobFolder(Path(path))
    if not folder.has("spec"):
        raise FileNotFoundError(f"there is no job in {path}: it has ended, or this node does not share it")
    spec, task = folder.spec(), submitit.JobEnvironment()
    environment = variables.without_launcher(os.environ)
    one_machine = spec.world_size == spec.nprocs
    if one_machine:
        environment |= variables.loopback_only()
    listener = None
    if task.global_rank == 0:
        listener = listen(variables.LOOPBACK if one_machine else "")
        host = variables.LOOPBACK if one_machine else task.hostnames[0]
        folder.write("address", {"host": host, "port": listener.getsockname()[1]})
        environment[variables.LISTENER_VARIABLE] = str(listener.fileno())
    while (address := folder.read("address")) is None:
        if folder.stop_reasons():
            return 1
        time.sleep(TICK_S)
    environment |= variables.of_rank(
        task.global_rank, nprocs=spec.nprocs, world_size=spec.world_size, run_id=folder.path.name, **address
    )
    environment |= {"LOCAL_RANK": str(task.local_rank), "GROUP_RANK": str(task.node)}
    return _supervise(folder, spec, environment, listener)


def _supervise(
    folder: JobFolder, spec: Spec, environment: dict[str, str], listener: socket.socket | None
) -> int:
    supervisor = Supervisor()
    job = supervisor.add_job(folder, spec)
    try:
        entry = execute(python_command("worker.rank", str(folder.path)))
        job.start(int(environment["RANK"]), entry, environment)
        if listener is not None:
            listener.close()
        while supervisor.jobs and not supervisor.orphaned:
            supervisor.poll()
            if supervisor.signalled:
                folder.request_stop("failure")
    finally:
        supervisor.kill_all()
    return int(job.failed)


if __name__ == "__main__":
    sys.exit(under_torchrun(sys.argv[1]))
