"""Lists and places, worded the same way in every finding."""

from __future__ import annotations

from collections.abc import Sequence


def name_some(items: Sequence[object], limit: int = 4) -> str:
    """``"a, b and c"``, or ``"a, b, c, d and 60 more"``."""
    words = [str(item) for item in items[:limit]]
    if len(items) > limit:
        words.append(f"{len(items) - limit:,} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def name_ranks(ranks: Sequence[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {name_some(ranks)}"


def name_steps(steps: Sequence[int]) -> str:
    return f"{'step' if len(steps) == 1 else 'steps'} {name_some(steps)}"


def name_line(label: str | None, line: int) -> str:
    return f"{label}, line {line}" if label else f"line {line}"
