"""Following a run that other processes are writing into a view: `attach`, and every job."""

from __future__ import annotations

import asyncio
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from nbtrain.errors import NbtrainWarning
from nbtrain.record.files import PathLike, StorageError, as_path
from nbtrain.record.liveness import STALE_S
from nbtrain.record.reader import Follower
from nbtrain.session.interrupts import REPORT_LIMIT_S, interrupts_postponed
from nbtrain.session.run import Run, set_last_run
from nbtrain.units import format_ms
from nbtrain.views.live.frontend import kernel_shell
from nbtrain.views.live.pacing import Pace
from nbtrain.views.live.view import check_live, open_view

if TYPE_CHECKING:
    from nbtrain.views.live.view import Live

# A run has stalled when nothing has come for this long, and for three times its longest pause so far.
STALL_S = 30.0
_POLL_S = 0.25
_TICK_S = 0.1
_READING = "Reading the run"


class Following:
    """A folder, the `Run` that grows from it, and its view."""

    def __init__(self, path: PathLike, live: Live, *, report: bool) -> None:
        self._follower = Follower(path)
        self.record = self._follower.record
        self.run = Run(self.record)
        set_last_run(self.run)
        self._view = open_view(self.record, live, report=report)
        self._pace = Pace(_POLL_S, share=0.1, wait_s=_POLL_S)
        self._progress: tuple[int, ...] = ()
        self._moved_at = time.monotonic()
        self._longest_pause_s = 0.0
        self._stall_note: str | None = None
        self._faults: set[str] = set()

    def poll(self) -> None:
        self.attempt(_READING, self._follower.poll)

    def attempt(self, part: str, work: Callable[[], object]) -> None:
        """A fault in showing a job must not end the job. It turns that part off, with one warning."""
        if part in self._faults:
            return
        try:
            work()
        except Exception as error:
            self._faults.add(part)
            note = f"{part} was turned off after {error!r}."
            self.record.meta.setdefault("notes", []).append(note)
            with suppress(NbtrainWarning):
                warnings.warn(f"nbtrain: {note}", NbtrainWarning, stacklevel=2)

    def refresh(self, whereabouts: Callable[[bool], str] | None = None) -> None:
        """Call it often. `whereabouts` says where a stalled job is, and is told when the stall is new."""
        if self._pace.due():
            with self._pace:
                self.poll()
                self._look_for_a_stall(whereabouts)
        self.attempt("The live view", self._view.refresh)

    @property
    def has_ended(self) -> bool:
        if _READING in self._faults:
            return True
        states = [rank.state for rank in self.record.ranks]
        if not states or any(state.get("status") == "running" for state in states):
            return False
        if len(states) >= self.record.meta.get("world_size", 1) or self.record.status != "finished":
            return True
        # A rank that has not reported yet may only be slow to start.
        last_end = max(state.get("started", 0) + state.get("wall_ms", 0) / 1000 for state in states)
        return time.time() - last_end > STALE_S

    @interrupts_postponed(REPORT_LIMIT_S)
    def close(self) -> None:
        self._say(None)
        self.attempt("The report", self._view.close)

    def _look_for_a_stall(self, whereabouts: Callable[[bool], str] | None) -> None:
        ranks, now = self.record.ranks, time.monotonic()
        progress = (len(ranks), sum(len(rank["steps"]) + len(rank["metrics"]) for rank in ranks))
        pause_s = now - self._moved_at
        if progress != self._progress:
            # A stall that ended by itself was the run's own pace, unless it was the wait for the first step.
            if self._progress[1:] > (0,) and self._stall_note is not None:
                self._longest_pause_s = max(self._longest_pause_s, pause_s)
            self._progress, self._moved_at = progress, now
            self._say(None)
        elif pause_s > max(STALL_S, 3 * self._longest_pause_s):
            where = whereabouts(self._stall_note is None) if whereabouts else ""
            what = "No progress: no rank has finished a step" if ranks else "No rank has started"
            self._say(f"{what} for {format_ms(1000 * pause_s)}. {where}".strip())

    def _say(self, note: str | None) -> None:
        if note != self._stall_note:
            others = [other for other in self.record.meta.get("notes", []) if other != self._stall_note]
            self.record.meta["notes"] = [note, *others] if note else others
            self._stall_note = note


def in_background(tick: Callable[[], bool]) -> None:
    """Call `tick` until it returns False, without keeping the caller waiting."""
    loop = None
    if kernel_shell() is not None:
        with suppress(RuntimeError):
            loop = asyncio.get_running_loop()

    # A notebook's own loop, between cells: outputs that another thread updates freeze in Colab.
    def on_the_loop() -> None:
        if loop is not None and tick():
            loop.call_later(_TICK_S, on_the_loop)

    def on_a_thread() -> None:
        while tick():
            time.sleep(_TICK_S)

    if loop is not None:
        loop.call_later(_TICK_S, on_the_loop)
    else:
        threading.Thread(target=on_a_thread, name="nbtrain-follower", daemon=True).start()


def attach(path: PathLike, *, wait: bool = False, live: Live = "auto", report: bool = True) -> Run:
    """Show a run that other processes are writing, live, and return it. It grows until they end.

    `path` is the folder that they were given as ``save=`` or ``--save``; the newest run in it is followed.
    With `wait`, this returns when the run has ended. An interrupt ends the watching, never the run.

    # torchrun --nproc-per-node 2 -m nbtrain run --save runs train.py
    run = nbtrain.attach("runs")
    """
    check_live(live)
    folder = as_path(path)
    if folder.exists() and not folder.is_dir():
        raise StorageError(f"{folder} is a file; pass the folder that the job saves its run in")
    if not folder.exists() and not wait:
        raise StorageError(f"{folder} does not exist; check the path, or pass wait=True to wait for it")
    following = Following(folder, live, report=report)
    if following.record.path is None:
        print(f"Waiting for a run in {folder}")

    def tick() -> bool:
        running = False
        try:
            following.refresh()
            running = not following.has_ended
        finally:
            if not running:
                following.close()
        return running

    if wait:
        try:
            while tick():
                time.sleep(_TICK_S)
        finally:
            following.close()
    elif tick():
        in_background(tick)
    return following.run
