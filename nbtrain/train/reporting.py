"""How a meter's values reach the active profile."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbtrain.capture import active
from nbtrain.capture.api.logs import log
from nbtrain.errors import ArgumentTypeError
from nbtrain.record.schema import RESERVED_NAMES


def checked_name(name: str | None) -> str | None:
    if name is not None and not isinstance(name, str):
        raise ArgumentTypeError(f"name={name!r}; pass text, or no name")
    return str(name) if name else None


def publish(values: Mapping[str, Any]) -> None:
    """Log the values. A meter that works outside a profile must not fail inside one over its name."""
    if active.recorders:
        log({f"meter/{name}" if name in RESERVED_NAMES else name: value for name, value in values.items()})
