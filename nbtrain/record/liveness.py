"""Whether the process that writes a rank is still there."""

from __future__ import annotations

import functools
import hashlib
import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

# A writer on another machine counts as dead after this long with no heartbeat.
STALE_S = 30.0
# One that is known to be alive may just be unable to get the GIL, or be stopped in a debugger.
STARVED_S = 600.0
# A file that is this much newer than its heartbeat was copied; a smaller gap may be two clocks disagreeing.
_SKEW_S = 900.0


@functools.cache
def _machine() -> str:
    """Equal for two processes only if a process id means the same to both: containers share host names."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:16]


def _start_time(pid: int) -> int | None:
    """When the process began, which tells it from a later one with its id. None if it has ended."""
    # psutil's start time moves when the clock is set; the kernel's own, in ticks since boot, does not.
    with suppress(OSError, ValueError, IndexError), open(f"/proc/{pid}/stat", "rb", buffering=0) as file:  # noqa: PTH123
        fields = file.read(4096).rpartition(b")")[2].split()
        return None if fields[0] in (b"Z", b"X") else int(fields[19])
    import psutil

    try:
        return None if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE else 0
    except psutil.Error:
        # Another user's process may be hidden from us.
        return 0 if psutil.pid_exists(pid) else None


def identity() -> dict[str, Any]:
    """What a reader needs to check that this process is alive."""
    return {"machine": _machine(), "pid": os.getpid(), "birth": _start_time(os.getpid())}


def is_gone(writer: Mapping[str, Any], silent_s: float) -> bool:
    pid = writer.get("pid")
    if writer.get("machine") != _machine() or type(pid) is not int or not 0 < pid < 2**31:
        return silent_s > STALE_S
    birth = _start_time(pid)
    if birth is None or (birth and writer.get("birth") not in (0, birth)):
        return True
    return silent_s > STARVED_S


def heartbeat_age(heartbeat: float, modified: float) -> float:
    """Seconds since a heartbeat. The file's time is a second opinion, in case the writer's clock is off."""
    now = time.time()
    by_writer, by_file = now - heartbeat, now - modified
    if by_writer < 0:
        return max(by_file, 0.0)
    return max(min(by_writer, by_file), 0.0) if modified - heartbeat < _SKEW_S else by_writer
