"""Gives the deep dives their turns, one at a time.

Nobody knows how long the run will be. So each dive first gets a look of one step, the first of them from
the very start; that is the table of a short run. Steady turns follow, and replace it.
"""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

from nbtrain.capture.dives.base import Dive, Turn
from nbtrain.capture.dives.trips import Trips
from nbtrain.capture.probes.base import Probe
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.source_lines import NOWHERE
from nbtrain.capture.stretch import Stretch

_WARM_UP_STEPS = 2
# A turn ends early after so many batches of validation, and gives up waiting for the device after so many.
_PATIENCE = 8
_MOST_RETRIES = 3


class _Wish(NamedTuple):
    dive: Dive[Any]
    length: int
    rests: bool  # a plain step comes first, so that a short run still has a typical step


class _Result(NamedTuple):
    turn: Turn
    data: Any


class Turns(Probe):
    title = "The deep dives"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._dives = [probe for probe in recorder.probes.values() if isinstance(probe, Dive)]
        self._trips = Trips(recorder.boundaries)
        self._wishes: deque[_Wish] = deque()
        self._wish: _Wish | None = None  # the one under way
        self._ended: tuple[_Wish, _Result] | None = None
        self._results: dict[Dive[Any], _Result] = {}
        self._unwritten: set[Dive[Any]] = set()
        self._pages: list[int] = []  # of the trip under way
        self._turns = self._steps = self._rested = self._retries = self._batches = 0
        self._draining = False  # its steps are over, and it waits for the device to finish them

    def wanted(self) -> bool:
        return bool(self._dives)

    def install(self) -> None:
        recorder = self.recorder
        self._plan(looks=True)
        self.undo(self._close)
        recorder.on_start.append(self.guarded(self._begin))
        recorder.before_cut.append(self.guarded(self._before_cut))
        recorder.on_cut.append(self.guarded(self._after_cut))
        recorder.on_tick.append(self.guarded(self._write_complete))
        recorder.on_stop.append(self.guarded(self._pause))
        recorder.on_finish.append(self.guarded(self._finish))

    def fail(self, error: Exception) -> None:
        super().fail(error)
        for dive in self._dives:
            dive.on = False

    def _plan(self, *, looks: bool) -> None:
        unseen = [dive for dive in self._dives if looks or dive not in self._results]
        current = self._wish and self._wish.dive
        self._wishes = deque(_Wish(dive, 1, False) for dive in unseen if dive is not current)
        for dive in self._dives:
            self._wishes += (_Wish(dive, length, not index) for index, length in enumerate(dive.plan))

    def _begin(self) -> None:
        while self._wishes and self._wish is None:
            wish = self._wishes[0]
            if wish.rests and not (self._rested and self._steps >= _WARM_UP_STEPS):
                return
            dive = self._wishes.popleft().dive
            turn = dive.turn = Turn(self._turns, wish.length, steady=self._steps >= _WARM_UP_STEPS)
            self._wish, self._turns = wish, self._turns + 1
            self._pages, self._batches = [], 0
            self._draining = False
            with dive.for_turn(turn):
                dive.data = dive.guarded(dive.begin)(turn)
            if dive.data is None:
                self._end()

    def _before_cut(self, stretch: Stretch) -> None:
        trips, wish = self._trips, self._wish
        trips.take(stretch, stretch.marks[-1][3])
        if trips.revised and self._steps:
            self._start_over()
        self._steps += trips.steps if trips.looping else 0
        if wish is None:
            self._rested += trips.steps
            return
        dive = wish.dive
        turn = self._book(dive, stretch)
        self._batches += self._draining
        done = trips.looping and turn.steps >= turn.length
        if not self._draining and (done or trips.strays >= _PATIENCE):
            self._pause()
            self._draining = True
        drained = self._draining and (self._batches >= _PATIENCE or dive.guarded(dive.may_end)(dive.data))
        if drained or not dive.on:
            self._end()

    def _book(self, dive: Dive[Any], stretch: Stretch) -> Turn:
        """Close the turn's page for this stretch."""
        trips, turn = self._trips, dive.turn
        assert turn is not None
        stretch.instrumented = True
        if not (trips.evaluates or stretch.lead_in or stretch.spent):
            stretch.rows.append(("turns", {"dive": dive.name, "turn": turn.number}))
        if not self._draining:
            if not (trips.evaluates or stretch.lead_in) or trips.steps:
                self._pages.append(turn.page)
            if trips.steps:
                turn.steps += trips.steps
                turn.counted.update(self._pages)
                self._pages = []
            turn.page += 1
        return turn

    def _start_over(self) -> None:
        """What passed for steps were batches of a first validation, or of gradient accumulation."""
        self._steps = 0
        turns = [result.turn for result in self._results.values()] + [dive.turn for dive in self._dives]
        for turn in filter(None, turns):
            turn.steady, turn.length = False, 0
        self._plan(looks=False)

    def _pause(self) -> None:
        if self._wish is not None and not self._draining:
            dive = self._wish.dive
            dive.guarded(dive.pause)(dive.data)

    def _end(self) -> None:
        wish, self._wish = self._wish, None
        if wish is None or (turn := wish.dive.turn) is None:
            return
        dive, data = wish.dive, wish.dive.data
        try:
            turn.undo.close()
        except Exception as error:
            dive.fail(error)
        dive.turn = dive.data = None
        if data is not None:
            self._ended, self._rested = (wish, _Result(turn, data)), 0

    def _after_cut(self, ended: Stretch) -> None:
        self._judge(ended)
        if self._trips.steps:
            self._begin()

    def _judge(self, ended: Stretch) -> None:
        """Keep a turn that has just ended, unless an earlier one is better."""
        compiled = bool(ended.counts.get("compiles"))
        if self._wish is not None and self._wish.dive.turn is not None:
            self._wish.dive.turn.compiled |= compiled
        if self._ended is None:
            return
        (wish, result), self._ended = self._ended, None
        dive, turn = wish.dive, result.turn
        turn.compiled |= compiled
        useful = bool(turn.counted and dive.guarded(dive.is_useful)(result.data))
        if turn.steady and (turn.compiled or not useful) and self._retries < _MOST_RETRIES:
            self._retries += 1
            self._wishes.append(wish._replace(rests=True))
        turn.steady &= not turn.compiled
        known = self._results.get(dive)
        if useful and (known is None or turn.steady or not known.turn.steady):
            self._results[dive] = result
            self._unwritten.add(dive)

    def _finish(self, stretch: Stretch) -> None:
        if self._wish is None:
            return
        dive, trips = self._wish.dive, self._trips
        turn = dive.turn
        assert turn is not None
        turn.last = True
        # A `break` leaves the last item of `steps()` open.
        stretch.ends_item = self.recorder.boundaries.in_steps
        trips.take(stretch, NOWHERE)
        self._book(dive, stretch)
        if not trips.looping:
            turn.steps, turn.counted = 0, set(range(turn.page))
        self._end()
        self._judge(stretch)

    def _write_complete(self) -> None:
        """So that a run that is killed, or is read while it goes, has its tables."""
        for dive in list(self._unwritten) if self._wish is None else ():
            turn, data = self._results[dive]
            if turn.steady and dive.guarded(dive.is_complete)(data):
                self._write(dive)

    def _write(self, dive: Dive[Any]) -> None:
        self._unwritten.discard(dive)
        turn, data = self._results[dive]
        dive.info.pop("missing", None)
        dive.info.update({"turn": turn.number, "steps": turn.steps, "steady": turn.steady})
        dive.guarded(dive.write)(turn, data)

    def _close(self) -> None:
        self._end()
        for dive in self._dives:
            if dive.on and dive in self._results:
                self._write(dive)
            elif dive.on:
                dive.info.setdefault(
                    "missing",
                    f"The run was too short for {dive.flag}: deep dives take turns, a step or more each. "
                    "Run more steps, or ask for it alone.",
                )
            if "missing" in dive.info:
                self.recorder.rank.note(dive.info["missing"])
        self._results.clear()
