"""The recorder: owns a profile's event log, and has it read while the device is busy with the training."""

from __future__ import annotations

import contextlib
import math
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from nbtrain import devices
from nbtrain.capture.device_queue import DeviceQueue
from nbtrain.capture.device_tracker import DeviceTracker, MemoryOption
from nbtrain.capture.log import CHECKPOINT, OTHER, OVERHEAD, WIDTH, EventLog, Kind
from nbtrain.capture.region_stats import RegionStats
from nbtrain.capture.sampling import Scheduler, Tap
from nbtrain.capture.source.lines import Line, calling_line, calling_stack
from nbtrain.capture.steps.detector import MAX_OPEN_LOGS
from nbtrain.capture.steps.following import StepFollower
from nbtrain.capture.steps.reader import LogReader
from nbtrain.devices import clock
from nbtrain.devices.base import Reading
from nbtrain.devices.torch_compat import opaque
from nbtrain.record.model import RankRecord

# Work that has run since the last pause or backward pass, and so is not known to be training. UNTRAINED is
# a pass with no gradient, a save, the end of an epoch, or the set-up: its memory is no training step's.
FETCHED, FORWARDED, UNTRAINED = 1, 2, 4

_TICK_S = 0.5
_TOTALS_S = 1.0
_PATIENCE_S = 1.0  # how long a tick waits for a pause
# The log is read every few dozen steps. Many more would set off the garbage collector.
BATCH = 1000 * WIDTH
_IDLE_BATCH = BATCH * 3 // 2  # more, so that a loop with pauses has it read there
# The events with which a batch may begin.
_OPENING = (Kind.FETCH, Kind.FORWARD, Kind.BACKWARD, Kind.UPDATE, Kind.STEP, Kind.NEXT_ITEM)


@dataclass(frozen=True)
class Options:
    """What to measure; `profile` documents each."""

    device: str | int | torch.device | None = None
    sync: bool = False
    first_step: int = 0
    grad_norms: bool | Literal["sampled"] = True
    memory: MemoryOption = True
    modules: bool = False
    lines: bool = False
    ops: bool = False
    find_syncs: bool = False
    total: int | None = None
    watch: tuple[str, ...] | None = None
    data: bool = False
    find_nan: bool = False
    tensors: bool = False


def _identity(error: BaseException) -> object:
    """Tells exceptions apart without keeping one alive. Ids alone are reused."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return id(error), type(error), places[-1:]


class Recorder:
    """All of nbtrain's own work in a step is done in one *pause*, after the update.

    The device's queue is at its fullest there. Work with no update gets its pauses between its batches.
    """

    def __init__(self, rank: RankRecord, options: Options) -> None:
        self.rank = rank
        self.options = options
        self.config: dict[str, Any] = {}  # the run's hyperparameters, which a probe may add to
        self.log = EventLog()
        self.reader = devices.new_reader()
        self.queue = DeviceQueue(self.log, self.reader)
        self.tracker = DeviceTracker(rank, self.log, self.queue, options.device, options.memory, options.sync)
        self.regions = RegionStats(rank, self.log, self.tracker, self.queue, self.idle)
        self.scheduler = Scheduler()
        self.probes: dict[type, Any] = {}
        self.work = UNTRAINED
        self.in_update: object = None  # the `optimizer.step()` under way, inside which no batch begins
        self.updates = self.items = 0  # of optimizers, and of `nbtrain.steps()`
        self.explicit_updates: int | None = None  # the run's count at the latest `step()` or item
        self.started = clock.now()
        self.is_wanted = True  # or else nobody will see the run, so its end reads and waits for nothing
        self.on_start: list[Callable[[], None]] = []
        self.on_pause: list[Callable[[], None]] = []
        self.on_tick: list[Callable[[], None]] = []  # about twice a second
        self.on_sample: list[Callable[[list[Any], float], None]] = []  # frames and ms, on another thread
        self.on_totals: list[Callable[[], None]] = []  # once a second
        self.on_stop: list[Callable[[], None]] = []  # the user's code has ended; the device may be busy
        self.on_finish: list[Callable[[], None]] = []  # the device has finished; the log is still open
        # For closer looks: called with the event wherever a batch may begin, just before it is logged.
        self.before_batch = Tap(self.log, "append", self._telling_of_batches)
        self.after_opening: list[Callable[[], None]] = []  # and just after, while that tap is in
        self._steps = LogReader(rank, self.started, options.first_step)
        self._posted: deque[Callable[[], None]] = deque()
        self._lock = threading.RLock()  # for the steps, which other threads preview
        self._blamed: tuple[object, int] = (None, OTHER)
        self.next_tick = self.overdue_at = self._next_totals = math.inf

    def start(self) -> None:
        self.tracker.start()
        self.started = self.regions.started = clock.now()
        self._steps = LogReader(self.rank, self.started, self.options.first_step, calling_stack())
        self._schedule_tick()
        self._next_totals = self.started + _TOTALS_S
        self.log.thread = threading.get_ident()
        self.log.switch(OTHER)
        for listener in self.on_start:
            listener()

    # ---- Pauses

    def pause(self, line: Line) -> None:
        """Read memory, and the log if that is due. The caller begins the next phase."""
        if self.log.phase != OVERHEAD:
            self.log.switch(OVERHEAD, line)
        if reading := self.do_own_work():
            self.log.record(Kind.MEMORY, None, reading)

    def do_own_work(self) -> Reading | None:
        """The inside of a pause. Returns the reading of memory, for the caller to log."""
        self.work = 0
        for listener in self.on_pause:
            listener()
        reading = self.tracker.lap()
        if clock.now() >= self.next_tick or len(self.log.entries) > BATCH:
            self._catch_up()
            return self.tracker.reading  # which is gone if the measurements have moved
        return reading

    def at_next_pause(self, action: Callable[[], object]) -> None:
        def once() -> None:
            self.on_pause = [each for each in self.on_pause if each is not once]
            action()

        self.on_pause = [*self.on_pause, once]

    def between_calls(self, line: Line, *, apart: bool) -> None:
        """A phase is about to follow others. With `apart`, those were not on the way to one loss."""
        if self.log.phase == OTHER and not self.in_update and (apart or self.is_overdue()):
            self.pause(line)

    def end_explicit_step(self, line: Line) -> None:
        """Give the step a pause, unless its update has had one."""
        if self.work or self.explicit_updates == self.updates or not self.updates:
            self.pause(line)
        self.explicit_updates = self.updates

    def is_overdue(self) -> bool:
        return len(self.log.entries) > _IDLE_BATCH or clock.now() > self.overdue_at

    def idle(self) -> None:
        """Called by `log` and `region`, so that code with no pauses is kept up with too."""
        if self.is_overdue():
            try:
                with self.own_work():
                    self._catch_up()
            except BaseException:
                self.interrupted()
                raise

    @contextlib.contextmanager
    def own_work(self, line: Line | None = None) -> Iterator[None]:
        """Book the block's time as `overhead`."""
        if self.log.thread != threading.get_ident() or self.log.phase == OVERHEAD:
            yield
            return
        resume = self.log.enter(OVERHEAD, line or calling_line(1))
        try:
            yield
        finally:
            if self.log.phase == OVERHEAD:  # after an interrupt, this may run much later
                self.log.switch(*resume)

    def post(self, action: Callable[[], None]) -> None:
        """Run `action` on the training thread: now if this is it, else at the next tick."""
        if self.log.thread == threading.get_ident():
            action()
        else:
            self._posted.append(action)

    def _telling_of_batches(self, append: Callable[..., None], tell: Callable[..., None]) -> Any:
        log, outer = self.log, OTHER

        @opaque
        def tapped(entry: tuple[Any, ...]) -> None:
            nonlocal outer
            stamp, (kind, phase, line, details), numbers = entry
            if kind not in _OPENING or (kind < Kind.STEP and (outer != OTHER or self.in_update)):
                outer = outer if phase == OVERHEAD else phase
                append(entry)
                return
            log.phase = OVERHEAD
            log.append((stamp, (Kind.SWITCH, OVERHEAD, line, None), None))
            tell(key := (kind, OVERHEAD, line, details))
            append((log.stamp(), key, numbers))
            for listener in self.after_opening:
                listener()
            log.switch(phase, line)

        return tapped

    # ---- Faults

    @opaque
    def interrupted(self) -> None:
        """Ctrl-C or a signal may have cut our own code short, and the user's code may carry on after it."""
        if self.log.thread == threading.get_ident():
            self.work = UNTRAINED
            for probe in self.probes.values():
                probe.reset()
            if self.log.phase != OTHER:
                self.log.switch(OTHER)

    def blame(self, error: BaseException) -> None:
        """Remember the innermost phase that an exception passed through."""
        if not isinstance(error, StopIteration) and self._blamed[0] != (key := _identity(error)):
            self._blamed = (key, self.log.phase)

    def phase_of(self, error: BaseException) -> int:
        key, phase = self._blamed
        return phase if key == _identity(error) else self.log.phase

    # ---- Steps that are not in the record yet

    @property
    def step(self) -> int | None:
        """The number of the step under way; None before any. It takes work, so keep it off hot paths."""
        with self._lock:
            return self._steps.step_after(self.queue.peek())

    def open_rows(self) -> dict[str, list[tuple[Any, ...]]]:
        """The rows of `steps` and `metrics` that are not final yet, so that a kill does not lose them."""
        with self._lock:
            if self.log.thread is None:
                return {}
            return self._steps.rows_after(self.queue.peek(), on_device=self.queue.timeline is not None)

    def follow_steps(self) -> StepFollower:
        """For the deep dives, from the start: the steps as they end, without waiting for the device."""
        follower = StepFollower(self.read_log, self.started, calling_stack())
        self.queue.on_take = follower.read
        return follower

    # ---- Reading the log

    def keep_up(self) -> None:
        """For another thread: read the log while the training thread is waiting or in a long call."""
        now = clock.now()
        if now < self.overdue_at or now < self._next_totals:
            return
        with self._lock:
            if self.log.thread is None:
                return
            self.queue.close_part()
            if not self.log.waits:  # only the training thread may ask the device
                self._read_ready()
            if len(self.queue) > MAX_OPEN_LOGS:
                self._steps.read(self.queue.take_logs(), None, hold=False)
            self._publish(now)
            self._next_totals = now + _TOTALS_S
            self._steps.write_totals()
            self.regions.write()

    @property
    def may_have_trained(self) -> bool:
        return bool(self.scheduler.passes or self.updates or self.items or self.explicit_updates is not None)

    def finish(self, *, wait: bool = True) -> None:
        """End the last step and settle the tables. Without `wait`, the device is not waited for."""
        wait &= self.is_wanted
        if wait and self.log.thread == threading.get_ident():
            self._run_posted()
        self.log.thread = None
        end = None
        with self._lock, contextlib.ExitStack() as ending:
            ending.callback(self.tracker.close)
            ending.callback(self.regions.close)
            # Also after a second Ctrl-C, which on a busy device lands in one of the waits.
            ending.callback(lambda: self._settle(end or clock.now()))
            try:
                for listener in self.on_stop:
                    listener()
                if wait:
                    self._wait()
            finally:
                end = clock.now()
                if self.work and (reading := self.tracker.lap()):
                    self.log.record(Kind.MEMORY, None, reading)
                for listener in (*self.on_pause, *self.on_finish):
                    listener()
            if wait:
                self.read_log(wait=True)

    def read_log(self, *, wait: bool = False, give_up: bool = False) -> None:
        """Hand the step detector all the events that the device has caught up with."""
        with self._lock:
            try:
                if wait:
                    self.reader.drain()
                elif not give_up:
                    self.reader.poll(self.tracker.latest_mark())
                self.queue.report_spans()
            except Exception as error:
                self.tracker.lose(error)
                give_up = True
            self.queue.close_part()
            self._read_ready(give_up=give_up)

    def _read_ready(self, *, give_up: bool = False) -> None:
        while True:
            try:
                ready = self.queue.take_ready(give_up=give_up)
            except Exception as error:
                self.tracker.lose(error)
                ready = self.queue.take_ready(give_up=True)
            if ready is None:
                return
            self._steps.read(*ready)

    def _catch_up(self) -> None:
        """Collect what the device has finished; at a tick, also let the views catch up."""
        ticks = clock.now() >= self.next_tick
        if ticks:
            self.tracker.follow_cuda()
        self.read_log()
        if ticks:
            self._run_posted()
            now = clock.now()
            self._publish(now)
            if now >= self._next_totals:
                self._next_totals = now + _TOTALS_S
                self._write_totals()
            for listener in self.on_tick:
                listener()
            self._schedule_tick()
        self.scheduler.run_due()

    def _run_posted(self) -> None:
        while self._posted:
            self._posted.popleft()()

    def _schedule_tick(self) -> None:
        self.next_tick = clock.now() + _TICK_S
        self.overdue_at = self.next_tick + _PATIENCE_S
        self.regions.expect_tick(self.overdue_at)

    def _publish(self, now: float) -> None:
        self.rank.state["wall_ms"] = (now - self.started) * 1e3
        self.tracker.publish()
        self._steps.publish(saving=self.log.phase == CHECKPOINT)

    def _write_totals(self) -> None:
        with self._lock:
            self._steps.write_totals()
            if self.options.total is None:
                self._steps.check_total(ended=self.log.thread is None)
        self.regions.write()
        for listener in self.on_totals:
            listener()

    def _wait(self) -> None:
        try:
            self.tracker.follow_cuda()
            if self.log.phase != OTHER:
                self.log.switch(OTHER)
            devices.synchronize_all()
        except Exception as error:
            self.tracker.lose(error)

    def _settle(self, end: float) -> None:
        if not self.is_wanted:
            return
        self.read_log(give_up=True)
        self._steps.finish(end)
        self._publish(end)
        self.rank.state.pop("activity", None)
        self._write_totals()
