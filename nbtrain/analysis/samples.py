"""One side of a comparison: the figures that it needs from a run, a benchmark, or repeats of either."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from nbtrain.analysis.summary import summarize
from nbtrain.analysis.window import Floats, Window, measured
from nbtrain.errors import ArgumentError
from nbtrain.record.model import Record

_ENVIRONMENT = ("torch", "cuda", "python", "threads", "matmul_precision", "cudnn_benchmark", "deterministic")
_MODEL = ("name", "parameters", "dtype", "autocast", "compiled", "wrapper")
_LOADER = ("batch_size", "num_workers", "pin_memory", "persistent_workers")


@dataclass(frozen=True, eq=False)
class Side:
    """`times` holds a series for each repeat. All else describes the repeat of median speed."""

    name: str | None
    unit: Literal["step", "call"]
    times: Sequence[Floats]
    time_source: str | None = None
    samples: float | None = None  # in a typical step, over all ranks
    phases: dict[str, float] = field(default_factory=dict)  # of the typical step
    mean_phases: dict[str, float] = field(default_factory=dict)  # of the average step
    peak_bytes: int | None = None
    memory_source: str | None = None
    losses: Floats = field(default_factory=lambda: np.empty(0))
    diverged: bool = False  # the last loss was measured, and is NaN
    settings: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def count(self) -> int:
        return sum(map(len, self.times))


def side_of_record(record: Record, label: str) -> Side:
    """`label` names the argument in an error."""
    summaries = [(summarize(rank), rank) for rank in list(record.ranks)]
    timed = [(summary, rank) for summary, rank in summaries if summary.step_ms]
    if not timed:
        raise ArgumentError(
            f"{label} has no timed steps to compare; profile a training loop, mark its steps with "
            "nbtrain.step(), or time other code with nbtrain.bench"
        )
    # A job goes at the pace of its slowest rank.
    summary, rank = max(timed, key=lambda each: each[0].step_ms or 0)
    window = Window(rank)
    times = window.train_ms[window.steady] if window.steady_count else measured(window.train_ms)
    samples = [each.samples for each, _ in summaries]
    notes = []
    if record.status != "finished":
        notes.append(f"is {'marked as ' if record.status != 'running' else 'still '}{record.status}")
    if not window.steady_count:
        notes.append("has only steps that were warming up or slowed by a deep dive")
    return Side(
        name=record.meta.get("name"),
        unit="step",
        times=[times[times > 0]],
        time_source=rank.state.get("time_source"),
        samples=sum(filter(None, samples)) if all(samples) else None,
        phases=summary.phases,
        mean_phases=summary.mean_phases,
        peak_bytes=max(filter(None, (each.peak_bytes for each, _ in summaries)), default=None),
        memory_source=rank.state.get("memory_source"),
        # Always the first rank's: the slowest may be another one in each run.
        losses=record.ranks[0]["steps"].columns(["loss"])["loss"],
        diverged=bool(record.ranks[0]["steps"].columns(["nan_loss"])["nan_loss"][-1:].any()),
        settings=dict(_settings(record)),
        notes=tuple(notes),
    )


def side_of_repeats(repeats: Sequence[Side]) -> Side:
    middle = sorted(repeats, key=lambda side: float(np.median(side.times[0])))[(len(repeats) - 1) // 2]
    return replace(middle, times=[times for side in repeats for times in side.times])


def _flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _settings(record: Record) -> Iterator[tuple[str, Any]]:
    """The user's config, then what nbtrain saw for itself."""
    yield from _flatten(record.meta.get("config") or {}, "config.")
    state = record.ranks[0].state
    yield "device", state.get("device", {}).get("name")
    yield "ranks", len(record.ranks)
    yield "optimizer", ", ".join(state.get("optimizers", [])) or None
    model: Mapping[str, Any] = max(state.get("models", []), key=lambda m: m.get("parameters", 0), default={})
    yield from ((f"model.{key}", model.get(key)) for key in _MODEL)
    loader: Mapping[str, Any] = next((each for each in state.get("loaders", []) if each.get("training")), {})
    yield from ((f"loader.{key}", loader.get(key)) for key in _LOADER)
    yield from ((key, record.meta.get("environment", {}).get(key)) for key in _ENVIRONMENT)
    yield from ((f"profile.{key}", record.meta.get("options", {}).get(key)) for key in ("sync", "memory"))
