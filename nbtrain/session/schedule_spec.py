"""The forms in which a schedule can be written, read into one list of (position, value) points."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from nbtrain.errors import ArgumentError

_FORMS = (
    "A schedule is a number, {step: value, ...}, [value0, value1, end], [start, value0, value1, end], "
    "or [start, value0, value1, end1, value2, end2, ...]"
)


class Points(NamedTuple):
    """Positions in rising order, the value at each, and what the positions count."""

    positions: tuple[float, ...]
    values: tuple[float, ...]
    unit: str


def read_spec(spec: Any, unit: str | None) -> Points:
    """Read any accepted form. `unit` overrides what the form implies."""
    if unit not in (None, "step", "epoch"):
        raise ArgumentError(f'unit={unit!r}; pass "step" or "epoch"')
    try:
        return _read(spec.tolist() if hasattr(spec, "tolist") else spec, unit)
    except ValueError as error:
        raise ArgumentError(f"cannot use the schedule {spec!r}: {error}. {_FORMS}") from None


def _read(spec: Any, unit: str | None) -> Points:
    if isinstance(spec, Mapping):
        if not spec:
            raise ValueError("it is empty")
        # JSON and YAML writers sort keys as text, so a dict's order means nothing.
        points = sorted((float(_number(at)), float(_number(value))) for at, value in spec.items())
        return Points(tuple(at for at, _ in points), tuple(value for _, value in points), unit or "step")
    if isinstance(spec, str | bytes) or not isinstance(spec, Sequence):
        return Points((0.0,), (float(_number(spec)),), unit or "step")
    items = [_number(item) for item in spec]
    if len(items) == 3:
        items.insert(0, 0)
    if len(items) < 4 or len(items) % 2:
        raise ValueError(f"its length is {len(items)}")
    ends = items[3::2]
    positions = [items[0], *ends]
    for before, after in pairwise(positions):
        if after < before:
            raise ValueError(f"its points are out of order ({after} comes after {before})")
    units = {unit or ("step" if isinstance(end, int) else "epoch") for end in ends}
    if len(units) > 1:
        raise ValueError("its ends mix ints (steps) and floats (epochs); use one kind, or pass unit=")
    return Points(tuple(map(float, positions)), tuple(map(float, [items[1], *items[2::2]])), units.pop())


def _number(item: Any) -> int | float:
    # JSON's keys are text, and so is 1e-4 to a YAML 1.1 reader.
    if isinstance(item, str):
        try:
            item = int(item) if item.strip().isdigit() else float(item)
        except ValueError:
            raise ValueError(f"{item!r} is not a number") from None
    if isinstance(item, bool) or not isinstance(item, numbers.Real):
        raise ValueError(f"{item!r} is not a number")
    if not math.isfinite(item):
        raise ValueError(f"{item} is not finite")
    return int(item) if isinstance(item, numbers.Integral) else float(item)
