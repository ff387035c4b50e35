"""One rank's steps in a few figures."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nbtrain.analysis.window import Flags, Floats, Window, largest, measured, median, total, without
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
    skipped_steps: int  # by the loss scaler
    untimed_steps: int  # their timings were dropped
    warmup_ms: float | None  # the warm-up steps together, without validation

    # The typical step: the median of the steady steps, without validation, and their spread.
    step_ms: float | None
    p25_ms: float | None
    p75_ms: float | None
    p95_ms: float | None
    phases: dict[str, float]  # sums to `step_ms`; never holds "eval"
    # The average steady step. It is above the typical one when time is lost in bursts, as to a loader.
    mean_ms: float | None
    mean_phases: dict[str, float]  # sums to `mean_ms`
    # The host's side of the typical step, on CUDA.
    host_step_ms: float | None
    host_phases: dict[str, float]  # sums to `host_step_ms`

    # Every timed step together, with warm-up and validation.
    total_ms: float | None
    totals: dict[str, float]  # sums to `total_ms`

    samples: float | None  # in a typical step
    samples_per_second: float | None  # over the steady steps, without validation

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
    window = Window(rank, recent)
    timed = np.isfinite(window.train_ms)
    chosen = window.steady if window.steady_count else timed
    times = window.train_ms[chosen]
    p25, p50, p75, p95 = np.percentile(times, [25, 50, 75, 95]).tolist() if len(times) else [None] * 4
    mean_ms = float(times.mean()) if len(times) else None

    host = without(window["host_step_ms"], window["host_eval_ms"])
    host_ms = median(host[chosen])

    counted = chosen & (window["samples"] > 0)
    counted_ms = float(window.train_ms[counted].sum())
    samples = window["samples"][counted]
    levels = measured(window["end_bytes"])
    peaks = [rank.state.get("peak_bytes"), largest(window["peak_bytes"]), largest(window["eval_peak_bytes"])]
    return Summary(
        steps=len(window),
        steady_steps=window.steady_count,
        warmup_steps=window.warmup,
        instrumented_steps=int(window["instrumented"].sum()),
        skipped_steps=int(window["skipped"].sum()),
        untimed_steps=int((~timed).sum()),
        warmup_ms=total(window.train_ms[: window.warmup]),
        step_ms=p50,
        p25_ms=p25,
        p75_ms=p75,
        p95_ms=p95,
        phases=_breakdown(window, _middle(window.train_ms, chosen), p50),
        mean_ms=mean_ms,
        mean_phases=_breakdown(window, chosen, mean_ms),
        host_step_ms=host_ms,
        host_phases=_breakdown(window, _middle(host, chosen), host_ms, side="host_"),
        total_ms=total(window["step_ms"]),
        totals={p: ms for p in PHASES if (ms := total(window[f"{p}_ms"][timed])) is not None},
        samples=median(samples),
        samples_per_second=float(samples.sum()) / counted_ms * 1e3 if counted_ms > 0 else None,
        peak_bytes=_whole(max((peak for peak in peaks if peak is not None), default=None)),
        step_peak_bytes=_whole(median(window["peak_bytes"][chosen])),
        eval_peak_bytes=_whole(largest(window["eval_peak_bytes"])),
        end_bytes=int(levels[-1]) if len(levels) else None,
        reserved_bytes=_whole(largest(window["reserved_bytes"])),
        alloc_retries=_whole(total(window["alloc_retries"])),
    )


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


def _breakdown(window: Window, rows: Flags, step_ms: float | None, side: str = "") -> dict[str, float]:
    """Split `step_ms` as these rows are split. The phases' own medians would not add up to it."""
    if step_ms is None:
        return {}
    sums = {
        phase: ms
        for phase in PHASES
        if phase != "eval" and (ms := total(window[f"{side}{phase}_ms"][rows])) is not None
    }
    whole = sum(sums.values())
    return {phase: step_ms * ms / whole if whole > 0 else 0.0 for phase, ms in sums.items()}
