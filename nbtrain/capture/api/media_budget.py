"""Keeps a run's media within a fixed size, with its first and latest steps both covered."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from nbtrain.record.model import RankRecord
from nbtrain.record.table import Cursor
from nbtrain.units import format_bytes

MAX_RUN_BYTES = 32_000_000
# Smaller items count as this size, which limits their number too.
_MIN_ITEM_BYTES = 8_000
# Thinning goes well below the limit, because each time the whole table is saved again.
_THIN_TO = 0.7


def _cost(data: bytes) -> int:
    return max(len(data), _MIN_ITEM_BYTES)


class MediaBudget:
    """The budget of one rank. Use it on the training thread only."""

    def __init__(self) -> None:
        self._cursor = Cursor()
        self._stored = 0
        # With the rows that wait for their step's number, and are not in the table yet.
        self._admitted = 0

    def admit(self, rank: RankRecord, data: bytes) -> bool:
        """Make room for an item. It is refused only when the step under way holds too much by itself."""
        delta = rank["media"].since(self._cursor, ["data"])
        self._cursor = delta.cursor
        self._stored = (0 if delta.reset else self._stored) + sum(map(_cost, delta.columns["data"]))
        waiting = max(self._admitted - self._stored, 0) + _cost(data)
        if waiting > MAX_RUN_BYTES // 2:
            rank.note(
                f"A step logged over {format_bytes(MAX_RUN_BYTES // 2)} of media; the rest of it was dropped."
            )
            return False
        if self._stored + waiting > MAX_RUN_BYTES:
            self._thin(rank, int(MAX_RUN_BYTES * _THIN_TO) - waiting)
        self._admitted = self._stored + waiting
        return True

    def _thin(self, rank: RankRecord, room: int) -> None:
        table = rank["media"]
        columns = table.columns()
        costs = np.array([_cost(data) for data in columns["data"]])
        # Items of one step are told apart by their order.
        places = columns["step"] + np.arange(len(costs)) / len(costs)
        kept = np.ones(len(costs), bool)
        while costs[kept].sum() > room:
            by_name = defaultdict(list)
            for row in np.flatnonzero(kept).tolist():
                by_name[columns["name"][row]].append(row)
            # Drop a quarter of the largest series, or of all items if each has a name of its own.
            many = [rows for rows in by_name.values() if len(rows) > 2]
            rows = np.array(max(many, key=lambda rows: costs[rows].sum())) if many else np.flatnonzero(kept)
            wanted = np.linspace(places[rows[0]], places[rows[-1]], len(rows) * 3 // 4)
            nearest = np.rint(np.interp(wanted, places[rows], np.arange(len(rows)))).astype(int)
            kept[rows] = False
            kept[rows[nearest]] = True
        table.replace(zip(*(column[kept].tolist() for column in columns.values()), strict=True))
        self._cursor, self._stored = table.since(Cursor(), []).cursor, int(costs[kept].sum())
        rank.note(
            f"Logged media passed {format_bytes(MAX_RUN_BYTES)}, so some were dropped; "
            "those kept are spread over the whole run."
        )
