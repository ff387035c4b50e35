"""The report's section for `--ops`: the top operators and kernels of each phase and region."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from nbtrain.record.schema import PHASES
from nbtrain.record.table import Arrays
from nbtrain.units import format_ms
from nbtrain.views.report.blocks import Bar, Block, Cell, Code, Column, Grid, Part, Section
from nbtrain.views.report.dives import basis_and_cost, dive_info, format_calls
from nbtrain.views.report.subject import Subject
from nbtrain.views.report.wording import clip, format_share, joined, ratio

MAX_OPERATORS, MAX_KERNELS, MAX_GROUPS = 24, 10, 12
MIN_SHARE = 0.005


def operators(subject: Subject) -> Section | None:
    if dive_info(subject, "ops") is None:
        return None
    table = subject.rank["ops"].columns()
    if not len(table["name"]):
        return Section("Operators", [basis_and_cost(subject, "ops", "No operator ran.")], subject.which)
    on_gpu = bool((table["kind"] == "kernel").any())
    spent = np.nan_to_num(table["device_ms" if on_gpu else "host_ms"])
    blocks: list[Block] = []
    for kind, most in (("operator", MAX_OPERATORS), ("kernel", MAX_KERNELS)):
        if rows := np.flatnonzero(table["kind"] == kind).tolist():
            times = {"GPU": "device_ms"} if on_gpu else {"Time": "host_ms"}
            times |= {"Host": "host_ms"} if on_gpu and kind == "operator" else {}
            blocks.append(_grid(table, rows, kind, times, most))
    about = "An operator's time leaves out the operators that it calls. All of them are in run.ops."
    blocks.append(basis_and_cost(subject, "ops", about))
    by_name: dict[str, float] = defaultdict(float)
    kind = "operator" if (table["kind"] == "operator").any() else "kernel"
    for at in np.flatnonzero(table["kind"] == kind):
        by_name[table["name"][at]] += spent[at]
    top = max(by_name, key=by_name.__getitem__)
    slowest = f"{format_share(by_name[top], sum(by_name.values()))} is in {clip(top, 50)}"
    return Section("Operators", blocks, joined(subject.which, slowest, "torch's profiler"))


def _grid(table: Arrays, rows: list[int], kind: str, times: dict[str, str], most: int) -> Grid:
    """`rows` come costliest first. Each group has a row for its total, then its own costliest."""
    spent = np.nan_to_num(table[next(iter(times.values()))])
    whole = float(spent[rows].sum())
    top = {at for at in rows[:most] if spent[at] >= MIN_SHARE * whole}
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for at in rows:
        groups[table["phase"][at], table["region"][at]].append(at)
    largest = sorted(groups, key=lambda group: -spent[groups[group]].sum())[:MAX_GROUPS]
    longest = float(spent[groups[largest[0]]].sum())

    def row(name: Cell, members: list[int], colour: str) -> list[Cell]:
        ms = float(spent[members].sum())
        return [
            name,
            Bar([Part("", colour, ratio(ms, longest))]),
            format_share(ms, whole),
            format_calls(table["calls"][members].sum()),
            *(format_ms(table[column][members].sum()) for column in times.values()),
        ]

    cells = []
    order = {phase: index for index, phase in enumerate(PHASES)}
    for phase, region in sorted(largest, key=lambda group: order.get(group[0], len(order))):
        members = groups[phase, region]
        cells.append(
            row(joined(clip(phase), clip(region, 50)), members, phase if phase in order else "accent")
        )
        cells += [row(Code(clip(table["name"][at], 60), 1), [at], "border") for at in members if at in top]
    titles = ["Share", "Calls", *times]
    return Grid([Column(kind.capitalize(), True), Column("", True), *map(Column, titles)], cells)
