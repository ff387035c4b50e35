"""A job as its user holds it: results, logs, one run for all ranks, and the error that names a rank."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress
from typing import Any, Literal

from nbtrain.errors import ArgumentError, NbtrainError
from nbtrain.jobs.execution import Conclusion, Execution
from nbtrain.jobs.output.echo import open_echo
from nbtrain.jobs.output.logs import LogReader
from nbtrain.jobs.output.root_cause import Failure
from nbtrain.jobs.output.stacks import Stacks
from nbtrain.record.folder import Launch, describe_launch
from nbtrain.record.state import ErrorInfo
from nbtrain.record.writer import mark_rank
from nbtrain.session.following import Following, in_background
from nbtrain.session.run import Run
from nbtrain.units import format_count
from nbtrain.views.live.pacing import Pace

_PLACES_S = 1.0
_ECHO = "Showing rank 0's output"


class RankError(NbtrainError, RuntimeError):
    """A job failed. `rank` is the rank that caused it, and `job` has the logs and the partial run.

    try:
        nbtrain.spawn(train, 2)
    except nbtrain.RankError as error:
        print(error.job.logs[error.rank])
    """

    __module__ = "nbtrain"

    def __init__(self, message: str, rank: int, job: Job | None = None) -> None:
        super().__init__(message)
        self.rank, self.job = rank, job

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.rank)

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of the launcher's frames, which say nothing about the failure.
        return f"RankError: {self}".splitlines()


class RankTimeout(RankError, TimeoutError):
    """The job was stopped at its `timeout`. The message says where each rank was."""

    def __init__(self, message: str, rank: int, job: Job | None = None) -> None:
        TimeoutError.__init__(self, message)
        self.rank, self.job = rank, job


class StillRunning(NbtrainError, TimeoutError):
    """The job has not ended yet."""


class Job:
    """Ranks that `spawn` or `%%ranks` started.

    job = nbtrain.spawn(train, 2, wait=False)
    job.run.steps      # so far
    job.wait().results
    """

    def __init__(
        self,
        execution: Execution,
        launch: Launch,
        following: Following,
        namespace: dict[str, Any] | None,
        *,
        background: bool,
    ) -> None:
        self._namespace = namespace
        self._execution, self._launch, self._following = execution, launch, following
        self._echo = open_echo(execution.folder.log(0), background=background)
        self._echo_pace = Pace(0.5 if background else 0.1, share=0.1)
        self._lock = threading.RLock()
        self._conclusion: Conclusion | None = None
        self._in_background = False
        self._asked_at: float | None = None
        self._where = ""

    @property
    def status(self) -> Literal["running", "finished", "failed", "interrupted"]:
        """One of "running", "finished", "failed" and "interrupted"."""
        self._refresh()
        if self._conclusion is None:
            return "running"
        if self._conclusion.failure is not None:
            return "failed"
        return "finished" if all(self._conclusion.answers) else "interrupted"

    @property
    def results(self) -> list[Any]:
        """What each rank returned, on the CPU; None for a rank that did not get that far."""
        self._refresh()
        if self._conclusion is None:
            raise StillRunning("the job is still running; job.wait().results waits for it")
        return [None if answer is None else answer.value for answer in self._conclusion.answers]

    @property
    def run(self) -> Run:
        """The profile of all ranks, so far."""
        with self._lock:
            if self._refresh():
                self._following.poll()
        return self._following.run

    @property
    def logs(self) -> list[str]:
        """What each rank has printed, to either stream. Of a very long log, the start and the end."""
        with self._lock:
            self._refresh()
            if self._conclusion is not None:
                return list(self._conclusion.logs)
            return [LogReader(self._execution.folder.log(rank)).read() for rank in self._execution.ranks]

    @property
    def commands(self) -> list[str]:
        """With torchrun on several machines, the command to run on each of the others."""
        return list(self._execution.engine.commands)

    def stacks(self) -> Stacks:
        """Where each rank is now, even one that holds the GIL; after the end, where each was stopped."""
        with self._lock:
            self._refresh()
            return self._execution.stacks() if self._conclusion is None else self._conclusion.stacks

    def wait(self, timeout: float | None = None) -> Job:
        """Wait for the end, and raise `RankError` if the job failed. An interrupt stops the job.

        After `timeout` seconds this raises `TimeoutError`, and the job carries on.
        """
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise ArgumentError(f"timeout={timeout!r}; pass a number of seconds, or None")
        started = time.monotonic()
        try:
            while self._refresh():
                waited_s = time.monotonic() - started
                if timeout is not None and waited_s >= timeout:
                    break
                time.sleep(min(0.004 + waited_s / 200, 0.05))
        except BaseException:
            self.stop()
            raise
        if self._conclusion is None:
            raise StillRunning(f"the job is still running after {timeout} s; job.stacks() shows where it is")
        if (failure := self._conclusion.failure) is not None:
            kind = RankTimeout if failure.timed_out else RankError
            raise kind(
                f"rank {failure.rank} {failure.summary}\n\n{failure.details}".strip(), failure.rank, self
            )
        return self

    def stop(self) -> None:
        """End every rank and its workers. The run so far is kept."""
        with self._lock:
            try:
                if self._conclusion is None:
                    self._execution.stop()
                    self._conclude()
            finally:
                # After a second interrupt the supervisor still ends the ranks; this clears up behind them.
                self._follow_in_background()

    def __repr__(self) -> str:
        return f"<Job of {format_count(len(self._execution.ranks), 'rank')}: {self.status}>"

    def _follow_in_background(self) -> None:
        if self._conclusion is None and not self._in_background:
            self._in_background = True
            in_background(self._refresh)

    def _refresh(self) -> bool:
        """Bring the cell up to date, and say whether the job is still running."""
        with self._lock:
            if self._conclusion is not None:
                return False
            if self._execution.is_over():
                self._conclude()
                return False
            if self._echo_pace.due():
                with self._echo_pace:
                    self._following.attempt(_ECHO, self._echo.refresh)
            self._following.refresh(self._whereabouts)
            return True

    def _whereabouts(self, newly_stalled: bool) -> str:
        """Where the ranks of a stalled job are. It never waits for them: their answer comes a call later."""
        if newly_stalled:
            self._execution.ask_for_stacks()
            self._asked_at, self._where = time.monotonic(), ""
        elif self._asked_at is not None and time.monotonic() - self._asked_at > _PLACES_S:
            self._asked_at = None
            ranks: dict[str, list[str]] = {}
            for rank, place in enumerate(self._execution.places()):
                if place:
                    ranks.setdefault(place, []).append(str(rank))
            told = (f"rank{'s' * (len(who) > 1)} {', '.join(who)} at {place}" for place, who in ranks.items())
            self._where = f"Last seen: {'; '.join(told)}." if ranks else ""
        return self._where

    def _conclude(self) -> None:
        execution = self._execution
        conclusion = execution.conclude()
        self._mark_ranks(conclusion)
        losses = dict.fromkeys(note for answer in conclusion.answers if answer for note in answer.notes)
        if notes := [*execution.notes, *losses]:
            with suppress(OSError):
                describe_launch(self._launch, {"notes": list(dict.fromkeys(notes))})
        if self._namespace is not None and (first := conclusion.answers[0]) is not None:
            self._namespace.update(first.variables)
            # Deleting the variable should free it.
            first.variables = {}
        self._following.attempt(_ECHO, self._echo.close)
        for loss in losses:
            # There may be no report, and the notebook's untrained model would pass for the pulled one.
            print(f"nbtrain: {loss}", file=sys.stderr)
        self._following.poll()
        self._conclusion = conclusion
        try:
            if self._launch.path.is_relative_to(execution.folder.path):
                self._following.record.path = None
            self._following.close()
        finally:
            execution.close()

    def _mark_ranks(self, conclusion: Conclusion) -> None:
        """Tell the run how each rank ended: a dead one could not, and a peer's error would mislead."""
        failure = conclusion.failure
        for rank, answer in enumerate(conclusion.answers):
            if failure is not None and rank == failure.rank:
                mark_rank(self._launch, rank, "failed", _as_error(failure))
            elif answer is None and failure is not None:
                why = f"stopped because rank {failure.rank} {failure.summary}"
                mark_rank(self._launch, rank, "interrupted", {"type": "Stopped", "message": why})
            elif answer is None:
                mark_rank(self._launch, rank, "interrupted")


def _as_error(failure: Failure) -> ErrorInfo:
    message = failure.summary.removeprefix(f"raised {failure.type}").removeprefix(": ")
    return {"type": failure.type, "message": message}
