"""The report as plain text, for terminals, logs and front ends that show no HTML."""

from __future__ import annotations

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from nbtrain.record.model import Record
from nbtrain.views.report.blocks import (
    Bar,
    Bars,
    Block,
    Callout,
    Cell,
    Charts,
    Code,
    Facts,
    Figures,
    Gallery,
    Grid,
    Listing,
    Prose,
    Report,
    Section,
)
from nbtrain.views.report.sections import build_report
from nbtrain.views.report.wording import clip, clip_lines, joined, printable

WIDTH = 100
MAX_SHORT_LINES = 25
_WHOLE_REPORT = "For the rest: `nbtrain report DIR` after a run with --save DIR, or print(run) in your code."
_BAR = 24
_UNIT = re.compile(r"(?<=\d) (?=(?:[µm]?s|min|h|[kMGT]?B)\b)")


def render_text(record: Record) -> str:
    return text_of(build_report(record))


def text_of(report: Report) -> str:
    lines = [joined("nbtrain", report.title, report.status), *_wrap(report.subtitle)]
    sections = [each for each in report.sections if not any(isinstance(b, Charts) for b in each.blocks)]
    for section in sections:
        if not section.brief:
            lines += ["", *_section(section)]
    if brief := [(section.title, section.hint) for section in sections if section.brief and section.hint]:
        lines += ["", *_facts(brief)]
    return printable("\n".join(line.rstrip() for line in lines))


def render_short_text(record: Record) -> str:
    """The report's first screen, for the end of a script. Tables that were asked for follow it, whole."""
    report = build_report(record)
    verdict: list[str] = []
    figures: list[str] = []
    asked: list[str] = []
    for section in report.sections:
        if section.title and not section.folded:
            asked += ["", *_section(section)]
        elif any(isinstance(block, Callout) for block in section.blocks) and not section.title:
            verdict += (line for block in section.blocks for line in _block(_shortened(block)))
        else:
            blocks = section.teaser if section.title else section.blocks
            figures += (line for block in blocks for line in _block(_shortened(block)))
        if section.title == "Values" and section.folded:
            figures.append(f"Values: {section.hint}")
    head = [joined("nbtrain", report.title, report.status), clip(report.subtitle, WIDTH)]
    figures = _cut(figures, MAX_SHORT_LINES // 2)
    verdict = _cut(verdict, MAX_SHORT_LINES - len(head) - len(figures) - 4)
    end = [_WHOLE_REPORT] * any(section.folded for section in report.sections)
    lines = [*head, *(line for part in (verdict, figures, asked[1:], end) if part for line in ("", *part))]
    return printable("\n".join(line.rstrip() for line in lines))


def _shortened(block: Block) -> Block:
    if not isinstance(block, Callout):
        return block
    if block.folded:
        return Callout(block.tone, block.label, block.message)
    return replace(block, more="", evidence="", symptoms=(), quoted=clip_lines(block.quoted, 3, 300))


def _cut(lines: list[str], limit: int) -> list[str]:
    return lines if len(lines) <= limit else [*lines[: limit - 1], "  …"]


def _section(section: Section) -> Iterator[str]:
    indent = "  " if section.title else ""
    if section.title:
        yield f"{section.title} ({section.hint})" if section.hint else section.title
    for index, block in enumerate(section.blocks):
        if index and isinstance(block, Callout):
            yield ""
        yield from (indent + line for line in _block(block))


def _block(block: Block) -> list[str]:
    match block:
        case Prose():
            return _wrap(block.text)
        case Figures():
            return _align(
                [[each.label, each.value, each.detail] for each in block.items], [True, False, True]
            )
        case Facts():
            return _facts(block.items)
        case Callout():
            return _callout(block)
        case Bar():
            named = sorted((part for part in block.parts if not part.minor), key=lambda part: -part.fraction)
            return _wrap(joined(*(f"{part.label}\N{NO-BREAK SPACE}{part.share}" for part in named)))
        case Bars():
            return _bars(block.items)
        case Grid():
            return _grid(block)
        case Listing():
            return _listing(block)
        case Gallery():
            return _gallery(block)
    return []


def _wrap(text: str, first: str = "", later: str = "") -> list[str]:
    # A no-break space keeps a figure on one line with its unit.
    lines = textwrap.wrap(
        _UNIT.sub("\N{NO-BREAK SPACE}", text),
        WIDTH - 2,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("\N{NO-BREAK SPACE}", " ") for line in lines]


def _facts(items: Sequence[tuple[str, str]]) -> list[str]:
    width = max((len(label) for label, _ in items), default=0) + 2
    return [
        line for label, value in items for line in _wrap(value, label.ljust(width), " " * width) or [label]
    ]


def _callout(callout: Callout) -> list[str]:
    label = " ".join(filter(None, [callout.tone.upper() if callout.tone != "info" else "", callout.label]))
    lines = _wrap(callout.message, f"[{label}] " if callout.label else "", "  ")
    lines += [f"  | {line}" for line in callout.quoted.splitlines()]
    lines += _wrap(f"At {callout.location}." if callout.location else "", "  ", "  ")
    lines += _wrap(" ".join(filter(None, [callout.advice, callout.gain])), "  ", "  ")
    lines += [f"      {callout.edit}"] * bool(callout.edit)  # never wrapped, so that it can be pasted
    for text in (
        callout.more,
        f"Evidence: {callout.evidence}" if callout.evidence else "",
        *(f"It explains: {symptom}" for symptom in callout.symptoms),
    ):
        lines += _wrap(text, "  ", "  ")
    return lines


def _stroke(fraction: float, width: int) -> str:
    full, eighths = divmod(round(fraction * width * 8), 8)
    return "█" * full + " ▏▎▍▌▋▊▉"[eighths].strip()


def _bars(bars: Sequence[Bar]) -> list[str]:
    """A line for each part, with the bars' figures side by side and the first bar drawn."""
    rows = []
    if len(bars) > 1:
        rows.append(["", "", *(cell for bar in bars for cell in (bar.label, ""))])
    longest = max((part.fraction for part in bars[0].parts), default=0.0) or 1.0
    for label in dict.fromkeys(part.label for bar in bars for part in bar.parts):
        parts = [next((part for part in bar.parts if part.label == label), None) for bar in bars]
        figures = (cell for part in parts for cell in ((part.value, part.share) if part else ("", "")))
        rows.append([label, _stroke(parts[0].fraction / longest, _BAR) if parts[0] else "", *figures])
    rows.append(["total", "", *(cell for bar in bars for cell in (bar.total, ""))])
    return _align(rows, [True, True, *[False] * (2 * len(bars))])


def _cell(cell: Cell, titled: bool) -> list[str]:
    if isinstance(cell, Code):
        return [cell.prefix, f"  {clip(cell.text, 60)}"] if cell.prefix else ["  " * cell.depth + cell.text]
    if isinstance(cell, Bar):
        # Without colours, a stacked bar says no more than the figures beside it.
        return [cell.total if titled else _stroke(cell.parts[0].fraction, 10) if len(cell.parts) == 1 else ""]
    return [cell]


def _grid(grid: Grid) -> list[str]:
    titles = [column.title for column in grid.columns]
    lines: list[Sequence[str]] = [titles]
    for row in grid.rows:
        cells = [_cell(cell, bool(title)) for cell, title in zip(row, titles, strict=True)]
        lines += zip_longest(*cells, fillvalue="")
    return [*_align(lines, [column.left for column in grid.columns]), *_wrap(grid.more)]


def _listing(listing: Listing) -> list[str]:
    blank = [""] * len(listing.titles)
    rows = [[*listing.titles, "", "", listing.name]]
    rows += [
        [*(line.figures or blank), _stroke(line.heat, 6), f"{line.number or '…'}", f"│ {line.code[:WIDTH]}"]
        for line in listing.lines
    ]
    return [*_align(rows, [*[False] * len(blank), True, False, True]), ""]


def _gallery(gallery: Gallery) -> list[str]:
    last = gallery.items[-1]
    lines = [f"{gallery.name}: {gallery.detail}; the last at {last.caption}"]
    if last.kind == "text":
        lines += [
            f"  | {line}" for line in clip_lines(last.data.decode(errors="replace"), 6, 500).splitlines()
        ]
    return lines


def _columns_of(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _align(rows: Sequence[Sequence[str]], left: Sequence[bool]) -> list[str]:
    widths = [max(map(_columns_of, column)) for column in zip(*rows, strict=True)]

    def padded(cell: str, width: int, to_left: bool) -> str:
        space = " " * (width - _columns_of(cell))
        return cell + space if to_left else space + cell

    return [
        "  ".join(padded(*each) for each in zip(row, widths, left, strict=True) if each[1]) for row in rows
    ]
