"""The report's section for `--lines`: the user's source, with figures beside it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from nbtrain.analysis.findings.phrases import name_line
from nbtrain.record.state import is_rss
from nbtrain.record.table import Arrays
from nbtrain.units import format_bytes, format_ms
from nbtrain.views.report.blocks import Block, Listing, Section, SourceLine
from nbtrain.views.report.dives import basis_and_cost, dive_info, format_calls
from nbtrain.views.report.subject import Subject
from nbtrain.views.report.wording import clip, format_share, joined, printable, ratio

MAX_LINES, MAX_FILES = 150, 8
# Resident memory moves by pages for reasons of its own.
_RSS_NOISE = 256_000


def lines(subject: Subject) -> Section | None:
    info = dive_info(subject, "lines")
    if info is None:
        return None
    table = subject.rank["lines"].columns()
    if not len(table["line"]):
        return Section(
            "Lines", [basis_and_cost(subject, "lines", "No line of your own source ran.")], subject.which
        )
    figures = _Figures(subject, table)
    sources: dict[str, dict[int, str]] = defaultdict(dict)
    for label, number, code in zip(*subject.rank["listing"].columns().values(), strict=True):
        sources[label][int(number)] = printable(code)
    # The table's rows come costliest first, and so do the files.
    labels = list(dict.fromkeys(table["label"]))
    rows = {
        (label, int(line)): at
        for at, (label, line) in enumerate(zip(table["label"], table["line"], strict=True))
    }
    shown = _chosen(sources, rows, labels[:MAX_FILES])
    blocks: list[Block] = [
        Listing(
            clip(label, 60), figures.titles, list(_annotated(sources[label], numbers, label, rows, figures))
        )
        for label, numbers in shown.items()
    ]
    hidden = sum(line not in shown.get(label, ()) for label, line in rows)
    about = [
        "Time includes all that a line calls; its share and bar leave out what other lines account for.",
        'Lines marked "in all" or "sampled" ran outside those steps, and show totals.'
        if figures.mixed
        else "",
        "Peak is the most that memory rose on the line, and kept is what stayed." if figures.memory else "",
        f"{hidden:,} cheaper lines are in run.lines." if hidden else "",
    ]
    blocks.append(basis_and_cost(subject, "lines", *about))
    top = int(np.argmax(np.where(figures.main, figures.own, -1)))
    where = name_line(clip(table["label"][top], 40), table["line"][top])
    share = format_share(figures.own[top], figures.whole)
    slowest = f"{share} of {'a step' if table['in_step'][top] else 'the time'} is in {where}"
    sources_of = (subject.time_source, subject.memory_source if figures.memory else "")
    return Section("Lines", blocks, joined(subject.which, slowest, *sources_of))


class _Figures:
    def __init__(self, subject: Subject, table: Arrays) -> None:
        self._table = table
        self._on_gpu = bool(np.isfinite(table["device_ms"]).any())
        self.memory = bool(np.isfinite(table["peak_increase_bytes"]).any())
        self._min_bytes = _RSS_NOISE if is_rss(subject.memory_source) else 1
        self.own = np.nan_to_num(
            np.where(np.isnan(table["self_device_ms"]), table["self_host_ms"], table["self_device_ms"])
        )
        self.main = table["in_step"] if table["in_step"].any() else ~table["in_step"]
        self.mixed = not self.main.all()
        self.whole = float(self.own[self.main].sum())
        self._wall_ms = subject.state.get("wall_ms")
        times = ["GPU", "Host"] if self._on_gpu else ["Time"]
        self.titles = ["Runs", *times, "Share", *(["Peak", "Kept"] if self.memory else [])]

    def line(self, number: int, code: str, at: int) -> SourceLine:
        table, main = self._table, bool(self.main[at])
        runs = format_calls(table["calls"][at])
        figures = ["sampled" if table["sampled"][at] else runs if main else f"{runs} in all"]
        figures += [format_ms(table[name][at]) for name in ["device_ms"] * self._on_gpu + ["host_ms"]]
        figures.append(
            format_share(self.own[at], self.whole) if main and self.own[at] >= self.whole / 200 else ""
        )
        for size in (table["peak_increase_bytes"][at], table["net_bytes"][at]) if self.memory else ():
            sign = "+" if size > 0 else ""
            figures.append(f"{sign}{format_bytes(size)}" if abs(size) >= self._min_bytes else "")
        heat = ratio(self.own[at], self.whole if main else self._wall_ms)
        return SourceLine(number, code, figures, heat, aside=not main)


def _chosen(
    sources: dict[str, dict[int, str]], rows: dict[tuple[str, int], int], labels: list[str]
) -> dict[str, list[int]]:
    """All of a short listing; of a long one, the costliest lines and their neighbours."""
    if sum(len(sources[label]) for label in labels) <= MAX_LINES:
        return {label: sorted(sources[label]) for label in labels}
    chosen: dict[str, set[int]] = {label: set() for label in labels}
    for label, line in rows:
        if label in chosen and sum(map(len, chosen.values())) < MAX_LINES:
            chosen[label] |= {line - 1, line, line + 1} & sources[label].keys()
    return {label: sorted(numbers) for label, numbers in chosen.items() if numbers}


def _annotated(
    source: dict[int, str],
    numbers: list[int],
    label: str,
    rows: dict[tuple[str, int], int],
    figures: _Figures,
) -> Iterator[SourceLine]:
    for index, number in enumerate(numbers):
        if index and number > numbers[index - 1] + 1:
            yield SourceLine(0, "")
        at = rows.get((label, number))
        yield SourceLine(number, source[number]) if at is None else figures.line(number, source[number], at)
