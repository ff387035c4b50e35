"""A tuning as a report, in text and HTML, and as a picture."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nbtrain.record.secrets import redact_text
from nbtrain.record.state import is_rss
from nbtrain.units import MISSING, format_bytes, format_count, format_ms
from nbtrain.views.palette import LIGHT
from nbtrain.views.report.blocks import (
    Bar,
    Block,
    Callout,
    Cell,
    Code,
    Column,
    Facts,
    Grid,
    Part,
    Prose,
    Report,
    Section,
    Tone,
)
from nbtrain.views.report.html import html_of
from nbtrain.views.report.text import text_of
from nbtrain.views.report.tuning_outcome import Outcome, Row
from nbtrain.views.report.wording import clip, joined

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WINNERS = ("best", "largest batch")
MAX_NAMED = 3


def _times(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 1.995 else f"{ratio:.1f}"


def _label(row: Row, known: dict[str, Any] | None = None) -> str:
    """The settings; those that continue `known` follow a plus sign."""
    added = {name: value for name, value in row.settings.items() if (known or {}).get(name) != value}
    text = ", ".join(name if value is True else f"{name}={value}" for name, value in added.items())
    return f"+ {text}" if known and text else text or "as written"


def _labels(outcome: Outcome) -> list[str]:
    """In the search for speed each row builds on the winners above it."""
    labels: list[str] = []
    winners: dict[str, Any] = {}
    for row in outcome.rows:
        labels.append(_label(row, winners))
        if outcome.goal == "speed" and row.verdict.startswith(("faster", "best", "not confirmed")):
            winners = row.settings
    return labels


def headline(outcome: Outcome) -> str:
    if outcome.status == "running":
        return f"{outcome.activity}…"
    return _speed_headline(outcome) if outcome.goal == "speed" else _memory_headline(outcome)


def _cut_short(outcome: Outcome) -> str:
    return "The tuning was interrupted" if outcome.status == "interrupted" else "The time limit came"


def _left_out(outcome: Outcome) -> str:
    unknown = [] if outcome.has_total else ["set-up and the first epoch, as the number of steps is unknown"]
    more = [f"{len(outcome.left_out) - MAX_NAMED} more"] * (len(outcome.left_out) > MAX_NAMED)
    return "; ".join([*outcome.left_out[:MAX_NAMED], *more, *unknown])


def _speed_headline(outcome: Outcome) -> str:
    if math.isnan(outcome.speedup):
        return f"{_cut_short(outcome)} before the code as written had been timed."
    if outcome.best:
        low, high = map(_times, outcome.interval)
        gain = f"{_times(outcome.speedup)}× as fast ({low} to {high}) with {outcome.description}"
        before, after = (format_ms(1000 * row.time_s) for row in (outcome.rows[0], outcome.best_row))
        text = f"{'about ' * outcome.projected}{before} → {after}{' each' * (not outcome.has_total)}, {gain}."
        if left_out := _left_out(outcome):
            text = f"training steps: {text} That leaves out {left_out}."
        text = text if outcome.confirmed else f"unconfirmed: {text}"
        return text[0].upper() + text[1:]
    if len(outcome.rows) == 1 and not outcome.unfinished:
        return "No setting applies to this code."
    return "Nothing has helped so far." if outcome.unfinished else "Nothing helped."


def _memory_headline(outcome: Outcome) -> str:
    limit, size = format_bytes(outcome.memory_limit), outcome.max_batch_size
    if outcome.forecast and (outcome.forecast.rows or outcome.forecast.missing):
        return outcome.forecast.headline
    if outcome.fits_as_written is None:
        return f"{_cut_short(outcome)} before the code as written had run."
    if size is not None and outcome.batch_bound is not None:
        return f"A batch size of {size:,} fits in {limit}; {outcome.batch_bound}."
    if size is not None:
        return f"The largest batch size that fits in {limit} is {size:,}."
    if outcome.fits_as_written:
        return f"The code fits in {limit} as written."
    if outcome.fits_with:
        return f"The code fits in {limit} with {outcome.fits_with}."
    return f"Nothing that was tried fits in {limit}."


def _speed_advice(outcome: Outcome) -> Iterator[str]:
    if outcome.doubtful:
        yield f"It looked faster with {outcome.doubtful}, but that could be noise."
    if not outcome.best:
        return
    row = outcome.best_row
    if row.numerics == "exact":
        yield "The loss and the gradients are the same."
    elif row.numerics_reason:
        yield f"On the same batches the loss agrees, but {row.numerics_reason}."
    elif row.numerics == "close":
        yield "The loss and the gradients agree within the run's own noise."
    if outcome.has_total and abs(math.log(outcome.step_speedup / outcome.speedup)) > 0.1:
        yield f"A training step is {_times(outcome.step_speedup)}× as fast."
    if not outcome.confirmed:
        yield "There was no time to confirm this on fresh trials."
    elif outcome.ran_lines:
        yield "The confirming trials ran these very lines."
    if outcome.bad_lines:
        yield f"The changes are in words, because the edited lines failed a trial: {outcome.bad_lines}."
    if math.isfinite(steps := row.break_even_steps) and ("compile" in row.settings or not outcome.has_total):
        later = format_ms(row.startup_ms)
        yield (f"It starts up to {later} later, and breaks even after {format_count(int(steps), 'step')}.")


def _memory_advice(outcome: Outcome) -> Iterator[str]:
    if outcome.forecast:
        yield from outcome.forecast.advice()
    elif outcome.max_batch_size is not None:
        yield f"It ran with a peak of {format_bytes(outcome.best_row.peak_bytes)}."
        if (outcome.largest_that_ran or 0) > outcome.max_batch_size:
            yield (
                f"{outcome.largest_that_ran:,} ran too, for a few steps; the answer is lower because "
                "peaks vary from run to run."
            )
        if outcome.best:
            fits = "fits" if outcome.fits_as_written else "does not fit"
            rescue = f", except with {outcome.fits_with}" if outcome.fits_with else ""
            yield f"As written, {outcome.batch_size:,} {fits}{rescue}."
            yield "Another batch size changes learning, so check the learning rate."
    elif outcome.fits_as_written:
        yield f"Its peak is {format_bytes(outcome.rows[0].peak_bytes)}."
    elif outcome.fits_as_written is False and not outcome.best:
        yield from _why_nothing_fits(outcome)


def _why_nothing_fits(outcome: Outcome) -> Iterator[str]:
    smallest = min(outcome.rows, key=lambda row: row.settings.get("batch_size", outcome.batch_size or 0))
    size = smallest.settings.get("batch_size", outcome.batch_size)
    what = f"With a batch size of {size:,}" if size else "As written"
    if smallest.peak_bytes > (outcome.memory_limit or math.inf):
        yield f"{what} the peak is {format_bytes(smallest.peak_bytes)}."
    else:
        yield f"{what} it ends with: {clip(smallest.error or smallest.status, 200)}."
    if size == 1:
        weights = f" ({format_bytes(outcome.weight_bytes)})" * bool(outcome.weight_bytes)
        process = ", and torch itself" * is_rss(outcome.memory_source)
        yield (
            f"So the batch is not the cause. What remains is the weights{weights}, their gradients, the "
            f"optimizer's state, the data that is held{process}."
        )


def _asides(outcome: Outcome) -> Iterator[str]:
    yield from outcome.forecast.asides() if outcome.forecast else ()
    for what, saved, share, speedup in outcome.savings:
        cost = f", and a step takes {_times(1 / speedup)}× as long" if math.isfinite(speedup) else ""
        yield f"With {what} the peak is {format_bytes(saved)} lower ({share:.0%}){cost}."
    for what, row in outcome.in_a_longer_run:
        yield (
            f"With {what} a step takes {format_ms(row.step_ms)}, but the start takes "
            f"{format_ms(row.startup_ms)} longer. That breaks even after {row.break_even_steps:,} steps. "
            f"This code makes only {outcome.total_steps:,}, so it gains only in a longer run."
        )
    if outcome.larger_batch is not None:
        size, gain = outcome.larger_batch
        yield (
            f"A batch size of {size:,} gave {'another ' * bool(outcome.best)}{_times(gain)}× on the same "
            "samples, in one trial. It changes learning, so it is left to you."
        )
    if outcome.unfinished or (
        outcome.status == "finished" and outcome.goal == "speed" and math.isnan(outcome.speedup)
    ):
        longer = "" if outcome.status == "interrupted" else " Pass a longer `time_limit`, or `--time-limit`."
        spent = longer and _where_time_went(outcome)
        # Where nothing has run, the headline says that the time limit came.
        has_run = (
            outcome.goal == "speed"
            or outcome.fits_as_written is not None
            or bool(outcome.forecast and outcome.forecast.rows)
        )
        yield (f"{_cut_short(outcome)} before everything was tried." * has_run + spent + longer).strip()
    yield from outcome.notes


def _where_time_went(outcome: Outcome) -> str:
    largest = sorted(outcome.spent_s.items(), key=lambda pair: -pair[1])[:MAX_NAMED]
    parts = [f"{format_ms(1000 * seconds)} to {what[0].lower()}{what[1:]}" for what, seconds in largest]
    text = f" Most of the time went as follows: {'; '.join(parts)}." if parts else ""
    trials = sum(row.trials for row in outcome.rows)
    if trials * outcome.trial_start_s > sum(outcome.spent_s.values()) / 3:
        start = format_ms(1000 * outcome.trial_start_s)
        text += f" Each trial spends {start} on starting, imports and set-up, before it times a step."
    return text


def _verdict(outcome: Outcome) -> list[Block]:
    if outcome.status == "running":
        return [Callout("info", "", headline(outcome)), *map(Prose, outcome.notes)]
    advice = _speed_advice(outcome) if outcome.goal == "speed" else _memory_advice(outcome)
    tone: Tone = "good" if outcome.best or outcome.fits_as_written else "info"
    if outcome.fits_as_written is False and not outcome.best:
        tone = "critical"
    callout = Callout(tone, "", headline(outcome), " ".join(advice), quoted=redact_text(outcome.code))
    return [callout, *map(Prose, _asides(outcome))]


def _bar_value(outcome: Outcome, row: Row) -> float:
    value = row.speedup if outcome.goal == "speed" else row.peak_bytes
    return value if row.status == "ok" and math.isfinite(value) else 0.0


def _grid(outcome: Outcome) -> Grid:
    longest = max((_bar_value(outcome, row) for row in outcome.rows), default=0.0) or 1.0
    rows: list[list[Cell]] = []
    for row, label in zip(outcome.rows, _labels(outcome), strict=True):
        colour = "good" if row.verdict in _WINNERS else "accent" if row.verdict == "faster" else "border"
        failed = row.status not in ("ok", "running", "interrupted") and row.verdict != "does not fit"
        verdict = f"{row.status}: {row.verdict}" if failed else row.verdict or "…"
        rows.append(
            [
                Code(label),
                f"{_times(row.speedup)}×" if math.isfinite(row.speedup) else MISSING,
                *([format_ms(1000 * row.time_s)] if outcome.has_total else []),
                format_ms(
                    1000 * row.time_s if outcome.goal == "speed" and not outcome.has_total else row.step_ms
                ),
                format_bytes(row.peak_bytes if row.status == "ok" else None),
                row.numerics or MISSING,
                clip(verdict, 120),
                Bar([Part("", colour, _bar_value(outcome, row) / longest)]),
            ]
        )
    titles = ("speed-up", *["time"] * outcome.has_total, "step", "peak", "numerics")
    columns = [Column("settings", left=True), *map(Column, titles), Column("verdict", left=True), Column("")]
    return Grid(columns, rows, _method(outcome))


def _method(outcome: Outcome) -> str:
    if not any(math.isfinite(row.step_ms) for row in outcome.rows):
        return ""
    if outcome.goal == "memory":
        timed = "A step is the mean over steady training steps."
    elif not outcome.has_total:
        timed = "A step is the mean for the same samples, with its share of what ran between epochs."
    else:
        part = "that of the training steps" if outcome.left_out else "the whole code's"
        steps = format_count(outcome.total_steps or 0, "step")
        timed = f"The time is {part}, {'projected to its' if outcome.projected else 'over all'} {steps}."
    return f"{timed} Peaks: {outcome.memory_source}."


def _report(outcome: Outcome) -> Report:
    trials = format_count(sum(row.trials for row in outcome.rows) + outcome.traced_trials, "trial")
    limit = f" of {outcome.time_limit_s:.0f}" if outcome.status == "running" else ""
    sections = [Section("", _verdict(outcome))]
    if outcome.forecast and outcome.forecast.rows:
        sections.append(Section("Forecast", [outcome.forecast.grid()]))
    elif outcome.rows and not outcome.forecast:
        sections.append(Section("Trials", [_grid(outcome)]))
    if outcome.not_tried:
        facts = Facts(list(outcome.not_tried.items()))
        sections.append(Section("Not tried", [facts], ", ".join(outcome.not_tried), folded=True, brief=True))
    tones: dict[str, Tone] = {"finished": "good", "running": "info"}
    subtitle = joined(outcome.device, trials, f"{outcome.elapsed_s:.0f}{limit} s")
    return Report(
        f"tuning for {outcome.goal}", outcome.status, tones.get(outcome.status, "warning"), subtitle, sections
    )


def tuning_text(outcome: Outcome) -> str:
    return text_of(_report(outcome))


def tuning_html(outcome: Outcome) -> str:
    return html_of(_report(outcome))


def plot_tuning(outcome: Outcome) -> Figure:
    from nbtrain.views.charts.drawing import RunFigure, own_style

    rows = outcome.rows
    panels = {
        "Speed-up": [(row.speedup, f"{_times(row.speedup)}×") for row in rows],
        "Peak memory": [(row.peak_bytes, format_bytes(row.peak_bytes)) for row in rows],
    }
    with own_style():
        figure = RunFigure(figsize=(10, 0.7 + 0.3 * max(len(rows), 1)), dpi=100, layout="constrained")
        every = figure.subplots(1, 2, sharey=True)
        for axes, (title, bars) in zip(every, panels.items(), strict=True):
            drawn = [
                row.status == "ok" and math.isfinite(length)
                for row, (length, _) in zip(rows, bars, strict=True)
            ]
            for place, (row, (length, text)) in enumerate(zip(rows, bars, strict=True)):
                if drawn[place]:
                    axes.barh(
                        place, length, 0.62, color=LIGHT.good if row.verdict in _WINNERS else LIGHT.accent
                    )
                lost = "rejected" if row.numerics == "differs" else row.status if row.status != "ok" else ""
                if drawn[place] or (lost and axes is every[0]):
                    axes.annotate(
                        text if drawn[place] else lost,
                        (length if drawn[place] else 0, place),
                        (4, 0),
                        textcoords="offset points",
                        va="center",
                        color=LIGHT.text if drawn[place] else LIGHT.critical,
                    )
            axes.set_title(title, loc="left")
            longest = max((length for (length, _), ran in zip(bars, drawn, strict=True) if ran), default=1)
            axes.set(xticks=[], xlim=(0, 1.25 * longest or 1))
            axes.grid(False)
            axes.tick_params(length=0)
            axes.spines["bottom"].set_visible(False)
        every[0].set_yticks(range(len(rows)), _labels(outcome), parse_math=False)
        every[0].set_ylim(max(len(rows), 1) - 0.5, -0.5)
    return figure
