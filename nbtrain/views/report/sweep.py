"""A sweep's trials as text, as an HTML table and as a picture."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtrain.analysis.intervals import speed_ratio
from nbtrain.record.secrets import redact_text
from nbtrain.units import MISSING, format_bytes, format_count, format_ms
from nbtrain.views.palette import LIGHT
from nbtrain.views.report.blocks import (
    Bar,
    Block,
    Callout,
    Cell,
    Column,
    Facts,
    Grid,
    Part,
    Report,
    Section,
    Tone,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_VALUE_CHARACTERS = 40


@dataclass(frozen=True)
class Trial:
    """One choice and what came of it. What was not measured is NaN."""

    choice: dict[str, Any]
    status: str
    error: str | None = None
    samples: float = math.nan  # in one step
    step_ms: float = math.nan
    iqr_ms: float = math.nan
    peak_bytes: float = math.nan
    setup_ms: float = math.nan
    first_step_ms: float = math.nan
    break_even_steps: float = math.nan
    break_even_against: str | None = None
    source: str = ""  # the device, the clock and the kind of memory
    times_ms: tuple[float, ...] = ()  # of the timed steps

    @property
    def steps_per_s(self) -> float:
        return 1000 / self.step_ms if self.step_ms else math.inf

    @property
    def samples_per_s(self) -> float:
        return self.samples * self.steps_per_s

    @property
    def throughput(self) -> float:
        return self.steps_per_s if math.isnan(self.samples) else self.samples_per_s


def fastest(trials: Sequence[Trial]) -> Trial | None:
    return max((trial for trial in trials if trial.status == "ok"), key=lambda t: t.throughput, default=None)


def ties(trials: Sequence[Trial]) -> list[Trial]:
    """The trials that the fastest may have beaten by luck: the 95% interval of the ratio includes 1."""
    best = fastest(trials)

    def per_sample(trial: Trial) -> Any:
        return np.maximum(trial.times_ms, 1e-6) / (trial.samples if trial.samples > 0 else 1)

    rivals = [trial for trial in trials if trial.times_ms and trial is not best]
    if best is None or not best.times_ms:
        return []
    return [
        trial for trial in rivals if speed_ratio([per_sample(trial)], [per_sample(best)], np.median).low <= 1
    ]


def _value(value: Any) -> str:
    text = " ".join(redact_text(str(getattr(value, "__name__", value))).split())
    return text if len(text) <= MAX_VALUE_CHARACTERS else f"{text[: MAX_VALUE_CHARACTERS - 1]}…"


def choice_text(choice: dict[str, Any]) -> str:
    return ", ".join(f"{name}={_value(value)}" for name, value in choice.items())


def _unit(trials: Sequence[Trial]) -> str:
    return "steps/s" if all(math.isnan(trial.samples) for trial in trials) else "samples/s"


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def headline(trials: Sequence[Trial]) -> str:
    if (best := fastest(trials)) is None:
        return f"None of {format_count(len(trials), 'choice')} ran"
    text = f"Fastest: {choice_text(best.choice)}, at {_rate(best.throughput)} {_unit(trials)}"
    if not (close := ties(trials)):
        return text
    others = f" and of {format_count(len(close) - 1, 'other choice')}" if len(close) > 1 else ""
    runner_up = max(close, key=lambda trial: trial.throughput)
    return f"{text}; that is within the noise of {choice_text(runner_up.choice)}{others}"


def _break_even(trial: Trial) -> str:
    if math.isnan(trial.break_even_steps):
        return MISSING
    steps = (
        "never" if math.isinf(trial.break_even_steps) else format_count(int(trial.break_even_steps), "step")
    )
    return f"{steps} against {trial.break_even_against}"


def _grid(trials: Sequence[Trial]) -> tuple[list[str], list[list[str]]]:
    """The headings, and a row for each trial. One that did not run has its reason for a last cell."""
    names = list(dict.fromkeys(name for trial in trials for name in trial.choice))
    rows = []
    for trial in trials:
        row = [_value(trial.choice[name]) if name in trial.choice else MISSING for name in names]
        if trial.status == "ok":
            row += [_rate(trial.throughput), format_ms(trial.step_ms), format_bytes(trial.peak_bytes)]
            row += [format_ms(trial.first_step_ms), _break_even(trial)]
        else:
            row.append(f"{trial.status}: {trial.error:.160}")
        rows.append(row)
    return [*names, _unit(trials), "step", "peak memory", "first step", "break-even"], rows


def _sources(trials: Sequence[Trial]) -> str:
    return "; ".join(dict.fromkeys(trial.source for trial in trials if trial.source))


def sweep_text(trials: Sequence[Trial]) -> str:
    headings, rows = _grid(trials)
    table = [headings, *rows]
    widths = [max(len(row[at]) for row in table if at < len(row) - 1) for at in range(len(headings) - 1)]
    lines = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in table]
    return "\n".join(filter(None, [headline(trials), *lines, _sources(trials)]))


def sweep_html(trials: Sequence[Trial], heading: str | None = None) -> str:
    from nbtrain.views.report.html import html_of

    headings, rows = _grid(trials)
    best, bar_at = fastest(trials), len(headings) - 4
    table: list[list[Cell]] = []
    failures = []
    for trial, row in zip(trials, rows, strict=True):
        if trial.status == "ok" and best is not None:
            part = Part("", "good" if trial is best else "accent", trial.throughput / best.throughput)
            table.append([*row[:bar_at], Bar([part]), *row[bar_at:]])
        else:
            table.append([*row[:-1], trial.status, Bar([]), "", "", "", ""])
            failures.append((choice_text(trial.choice), row[-1]))
    columns = [*map(Column, headings[:bar_at]), Column("", left=True), *map(Column, headings[bar_at:])]
    tone: Tone = "info" if heading else "good" if best else "critical"
    blocks: list[Block] = [Callout(tone, "", heading or headline(trials))]
    blocks += [Grid(columns, table)] if table else []
    blocks += [Facts(failures)] if failures else []
    status = format_count(len(trials), "choice")
    return html_of(Report("sweep", status, "info", _sources(trials), [Section("", blocks)]))


def plot_sweep(trials: Sequence[Trial]) -> Figure:
    from nbtrain.views.charts.drawing import RunFigure, own_style

    best, places = fastest(trials), range(len(trials))
    panels = {
        f"Throughput ({_unit(trials)})": [(trial.throughput, _rate(trial.throughput)) for trial in trials],
        "Peak memory": [(trial.peak_bytes, format_bytes(trial.peak_bytes)) for trial in trials],
        "First step": [(trial.first_step_ms, format_ms(trial.first_step_ms)) for trial in trials],
    }
    with own_style():
        figure = RunFigure(figsize=(10, 0.7 + 0.3 * len(trials)), dpi=100, layout="constrained")
        every = figure.subplots(1, 3, sharey=True, width_ratios=(2, 1, 1))
        for axes, (title, bars) in zip(every, panels.items(), strict=True):
            for place, trial, (length, text) in zip(places, trials, bars, strict=True):
                ran = trial.status == "ok" and math.isfinite(length)
                if ran:
                    axes.barh(place, length, 0.62, color=LIGHT.good if trial is best else LIGHT.accent)
                if ran or axes is every[0]:
                    axes.annotate(
                        text if ran else trial.status,
                        (length if ran else 0, place),
                        (4, 0),
                        textcoords="offset points",
                        va="center",
                        color=LIGHT.text if ran else LIGHT.critical,
                    )
            axes.set_title(title, loc="left")
            axes.set(
                xticks=[], xlim=(0, 1.35 * max((x for x, _ in bars if math.isfinite(x)), default=1) or 1)
            )
            axes.grid(False)
            axes.tick_params(length=0)
            axes.spines["bottom"].set_visible(False)
        every[0].set_yticks(places, [choice_text(trial.choice) for trial in trials], parse_math=False)
        every[0].set_ylim(len(trials) - 0.5, -0.5)
    return figure
