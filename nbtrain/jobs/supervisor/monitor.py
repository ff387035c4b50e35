"""Supervising jobs from another process, which a rank that holds the GIL cannot block."""

from __future__ import annotations

import os
import select
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from nbtrain.jobs.folder import PULL_PENDING, PULL_SAVING, JobFolder, Spec
from nbtrain.jobs.supervisor.processes import (
    Entry,
    Member,
    Watchdog,
    adopt_orphans,
    ask_for_stacks,
    private_fds,
)

TICK_S = 0.05
# A stop has three stages: ask for stacks, interrupt so that each profile closes, kill.
_STACKS_S = 0.4
_KILL_S = 1.2
# For a rank that has answered and is closing its profile, after a failure or before a pull.
_CLOSING_S = 6.0
# torchrun's agent is killed this much later than its ranks.
_AGENT_S = 0.5
# With a pull, rank 0 is interrupted this much sooner than its peers, and is killed this much later.
_PULL_LEAD_S = 1.2
_MAX_SAVING_S = 600.0


def listen(host: str) -> socket.socket:
    """The socket of the ranks' store. By default torch would listen on every interface."""
    listener = socket.create_server((host, 0), backlog=1024)
    listener.set_inheritable(True)
    return listener


class LocalJob:
    """The processes of one job on this machine. When one fails, the others are stopped."""

    def __init__(self, folder: JobFolder, spec: Spec, watchdog: Watchdog) -> None:
        self.folder = folder
        self.members: list[Member] = []
        self.failed = False
        self._watchdog = watchdog
        self._pulls = spec.pulls
        self._deadline = None if spec.timeout is None else time.monotonic() + spec.timeout
        self._stacks_request = folder.read("stacks")
        self._stopping_since: float | None = None
        self._rank_0_interrupted_at: float | None = None
        self._interrupted_at: float | None = None

    @property
    def running(self) -> list[Member]:
        return [member for member in self.members if member.running]

    def start(self, name: int | str, entry: Entry, environment: Mapping[str, str]) -> None:
        self.members.append(Member(self.folder, name, entry, environment, self._watchdog))

    def readers(self) -> dict[int, Callable[[], object]]:
        """The descriptors to watch, and what to call when one can be read."""
        return {member.output: member.drain for member in self.running if member.output is not None}

    def member_ended(self, member: Member, status: int) -> None:
        code = member.ended(status)
        if not (code == 0 if member.name == "agent" else self.folder.has_returned(member.name)):
            self.failed = True
            self.folder.request_stop("failure")

    def tick(self) -> None:
        now = time.monotonic()
        reasons = self.folder.stop_reasons()
        if not reasons and self._deadline is not None and now > self._deadline:
            self.folder.request_stop("timeout")
            reasons = {"timeout"}
        if self._stopping_since is not None:
            self._continue_stop(now, now - self._stopping_since, after_failure=reasons == {"failure"})
        elif reasons or self.failed:
            self._stopping_since = now
            ask_for_stacks(self._ranks())
        elif (request := self.folder.read("stacks")) != self._stacks_request:
            self._stacks_request = request
            ask_for_stacks(self._ranks())

    def _ranks(self) -> list[Member]:
        return [member for member in self.running if member.name != "agent"]

    def _has_answered(self, member: Member) -> bool:
        with suppress(OSError):
            return member.folder.stacks(member.name).stat().st_size > 0
        return True

    def _continue_stop(self, now: float, elapsed_s: float, *, after_failure: bool) -> None:
        pulls = self._pulls and not after_failure
        if self._interrupted_at is None:
            has_stacks = elapsed_s > _STACKS_S or all(map(self._has_answered, self._ranks()))
            if has_stacks and not (pulls and self._let_rank_0_go_first(now)):
                self._interrupted_at = now
                for member in self._ranks():
                    member.interrupt()
        elif self.folder.is_saving_pull() and elapsed_s < _MAX_SAVING_S:
            # Its peers may be blocked in a collective until it exits, so their time starts then.
            self._interrupted_at = now
        else:
            for member in self.running:
                if now - self._interrupted_at > self._grace_s(
                    member, pulls=pulls, after_failure=after_failure
                ):
                    member.kill()

    def _let_rank_0_go_first(self, now: float) -> bool:
        """Whether the peers must keep running: rank 0 needs their collectives to finish its step."""
        if self._rank_0_interrupted_at is None:
            self._rank_0_interrupted_at = now
            for member in self._ranks():
                if member.name == 0:
                    member.interrupt()
        if self.folder.has(PULL_SAVING) or self.folder.has("0.exit"):
            return False
        return now - self._rank_0_interrupted_at < (
            _CLOSING_S if self.folder.has("0.outcome") else _PULL_LEAD_S
        )

    def _grace_s(self, member: Member, *, pulls: bool, after_failure: bool) -> float:
        is_agent = member.name == "agent"
        if pulls and (is_agent or member.name == 0):
            # If it is blocked in a collective, it gets going only when the stuck peer has been killed.
            grace_s = _CLOSING_S if self.folder.has(PULL_PENDING) else _KILL_S + _PULL_LEAD_S
        else:
            closing = after_failure and (is_agent or self.folder.has(f"{member.name}.outcome"))
            grace_s = _CLOSING_S if closing else _KILL_S
        return grace_s + (_AGENT_S if is_agent else 0)


class Supervisor:
    """The supervising event loop. Its process has one thread, so that it can fork."""

    def __init__(self) -> None:
        self.jobs: list[LocalJob] = []
        self.signalled = False
        self._parent = os.getppid()
        self._next_tick = 0.0
        self._wake, waker = os.pipe()
        os.set_blocking(waker, False)
        private_fds.update((self._wake, waker))
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "signalled", True))
        # In this order, or the watchdog would be adopted.
        self._watchdog = Watchdog()
        adopt_orphans()

    def add_job(self, folder: JobFolder, spec: Spec, kind: type[LocalJob] = LocalJob) -> LocalJob:
        self.jobs.append(kind(folder, spec, self._watchdog))
        return self.jobs[-1]

    @property
    def orphaned(self) -> bool:
        return os.getppid() != self._parent

    def poll(self, watched: int | None = None) -> bool:
        """Wait for output, exits or the next tick, and handle them. Says whether `watched` is readable."""
        readers = {fd: read for job in self.jobs for fd, read in job.readers().items()}
        poll = select.poll()
        for fd in (self._wake, *readers, *([] if watched is None else [watched])):
            poll.register(fd, select.POLLIN)
        ready = {fd for fd, _ in poll.poll(1000 * (TICK_S if self.jobs else 0.5))}
        if self._wake in ready:
            os.read(self._wake, 4096)
        for fd in ready & readers.keys():
            readers[fd]()
        self._reap()
        if time.monotonic() >= self._next_tick:
            self._next_tick = time.monotonic() + 0.9 * TICK_S
            for job in self.jobs:
                job.tick()
        return watched in ready

    def kill_all(self) -> None:
        for job, member in self._members():
            job.folder.request_stop("stop")
            member.kill()
        # A process in an uninterruptible wait must not keep its supervisor here.
        deadline = time.monotonic() + 2
        while self.jobs and time.monotonic() < deadline:
            self.poll()

    def _members(self) -> Iterator[tuple[LocalJob, Member]]:
        return ((job, member) for job in self.jobs for member in job.running)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                for job, member in self._members():
                    if member.pid == found[0]:
                        job.member_ended(member, found[1])
        self.jobs = [job for job in self.jobs if job.running]
