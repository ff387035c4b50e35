"""One rank's steps in a few figures."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nbtrain.analysis.breakdown import TRAINING, Breakdown
from nbtrain.analysis.window import (
    Flags,
    Floats,
    Window,
    largest,
    measured,
    median,
    total,
    without,
)
from nbtrain.record.model import RankRecord
from nbtrain.record.schema import PHASES


@dataclass(frozen=True)
class Summary:
    """What a report says first. A figure that was not measured is None, and such a phase has no key.

    "Steady" steps are timed, past warm-up and not slowed by a deep dive. When there are none, the other
    timed steps stand in for them and `steady_steps` is 0. Phases are keyed by name ("data"), in order.
    """

    steps: int
    steady_steps: int
    warmup_steps: int
    instrumented_steps: int
    prefills: int
    skipped_steps: int  # by the loss scaler
    untimed_steps: int  # their timings were dropped
    breakdown: Breakdown

    # The typical step: the median of the steady steps, without validation, saves and rollouts.
    step_ms: float | None
    p25_ms: float | None
    p75_ms: float | None
    p95_ms: float | None
    phases: dict[str, float]  # sums to `step_ms`; never holds "eval" or "checkpoint"
    # The average step: all of the breakdown but its one-off costs, divided by the number of steps. It is
    # what one more step adds to the wall time, and the base of every rate.
    mean_ms: float | None
    mean_phases: dict[str, float]  # sums to `mean_ms`
    # The host's side of the typical step, on CUDA.
    host_step_ms: float | None
    host_phases: dict[str, float]  # sums to `host_step_ms`

    samples: float | None  # in a typical step
    samples_per_second: float | None
    tokens: float | None  # in a typical step, without padding
    tokens_per_second: float | None
    padding_share: float | None  # of all token positions, where there was a mask

    peak_bytes: int | None  # of the whole profile
    step_peak_bytes: int | None  # of the typical step
    eval_peak_bytes: int | None
    end_bytes: int | None  # after the last step
    reserved_bytes: int | None  # the highest
    alloc_retries: int | None

    @property
    def iqr_ms(self) -> float | None:
        return None if self.p25_ms is None or self.p75_ms is None else self.p75_ms - self.p25_ms


def summarize(rank: RankRecord, *, recent: int | None = None) -> Summary:
    """Summarise all of a rank's steps, or, at a cost that does not grow with the run, the last `recent`."""
    return summarize_window(Window(rank, recent))


def summarize_window(window: Window) -> Summary:
    timed = np.isfinite(window.train_ms)
    chosen = window.steady if window.steady_count else timed
    times = window.train_ms[chosen]
    p25, p50, p75, p95 = np.percentile(times, [25, 50, 75, 95]).tolist() if len(times) else [None] * 4

    breakdown = window.derive(Breakdown)
    count = int(breakdown.timed.sum())
    mean_phases = {
        phase: ms / count
        for phase, ms in breakdown.recurring().items()
        if count and (ms or phase not in ("eval", "checkpoint"))
    }
    mean_ms = sum(mean_phases.values()) if count else None

    host = _host_train_ms(window)
    host_ms = median(host[chosen])

    samples, tokens = (window[name][window[name] > 0] for name in ("samples", "tokens"))
    masked = np.isfinite(window["padding_tokens"]) & (window["tokens"] > 0)
    padding = float(window["padding_tokens"][masked].sum())
    levels = measured(window["end_bytes"])
    peaks = [largest(window["peak_bytes"]), largest(window["eval_peak_bytes"])]
    if window.is_whole_run:
        peaks.append(window.state.get("peak_bytes"))
    return Summary(
        steps=len(window),
        steady_steps=window.steady_count,
        warmup_steps=int(window.warming_up.sum()),
        instrumented_steps=int(window["instrumented"].sum()),
        prefills=int(window.prefills.sum()),
        skipped_steps=int(window["skipped"].sum()),
        untimed_steps=int((~timed).sum()),
        breakdown=breakdown,
        step_ms=p50,
        p25_ms=p25,
        p75_ms=p75,
        p95_ms=p95,
        phases=_split(window, _middle(window.train_ms, chosen), p50),
        mean_ms=mean_ms,
        mean_phases=mean_phases,
        host_step_ms=host_ms,
        host_phases=_split(window, _middle(host, chosen), host_ms, side="host_"),
        samples=median(samples),
        samples_per_second=_rate(samples, mean_ms),
        tokens=median(tokens),
        tokens_per_second=_rate(tokens, mean_ms),
        padding_share=padding / (padding + float(window["tokens"][masked].sum())) if masked.any() else None,
        peak_bytes=_whole(max((peak for peak in peaks if peak is not None), default=None)),
        step_peak_bytes=_whole(median(window["peak_bytes"][chosen])),
        eval_peak_bytes=_whole(largest(window["eval_peak_bytes"])),
        end_bytes=int(levels[-1]) if len(levels) else None,
        reserved_bytes=_whole(largest(window["reserved_bytes"])),
        alloc_retries=_whole(total(window["alloc_retries"])),
    )


def final_loss(window: Window) -> float | None:
    """The mean over the last tenth of the steps, or NaN if the last loss was."""
    if window["nan_loss"][-1:].any():
        return math.nan
    last = measured(window["loss"][-max(len(window) // 10, 1) :])
    return float(last.mean()) if len(last) else None


def joint_rate(rates: Iterable[float | None]) -> float | None:
    """The ranks' rates together, if all are known."""
    known = list(rates)
    return sum(filter(None, known)) if known and all(known) else None


def _rate(counts: Floats, step_ms: float | None) -> float | None:
    return float(counts.mean()) / step_ms * 1e3 if len(counts) and step_ms else None


def _host_train_ms(window: Window) -> Floats:
    aside = (window[name] for name in ("host_eval_ms", "host_checkpoint_ms", "inference_ms"))
    return np.maximum(without(window["host_step_ms"], *aside), 0.0)


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)


def _middle(times: Floats, chosen: Flags) -> Flags:
    """The chosen steps that are nearest the median: the middle half."""
    known = measured(times[chosen])
    if not len(known):
        return np.zeros_like(chosen)
    quarter = len(known) // 4
    known.partition((quarter, len(known) - 1 - quarter))
    middle: Flags = chosen & (times >= known[quarter]) & (times <= known[-1 - quarter])
    return middle


def _split(window: Window, rows: Flags, step_ms: float | None, side: str = "") -> dict[str, float]:
    """Split `step_ms` as these rows are split. The phases' own medians would not add up to it."""
    if step_ms is None:
        return {}
    sums = {}
    for phase in (phase for phase in PHASES if phase in TRAINING or phase == "overhead"):
        times = window[f"{side}{phase}_ms"][rows]
        if phase == "other":
            times = np.maximum(without(times, window["inference_ms"][rows]), 0.0)
        if (ms := total(times)) is not None:
            sums[phase] = ms
    whole = sum(sums.values())
    return {phase: step_ms * ms / whole if whole > 0 else 0.0 for phase, ms in sums.items()}
