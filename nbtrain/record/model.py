"""A run as plain data: what capture fills in, and what analysis and views read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbtrain.errors import warn_only
from nbtrain.record.redaction import RedactedDict
from nbtrain.record.schema import TABLES
from nbtrain.record.secrets import redact_text
from nbtrain.record.state import Meta, RankState, Status
from nbtrain.record.table import Table

# Gives the rows of each table that are not final yet, so that a kill does not lose them.
OpenRows = Callable[[], dict[str, list[tuple[Any, ...]]]]

# When ranks disagree, the run takes the first of these that any rank has.
_PRECEDENCE: tuple[Status, ...] = ("failed", "interrupted", "running", "incomplete", "finished")


def _empty_tables() -> dict[str, Table]:
    return {name: Table(columns) for name, columns in TABLES.items()}


class _Redacting:
    """Keeps `state` and `meta` in dicts that give out no secret, however they were assigned."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, RedactedDict(value) if name in ("state", "meta") else value)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():
            setattr(self, name, value)


@dataclass(eq=False)
class RankRecord(_Redacting):
    """One process's tables and facts: ``rank["steps"].columns()``, ``rank.state.get("device")``."""

    rank: int = 0
    state: RankState = field(default_factory=RankState)
    tables: dict[str, Table] = field(default_factory=_empty_tables)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__({name: attributes[name] for name in ("rank", "state", "tables")})
        # A pickle from an earlier release lacks the tables and columns that were added since.
        pickled, self.tables = self.tables, _empty_tables()
        for name in pickled.keys() & self.tables.keys():
            self.tables[name].extend(pickled[name].columns())

    def __getitem__(self, table: str) -> Table:
        return self.tables[table]

    def note(self, message: str, *, warn: bool = False) -> None:
        """Say once in the run, and optionally in a warning, that something is missing."""
        message, notes = redact_text(message), self.state.setdefault("notes", [])
        if message not in notes:
            notes.append(message)
            if warn:
                warn_only(f"nbtrain: {message}")


@dataclass(eq=False)
class Record(_Redacting):
    """A whole run. `ranks` is ordered by rank, and is empty while no process of a job has reported."""

    meta: Meta = field(default_factory=Meta)
    ranks: list[RankRecord] = field(default_factory=list)
    path: Path | None = None

    @property
    def status(self) -> Status:
        seen = {rank.state.get("status", "running") for rank in self.ranks}
        return next((status for status in _PRECEDENCE if status in seen), "running")

    @property
    def wall_ms(self) -> float | None:
        """The longest rank's."""
        return max((rank.state["wall_ms"] for rank in self.ranks if "wall_ms" in rank.state), default=None)

    @property
    def peak_bytes(self) -> int | None:
        """The largest rank's."""
        peaks = (rank.state["peak_bytes"] for rank in self.ranks if "peak_bytes" in rank.state)
        return max(peaks, default=None)
