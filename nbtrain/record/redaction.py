"""Takes secrets out of everything that a run holds. `secrets` decides what is one.

Every report, export and saved file is made from a record, and a record gives out text in two ways only: from
a `Table`, which passes its columns through `redact_column`, and from a `RedactedDict`. So code that adds
a table, a column or a key of the state has nothing to do about secrets.
"""

from __future__ import annotations

import argparse
import dataclasses
import enum
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from nbtrain.record.secrets import HIDDEN, are_known_clean, is_secret, redact_text, remember

MAX_DEPTH = 20
_NUMBERS = frozenset({int, float, bool, type(None)})


def redact_column(values: Any) -> Any:
    """A column of text or bytes without secrets. Each distinct value is looked at once."""
    if are_known_clean(values):
        return values
    changed = {value: clean for value in set(values) if (clean := _redact_cell(value)) is not value}
    return [changed.get(value, value) for value in values] if changed else values


def _redact_cell(value: Any) -> Any:
    if isinstance(value, str):
        return redact_text(value)
    if isinstance(value, bytes):
        # Logged text is stored as bytes, beside images and sounds.
        with suppress(UnicodeDecodeError):
            text = value.decode()
            return value if (clean := redact_text(text)) is text else clean.encode()
    return value


class RedactedDict(dict[str, Any]):
    """A dict that takes the secrets out of a value when it is read. Writing costs what it does in any dict.

    Reading is the only safe moment, because probes keep the lists and dicts that they store here, and go on
    changing them. For the same reason those are cleaned in place, not copied.
    """

    def __getitem__(self, key: str) -> Any:
        return _redact_in_place(super().__getitem__(key), key)

    def get(self, key: str, default: Any = None, /) -> Any:
        value = super().get(key, default)
        return value if value is default else _redact_in_place(value, key)

    def __iter__(self) -> Iterator[str]:
        # With an `__iter__` of its own, `dict(x)`, `{**x}` and `x.copy()` go through `__getitem__`.
        return iter(list(self.keys()))

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


def _redact_in_place(value: Any, name: Any, depth: int = 0) -> Any:
    """Another thread may be adding to `value`, so this loops over copies, and writes only what changes."""
    if isinstance(value, str):
        return HIDDEN if isinstance(name, str) and is_secret(name, value) else redact_text(value)
    if not isinstance(value, dict | list | tuple) or depth > MAX_DEPTH:
        return value
    if isinstance(value, dict):
        for key, item in value.copy().items():
            clean = _redact_in_place(item, key, depth + 1)
            clean_key = redact_text(key) if isinstance(key, str) else key
            if clean_key is not key:
                value.pop(key, None)
            if clean_key is not key or clean is not item:
                value[clean_key] = clean
    elif not _NUMBERS.issuperset(map(type, value)):
        for index, item in enumerate(tuple(value)):
            if (clean := _redact_in_place(item, name, depth + 1)) is not item:
                value = list(value) if isinstance(value, tuple) else value
                value[index] = clean
    return value


def redact(value: Any) -> Any:
    """A JSON-safe copy of the user's settings: ``{"token": "x"}`` becomes ``{"token": "<redacted>"}``."""
    return _plain(value, ())


def _plain(value: Any, above: tuple[int, ...]) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, enum.Enum):
        return str(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, (str, os.PathLike)):
        return redact_text(str(value))
    if isinstance(value, (bytes, bytearray)):
        return f"<{len(value)} bytes>"
    if id(value) in above or len(above) >= MAX_DEPTH:
        return "..."
    above = (*above, id(value))
    try:
        return _container(value, above)
    except Exception:
        # A setting that cannot be read, such as an unresolved interpolation, must not stop the run.
        return f"<{type(value).__name__}>"


def _container(value: Any, above: tuple[int, ...]) -> Any:
    if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
        return value.__qualname__
    if type(value).__module__.startswith("omegaconf"):
        from omegaconf import OmegaConf

        # Unresolved, so that `${oc.env:TOKEN}` is never looked up.
        value = OmegaConf.to_container(value, resolve=False)
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, argparse.Namespace) or type(value).__name__ == "SimpleNamespace":
        value = vars(value)
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {redact_text(str(key)): _setting(str(key), _plain(item, above)) for key, item in value.items()}
    if isinstance(value, (set, frozenset)):
        return _items(sorted(value, key=str), above)
    if isinstance(value, Sequence) and not isinstance(value, range):
        return _items(value, above)
    if (shape := getattr(value, "shape", None)) is not None:
        # Reading a tensor on a GPU would wait for it.
        if math.prod(shape) <= 64 and getattr(value, "is_cpu", True):
            return _plain(value.tolist(), above)
        return f"<{type(value).__name__} of shape {list(shape)}>"
    return redact_text(str(value))


def _setting(name: str, value: Any) -> Any:
    """A plain value, or HIDDEN if its name makes any part of it a secret."""
    secrets = [leaf for leaf in _leaves(value) if is_secret(name, leaf)]
    for secret in secrets:
        remember(secret)
    return HIDDEN if secrets else value


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _items(items: Iterable[Any], above: tuple[int, ...]) -> list[Any]:
    """In a command line, a secret follows its flag; in a pair, its name."""
    items = list(items)
    result, name = [], ""
    for item in items:
        plain, text = _plain(item, above), item if isinstance(item, str) else ""
        key, equals, rest = text.partition("=")
        if name and not text.startswith("--"):
            plain = _setting(name, plain)
        if plain != HIDDEN and re.fullmatch(r"[\w.+-]+", key) and _setting(key, rest) is not rest:
            plain = f"{redact_text(key)}={HIDDEN}"
        result.append(plain)
        name = text if not equals and (text.startswith("-") or len(items) == 2) else ""
    return result
