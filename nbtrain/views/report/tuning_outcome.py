"""What a tuning's search fills in, and its report shows."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from nbtrain.views.report.forecast import Forecast


@dataclass(eq=False)
class Row:
    """One combination of settings, and what its trials showed. What was not measured is NaN or None."""

    settings: dict[str, Any]
    status: str = "running"
    error: str | None = None
    details: str = ""
    trials: int = 0
    speedup: float = math.nan
    time_s: float = math.nan  # of the code, or of a step if the number of steps is unknown
    step_ms: float = math.nan
    peak_bytes: float = math.nan
    numerics: str | None = None  # "exact", "close" or "differs"
    numerics_reason: str = ""
    verdict: str = ""
    startup_ms: float = math.nan  # beyond the baseline's
    break_even_steps: float = math.nan

    @property
    def loss_agrees(self) -> bool | None:
        return None if self.numerics is None else self.numerics != "differs"


@dataclass
class Outcome:
    """All that is known of a tuning, during its search or after it."""

    goal: str
    time_limit_s: float
    status: str = "running"
    activity: str = ""
    elapsed_s: float = 0.0
    device: str = ""
    memory_source: str = ""
    rows: list[Row] = field(default_factory=list)
    not_tried: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    unfinished: bool = False  # the time limit or an interrupt cut the search short
    best: dict[str, Any] = field(default_factory=dict)
    description: str = ""  # of `best`: "4 workers and a fused optimizer"
    code: str = ""
    spent_s: dict[str, float] = field(default_factory=dict)  # by activity
    trial_start_s: float = 0.0  # what a trial takes before its first step has ended

    speedup: float = math.nan
    step_speedup: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    confirmed: bool = False
    doubtful: str = ""  # what looked faster, and was not confirmed
    has_total: bool = False  # the number of steps is known, so that the rows' times are the code's
    left_out: list[str] = field(default_factory=list)  # of those times
    projected: bool = True
    total_steps: int | None = None
    ran_lines: bool = False  # the confirming trials ran the edited source
    bad_lines: str = ""  # why the edited source could not be used
    in_a_longer_run: list[tuple[str, Row]] = field(default_factory=list)  # faster steps, but a slow start
    larger_batch: tuple[int, float] | None = None  # its size, and its gain in samples per second

    memory_limit: int | None = None
    batch_size: int | None = None  # as written
    fits_as_written: bool | None = None
    fits_with: str = ""
    max_batch_size: int | None = None
    largest_that_ran: int | None = None  # before the margin was taken off
    weight_bytes: int = 0
    forecast: Forecast | None = None  # for another GPU
    traced_trials: int = 0  # small ones for a forecast, which have no row
    batch_bound: str | None = None  # why it is not larger, if not for memory
    savings: list[tuple[str, int, float, float]] = field(default_factory=list)  # what, bytes, share, speed-up

    @property
    def best_row(self) -> Row:
        return next(row for row in self.rows if row.settings == self.best)

    def whole_s(self, settings: dict[str, Any]) -> float:
        times = (row.time_s for row in self.rows if row.settings == settings)
        return next(times, math.nan) if self.has_total and not self.left_out else math.nan
