"""Supervising ranks that stay, and run one job after another.

The ranks have a home folder, and a stop or a death there ends them as it ends any job. Each job that they run
has a folder of its own. A stop there only interrupts them, and its exit files say `kept`.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

from nbtrain.jobs.folder import RELEASE, STEP_LIMIT, JobFolder, Spec
from nbtrain.jobs.supervisor.monitor import LocalJob
from nbtrain.jobs.supervisor.processes import Entry, Member, Watchdog, ask_for_stacks, private_fds
from nbtrain.jobs.variables import CHANNEL_VARIABLE

# When one rank has raised, the others get this long to reach the same mistake, or the end.
_CATCH_UP_S = 5.0
_STACKS_S = 0.2
# Counted from the end of the time that a step may take. The kill costs every variable, so it comes late.
_RELEASE_S = 3.0
_KILL_S = 10.0
# Once every rank has answered: for closing profiles, connecting again and saving a pull.
_SETTLE_S = 600.0


class KeptJob(LocalJob):
    def __init__(self, folder: JobFolder, spec: Spec, watchdog: Watchdog) -> None:
        super().__init__(folder, spec, watchdog)
        self._channels: dict[int | str, socket.socket] = {}
        self._current: _Current | None = None

    def start(self, name: int | str, entry: Entry, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        self._channels[name] = ours
        private_fds.add(ours.fileno())
        with theirs:
            theirs.set_inheritable(True)
            super().start(name, entry, {**environment, CHANNEL_VARIABLE: str(theirs.fileno())})

    def begin(self, folder: JobFolder, environment: Mapping[str, str | None]) -> None:
        self._current = _Current(folder, folder.spec().timeout)
        for member in self.members:
            member.move_to(folder)
            folder.touch(f"{member.name}.started")
            # A rank that has died is reaped next.
            with suppress(OSError, KeyError):
                self._channels[member.name].sendall(
                    json.dumps([str(folder.path), environment]).encode() + b"\n"
                )

    @property
    def can_begin(self) -> bool:
        return len(self.running) == len(self.members) and not (self._busy() or self.folder.stop_reasons())

    def readers(self) -> dict[int, Callable[[], object]]:
        answering = (member for member in self._busy() if member.name in self._channels)
        own = {self._channels[member.name].fileno(): partial(self._hear, member) for member in answering}
        return {**super().readers(), **own}

    def _busy(self) -> list[Member]:
        return [member for member in self.running if member.folder != self.folder]

    def _hear(self, member: Member) -> None:
        """A rank sends one byte when it is ready for the next job."""
        with suppress(OSError):
            if self._channels[member.name].recv(1):
                folder = member.folder
                member.move_to(self.folder)
                folder.write_exit(member.name, code=0, time=time.time(), kept=True)
                return
        self._close_channel(member.name)

    def _close_channel(self, name: int | str) -> None:
        if (channel := self._channels.pop(name, None)) is not None:
            private_fds.discard(channel.fileno())
            channel.close()

    def member_ended(self, member: Member, status: int) -> None:
        # First, so that whoever sees the exit knows that the ranks are lost.
        self.folder.request_stop("failure")
        self._close_channel(member.name)
        super().member_ended(member, status)
        if member.folder != self.folder:
            code = os.waitstatus_to_exitcode(status)
            self.folder.write_exit(member.name, **(member.folder.exit(member.name) or {"code": code}))

    def tick(self) -> None:
        if reasons := self.folder.stop_reasons():
            if self._current is not None and self._busy():
                self._current.folder.request_stop("stop" if "stop" in reasons else "failure")
            # A rank that is waiting for a job takes this for its cue to exit.
            for name in list(self._channels):
                self._close_channel(name)
            super().tick()
        elif self._current is not None and (busy := self._busy()) and self._current.tick(busy):
            with suppress(OSError):
                self.folder.write("killed", {"ranks": self._current.silent(busy)})
            self.folder.request_stop("failure")

    def _has_answered(self, member: Member) -> bool:
        return member.folder == self.folder or super()._has_answered(member)


class _Current:
    """The job that the ranks are running, and the stages of stopping it."""

    def __init__(self, folder: JobFolder, timeout: float | None) -> None:
        self.folder = folder
        self._deadline = time.monotonic() + (timeout or float("inf"))
        self._stacks_request: object = None
        self._stopping_since: float | None = None
        self._asked_at: float | None = None
        self._interrupted_at: float | None = None

    def silent(self, busy: Iterable[Member]) -> list[int | str]:
        return [member.name for member in busy if not self.folder.has(f"{member.name}.outcome")]

    def tick(self, busy: list[Member]) -> bool:
        """Returns True when the ranks do not stop, and must be killed."""
        folder, now = self.folder, time.monotonic()
        if not (reasons := folder.stop_reasons()):
            if now > self._deadline:
                folder.request_stop("timeout")
            elif (request := folder.read("stacks")) != self._stacks_request:
                self._stacks_request = request
                ask_for_stacks(busy)
            return False
        self._stopping_since = self._stopping_since or now
        silent = [member for member in busy if member.name in self.silent(busy)]
        if self._asked_at is None:
            if reasons != {"failure"} or now - self._stopping_since > _CATCH_UP_S:
                self._asked_at = now
                ask_for_stacks(silent)
        elif self._interrupted_at is None:
            if now - self._asked_at > _STACKS_S or all(folder.dump(int(each.name)) for each in silent):
                self._interrupted_at = now
                for member in silent:
                    member.send(signal.SIGINT)
        else:
            overdue_s = now - self._interrupted_at - (folder.read(STEP_LIMIT) or {}).get("seconds", 0)
            if silent and overdue_s > _RELEASE_S:
                folder.touch(RELEASE)
            return bool(overdue_s > (_KILL_S if silent else _SETTLE_S))
        return False


def hand_over(
    jobs: Iterable[LocalJob], home: JobFolder, folder: JobFolder, environment: Mapping[str, str | None]
) -> None:
    """Give the job in `folder` to the ranks of `home`, or fail it if they have gone."""
    kept = next((job for job in jobs if isinstance(job, KeptJob) and job.folder == home), None)
    with suppress(OSError):
        if kept is not None and kept.can_begin:
            kept.begin(folder, environment)
            return
        for rank in range(folder.spec().world_size):
            folder.write_exit(rank, time=time.time(), problem="had ended before the job came")
