"""The layer-by-step heat map of gradient norms, with a large model's tensors grouped by name."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from nbtrain.record.model import RankRecord
from nbtrain.record.table import Arrays
from nbtrain.views.charts.decimation import Array, Buckets
from nbtrain.views.charts.history import TableReader

MAX_ROWS = 32
MAX_COLUMNS = 96
MAX_LABEL_CHARACTERS = 30
# Up to this many tensors, each has a row; beyond it, a module's tensors share one.
MAX_UNGROUPED_TENSORS = 12


@dataclass
class Heat:
    """Matrices are rows by columns. A cell is NaN if it was not measured, and infinite if not finite."""

    rows: list[str]
    labels: list[str]  # the same, short enough for an axis
    tensors: list[int]  # how many each row holds
    x: Array  # the mean step of each column
    grad_norm: Array  # the L2 norm over the row's tensors
    update_ratio: Array | None  # their geometric mean


def group_layers(names: Sequence[str], limit: int = MAX_ROWS) -> dict[str, str]:
    """Map each tensor's name to the label of its row: the finest level of the module tree that fits."""
    if len(names) <= min(MAX_UNGROUPED_TENSORS, limit):
        return {name: name for name in names}
    paths = {name: name.split(".")[:-1] or [name] for name in names}
    chosen: dict[str, str] = {}
    for depth in range(1, max(map(len, paths.values())) + 1):
        level = {name: ".".join(path[:depth]) for name, path in paths.items()}
        rows = len(set(level.values()))
        if rows > limit:
            # A single row for all the blocks would hide their differences, so they are grouped in ranges.
            if len(set(chosen.values())) * 3 >= limit:
                return chosen
            ranges = _ranges(list(dict.fromkeys(level.values())), limit)
            return {name: ranges[label] for name, label in level.items()}
        chosen = level
    # One module, such as an LSTM or a ParameterList, may hold every tensor.
    if len(set(chosen.values())) < 3:
        return _ranges(list(names), limit)
    return chosen


def _ranges(labels: list[str], limit: int) -> dict[str, str]:
    families = [list(run) for _, run in groupby(labels, lambda label: label.rpartition(".")[0])]
    if len(families) > limit // 2:
        families = [labels]
    size = 1
    while sum(math.ceil(len(family) / size) for family in families) > limit:
        size += 1
    result = {}
    for family in families:
        for start in range(0, len(family), size):
            members = family[start : start + size]
            result.update(dict.fromkeys(members, _range_label(members[0], members[-1])))
    return result


def _range_label(first: str, last: str) -> str:
    if first == last:
        return first
    parent, _, leaf = last.rpartition(".")
    return f"{first}–{leaf}" if first.rpartition(".")[0] == parent else f"{first} – {last}"


def short_labels(rows: Sequence[str]) -> list[str]:
    """Shorten long names by leaving out the words that most rows share. Block numbers stay, and the
    labels stay distinct: "model.encoder.layers.11.self_attn.q_proj" gives "…encoder…11.self_attn.q_proj".
    """
    paths = [row.split(".") for row in rows]
    words = Counter(word for path in paths for word in dict.fromkeys(path[:-1]) if not word[:1].isdigit())

    def label(path: list[str]) -> str:
        return re.sub(r"\.?…[.…]*", "…", ".".join(path))

    for word, _ in words.most_common():
        shorter = [
            [*("…" if part == word else part for part in path[:-1]), path[-1]]
            if len(label(path)) > MAX_LABEL_CHARACTERS
            else path
            for path in paths
        ]
        if len(set(map(label, shorter))) == len(paths):
            paths = shorter
    # A name that is still far too long loses its middle.
    half = MAX_LABEL_CHARACTERS * 2 // 3
    return [
        text if len(text) <= 2 * half else f"{text[:half]}…{text[1 - half :]}" for text in map(label, paths)
    ]


class LayerHistory:
    """The `grad_norms` table of the first rank that has one."""

    def __init__(self) -> None:
        self._clear([])

    def _clear(self, names: list[str]) -> None:
        labels = group_layers(names)
        self._sizes = Counter(labels.values())
        self._labels = short_labels(list(self._sizes))
        numbers = {label: number for number, label in enumerate(self._sizes)}
        self._row_of = {name: numbers[label] for name, label in labels.items()}
        # Series: each row's squared norms, then each row's log ratios, then the sampled steps.
        self._buckets = Buckets(MAX_COLUMNS)
        self._last_step: int | None = None
        self._reader = TableReader()

    def update(self, ranks: Sequence[RankRecord]) -> bool:
        """Whether anything changed."""
        table = next((rank["grad_norms"] for rank in ranks if len(rank["grad_norms"])), None)
        tables = [] if table is None else [(table, table.schema)]
        changed = False
        while True:
            fresh = self._reader.new_rows(tables)
            if fresh is not None and (not fresh or fresh[0] is None):
                return changed
            if fresh and fresh[0] is not None and self._add(fresh[0]):
                return True
            # Rows were replaced, or a new tensor calls for new groups.
            changed = True
            self._clear([] if table is None else list(dict.fromkeys(table.columns(["layer"])["layer"])))

    def _add(self, rows: Arrays) -> bool:
        names = rows["layer"].tolist()
        try:
            row = np.fromiter(map(self._row_of.__getitem__, names), np.intp, len(names))
        except KeyError:
            return False
        step = rows["step"].astype(np.float64)
        sampled = np.unique(step)
        sampled = sampled[sampled != self._last_step]
        self._last_step = int(step[-1])
        ratio = rows["update_ratio"]
        moved = np.isfinite(ratio) & (ratio > 0)
        count = len(self._sizes)
        with np.errstate(over="ignore"):
            squares = rows["grad_norm"] ** 2
        self._buckets.add(
            np.concatenate((row, row[moved] + count, np.full(len(sampled), 2 * count))),
            np.concatenate((step, step[moved], sampled)),
            np.concatenate((squares, np.log(ratio[moved]), sampled)),
        )
        return True

    def heat(self, columns: int = MAX_COLUMNS) -> Heat | None:
        count = len(self._sizes)
        if not count:
            return None
        total, values, non_finite = self._buckets.totals(range(2 * count + 1), columns)
        sampled = values[-1] > 0
        total, values, non_finite = total[:, sampled], values[:, sampled], non_finite[:, sampled]
        norm = np.where(values[:count] > 0, np.sqrt(total[:count] / values[-1]), np.nan)
        norm[non_finite[:count]] = np.inf
        logs, ratios = total[count:-1], values[count:-1]
        with np.errstate(over="ignore"):
            ratio = np.where(ratios > 0, np.exp(logs / np.maximum(ratios, 1)), np.nan).astype(np.float32)
        return Heat(
            rows=list(self._sizes),
            labels=self._labels,
            tensors=list(self._sizes.values()),
            x=total[-1] / values[-1],
            grad_norm=norm.astype(np.float32),
            update_ratio=ratio if ratios.any() else None,
        )
