"""How far a run has come: its step, rate and time left."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from nbtrain.analysis.window import MAX_WARMUP_STEPS
from nbtrain.record.model import RankRecord, Record
from nbtrain.units import format_ms
from nbtrain.views.charts.baseline import speed_against_baseline
from nbtrain.views.charts.timeline import PAUSE_COLUMNS, timeline_of

# The rate is that of the latest steps: a whole number of the periods between validations, where those are
# known, since whatever else ends an epoch then counts as often as it comes.
_RECENT_STEPS, _MAX_RECENT_STEPS = 100, 2000
# A loop is paused when no step has ended for this long, and for three times as long as a step takes.
_PAUSE_MS = 3000


@dataclass(frozen=True)
class Progress:
    """What is not known is None. A job has come as far as its slowest rank."""

    steps: int = 0
    total: int | None = None
    rate: float | None = None  # steps per second, without validation and saves
    elapsed_ms: float | None = None
    left_ms: float | None = None
    loss: float | None = None
    epoch: int | None = None  # counted from 1
    total_epochs: int | None = None
    pause: str | None = None  # what the loop is doing while no step ends, which is shown in the rate's place
    activity: str | None = None  # the part of `pause` that names it
    long_pause: bool = False  # so long that the time left is out of date

    def rate_text(self) -> str | None:
        if not self.rate:
            return None
        if self.rate < 1:
            return f"{format_ms(1e3 / self.rate)}/step"
        return f"{self.rate:,.0f} steps/s" if self.rate >= 99.95 else f"{self.rate:.1f} steps/s"

    def line(self) -> str:
        """All of it in one line of text."""
        parts = [
            f"step {self.steps:,}" + (f"/{self.total:,}" if self.total else ""),
            self.epoch and f"epoch {self.epoch:,}" + (f"/{self.total_epochs:,}" if self.total_epochs else ""),
            None if self.loss is None else f"loss {self.loss:.4g}",
            self.pause or self.rate_text(),
            None if self.elapsed_ms is None else format_ms(self.elapsed_ms),
            None if self.left_ms is None or self.long_pause else f"{format_ms(self.left_ms)} left",
        ]
        return ", ".join(part for part in parts if part)


def progress_of(record: Record) -> Progress:
    """The cost does not depend on the run's length."""
    if not record.ranks:
        return Progress()
    rank = min(record.ranks, key=lambda rank: len(rank["steps"]))
    steps = len(rank["steps"])
    total = rank.state.get("total_steps")
    if total is not None and total < steps:
        total = None
    pauses = timeline_of(rank).pauses
    period = pauses["eval_ms"].period or 1
    count = min(max(_RECENT_STEPS // period, 1) * period, _MAX_RECENT_STEPS)
    rate, loss, reached_ms = _recent(rank, max(steps - count, min(MAX_WARMUP_STEPS, steps // 2)))
    running, left_ms = record.status == "running", None
    if total and rate and running:
        left_ms = (total - steps) / rate * 1e3 + sum(each.left_ms(steps, total) for each in pauses.values())
    elapsed_ms = max((ms for ms in (record.wall_ms, reached_ms) if ms is not None), default=None)
    epoch, epochs = rank.state.get("epoch"), rank.state.get("total_epochs")
    epoch = None if epoch is None else int(epoch) + 1
    if epoch and epochs and epochs < epoch:
        epochs = None
    progress = Progress(steps, total, rate, elapsed_ms, left_ms, loss, epoch, epochs)
    return _with_pause(progress, rank, reached_ms) if running else progress


def _with_pause(progress: Progress, rank: RankRecord, reached_ms: float | None) -> Progress:
    idle_ms = 0.0 if reached_ms is None else rank.state.get("wall_ms", 0) - reached_ms
    long = progress.rate is not None and idle_ms > max(_PAUSE_MS, 3e3 / progress.rate)
    activity = rank.state.get("activity")
    parts = [activity and f"in {activity}", f"{format_ms(idle_ms)} since the last step" if long else None]
    return replace(progress, pause=", ".join(filter(None, parts)) or None, activity=activity, long_pause=long)


def progress_line(record: Record, progress: Progress | None = None) -> str:
    """The run's name, its progress and a job's first note, with no control characters."""
    name = record.meta.get("name") or "nbtrain"
    line = f"{name}: {(progress or progress_of(record)).line()}"
    if speed := speed_against_baseline(record):
        line += f", {speed.text} the speed of {speed.name}"
    line = "; ".join([line, *record.meta.get("notes", [])[:1]])
    return "".join(character if character.isprintable() else " " for character in line)


def _recent(rank: RankRecord, first: int) -> tuple[float | None, float | None, float | None]:
    rows = rank["steps"].columns(("start_s", "step_ms", "loss", "nan_loss", *PAUSE_COLUMNS), first)
    starts = rows["start_s"]
    if not len(starts):
        return None, None, None
    last_ms = float(rows["step_ms"][-1])
    reached_ms = float(starts[-1]) * 1e3 + (last_ms if math.isfinite(last_ms) else 0)
    paused_ms = sum(float(np.fmax(rows[column], 0).sum()) for column in PAUSE_COLUMNS)
    span_s = (reached_ms - paused_ms) / 1e3 - float(starts[0])
    loss = float(rows["loss"][-1])
    return (
        len(starts) / span_s if span_s > 0 else None,
        loss if rows["nan_loss"][-1] or not math.isnan(loss) else None,
        reached_ms if math.isfinite(reached_ms) else None,
    )
