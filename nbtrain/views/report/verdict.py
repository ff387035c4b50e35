"""The top of the report: how the run ended, its findings, its main figures and what is missing."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from nbtrain.analysis.finding import Finding
from nbtrain.analysis.findings.phrases import name_ranks, part_name, split_advice
from nbtrain.analysis.generation import latencies
from nbtrain.analysis.summary import joint_rate
from nbtrain.record.model import RankRecord
from nbtrain.record.state import ErrorInfo
from nbtrain.units import format_bytes, format_count, format_ms
from nbtrain.views.charts.baseline import speed_against_baseline
from nbtrain.views.report.blocks import (
    Block,
    Callout,
    Cell,
    Code,
    Column,
    Figure,
    Figures,
    Grid,
    Prose,
    Section,
)
from nbtrain.views.report.headline import headline, own_cost
from nbtrain.views.report.subject import Subject
from nbtrain.views.report.wording import (
    clip,
    clip_lines,
    format_large,
    format_named,
    format_share,
    joined,
)

MAX_ERRORS, MAX_HOLDERS, MAX_FINDINGS, MAX_NOTES = 3, 8, 12, 12
MAX_PLACES = 8
# How many of each are on the first screen.
FIRST_FINDINGS, FIRST_HOLDERS, FIRST_NOTES = 3, 3, 2


def ending(subject: Subject) -> Section | None:
    if not subject.ranks:
        return Section("", [Prose("No process has reported yet.")])
    groups: dict[tuple[str, str, str], list[RankRecord]] = defaultdict(list)
    for rank in subject.ranks:
        status, error = rank.state.get("status", "running"), rank.state.get("error") or ErrorInfo()
        if status not in ("finished", "running"):
            groups[status, str(error.get("type", "")), str(error.get("message", ""))].append(rank)
    # When one rank fails, its peers fail on their connection to it. The cause goes first.
    order = sorted(groups, key=lambda key: (key[0] != "failed", "connection" in key[2].lower()))
    blocks: list[Block] = []
    for key in order[:MAX_ERRORS]:
        callout, places = _end_of(subject, groups[key])
        blocks += [replace(callout, folded=bool(blocks)), *places]
    if rest := sorted(rank.rank for key in order[MAX_ERRORS:] for rank in groups[key]):
        blocks.append(Prose(f"Also not finished: {name_ranks(rest)}."))
    return Section("", blocks) if blocks else None


def _end_of(subject: Subject, ranks: list[RankRecord]) -> tuple[Callout, list[Block]]:
    state = ranks[0].state
    error = state.get("error") or ErrorInfo()
    who = name_ranks([rank.rank for rank in ranks]).capitalize() if len(subject.ranks) > 1 else "The run"
    moments = {_moment(rank.state.get("error") or ErrorInfo()) for rank in ranks}
    where = moments.pop() if len(moments) == 1 else ""
    text = ": ".join(str(part) for part in (error.get("type"), error.get("message")) if part)
    quoted = clip_lines(text, 8, 1000)
    if state["status"] == "incomplete":
        message = f"{who} left no whole record: the process died, or it was copied or saved too early."
        covered = "The figures cover what was saved."
        return Callout("warning", "incomplete", message, covered, quoted=quoted), []
    if state["status"] == "interrupted":
        message = f"{who} {'were' if len(ranks) > 1 else 'was'} interrupted{where}."
        quoted = "" if text == "KeyboardInterrupt" else quoted
        return Callout("info", "interrupted", message, quoted=quoted), _places(ranks, said=bool(where))
    # With several ranks, their lines are in a table.
    line = clip(error.get("location", "")) if len(subject.ranks) == 1 else ""
    if not error.get("out_of_memory"):
        code = clip(error.get("code", ""), 160) if line else ""
        callout = Callout("critical", "failed", f"{who} failed{where}.", quoted=quoted)
        return replace(callout, location=line, edit=code), [] if line else _places(ranks, said=bool(where))
    callout = Callout("critical", "out of memory", f"{who} ran out of memory{where}.", quoted=quoted)
    if finding := _about_the_crash(subject):
        callout = replace(_callout(finding), message=callout.message, quoted=quoted)
    return replace(callout, location=callout.location or line), []


def holders(subject: Subject) -> Section | None:
    """What held the memory when it ran out."""
    errors = (rank.state.get("error") or ErrorInfo() for rank in subject.ranks)
    held = next(filter(None, (error.get("holders") for error in errors)), None)
    if not held:
        return None
    largest = sorted(held, key=lambda holder: -holder.get("bytes", 0))[:MAX_HOLDERS]
    rows: list[list[Cell]] = [
        [
            Code(clip(each.get("name", ""))),
            clip(each.get("kind", "")),
            clip(each.get("device", "")),
            format_bytes(each.get("bytes")),
        ]
        for each in largest
    ]
    columns = [Column("Name", True), Column("Kind", True), Column("Device", True), Column("Size")]
    first = (f"`{clip(each.get('name', ''), 40)}` {format_bytes(each.get('bytes'))}" for each in largest)
    teaser = Prose(f"Largest holders: {', '.join(list(first)[:FIRST_HOLDERS])}.")
    return Section("Largest holders", [Grid(columns, rows)], folded=True, teaser=[teaser])


def _moment(error: ErrorInfo) -> str:
    """For example " in step 5, during comm"."""
    if error.get("outside_steps"):
        return " outside the training steps"
    step = "" if error.get("step") is None else f" in step {error['step']}"
    if not (phase := error.get("phase")):
        return step
    during = "between phases" if phase == "other" else f"during {clip(part_name(phase))}"
    return f"{step}, {during}".removeprefix(",")


def _places(ranks: list[RankRecord], *, said: bool) -> list[Block]:
    """Where each rank was, unless the step and phase have been `said` and no line is known."""
    places: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for rank in ranks:
        error = rank.state.get("error") or ErrorInfo()
        line = clip(error.get("location", ""), 50), clip(error.get("code", ""), 70)
        places[(_moment(error).strip(), *line)].append(rank.rank)
    if not any(location or (moment and not said) for moment, location, _ in places):
        return []
    # The odd one out comes first, since the others are most likely waiting for it.
    order = sorted(places, key=lambda place: (len(places[place]), place[0].endswith("comm")))
    rows: list[list[Cell]] = [
        [name_ranks(places[place]), place[0], place[1], Code(place[2])] for place in order[:MAX_PLACES]
    ]
    more = f"{len(order) - MAX_PLACES:,} more are in job.stacks()." if len(order) > MAX_PLACES else ""
    return [Grid([Column(title, True) for title in ("Rank", "When", "Where", "Code")], rows, more)]


def _about_the_crash(subject: Subject) -> Finding | None:
    """The finding that advises on having run out of memory. It is shown with the error, not a second time."""
    states = (rank.state for rank in subject.ranks if rank.state.get("status") == "failed")
    if not any((state.get("error") or ErrorInfo()).get("out_of_memory") for state in states):
        return None
    return next((finding for finding in subject.findings if finding.kind == "memory_pressure"), None)


def _callouts(subject: Subject) -> list[Callout]:
    """A finding each, with the findings that it explains."""
    shown = _about_the_crash(subject)
    found = [finding for finding in subject.findings if finding is not shown]
    symptoms, found = [each for each in found if each.cause], [each for each in found if not each.cause]
    return [
        replace(
            _callout(finding), symptoms=[clip(s.message, 300) for s in symptoms if s.cause == finding.kind]
        )
        for finding in found
    ]


def more_findings(subject: Subject) -> Section | None:
    rest = _callouts(subject)[FIRST_FINDINGS:]
    blocks: list[Block] = [*rest[:MAX_FINDINGS]]
    if len(rest) > MAX_FINDINGS:
        blocks.append(Prose(f"{len(rest) - MAX_FINDINGS} more are in run.findings."))
    return Section(format_count(len(rest), "more finding"), blocks, folded=True) if rest else None


def findings(subject: Subject) -> Section | None:
    found = _callouts(subject)[:FIRST_FINDINGS]
    # One verdict is open: the error that ended the run, or else the first finding.
    failed = subject.record.status == "failed"
    blocks: list[Block] = [replace(each, folded=failed or index > 0) for index, each in enumerate(found)]
    if len(found) < FIRST_FINDINGS and (seen := headline(subject)):
        blocks.append(replace(seen, folded=failed or bool(found)))
    return Section("", blocks) if blocks else None


# The lines around a gap mean nothing without a sentence, and the advice has one where they matter.
_GAP_EVIDENCE = ("after", "before", "gap_share")


def _callout(finding: Finding) -> Callout:
    # Texts among the evidence, such as lines of code, are already in the finding's sentences.
    said = f"{finding.message} {finding.advice} {finding.location}"
    known = [
        (name, value)
        for name, value in finding.evidence.items()
        if value not in (None, [])
        and name not in _GAP_EVIDENCE
        and not (isinstance(value, str) and value in said)
    ]
    advice, alternatives = split_advice(clip(finding.advice, 700))
    return Callout(
        finding.severity,
        finding.kind,
        clip(finding.message, 500),
        advice,
        finding.gain_text,
        clip(finding.location or "", 160),
        joined(*(" ".join(format_named(name, value)) for name, value in known[:8])),
        more=alternatives,
        edit=clip(finding.edit or "", 500),
    )


def figures(subject: Subject) -> Section | None:
    summary, summaries = subject.summary, subject.summaries
    items = []
    if wall_ms := max((each.breakdown.wall_ms for each in summaries), default=0.0):
        steps = format_count(summary.steps, "step") if summary.steps else "no training step seen"
        items.append(Figure("Wall time", format_ms(wall_ms), joined(steps, "host clock")))
    if summary.step_ms is not None:
        detail = joined("median" if summary.steps > 1 else "", subject.time_source)
        items.append(Figure("Typical step", format_ms(summary.step_ms), detail))
    # Unlike the typical step, a rate is what a longer run would keep up.
    pace = "pauses included"
    if rate := joint_rate(each.samples_per_second for each in summaries):
        detail = f"{len(summaries)} ranks together" if len(summaries) > 1 else pace
        items.append(Figure("Samples a second", format_large(rate), detail))
    elif summary.mean_ms:
        items.append(Figure("Steps a second", format_large(1000 / summary.mean_ms), pace))
    if rate := joint_rate(each.tokens_per_second for each in summaries):
        padding = summary.padding_share
        detail = (
            f"{summary.tokens:,.0f} a step" if len(summaries) == 1 else f"{len(summaries)} ranks together"
        )
        without = "" if padding is None else f"{format_share(padding)} of a batch is padding, not counted"
        items.append(
            Figure("Tokens a second", format_large(rate), joined(detail, without if padding else ""))
        )
    for title, (ms, count) in zip(("First token", "Each later token"), latencies(subject.rank), strict=True):
        if ms is not None:
            basis = f"median of {count:,}" if count > 1 else ""
            items.append(Figure(title, format_ms(ms), joined(basis, subject.time_source)))
    if peaks := [each.peak_bytes for each in subject.summaries if each.peak_bytes is not None]:
        detail = joined(subject.memory_source, "largest rank" if len(peaks) > 1 else "")
        items.append(Figure("Peak memory", format_bytes(max(peaks)), detail))
        start = subject.state.get("start_bytes")
        if not summary.steps and start is not None and len(peaks) == 1:
            added = format_bytes(max(peaks[0] - start, 0))
            items.append(Figure("Added at the peak", added, f"above {format_bytes(start)} at the start"))
    if speed := speed_against_baseline(subject.record):
        items.append(Figure("Speed", speed.text, f"vs {clip(speed.name, 40)}, {speed.basis}, with pauses"))
    return Section("", [Figures(items)]) if items else None


def notes(subject: Subject) -> Section | None:
    said: dict[str, list[int]] = defaultdict(list)
    for rank in subject.ranks:
        for note in rank.state.get("notes", []):
            said[clip(note, 400)].append(rank.rank)
    lines = [clip(note, 400) for note in subject.record.meta.get("notes", [])]
    for note, ranks in said.items():
        lines.append(
            note if len(ranks) == len(subject.ranks) else f"{name_ranks(ranks).capitalize()}: {note}"
        )
    lines += filter(None, [own_cost(subject)])
    if len(lines) > MAX_NOTES:
        lines[MAX_NOTES:] = [f"And {len(lines) - MAX_NOTES:,} more."]
    blocks = [Prose(line) for line in lines]
    return Section("Notes", blocks, folded=True, teaser=blocks[:FIRST_NOTES]) if lines else None
