"""The recorder: probes tell it when phases begin and end, and it cuts the run into stretches."""

from __future__ import annotations

import contextlib
import math
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nbtrain import devices
from nbtrain.capture import backlog as backlogs
from nbtrain.capture.backlog import Backlog
from nbtrain.capture.boundaries import Boundaries
from nbtrain.capture.labelling import Labeller
from nbtrain.capture.link import DeviceLink
from nbtrain.capture.meters import MemoryOption, Meters
from nbtrain.capture.preview import open_steps, step_now
from nbtrain.capture.region_stats import RegionBook
from nbtrain.capture.rows import StepRows
from nbtrain.capture.source_lines import NOWHERE, Line, calling_line
from nbtrain.capture.stretch import OPTIMIZER, OTHER, OVERHEAD, Stretch
from nbtrain.devices import clock
from nbtrain.devices.base import Later
from nbtrain.record.model import RankRecord

_TICK_S = 0.1
_PATIENCE_S = 1.0  # how long a tick waits for a natural cut
# Between ticks, stretches are labelled some at a time, which is several times faster as the code is then in
# the CPU's caches. Many more would set off the garbage collector.
_BATCH = 12
_LONGEST_STRETCH = 512  # marks, or logged values


@dataclass(frozen=True)
class Options:
    """What to measure; `profile` documents each."""

    device: str | int | torch.device | None = None
    sync: bool = False
    first_step: int = 0
    grad_norms: bool = True
    memory: MemoryOption = True
    modules: bool = False
    lines: bool = False
    ops: bool = False
    find_syncs: bool = False


def _identity(error: BaseException) -> object:
    """Tells exceptions apart without keeping one alive. Ids alone are reused."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return id(error), type(error), places[-1:]


class Recorder:
    """Belongs to the thread that started it. Other threads may only `post` to it and use `regions`.

    A probe brackets a phase with ``outer = recorder.switch(PHASE, line)`` and
    ``recorder.leave(outer, line)``, and describes what happened on `recorder.stretch`.
    """

    def __init__(self, rank: RankRecord, options: Options) -> None:
        self.rank = rank
        self.options = options
        self.thread: int | None = None  # None while not recording
        self.phase = OTHER
        self.uses_device = options.sync  # boundaries need a device mark or a wait
        self.overdue = math.inf  # after this time, `idle` ticks
        self.capturing = False  # a CUDA graph is being captured: touch no tensor
        self.stretch = Stretch()
        self.started = clock.now()
        self.meters = Meters(rank, options.device, options.memory)
        self.reader = devices.new_reader()
        self.rows = StepRows(rank, self.started, options.first_step)
        self.backlog = Backlog(Labeller(self.rows))
        self.link = DeviceLink(self)
        self.boundaries = Boundaries(self)
        self.regions = RegionBook(self)
        self.probes: dict[type, Any] = {}
        self.on_start: list[Callable[[], None]] = []
        self.on_stop: list[Callable[[], None]] = []  # the user's code has ended; the device may be busy
        # As `on_cut`, but the time that these take is booked to the stretch that is ending.
        self.before_cut: list[Callable[[Stretch], None]] = []
        self.on_cut: list[Callable[[Stretch], None]] = []  # given the stretch that is ending
        self.on_finish: list[Callable[[Stretch], None]] = []  # given the last stretch, which no cut ends
        self.on_tick: list[Callable[[], None]] = []  # at most ten times a second
        self.on_totals: list[Callable[[], None]] = [self.rows.write_gaps, self.regions.write]
        self.on_device: list[Callable[[], None]] = []  # the measurements moved to another device
        self.on_recover: Callable[[], None] | None = None
        self._blamed: tuple[object, int] = (None, OTHER)
        self.lapped = False  # memory was read at the end of the latest phase
        self._posted: deque[Callable[[], None]] = deque()
        self._next_tick = self._next_totals = 0.0

    def start(self) -> None:
        self.meters.start()
        devices.synchronize_all()
        self.link.find_timeline()
        self.started = self.rows.started = self.stretch.start = clock.now()
        self._next_tick, self._next_totals = self.started + _TICK_S, self.started + 1.0
        self.overdue = self._next_tick + _PATIENCE_S
        self.stretch.lead_in = True
        self.rank.open_steps = lambda: open_steps(self.backlog, self.stretch)
        self.rank.open_metrics = lambda: open_steps(self.backlog, self.stretch, "metrics")
        self.thread = threading.get_ident()
        self.switch(OTHER)
        for listener in self.on_start:
            listener()

    @property
    def step(self) -> int:
        """The number of the step under way. It is worked out when asked for, so keep it off hot paths."""
        return step_now(self.backlog, self.stretch, counted=self.boundaries.step_is_counted)

    def switch(self, phase: int, line: Line = NOWHERE) -> int:
        """Begin a phase, and return the one that it interrupts."""
        mark = self.link.mark() if self.uses_device else None
        self.stretch.marks.append((phase, clock.now(), mark, line))
        outer, self.phase = self.phase, phase
        self.lapped = False
        return outer

    def leave(self, outer: int, line: Line = NOWHERE) -> None:
        """Go back to the phase that was interrupted."""
        mark, marks = self.link.mark() if self.uses_device else None, self.stretch.marks
        marks.append((outer, clock.now(), mark, line))
        self.phase, self.lapped = outer, False
        if len(marks) > _LONGEST_STRETCH:
            self.relieve()

    def cut(self, line: Line = NOWHERE) -> Stretch:
        """End the stretch and begin another. The phase is `overhead` until the caller switches."""
        for listener in self.before_cut:
            self.switch(OVERHEAD, line)
            listener(self.stretch)
        self.switch(OVERHEAD, line)
        ended, fresh = self.stretch, Stretch()
        fresh.marks.append(ended.marks[-1])
        fresh.start = now = ended.marks[-1][1]
        if ended.dropped and self.backlog.timeline is not None:
            # Its first mark is the other's last, which may be one of those that were given up.
            fresh.dropped = ended.marks[-1][2] is None
        if self.meters.watch is not None:
            self.lap_memory()
        while self._posted:
            self._posted.popleft()()
        for listener in self.on_cut:
            listener(ended)
        self.stretch, backlog = fresh, self.backlog
        backlog.stretches.append(ended)
        if now >= self._next_tick or backlog.unread_marks > backlogs.MOST_MARKS // 2:
            self.tick()
        elif backlog.timeline is None and len(backlog.stretches) >= _BATCH:
            backlog.advance()
        return fresh

    def relieve(self) -> None:
        """Cut without ending the batch, so that a long stretch stays small and the view stays fresh."""
        phase, ended = self.phase, self.stretch
        ended.unfinished = not (ended.lead_in or ended.spent)
        line, inputs = ended.marks[-1][3], ended.inputs
        fresh = self.cut(line)
        fresh.lead_in, fresh.spent = ended.lead_in, ended.spent
        fresh.inputs = None if inputs is None else 0  # counted already
        if self.backlog.timeline is None:
            self.backlog.advance()
        self.switch(phase, line)

    def idle(self) -> None:
        """Called from outside the phases, so that a loop with no steps is kept up too."""
        stretch = self.stretch
        long = len(stretch.logs) + len(stretch.waiting) > _LONGEST_STRETCH
        if self.phase == OTHER and (long or clock.now() > self.overdue):
            try:
                self.relieve()
            except KeyboardInterrupt:
                self.interrupted()
                raise

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Book the block's time as `overhead`."""
        if self.thread != threading.get_ident():
            yield
            return
        outer = self.switch(OVERHEAD, calling_line(1))
        try:
            yield
        finally:
            self.leave(outer)

    def recover(self) -> None:
        """An optimizer's hooks are not told when its step raises, so the next phase checks."""
        if self.phase == OPTIMIZER and self.on_recover is not None:
            self.on_recover()

    def interrupted(self) -> None:
        """A KeyboardInterrupt may have cut our own code short, and the user's code may carry on after it."""
        if self.thread == threading.get_ident():
            for probe in self.probes.values():
                probe.reset()
            if self.phase != OTHER:
                self.switch(OTHER)

    def blame(self, error: BaseException) -> None:
        """Remember the innermost phase that an exception passed through."""
        if not isinstance(error, StopIteration) and self._blamed[0] != (key := _identity(error)):
            self._blamed = (key, self.phase)

    def phase_of(self, error: BaseException) -> int:
        key, phase = self._blamed
        return phase if key == _identity(error) else self.phase

    def lap_memory(self) -> None:
        reading = self.meters.lap()
        if reading is not None:
            self.stretch.fold(reading)
        if self.meters.others:
            self.stretch.fold_cards(self.meters.lap_others())

    def post(self, action: Callable[[], None]) -> None:
        """Run `action` on the recorder's thread: now if this is it, else at the next cut."""
        if self.thread == threading.get_ident():
            action()
        else:
            self._posted.append(action)

    def attach(self, table: str, **columns: Any) -> None:
        """Add a row to a table that has a `step` column, which is filled in once the step is known."""
        self.post(lambda: self.stretch.rows.append((table, columns)))

    def count(self, column: str, amount: float = 0.0) -> None:
        """Add to the step's `gc_ms` or `compiles`. From the first call on, the column reads 0 by default."""
        self.rows.counted.setdefault(column, 0.0)
        if amount:
            counts = self.stretch.counts
            counts[column] = counts.get(column, 0.0) + amount

    def when_read(self, laters: Sequence[Later], callback: Callable[[Stretch], None]) -> None:
        """Call back with the current stretch once the values have arrived. Callbacks keep their order.

        If the reader could not take one of them, as during graph capture, there is no call.
        """
        stretch = self.stretch
        for later in laters:
            if later.values == []:
                return
        if self.backlog.awaited or any(later.values is None for later in laters):
            stretch.waiting += laters
            stretch.callbacks.append(callback)
            self.backlog.awaited += 1
        else:
            callback(stretch)

    def tick(self) -> None:
        """Collect what the device has finished, and let the views catch up."""
        self.link.follow_cuda()
        self.collect()
        now = clock.now()
        age = now - self.started
        self.rank.state["wall_ms"] = age * 1e3
        self.meters.publish()
        if now >= self._next_totals:
            # Totals are saved whole each time, so they come less often as the run grows old.
            self._next_totals = now + max(1.0, age / 50)
            self.write_totals()
        for listener in self.on_tick:
            listener()
        self._next_tick = clock.now() + _TICK_S
        self.overdue = self._next_tick + _PATIENCE_S

    def collect(self, *, wait: bool = False) -> None:
        try:
            if wait:
                self.reader.drain()
            else:
                self.reader.poll()
            self.regions.collect()
            self.backlog.advance()
        except Exception as error:
            self.link.lose(error)

    def write_totals(self) -> None:
        for listener in self.on_totals:
            listener()

    def finish(self, *, wait: bool = True) -> None:
        """End the last step and settle the tables. Without `wait`, the device is not touched again."""
        self.thread = None
        with contextlib.ExitStack() as ending:
            ending.callback(self._close)
            # Also after a second Ctrl-C, which on a busy device lands in one of the waits.
            ending.callback(self._settle)
            try:
                for listener in self.on_stop:
                    listener()
                if wait:
                    self.link.follow_cuda()
                    self._wait()
            finally:
                self.rank.state["wall_ms"] = (clock.now() - self.started) * 1e3
                self._end_last_stretch()
            if wait:
                self.collect(wait=True)

    def _settle(self) -> None:
        self.backlog.advance(give_up=True)
        self.backlog.labeller.finish()
        self._place_steps()
        self.write_totals()

    def _close(self) -> None:
        self.rank.open_steps = self.rank.open_metrics = list
        self.regions.close()
        self.meters.close()

    def _wait(self) -> None:
        try:
            if self.phase != OTHER:
                self.switch(OTHER)
            devices.synchronize_all()
        except Exception as error:
            self.link.lose(error)

    def _end_last_stretch(self) -> None:
        # The mark of the final gap ends it: the last step ends with its last phase.
        if not self.lapped:
            self.lap_memory()
        while self._posted:
            self._posted.popleft()()
        for listener in self.on_finish:
            listener(self.stretch)
        self.backlog.stretches.append(self.stretch)

    def _place_steps(self) -> None:
        state, rows = self.rank.state, self.rows
        if rows.first_start_s is not None:
            state["before_ms"] = rows.first_start_s * 1e3
            state["after_ms"] = max(state["wall_ms"] - state["before_ms"] - rows.total_ms, 0.0)
