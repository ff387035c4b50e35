"""A frame as the bytes that static/unpack.js reads."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from nbtrain.views.charts.decimation import Array

_PADDING = bytes(8)


def pack(**parts: Any) -> bytes:
    """The length of a JSON header, the header, then its arrays, each aligned to eight bytes.

    In the header a field `x` that holds an array is ``"$x": "<offset> <length> <bytes per value>"``.
    Equal arrays are stored once, which is how lines share their steps.
    """
    offsets: dict[bytes, int] = {}
    chunks: list[bytes] = []
    size = 0

    def stored(array: Array) -> str:
        nonlocal size
        data = array.tobytes()
        offset = offsets.setdefault(data, size)
        if offset == size and data:
            chunks.extend((data, _PADDING[: -len(data) % 8]))
            size += len(data) + -len(data) % 8
        return f"{offset} {array.size} {array.itemsize}"

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        fields = {}
        for name, item in vars(value).items():
            if type(item) is np.ndarray:
                fields["$" + name] = stored(item)
            elif item is not None and item is not False:
                fields[name] = item
        return fields

    options: dict[str, Any] = {"separators": (",", ":"), "allow_nan": False, "check_circular": False}
    header = json.dumps(parts, default=plain, **options).encode()
    header += b" " * (-(len(header) + 4) % 8)
    return b"".join((len(header).to_bytes(4, "little"), header, *chunks))
