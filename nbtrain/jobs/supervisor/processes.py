"""One supervised process: starting it in a session of its own, draining its output, and ending it."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from nbtrain.jobs.folder import JobFolder
from nbtrain.jobs.output.logs import LogWriter
from nbtrain.jobs.variables import STACKS_VARIABLE

# For a rank that has not written its stacks so soon after it was asked; `worker/stack_dumps.py` says why.
# Nothing else uses this signal, and a process that is not ready for it ignores it.
STACKS_SIGNAL = signal.SIGURG
_ANSWER_S = 0.1

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: 0

# The supervisor's own descriptors, which a forked rank must not keep open.
private_fds: set[int] = set()

Entry = Callable[[], object]


def adopt_orphans() -> None:
    """Become the parent of a dead rank's workers: in a container, nobody else may reap them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _daemonize() -> None:
    """Leave the supervisor's process tree and session, so that whatever kills those spares this process."""
    if os.fork():
        os._exit(0)
    os.setsid()


class Watchdog:
    """The supervisor's end of the process in `watchdog.py`."""

    def __init__(self) -> None:
        read_end, self._pipe = os.pipe()
        private_fds.add(self._pipe)
        command = python_command("supervisor.watchdog")
        quiet = subprocess.DEVNULL
        subprocess.call(command, stdin=read_end, stdout=quiet, stderr=quiet, preexec_fn=_daemonize)
        os.close(read_end)

    def add(self, pid: int) -> bool:
        """False if the watchdog is no longer there."""
        return self._send(f"+{pid}\n")

    def remove(self, pid: int) -> None:
        self._send(f"-{pid}\n")

    def _send(self, line: str) -> bool:
        try:
            os.write(self._pipe, line.encode())
        except OSError:
            return False
        return True


def python_command(module: str, *arguments: str) -> list[str]:
    """Runs `main` of one of our modules, from this very copy of nbtrain whether it is installed or not."""
    root = str(Path(__file__).parents[3])
    code = f"import sys; sys.path[0] = {root!r}; from nbtrain.jobs.{module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-u", "-c", code, *arguments]


def execute(command: Sequence[str]) -> Entry:
    """An entry that turns the new process into `command`."""
    return lambda: os.execv(command[0], list(command))


class Member:
    """A process of a job. It leads a process group, which its workers inherit."""

    def __init__(
        self,
        folder: JobFolder,
        name: int | str,
        entry: Entry,
        environment: Mapping[str, str],
        watchdog: Watchdog,
    ) -> None:
        self.folder, self.name = folder, name
        self._watchdog = watchdog
        self.running = True
        self._sent: set[int] = set()
        self._descendants: list[Any] = []
        self._log = LogWriter(folder.log(name))
        (read_end, write_end), (requests, self._asker) = os.pipe(), os.pipe()
        private_fds.update((read_end, self._asker))
        self.output: int | None = read_end
        parent = os.getpid()
        try:
            self.pid = os.fork()
            if not self.pid:
                os.set_inheritable(requests, True)
                _run_child(
                    entry, {**environment, STACKS_VARIABLE: str(requests)}, write_end, parent, watchdog
                )
        except OSError:
            self._close_pipes()
            raise
        finally:
            os.close(write_end)
            os.close(requests)
        os.set_blocking(read_end, False)
        os.set_blocking(self._asker, False)
        with suppress(OSError):
            folder.write(f"{name}.started", {"pid": self.pid})

    def drain(self) -> bool:
        """Move one pipeful of output to the log, and say whether there was any."""
        if self.output is None:
            return False
        try:
            data = os.read(self.output, 1 << 16)
        except BlockingIOError:
            return False
        self._log.write(data)
        if not data:
            self._close_output()
        return bool(data)

    def move_to(self, folder: JobFolder) -> None:
        """From now on its output, its stacks and its exit belong to this folder."""
        self._drain_all()
        self.folder, self._log = folder, LogWriter(folder.log(self.name))
        self._sent.clear()
        self._descendants.clear()

    def _drain_all(self) -> None:
        for _ in range(32):
            if not self.drain():
                break

    def send(self, number: int) -> None:
        if self.running:
            self._sent.add(number)
            with suppress(OSError):
                os.kill(self.pid, number)

    def request_stacks(self) -> None:
        with suppress(OSError):
            os.truncate(self.folder.stacks(self.name), 0)
            os.write(self._asker, b"?")

    @property
    def has_written_stacks(self) -> bool:
        try:
            return self.folder.stacks(self.name).stat().st_size > 0
        except OSError:
            return False

    def interrupt(self) -> None:
        # Once it has exited, children that left its process group can no longer be traced to it.
        self._find_descendants()
        self.send(signal.SIGINT)

    def kill(self) -> None:
        """End it with all its descendants, including those that have left its group."""
        if not self.running or signal.SIGKILL in self._sent:
            return
        self._find_descendants()
        self.send(signal.SIGKILL)
        self._kill_descendants()

    def _find_descendants(self) -> None:
        import psutil

        with suppress(psutil.Error):
            self._descendants += psutil.Process(self.pid).children(recursive=True)

    def _kill_descendants(self) -> None:
        import psutil

        while self._descendants:
            # psutil spares a process that has only taken over the id.
            with suppress(psutil.Error):
                self._descendants.pop().kill()

    def ended(self, status: int) -> int:
        """Clear up after it has been reaped, and return its exit code."""
        self.running = False
        code, now = os.waitstatus_to_exitcode(status), time.time()
        with suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)
        self._kill_descendants()
        self._watchdog.remove(self.pid)
        self._drain_all()
        self._close_pipes()
        self.folder.write_exit(self.name, code=code, time=now, stopped=-code in self._sent)
        return code

    def _close_pipes(self) -> None:
        self._close_output()
        private_fds.discard(self._asker)
        os.close(self._asker)

    def _close_output(self) -> None:
        if self.output is not None:
            private_fds.discard(self.output)
            os.close(self.output)
            self.output = None


def _run_child(
    entry: Entry, environment: Mapping[str, str], output: int, parent: int, watchdog: Watchdog
) -> NoReturn:
    try:
        # A session of its own: a notebook's interrupt goes to the kernel's whole process group.
        os.setsid()
        # Sent when the forking thread exits, and a supervisor has one thread. Suspended, this process
        # remains the parent of its children until the watchdog has found them.
        on_orphaned = signal.SIGSTOP if watchdog.add(os.getpid()) else signal.SIGKILL
        _prctl(_PR_SET_PDEATHSIG, int(on_orphaned), 0, 0, 0)
        if os.getppid() != parent:
            os._exit(1)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        nothing = os.open(os.devnull, os.O_RDONLY)
        for source, target in ((nothing, 0), (output, 1), (output, 2)):
            os.dup2(source, target)
        for fd in (nothing, output, *private_fds):
            os.close(fd)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        entry()
    except BaseException:
        traceback.print_exc()
    finally:
        # Never back into the supervisor's loop.
        os._exit(1)


def ask_for_stacks(members: Iterable[Member]) -> None:
    """They all share one short wait, after which those that have not answered get the signal."""
    silent, deadline = [member for member in members if member.running], time.monotonic() + _ANSWER_S
    for member in silent:
        member.request_stacks()
    while silent and time.monotonic() < deadline:
        time.sleep(0.002)
        silent = [member for member in silent if not member.has_written_stacks]
    for member in silent:
        member.send(STACKS_SIGNAL)
