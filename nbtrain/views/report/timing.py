"""The report's sections on time: the step's phases, the wall time, the lines between phases, regions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from nbtrain.analysis.findings.phrases import name_line
from nbtrain.analysis.summary import Summary
from nbtrain.units import format_bytes, format_count, format_ms
from nbtrain.views.report.blocks import Bar, Bars, Block, Cell, Code, Column, Grid, Part, Prose, Section
from nbtrain.views.report.subject import Subject
from nbtrain.views.report.wording import clip, format_share, joined, ratio

_GAPS, _REGIONS = 5, 40
# The average step gets a bar of its own when it is this much slower than the typical one.
_BURSTY = 1.15


def phase_bar(phases: Mapping[str, float], longest: float | None, label: str = "") -> Bar:
    whole = sum(phases.values())
    parts = [
        Part(phase, phase, ratio(ms, longest), format_ms(ms), format_share(ms, whole))
        for phase, ms in phases.items()
    ]
    return Bar(parts, label, format_ms(whole))


def step(subject: Subject) -> Section | None:
    summary = subject.summary
    if summary.step_ms is None:
        untimed = Prose(f"None of the {format_count(summary.steps, 'step')} was timed.")
        return Section("Step time", [untimed]) if summary.steps else None
    on_card = summary.host_step_ms is not None and subject.time_source != "host clock"
    splits = {"On the GPU" if on_card else "Typical": summary.phases}
    if summary.mean_ms is not None and summary.mean_ms > _BURSTY * summary.step_ms:
        splits["GPU, average" if on_card else "Average"] = summary.mean_phases
    if on_card:
        splits["On the host"] = summary.host_phases
    longest = max(sum(phases.values()) for phases in splits.values())
    bars = Bars([phase_bar(phases, longest, label) for label, phases in splits.items()])
    blocks: list[Block] = [bars, Prose(" ".join(_about_steps(summary)))]
    basis = f"{format_count(summary.steady_steps, 'steady step')}" if summary.steady_steps else ""
    return Section("Step time", blocks, joined(subject.which, basis, subject.time_source))


def _about_steps(summary: Summary) -> Iterator[str]:
    if summary.steady_steps >= 4:
        low, high, tail = (format_ms(ms) for ms in (summary.p25_ms, summary.p75_ms, summary.p95_ms))
        yield f"Half of the steps take {low} to {high}, and 95% at most {tail}."
    elif summary.steady_steps:
        yield "Too few steps to show a spread."
    else:
        yield "No step was steady, so these figures include warm-up or a deep dive's cost."
    apart = []
    if summary.steady_steps and summary.warmup_steps:
        apart.append(f"{format_count(summary.warmup_steps, 'warm-up step')} ({format_ms(summary.warmup_ms)})")
    if summary.totals.get("eval"):
        apart.append(f"validation ({format_ms(summary.totals['eval'])})")
    if summary.steady_steps and summary.instrumented_steps:
        apart.append(f"{format_count(summary.instrumented_steps, 'step')} slowed by a deep dive")
    if summary.untimed_steps:
        apart.append(f"{format_count(summary.untimed_steps, 'step')} with no timing")
    if apart:
        yield f"Left out: {', '.join(apart)}."
    if summary.skipped_steps:
        yield f"The loss scaler skipped {format_count(summary.skipped_steps, 'update')}."


def wall_time(subject: Subject) -> Section | None:
    summary, wall = subject.summary, subject.state.get("wall_ms")
    if not wall or summary.total_ms is None:
        return None
    validation, warmup = summary.totals.get("eval", 0.0), summary.warmup_ms or 0.0
    pieces = [
        ("before the first step", "muted", subject.state.get("before_ms")),
        ("warm-up", "overhead", warmup),
        ("steps", "accent", summary.total_ms - validation - warmup),
        ("validation", "eval", validation),
        ("after the last step", "muted", subject.state.get("after_ms")),
    ]
    rest = wall - sum(ms or 0.0 for _, _, ms in pieces)
    if rest > 0.001 * wall:
        pieces.append(("not in a timed step", "other", rest))
    parts = [
        Part(label, colour, ratio(ms, wall - min(rest, 0)), format_ms(ms), format_share(ms, wall))
        for label, colour, ms in pieces
        if ms
    ]
    hint = joined(subject.which, *(f"{part.value} {part.label}" for part in parts))
    return Section("Wall time", [Bars([Bar(parts, "", format_ms(wall))])], hint, folded=True, brief=True)


def other_time(subject: Subject) -> Section | None:
    gaps = subject.rank["gaps"].columns()
    spent = np.nan_to_num(gaps["total_ms"])
    # Gaps are not booked in the steps that a deep dive slowed.
    steps = subject.rank["steps"].columns(("instrumented", "step_ms", "other_ms"))
    plain = ~steps["instrumented"]
    count, total_ms = int(plain.sum()), float(np.nansum(steps["step_ms"][plain]))
    if not total_ms or not spent.sum() > 0:
        return None
    whole = max(float(np.nansum(steps["other_ms"][plain])), float(spent.sum()))
    order = [index for index in np.argsort(-spent, kind="stable")[:_GAPS] if spent[index] >= 0.02 * whole]
    rows: list[list[Cell]] = []
    for index in order:
        ends = [
            Code(
                clip(gaps[f"{end}_code"][index], 70),
                prefix=_place(gaps[f"{end}_label"][index], gaps[f"{end}_line"][index]),
            )
            for end in ("from", "to")
        ]
        rows.append([*ends, format_ms(spent[index] / count), format_share(spent[index], total_ms)])
    if (rest := whole - float(spent[order].sum())) >= 0.005 * whole:
        rows.append(["elsewhere", "", format_ms(rest / count), format_share(rest, total_ms)])
    columns = [Column("After", True), Column("Before", True), Column("A step"), Column("Share")]
    hint = joined(subject.which, f"{format_share(whole, total_ms)} of all step time is between phases")
    minor = whole < 0.1 * total_ms
    return Section("Other time", [Grid(columns, rows)], hint, folded=minor, brief=minor)


def _place(label: str, line: int) -> str:
    return name_line(clip(label, 40), line) if label and line else clip(label, 40) or "unknown line"


def regions(subject: Subject) -> Section | None:
    table = subject.rank["regions"].columns()
    count = len(table["path"])
    if not count:
        return None
    spent = np.nan_to_num(table["total_ms"])
    largest = np.argsort(-spent, kind="stable")[:_REGIONS].tolist()
    times = {"Total": "total_ms", "Self": "self_ms", "Median": "median_ms", "95%": "p95_ms"}
    if table["calls"].max() <= 1:
        del times["Median"], times["95%"]
    if subject.time_source != "host clock" and np.isfinite(table["host_ms"]).any():
        times["Host"] = "host_ms"
    peaks = bool(np.isfinite(table["peak_bytes"]).any())
    wall = subject.state.get("wall_ms")
    rows: list[list[Cell]] = [
        [
            Code(clip(name, 60), depth),
            Bar([Part("", "accent", ratio(spent[index], spent.max()))]),
            format_share(table["total_ms"][index], wall),
            f"{table['calls'][index]:,}",
            *(format_ms(table[column][index]) for column in times.values()),
            *([format_bytes(table["peak_bytes"][index])] if peaks else []),
        ]
        for index, name, depth in _tree({table["path"][index]: index for index in largest})
    ]
    titles = ["Of wall", "Calls", *times, *(["Peak"] if peaks else [])]
    columns = [Column("Region", True), Column("", True), *map(Column, titles)]
    more = f"{count - len(rows):,} smaller regions are in run.regions." if count > len(rows) else ""
    return Section("Regions", [Grid(columns, rows, more)], joined(subject.which, subject.time_source))


def _tree(rows: dict[str, int]) -> Iterator[tuple[int, str, int]]:
    """Row, name and depth, with each region under its nearest ancestor. Siblings keep their order."""
    children: dict[str | None, list[str]] = defaultdict(list)
    for path in rows:
        ancestors = (other for other in rows if path.startswith(f"{other}/"))
        children[max(ancestors, key=len, default=None)].append(path)

    def under(parent: str | None, depth: int) -> Iterator[tuple[int, str, int]]:
        for path in children[parent]:
            yield rows[path], path if parent is None else path[len(parent) + 1 :], depth
            yield from under(path, depth + 1)

    return under(None, 0)
