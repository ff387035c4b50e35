"""A comparison as text and as HTML, laid out with the report's own blocks."""

from __future__ import annotations

import base64
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from nbtrain.analysis.comparison import Contrast, Entry
from nbtrain.analysis.window import Floats
from nbtrain.record.schema import PHASES
from nbtrain.units import MISSING, format_bytes, format_ms
from nbtrain.views.report.blocks import (
    Bar,
    Block,
    Callout,
    Cell,
    Charts,
    Code,
    Column,
    Grid,
    Part,
    Prose,
    Report,
    Section,
    Tone,
)
from nbtrain.views.report.text import text_of
from nbtrain.views.report.wording import clip, format_large, format_number, format_share, joined

if TYPE_CHECKING:
    from nbtrain.views.charts.drawing import RunFigure

_TONES: dict[str | None, Tone] = {"faster": "good", "slower": "warning"}
_POINTS = 400
MAX_SETTINGS = 30
_NAME = 40


def comparison_text(contrast: Contrast) -> str:
    return text_of(_report(contrast))


def comparison_html(contrast: Contrast) -> str:
    from nbtrain.views.report.html import html_of

    picture = ""
    if (figure := plot_losses(contrast)) is not None:
        from nbtrain.views.charts.drawing import themed_image

        picture = themed_image(base64.b64encode(figure._repr_png_()).decode(), "Loss curves")
    return html_of(_report(contrast), picture)


def plot_losses(contrast: Contrast) -> RunFigure | None:
    """Each side's loss, against samples when the batch sizes differ. None if no side has one."""
    curves = {}
    for entry in contrast.entries:
        steps, losses = _thinned(entry.side.losses)
        if len(steps):
            size = entry.side.samples if contrast.per_sample and entry.side.samples else 1
            curves[entry.name] = ((steps * size).tolist(), losses.tolist())
    if not curves:
        return None
    from nbtrain.views.charts.curves import plot_curves

    values = np.concatenate([losses for _, losses in curves.values()])
    log = bool(values.min() > 0 and values.max() > 30 * values.min())
    return plot_curves(curves, title="loss", unit="samples" if contrast.per_sample else "step", log=log)


def _thinned(losses: Floats) -> tuple[Floats, Floats]:
    """Positions and means of at most a few hundred segments of the finite losses."""
    steps = np.flatnonzero(np.isfinite(losses))
    if len(steps) <= _POINTS:
        return steps.astype(float), losses[steps]
    edges = np.arange(_POINTS) * len(steps) // _POINTS
    counts = np.diff(edges, append=len(steps))
    return np.add.reduceat(steps, edges) / counts, np.add.reduceat(losses[steps], edges) / counts


def _report(contrast: Contrast) -> Report:
    baseline, *others = contrast.entries
    lead: list[Block] = [*(_verdict(contrast, entry) for entry in others), _overview(contrast)]
    sections = [Section("", [*lead, *map(Prose, _notes(contrast))])]
    if any(entry.phases for entry in contrast.entries):
        hint = f"the {'average' if contrast.averaged else 'typical'} step"
        sections.append(Section("Phases", [_phases(contrast)], hint))
    if contrast.differences:
        sections.append(Section("Settings", [_settings(contrast)], "those that differ"))
    sections.append(Section("Loss", [Charts()]))
    verdicts = dict.fromkeys(entry.verdict for entry in others)
    return Report(
        "comparison",
        ", ".join(filter(None, verdicts)),
        _TONES.get(others[0].verdict, "info") if len(verdicts) == 1 else "info",
        joined(
            f"against {clip(baseline.name, _NAME)}",
            "95% intervals",
            f"tolerance {contrast.tolerance * 100:g}%",
        ),
        sections,
    )


def _times(ratio: float) -> str:
    return f"{ratio:.2f}×" if 0.1 <= ratio < 10 else f"{ratio:.3g}×" if ratio < 999 else f"{ratio:,.0f}×"


def _interval(entry: Entry) -> str:
    if entry.ratio is None or math.isinf(entry.ratio.high):
        return ""
    return f"{_times(entry.ratio.low)} to {_times(entry.ratio.high)}"


def _verdict(contrast: Contrast, entry: Entry) -> Callout:
    assert entry.ratio is not None
    baseline = contrast.entries[0]
    ours, theirs = clip(entry.name, _NAME), clip(baseline.name, _NAME)
    speed = f"{_times(entry.ratio.value)} as fast"
    per = " per sample" if contrast.per_sample and entry.side.samples != baseline.side.samples else ""
    advice = ""
    if not _interval(entry):
        message = f"Not enough {entry.side.unit}s to tell whether {ours} differs from {theirs}."
        advice = f"Measure at least 30 {entry.side.unit}s of each."
    elif entry.verdict == "same":
        message = f"{ours} is as fast as {theirs}{per}, to within {contrast.tolerance * 100:g}%."
    elif entry.verdict == "unclear":
        message = f"It is unclear whether {ours} differs from {theirs}: {speed}{per} ({_interval(entry)})."
        advice = (
            "Measure for longer on a quieter machine, or measure the two in turns and pass the repeats: "
            "`compare([a1, a2, a3], [b1, b2, b3])`."
        )
    else:
        message = f"{ours} is {entry.verdict} than {theirs}: {speed}{per} ({_interval(entry)})."
        if phase := entry.changed_phase:
            before, after = (format_ms(each.phases.get(phase)) for each in (baseline, entry))
            advice = f"The largest change is in {phase}: from {before} to {after} a step"
            if per:
                advice += f", for {baseline.side.samples:g} and {entry.side.samples:g} samples"
            advice += "."
    return Callout(_TONES.get(entry.verdict, "info"), "", message, advice)


def _overview(contrast: Contrast) -> Grid:
    entries = contrast.entries
    unit, longest = entries[0].side.unit, max(entry.ms for entry in entries)
    cells: dict[str, list[Cell]] = {
        f"{unit}s": [f"{entry.side.count:,}" for entry in entries],
        f"per {unit}": [format_ms(entry.ms) for entry in entries],
        "samples/s": [
            format_large(e.samples_per_second) if e.samples_per_second else MISSING for e in entries
        ],
        "speed": [_times(entry.ratio.value) if entry.ratio else "" for entry in entries],
        "peak memory": [_memory(entries[0], entry) for entry in entries],
        "final loss": [MISSING if e.final_loss is None else format_number(e.final_loss) for e in entries],
        "": [_bar(entry, longest) for entry in entries],
    }
    shown = {title: column for title, column in cells.items() if any(cell != MISSING for cell in column)}
    names = [clip(entry.name, _NAME) for entry in entries]
    return Grid([Column("", left=True), *map(Column, shown)], list(zip(names, *shown.values(), strict=True)))


def _memory(baseline: Entry, entry: Entry) -> str:
    ours, theirs = entry.side.peak_bytes, baseline.side.peak_bytes
    if entry is baseline or not (ours and theirs) or entry.side.memory_source != baseline.side.memory_source:
        return format_bytes(ours)
    change = round(100 * (ours / theirs - 1))
    return f"{format_bytes(ours)} ({change:+}%)" if change else format_bytes(ours)


def _bar(entry: Entry, longest: float) -> Bar:
    parts = [
        Part(phase, phase, ms / longest, format_ms(ms), format_share(ms, entry.ms))
        for phase, ms in entry.phases.items()
    ]
    return Bar(parts or [Part(entry.side.unit, "accent", entry.ms / longest)])


def _phases(contrast: Contrast) -> Grid:
    entries = contrast.entries
    phases = [phase for phase in PHASES if any(phase in entry.phases for entry in entries)]
    rows = [[clip(e.name, _NAME), *(format_ms(e.phases.get(phase)) for phase in phases)] for e in entries]
    return Grid([Column("", left=True), *(Column(phase, colour=phase) for phase in phases)], rows)


def _settings(contrast: Contrast) -> Grid:
    rows: list[list[Cell]] = [
        [Code(clip(key, 50)), *(MISSING if value is None else clip(value, _NAME) for value in values)]
        for key, values in contrast.differences.items()
    ]
    left = len(rows) - MAX_SETTINGS
    columns = [Column("", left=True), *(Column(clip(entry.name, _NAME)) for entry in contrast.entries)]
    return Grid(columns, rows[:MAX_SETTINGS], f"{left:,} more are in `differences`." if left > 0 else "")


def _notes(contrast: Contrast) -> Iterator[str]:
    baseline, *others = contrast.entries
    times = " and ".join(dict.fromkeys(filter(None, (entry.side.time_source for entry in contrast.entries))))
    memory = " and ".join(dict.fromkeys(filter(None, (e.side.memory_source for e in contrast.entries))))
    basis = "Means, because time is lost in bursts that the median hides" if contrast.averaged else "Medians"
    if baseline.side.unit == "step":
        basis += ", without warm-up and validation"
    yield joined(basis, times and f"time: {times}", memory and f"memory: {memory}")
    if any(entry.final_loss is not None for entry in contrast.entries):
        yield "The final loss is the mean over the last tenth of the steps."
    for entry in contrast.entries:
        yield from (f"{clip(entry.name, _NAME)} {note}." for note in entry.side.notes)
    for entry in others:
        count = min(len(baseline.side.losses), len(entry.side.losses))
        ours, theirs = entry.side.losses[:count], baseline.side.losses[:count]
        if count > 1 and np.array_equal(ours, theirs):
            yield f"{clip(entry.name, _NAME)} has exactly the baseline's loss in all {count:,} common steps."
