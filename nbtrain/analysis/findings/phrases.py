"""Lists and places, worded the same way in every finding."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate

from nbtrain.analysis.breakdown import Breakdown, Item

TRY_DATA = "`--data` (`data=True`) shows which transform, line or sample takes the time."
TRY_TUNE = "`%%gputune` (`nbtrain.tune`) tries such settings on the unchanged code, and measures the gain."
_PART_NAMES = {
    "setup": "set-up",
    "warmup": "warm-up",
    "eval": "validation",
    "checkpoint": "checkpoints",
    "teardown": "the end",
}
_FIRST_SENTENCE = re.compile(r"(?:`[^`]*`|[^`])*?[.?](?= )")


def part_name(part: str) -> str:
    """A phase, or another part of the breakdown, as a reader knows it."""
    return _PART_NAMES.get(part, part)


def split_advice(advice: str) -> tuple[str, str]:
    """Its first sentence, which is the one thing to do, and the alternatives after it."""
    first = _FIRST_SENTENCE.match(advice)
    return (first[0], advice[first.end() :].strip()) if first else (advice, "")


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


def name_samples(indices: Sequence[int]) -> str:
    return f"the dataset's {'sample' if len(indices) == 1 else 'samples'} {name_some(indices)}"


def name_line(label: str | None, line: int) -> str:
    return f"{label}, line {line}" if label else f"line {line}"


def name_places(breakdown: Breakdown, places: Sequence[Item], whole_ms: float) -> str:
    """The end of a sentence about `whole_ms`: ", in load (cell 2, line 1)", or each place with its share."""
    if not places:
        return ""
    # A place's time is that of the whole run, so further ones may hold what `whole_ms` leaves out.
    sums = accumulate(place.ms for place in places)
    places = places[: max(sum(each <= 1.05 * whole_ms for each in sums), 1)]
    if len(places) == 1 and places[0].ms >= 0.98 * whole_ms:
        return f", {_at(places[0])}"
    shares = [f"{breakdown.share(min(place.ms, whole_ms)):.0%} is {_at(place)}" for place in places[:3]]
    return f"; {name_some(shares)}"


def _at(place: Item) -> str:
    location = place.location or ""
    if place.kind == "gap":
        return f"between {location.replace(' to ', ' and ')}" if " to " in location else location
    return f"in {location}" if location.endswith(")") else f"at {location}"
