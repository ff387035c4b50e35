"""A frame as the bytes that static/unpack.js reads."""

from __future__ import annotations

import json
from typing import Any

import numpy as np


def pack(**parts: Any) -> bytes:
    """The length of a JSON header, the header, then its arrays, each aligned to eight bytes.

    In the header an array is ``{"$": [offset, length, bytes per value]}``. Equal arrays are stored once,
    which is how lines share their steps.
    """
    offsets: dict[bytes, int] = {}
    size = 0

    def plain(value: Any) -> Any:
        nonlocal size
        if isinstance(value, np.ndarray):
            data = value.tobytes()
            offset = offsets.get(data)
            if offset is None:
                offset = offsets[data] = size
                size += len(data) + -len(data) % 8
            return {"$": (offset, value.size, value.itemsize)}
        if isinstance(value, np.generic):
            return value.item()
        return {name: item for name, item in vars(value).items() if item is not None and item is not False}

    header = json.dumps(parts, default=plain, separators=(",", ":"), allow_nan=False).encode()
    header += b" " * (-(len(header) + 4) % 8)
    arrays = (part for data in offsets for part in (data, bytes(-len(data) % 8)))
    return b"".join((len(header).to_bytes(4, "little"), header, *arrays))
