"""How far a run has come: its step, rate and time left."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nbtrain.record.model import RankRecord, Record
from nbtrain.units import format_ms

# The rate is that of the latest steps, so that it forgets the warm-up.
_RECENT_STEPS = 100


@dataclass(frozen=True)
class Progress:
    """What is not known is None. A job has come as far as its slowest rank."""

    steps: int = 0
    total: int | None = None
    rate: float | None = None  # steps per second
    elapsed_ms: float | None = None
    left_ms: float | None = None
    loss: float | None = None

    def pace(self) -> str | None:
        if not self.rate:
            return None
        if self.rate < 1:
            return f"{format_ms(1e3 / self.rate)}/step"
        return f"{self.rate:,.0f} steps/s" if self.rate >= 99.95 else f"{self.rate:.1f} steps/s"

    def line(self) -> str:
        """All of it in one line of text."""
        parts = [
            f"step {self.steps:,}" + (f"/{self.total:,}" if self.total else ""),
            None if self.loss is None else f"loss {self.loss:.4g}",
            self.pace(),
            None if self.elapsed_ms is None else format_ms(self.elapsed_ms),
            None if self.left_ms is None else f"{format_ms(self.left_ms)} left",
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
    rate, loss, reached_ms = _recent(rank, steps)
    running = record.status == "running"
    left_ms = (total - steps) / rate * 1e3 if total and rate and running else None
    elapsed = [ms for ms in (record.wall_ms, reached_ms) if ms is not None]
    return Progress(steps, total, rate, max(elapsed, default=None), left_ms, loss)


def progress_line(record: Record) -> str:
    """The run's name, its progress and a job's first note, with nothing that a terminal would obey."""
    name = record.meta.get("name") or "nbtrain"
    line = "; ".join([f"{name}: {progress_of(record).line()}", *record.meta.get("notes", [])[:1]])
    return "".join(character if character.isprintable() else " " for character in line)


def _recent(rank: RankRecord, steps: int) -> tuple[float | None, float | None, float | None]:
    rows = rank["steps"].columns(("start_s", "step_ms", "loss", "nan_loss"), max(steps - _RECENT_STEPS, 0))
    starts = rows["start_s"]
    if not len(starts):
        return None, None, None
    last_ms = float(rows["step_ms"][-1])
    reached_ms = float(starts[-1]) * 1e3 + (last_ms if math.isfinite(last_ms) else 0)
    span_s = reached_ms / 1e3 - float(starts[0])
    loss = float(rows["loss"][-1])
    return (
        len(starts) / span_s if span_s > 0 else None,
        loss if rows["nan_loss"][-1] or not math.isnan(loss) else None,
        reached_ms if math.isfinite(reached_ms) else None,
    )
