"""Watching jobs from outside their processes, where a rank that holds the GIL cannot stop the watch."""

from __future__ import annotations

import os
import select
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import suppress

from nbtrain.jobs.folder import JobFolder, Spec
from nbtrain.jobs.supervisor.processes import Member, adopt_orphans, private_fds

TICK_S = 0.05
# Stopping goes: ask for stacks, interrupt so that each profile closes, kill.
_STACKS_S = 0.4
_KILL_S = 1.4
# After a failure nobody is waiting at the keyboard, so a rank that is closing its profile gets longer.
_CLOSING_S = 6.0
# An agent goes after the ranks below it.
_AGENT_S = 0.5


def listen(host: str) -> socket.socket:
    """The socket of the ranks' store. Left to itself, torch would listen on every interface."""
    listener = socket.create_server((host, 0), backlog=1024)
    listener.set_inheritable(True)
    return listener


class Gang:
    """The processes of one job on this machine. When one fails, the others are stopped."""

    def __init__(self, folder: JobFolder, spec: Spec) -> None:
        self.folder = folder
        self.members: list[Member] = []
        self.failed = False
        self._deadline = None if spec.timeout is None else time.monotonic() + spec.timeout
        self._stacks_request = folder.read("stacks")
        self._stopping_since: float | None = None
        self._interrupted = False

    @property
    def running(self) -> list[Member]:
        return [member for member in self.members if member.running]

    def member_ended(self, member: Member, status: int) -> None:
        code = member.ended(status)
        outcome = self.folder.outcome(member.name) or {}
        if not (code == 0 if member.name == "agent" else outcome.get("kind") == "returned"):
            self.failed = True
            self.folder.request_stop("failure")

    def tick(self) -> None:
        now = time.monotonic()
        reasons = self.folder.stop_reasons()
        if not reasons and self._deadline is not None and now > self._deadline:
            self.folder.request_stop("timeout")
            reasons = {"timeout"}
        if self._stopping_since is not None:
            self._keep_stopping(now - self._stopping_since, patient=reasons == {"failure"})
        elif reasons or self.failed:
            self._stopping_since = now
            self._ask_for_stacks()
        elif (request := self.folder.read("stacks")) != self._stacks_request:
            self._stacks_request = request
            self._ask_for_stacks()

    def _ranks(self) -> list[Member]:
        return [member for member in self.running if member.name != "agent"]

    def _ask_for_stacks(self) -> None:
        for member in self._ranks():
            member.ask_for_stacks()

    def _has_answered(self, member: Member) -> bool:
        with suppress(OSError):
            return self.folder.stacks(member.name).stat().st_size > 0
        return True

    def _keep_stopping(self, elapsed_s: float, *, patient: bool) -> None:
        if not self._interrupted and (elapsed_s > _STACKS_S or all(map(self._has_answered, self._ranks()))):
            self._interrupted = True
            for member in self._ranks():
                member.interrupt()
        for member in self.running:
            agent = member.name == "agent"
            closing = patient and (agent or self.folder.has(f"{member.name}.outcome"))
            if elapsed_s > (_CLOSING_S if closing else _KILL_S) + (_AGENT_S if agent else 0):
                member.kill()


class Supervisor:
    """The loop of a process that has one thread, so that it can fork."""

    def __init__(self) -> None:
        self.gangs: list[Gang] = []
        self.told_to_end = False
        self._parent = os.getppid()
        self._next_tick = 0.0
        self._wake, waker = os.pipe()
        os.set_blocking(waker, False)
        private_fds.update((self._wake, waker))
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "told_to_end", True))
        adopt_orphans()

    @property
    def orphaned(self) -> bool:
        return os.getppid() != self._parent

    def turn(self, watched: int | None = None) -> bool:
        """Wait for something to happen and deal with it. Says whether `watched` can be read."""
        outputs = {member.output: member for _, member in self._members() if member.output is not None}
        poll = select.poll()
        for fd in (self._wake, *outputs, *([] if watched is None else [watched])):
            poll.register(fd, select.POLLIN)
        ready = {fd for fd, _ in poll.poll(1000 * (TICK_S if self.gangs else 0.5))}
        if self._wake in ready:
            os.read(self._wake, 4096)
        for fd in ready & outputs.keys():
            outputs[fd].drain()
        self._reap()
        if time.monotonic() >= self._next_tick:
            self._next_tick = time.monotonic() + 0.9 * TICK_S
            for gang in self.gangs:
                gang.tick()
        return watched in ready

    def kill_all(self) -> None:
        for gang, member in self._members():
            gang.folder.request_stop("stop")
            member.kill()
        # A process in an uninterruptible wait must not keep its supervisor here.
        deadline = time.monotonic() + 2
        while self.gangs and time.monotonic() < deadline:
            self.turn()

    def _members(self) -> Iterator[tuple[Gang, Member]]:
        return ((gang, member) for gang in self.gangs for member in gang.running)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                for gang, member in self._members():
                    if member.pid == found[0]:
                        gang.member_ended(member, found[1])
        self.gangs = [gang for gang in self.gangs if gang.running]
