"""Times, sizes and counts as people read them."""

from __future__ import annotations

import math

MISSING = "–"


def _three_digits(value: float) -> str:
    size = abs(value)
    return f"{value:.0f}" if size >= 99.95 else f"{value:.1f}" if size >= 9.995 else f"{value:.2f}"


def format_ms(ms: float | None) -> str:
    """A duration in its natural unit: ``format_ms(0.25)`` is ``"250 µs"``."""
    if ms is None or not math.isfinite(ms):
        return MISSING
    size = abs(ms)
    if size == 0:
        return "0 ms"
    if size < 0.9995:
        return f"{_three_digits(ms * 1e3)} µs"
    if size < 999.5:
        return f"{_three_digits(ms)} ms"
    if size < 59_950:
        return f"{_three_digits(ms / 1e3)} s"
    sign = "-" if ms < 0 else ""
    minutes, seconds = divmod(round(size / 1e3), 60)
    if minutes < 60:
        return f"{sign}{minutes} min {seconds:02d} s"
    return f"{sign}{minutes // 60} h {minutes % 60:02d} min"


def format_bytes(count: float | None) -> str:
    """A size in decimal units: ``format_bytes(3e8)`` is ``"300 MB"``."""
    if count is None or not math.isfinite(count):
        return MISSING
    if abs(count) < 999.5:
        return f"{count:.0f} B"
    for unit in ("kB", "MB", "GB"):
        count /= 1000
        if abs(count) < 999.5:
            return f"{_three_digits(count)} {unit}"
    return f"{_three_digits(count / 1000)} TB"


def format_count(count: int, noun: str) -> str:
    """A count with its noun: ``format_count(1200, "step")`` is ``"1,200 steps"``."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
