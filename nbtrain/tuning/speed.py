"""The search for speed: add one setting at a time to the winners so far, then confirm them together."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from nbtrain.analysis.intervals import Ratio, speed_ratio
from nbtrain.tuning.measurements import CHECKED_STEPS, MIN_TIMED_STEPS, Choice, Timing
from nbtrain.tuning.numerics import Judge
from nbtrain.tuning.search import EPOCH_SHARE, OutOfTime, Search, TuningError, key_of
from nbtrain.tuning.settings.base import Setting
from nbtrain.units import format_count

# A smaller gain is not worth a change.
MIN_SPEEDUP = 1.05
# A setting is skipped if the phases that it could shorten are less than this share of a step.
MIN_SHARE = 0.04
MAX_ROUNDS = 4
# A trial is cut short when its steps take this many times as long as the winners'.
HOPELESS = 3.0
MIN_CONFIRMING_PAIRS, MAX_CONFIRMING_PAIRS = 3, 8
# Confirming stops early once the interval's ends are within this ratio.
NARROW_INTERVAL = 1.15
# The spread of repeated trials that is assumed until there are some, and how many trials it counts for.
PRIOR_SPREAD, PRIOR_WEIGHT = 0.02, 2
# A loser gets a second try once the winners have made the step this much faster: it may matter more then.
RETRY_SPEEDUP = 1.25
# A longer start-up than the baseline's by less than this is noise.
MIN_STARTUP_MS = 500.0


def _ratio(before: list[Timing], after: list[Timing]) -> Ratio:
    a, b = ([np.maximum(timing.steps_ms, 1e-6) for timing in side] for side in (before, after))
    return speed_ratio(a, b, np.mean)


def _typical_ms(timings: list[Timing]) -> float:
    return statistics.median(timing.step_ms for timing in timings)


class SpeedSearch(Search):
    goal = "speed"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._chosen: Choice = {}
        self._timings: dict[str, list[Timing]] = defaultdict(list)
        self._tried: dict[str, float] = {}  # each change, with the winners' speed-up at the time
        self._tried_names: set[str] = set()
        self._since_chosen_ran = 0
        self._pairs: list[tuple[Timing, Timing]] = []  # the baseline and the winners, on fresh trials

    def explore(self) -> None:
        self._measure_baseline()
        for change in self._changes():
            if self.remaining_s - self._reserve_s() < 2 * self.cost_s(self._chosen):
                break
            try:
                self._try(change)
            except OutOfTime:
                break
        if self._chosen:
            self._confirm()
        self._try_larger_batch()

    def _measure_baseline(self) -> None:
        max_epoch_s = min(EPOCH_SHARE * self.plan.time_limit, 60.0)
        first = self.take_survey(batches="record", max_epoch_s=max_epoch_s)
        if first.status != "ok":
            raise TuningError(
                f'the code runs out of memory as written ({first.error}); goal="memory", or --goal memory, '
                f"finds what fits\n\n{first.details}".strip()
            )
        if first.timing is None:
            raise TuningError(
                f"the code makes {format_count(first.steps, 'optimizer step')}, too few to time; "
                f"let it make at least {CHECKED_STEPS + MIN_TIMED_STEPS}, and more after any compilation"
            )
        self.outcome.whole_epochs = first.timing.whole_epochs
        self._request = replace(
            self._request, batches="replay", max_epoch_s=max_epoch_s * first.timing.whole_epochs
        )
        second = self.measure({}, "Timing the code as written")
        if second.timing is None or second.numerics is None or first.numerics is None:
            raise TuningError(
                f"the code ran once, but not a second time: {second.error}\n\n{second.details}".strip()
            )
        self.judge = Judge(first.numerics, second.numerics)
        if not self.judge.can_judge:
            self.outcome.notes.append(
                "The loss or the gradients are not finite as written, so they were not compared."
            )
        self._record({}, second.timing)
        self.row({}).speedup, self.row({}).verdict = 1.0, "baseline"

    def _record(self, choice: Choice, timing: Timing) -> None:
        self._timings[key_of(choice)].append(timing)
        self.row(choice).step_ms = _typical_ms(self._timings[key_of(choice)])

    def _time(self, choice: Choice, activity: str, reserve_s: float = 0.0) -> Timing | None:
        """None if the trial failed or changed the results; its row then says why."""
        new = choice not in ({}, self._chosen) and "batch_size" not in choice
        to_beat_ms = self.row(self._chosen).step_ms if new else math.inf
        result = self.measure(choice, activity, reserve_s=reserve_s, max_step_ms=HOPELESS * to_beat_ms)
        if result.status != "ok":
            return None
        if choice and "batch_size" not in choice and not self.check_numerics(choice, result):
            return None
        # Part of an epoch leaves out what comes between epochs, so it can show a loss but not a gain.
        timing = result.timing
        if timing is None or (
            timing.whole_epochs != self.outcome.whole_epochs and timing.step_ms < to_beat_ms
        ):
            self.row(choice).verdict = "too few steady steps to time"
            return None
        self._record(choice, timing)
        return timing

    def _reserve_s(self) -> float:
        """The time that confirming the winners will need."""
        pair_s = self.cost_s({}) + self.cost_s(self._chosen)
        return min(1.2 * MIN_CONFIRMING_PAIRS * pair_s, self.plan.time_limit / 2) if self._chosen else 0.0

    def _obstacle(self, setting: Setting) -> str | None:
        if (obstacle := setting.obstacle(self.survey, self._chosen)) is not None:
            return obstacle
        # The profile is the baseline's, and the winners have made the rest of the step a larger part of it.
        share = self.survey.share(*setting.phases)
        if share * self.row(self._chosen).speedup < MIN_SHARE and self.survey.shares and not self.plan.named:
            return f"{' and '.join(setting.phases)} time is {share:.0%} of a step"
        return None

    def _priority(self, setting: Setting) -> tuple[bool, float]:
        pointed_to = any(kind in self.survey.findings for kind in setting.findings)
        return pointed_to, setting.promise * self.survey.share(*setting.phases)

    def _candidates(self) -> Iterator[tuple[Setting, Choice]]:
        for setting in sorted(self.settings_for_goal(), key=self._priority, reverse=True):
            if setting.name != "batch_size" and self._obstacle(setting) is None:
                for proposal in setting.proposals(self.survey, self._chosen):
                    change = {name: value for name, value in proposal.items() if name in self.plan.settings}
                    if self._chosen | change != self._chosen:
                        yield setting, change

    def _with(self, change: Choice) -> Choice:
        needless = {
            other for name in change for other in self.plan.settings[name].makes_needless(change[name])
        }
        return {name: value for name, value in (self._chosen | change).items() if name not in needless}

    def _changes(self) -> Iterator[Choice]:
        """The most promising change that is left, given the winners so far. Second tries come last."""
        while True:
            speedup, candidates = self.row(self._chosen).speedup, list(self._candidates())
            new = [pair for pair in candidates if key_of(pair[1]) not in self._tried]
            again = [
                (setting, change)
                for setting, change in candidates
                if speedup >= RETRY_SPEEDUP * self._tried.get(key_of(change), math.inf)
            ]
            if not new and not again:
                return
            change = (new or again)[0][1]
            choice = self._with(change)
            yield change
            undecided = self.row(choice).verdict in ("no gain", "within the noise")
            self._tried[key_of(change)] = speedup if undecided else math.inf

    def _spread(self) -> float:
        """The standard deviation of one trial's log time, pooled over all repeated trials."""
        groups = [np.log([timing.step_ms for timing in each]) for each in self._timings.values() if each]
        squares = sum(float(((logs - logs.mean()) ** 2).sum()) for logs in groups)
        freedom = sum(len(logs) - 1 for logs in groups)
        return math.sqrt((squares + PRIOR_WEIGHT * PRIOR_SPREAD**2) / (freedom + PRIOR_WEIGHT))

    def _try(self, change: Choice) -> None:
        """Take turns between the winners so far and the winners with `change`, until it is decided."""
        chosen, choice = self._chosen, self._with(change)
        activity, gains = f"Trying {self.describe(change)}", []
        self._tried_names |= change.keys()
        for rounds in range(1, MAX_ROUNDS + 1):
            # One trial of the winners serves the first round of two changes.
            if rounds > 1 or self._since_chosen_ran > 1:
                self._time(chosen, activity, self._reserve_s())
                self._since_chosen_ran = 0
            self._since_chosen_ran += 1
            if (timing := self._time(choice, activity, self._reserve_s())) is None:
                return
            recent = self._timings[key_of(chosen)][-3 if rounds == 1 else -1 :]
            gains.append(math.log(_typical_ms(recent) / timing.step_ms))
            gain, error = statistics.fmean(gains), self._spread() * math.sqrt(2 / rounds)
            row = self.row(choice)
            row.speedup = self.row(chosen).speedup * math.exp(gain)
            row.startup_ms, row.break_even_steps = self._break_even(choice)
            # On a noisy machine one bad trial is not enough to lose by, and only repeats show the noise.
            noise_is_known = any(len(timings) > 1 for timings in self._timings.values())
            if noise_is_known and gain + error * (rounds == 1) < math.log(MIN_SPEEDUP):
                row.verdict = "slower" if gain < -max(2 * error, math.log(MIN_SPEEDUP)) else "no gain"
                return
            if rounds > 1 and gain >= max(math.log(MIN_SPEEDUP), 2 * error):
                row.verdict, self._chosen, self._since_chosen_ran = "faster", choice, 0
                return
        self.row(choice).verdict = "within the noise"

    def _break_even(self, choice: Choice) -> tuple[float, float]:
        """The first trial's extra start-up time, before any cache, and the steps that earn it back."""
        baseline, own = self._timings[key_of({})], self._timings[key_of(choice)]
        extra_ms = max(own[0].startup_ms - statistics.median(timing.startup_ms for timing in baseline), 0.0)
        if choice != self._chosen and self.row(self._chosen).startup_ms > extra_ms:
            extra_ms = self.row(self._chosen).startup_ms
        if extra_ms < MIN_STARTUP_MS:
            return math.nan, math.nan
        saved_ms = _typical_ms(baseline) * (1 - 1 / self.row(choice).speedup)
        return extra_ms, math.ceil(extra_ms / saved_ms) if saved_ms > 0 else math.inf

    def _confirm(self) -> None:
        """The trials that picked the winners favour them, so the speed-up is measured on new ones."""
        while len(self._pairs) < MAX_CONFIRMING_PAIRS:
            if self.remaining_s < self.cost_s({}) + self.cost_s(self._chosen):
                raise OutOfTime
            activity = f"Confirming {self.describe(self._chosen)}: pair {len(self._pairs) + 1}"
            # Each side goes first in every other pair, so that a drift favours neither.
            order = [{}, self._chosen][:: -1 if len(self._pairs) % 2 else 1]
            timings = {bool(choice): self._time(choice, activity) for choice in order}
            before, after = timings[False], timings[True]
            if before is None or after is None:
                self._chosen = {}
                return
            self._pairs.append((before, after))
            if len(self._pairs) >= MIN_CONFIRMING_PAIRS:
                _, low, high = self._confirmed_ratio()
                if high < MIN_SPEEDUP or (low > MIN_SPEEDUP and high / low < NARROW_INTERVAL):
                    return

    def _confirmed_ratio(self) -> Ratio:
        return _ratio([pair[0] for pair in self._pairs], [pair[1] for pair in self._pairs])

    def _try_larger_batch(self) -> None:
        setting = self.plan.settings.get("batch_size")
        if setting is None or setting.obstacle(self.survey, self._chosen) is not None:
            return
        if self.remaining_s < 3 * self.cost_s(self._chosen):
            raise OutOfTime
        change = setting.proposals(self.survey, self._chosen)[0]
        choice, factor = self._chosen | change, change["batch_size"] / (self.survey.batch_size or 1)
        self._tried_names.add("batch_size")
        self._request = replace(self._request, batches=None)
        if (timing := self._time(choice, f"Trying {self.describe(change)}")) is not None:
            gain = factor * _typical_ms(self._timings[key_of(self._chosen)]) / timing.step_ms
            row = self.row(choice)
            row.speedup, row.verdict = self.row(self._chosen).speedup * gain, "changes learning"
            if gain >= MIN_SPEEDUP**2:
                self.outcome.larger_batch = change["batch_size"], gain

    def conclude(self) -> None:
        outcome = self.outcome
        if not self._timings[key_of({})]:
            return
        outcome.speedup, outcome.interval = 1.0, (1.0, 1.0)
        for setting in self.settings_for_goal():
            if setting.name not in self._tried_names:
                reason = self._obstacle(setting)
                outcome.unfinished |= reason is None and bool(setting.proposals(self.survey, self._chosen))
                outcome.not_tried[setting.name] = reason or "the search ended first"
        outcome.unfinished |= any(
            row.status == "timeout" or row.verdict == "undecided" for row in outcome.rows
        )
        if not self._chosen:
            return
        row, confirmed = self.row(self._chosen), len(self._pairs) >= MIN_CONFIRMING_PAIRS
        every = self._timings[key_of({})], self._timings[key_of(self._chosen)]
        ratio = self._confirmed_ratio() if confirmed else _ratio(*every)
        # The later rows were measured against the winners.
        correction = ratio.value / row.speedup
        for later in outcome.rows[outcome.rows.index(row) :]:
            later.speedup *= correction
        # Unconfirmed trials include the lucky ones, so they must show more.
        if ratio.value < MIN_SPEEDUP or ratio.low <= (1.0 if confirmed else MIN_SPEEDUP**2):
            row.verdict = "not confirmed"
            outcome.doubtful = self.describe(self._chosen)
            # With more time, more pairs could have settled it.
            outcome.unfinished |= len(self._pairs) < MAX_CONFIRMING_PAIRS and ratio.high >= MIN_SPEEDUP
            return
        row.verdict = "best"
        row.startup_ms, row.break_even_steps = self._break_even(self._chosen)
        outcome.best, outcome.description, outcome.confirmed = (
            self._chosen,
            self.describe(self._chosen),
            confirmed,
        )
        outcome.speedup, outcome.interval = ratio.value, (ratio.low, ratio.high)
