"""A small process that outlives a killed supervisor, and then ends its ranks and all their descendants."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import suppress

import psutil


def main() -> None:
    """Read lines of "+pid" and "-pid" until the supervisor, which holds the pipe's other end, is gone."""
    running: set[int] = set()
    for line in sys.stdin:
        (running.add if line[0] == "+" else running.discard)(int(line[1:]))
    for pid in running:
        # On Linux the rank is suspended and not dead, so children that left its group can still be found.
        descendants = []
        with suppress(psutil.Error):
            descendants = psutil.Process(pid).children(recursive=True)
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
