"""What the searches for speed and for memory share: the time limit, the survey and the table."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from nbtrain.analysis.gpu_specs import Gpu
from nbtrain.errors import NbtrainError
from nbtrain.record.secrets import redact_text
from nbtrain.tuning.measurements import Choice, Measurement, Numerics, Request, RunTrial
from nbtrain.tuning.numerics import Judge
from nbtrain.tuning.settings.base import Lines, Setting
from nbtrain.tuning.survey import Survey
from nbtrain.units import format_bytes
from nbtrain.views.report.tuning_outcome import Outcome, Row

# A trial times this share of the time limit, within these bounds in seconds.
TIMED_SHARE, MIN_TIMED_S, MAX_TIMED_S = 1 / 150, 0.3, 5.0


class TuningError(NbtrainError, RuntimeError):
    """The code cannot be tuned as it is written."""


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Plan:
    settings: Mapping[str, Setting]  # those that may be tried
    time_limit: float
    memory_limit: int | None = None
    named: bool = False  # the user listed the settings, so each is tried however little it promises
    gpu: Gpu | None = None  # to forecast for
    start_s: float = 0.0  # what the code spends on starting Python, which a trial does not
    # A choice in the user's source; with True, only in words.
    write: Callable[[Choice, Survey, bool], Lines] = lambda choice, survey, in_words: Lines()


class Search:
    """Fills in an `Outcome`. The trials and the clock are passed in."""

    goal = ""

    def __init__(
        self, plan: Plan, run_trial: RunTrial, now: Callable[[], float], changed: Callable[[], object]
    ) -> None:
        self.plan, self.outcome = plan, Outcome(self.goal, plan.time_limit)
        self.survey = Survey()
        self.judge: Judge | None = None
        self._run_trial, self._now, self._changed = run_trial, now, changed
        self._deadline = now() + plan.time_limit - plan.start_s  # measuring that took as long
        if plan.start_s:
            self.outcome.spent_s["Timing Python's start"] = plan.start_s
        self._rows: dict[str, Row] = {}
        self._costs_s: dict[str, float] = {}
        seconds = min(max(TIMED_SHARE * plan.time_limit, MIN_TIMED_S), MAX_TIMED_S)
        self.request = Request(seconds=seconds, memory_limit=plan.memory_limit)

    def run(self) -> None:
        """An interrupt ends it early, with what is known."""
        try:
            with suppress(OutOfTime):
                self.explore()
            self.outcome.status = "finished"
        except KeyboardInterrupt:
            self.outcome.status = "interrupted"
        for row in self.outcome.rows:
            if not row.verdict and row.settings:
                row.verdict = "undecided"
            if row.status == "running":
                row.status = "interrupted"
        self.outcome.activity = ""
        self.conclude()
        if self.outcome.best:
            self.outcome.code = self.plan.write(
                self.outcome.best, self.survey, bool(self.outcome.bad_lines)
            ).code
        if self.judge is not None and not self.judge.repeats_itself:
            self.outcome.notes.append(
                "Two runs of the code as written gave different gradients on the same batches, so the check "
                "of the loss is weak. Seed every random number generator that it uses."
            )

    def explore(self) -> None:
        raise NotImplementedError

    def conclude(self) -> None:
        """Settle the outcome from the trials so far, however the search ended."""

    @property
    def remaining_s(self) -> float:
        return self._deadline - self._now()

    def cost_s(self, choice: Choice) -> float:
        """How long the latest trial of a choice took."""
        return self._costs_s.get(key_of(choice), 0.0)

    def describe(self, choice: Choice) -> str:
        parts = [self.plan.settings[name].describe(value) for name, value in choice.items()]
        return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]])) or "as written"

    def row(self, choice: Choice) -> Row:
        if key_of(choice) not in self._rows:
            self._rows[key_of(choice)] = Row(dict(choice))
            self.outcome.rows.append(self._rows[key_of(choice)])
        return self._rows[key_of(choice)]

    def trial(self, choice: Choice, activity: str, timeout: float, **changes: Any) -> Measurement:
        """One that has no row in the table."""
        if timeout <= 0:
            raise OutOfTime
        began = self._now()
        self.outcome.activity = activity
        self._changed()
        request = replace(self.request, choice=choice, timeout=timeout if math.isfinite(timeout) else None)
        try:
            result = self._run_trial(replace(request, **changes))
        finally:
            spent, part = self.outcome.spent_s, activity.partition(": ")[0]
            spent[part] = spent.get(part, 0.0) + self._now() - began
        result.error, result.details = result.error and redact_text(result.error), redact_text(result.details)
        return result

    def measure(
        self, choice: Choice, activity: str, *, reserve_s: float = 0.0, **changes: Any
    ) -> Measurement:
        """One trial, which may use all the time but `reserve_s`. Its row gets the status and the peak."""
        timeout = self.remaining_s - reserve_s
        if timeout <= 0:
            raise OutOfTime
        row, began = self.row(choice), self._now()
        if not row.trials:
            row.status = "running"
        result = self.trial(choice, activity, timeout, **changes)
        if not choice and result.timing is not None and result.timing.timed_s:
            self.outcome.trial_start_s = (
                self._now() - began - result.timing.timed_s - result.timing.finishing_s
            )
        if changes.get("perturbed"):
            return result
        if result.status != "timeout":
            # Only the first trial goes on to the code's end.
            once_s = result.timing.finishing_s if result.timing and changes.get("resurvey") else 0.0
            self._costs_s[key_of(choice)] = self._now() - began - once_s
        limit = self.request.memory_limit
        if result.status == "ok" and limit is not None and (result.peak_bytes or 0) > limit:
            result.status, result.error = "out of memory", f"its peak is over {format_bytes(limit)}"
        if result.status == "timeout":
            result.error = "the time limit came first"
            if row.trials:
                raise OutOfTime
        row.trials += 1
        row.status, row.error, row.details = result.status, result.error, result.details
        row.peak_bytes = math.nan if result.peak_bytes is None else result.peak_bytes
        self.outcome.memory_source = result.memory_source or self.outcome.memory_source
        if result.status != "ok":
            row.verdict = result.error or result.status
        return result

    def take_survey(self, **changes: Any) -> Measurement:
        """Profile the code as written. Only running out of memory is left to the caller."""
        first = self.measure({}, "Profiling the code as written", **changes)
        if first.status == "timeout":
            raise OutOfTime
        if first.survey is None:
            raise TuningError(
                f"the code fails as written, in a trial: {first.error}\n\n{first.details}".strip()
            )
        if first.status == "ok" and not first.steps:
            raise TuningError(
                "no optimizer step was seen, and tuning needs a training loop with a torch.optim optimizer; "
                "to time other code, use nbtrain.sweep"
            )
        self.survey = first.survey
        self.request = replace(self.request, survey=first.survey)
        self.outcome.device = first.survey.device_name or first.survey.device
        self.survey.total_steps = first.steps if first.finished else first.survey.total_steps
        return first

    def check_numerics(self, choice: Choice, result: Measurement) -> bool:
        """Put the agreement in the choice's row, and say whether it may be used."""
        judge, row = self.judge, self.row(choice)
        if judge is None or not judge.can_judge or result.numerics is None:
            return True
        approximate = any(self.plan.settings[name].approximate for name in choice)
        if approximate and judge.perturbed is None and judge(result.numerics).level == "differs":
            baseline = {name: value for name, value in choice.items() if name == "batch_size"}
            noisy = self.measure(
                baseline, "Measuring the code's own noise", batches="replay", perturbed=True, seconds=0
            )
            if noisy.status == "timeout":
                raise OutOfTime
            judge.add_perturbed(noisy.numerics or Numerics())
        row.numerics, row.numerics_reason = judge(result.numerics, approximate=approximate)
        if row.numerics == "differs":
            row.verdict = f"rejected: {row.numerics_reason}"
        return row.numerics != "differs"

    def settings_for_goal(self) -> list[Setting]:
        return [setting for setting in self.plan.settings.values() if self.goal in setting.goals]


def key_of(choice: Choice) -> str:
    return repr(sorted(choice.items()))
