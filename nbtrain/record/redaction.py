"""Makes plain JSON of a user's settings, with tokens and passwords taken out."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

HIDDEN = "<redacted>"
_MAX_DEPTH = 20

# Anywhere in a name.
_SECRET_PARTS = re.compile(r"passw|passphrase|secret|credential|apikey|accesskey|privatekey|authoriz|webhook")
# As a name's last word, so that `hf_token` is a secret, while `tokenizer` and `max_tokens` are not.
_SECRET_WORDS = frozenset(
    {
        "token",
        "key",
        "pass",
        "pwd",
        "pw",
        "auth",
        "cookie",
        "cookies",
        "dsn",
        "pat",
        "sig",
        "signature",
        "jwt",
    }
)
# Before "token" or "key", these words mean a vocabulary or a dictionary.
_HARMLESS = frozenset(
    {"bos", "eos", "pad", "unk", "sep", "cls", "mask", "per", "start", "end", "stop", "special", "class"}
    | {"text", "label", "input", "target", "image", "metric", "sort", "monitor", "forward", "backward"}
    | {"dict"}
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*")
_USER_INFO = re.compile(r"(?<=://)[^\s/]*@|(?<=://)[^\s/:@]*:(?!//|\d+(?:[/?#\s]|$))\S{0,1024}@")
_WEBHOOK = re.compile(r"(hooks\.slack\.com/|/webhooks?/)\S+")
_SCHEME = re.compile(r"""(?i)\b(Bearer\s+|Authorization["']?\s*[:=]\s*["']?\w+\s+)[\w.~+/=-]+""")
# `name=`, `"name": ` or `--name `; the value is matched apart, so that a harmless pair hides no other.
_NAME = re.compile(r"""(?<![\w.-])(?:([\w.-]+)["']?\s*[=:]\s*|(--[\w.-]+)\s+(?!-))""")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|[^\s&]+""")
_KNOWN_TOKENS = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}|sk-[\w-]{20,}"
    r"|xox[a-z]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|(?s:-----BEGIN [A-Z ]*PRIVATE KEY-----.*)"
)


def redact(value: Any) -> Any:
    """A JSON-safe copy with secrets removed: ``{"token": "x"}`` becomes ``{"token": "<redacted>"}``."""
    return _plain(value, ())


def is_secret_name(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or words[:1] == ["no"]:
        return False
    if _SECRET_PARTS.search("".join(words)):
        return True
    last = words[-1] in _SECRET_WORDS or words[-1].endswith("token")
    return last and not (len(words) > 1 and words[-2] in _HARMLESS)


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
        return _text(str(value))
    if isinstance(value, (bytes, bytearray)):
        return f"<{len(value)} bytes>"
    if id(value) in above or len(above) >= _MAX_DEPTH:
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
        return {
            _text(str(key)): HIDDEN if _hides(str(key), item) else _plain(item, above)
            for key, item in value.items()
        }
    if isinstance(value, (set, frozenset)):
        return _items(sorted(value, key=str), above)
    if isinstance(value, Sequence) and not isinstance(value, range):
        return _items(value, above)
    if (shape := getattr(value, "shape", None)) is not None:
        # Reading a tensor on a card would wait for it.
        if math.prod(shape) <= 64 and getattr(value, "is_cpu", True):
            return _plain(value.tolist(), above)
        return f"<{type(value).__name__} of shape {list(shape)}>"
    return _text(str(value))


def _hides(name: str, value: Any) -> bool:
    return value is not None and not isinstance(value, bool) and is_secret_name(name)


def _items(items: Iterable[Any], above: tuple[int, ...]) -> list[Any]:
    """In a command line, a secret follows its flag; in a pair, its name."""
    items = list(items)
    result = []
    for index, item in enumerate(items):
        before = items[index - 1] if index else None
        named = isinstance(before, str) and (before.startswith("-") or (len(items) == 2 and before != "key"))
        name, equals, _ = item.partition("=") if isinstance(item, str) else ("", "", "")
        if named and "=" not in str(before) and _hides(str(before), item) and not name.startswith("--"):
            result.append(HIDDEN)
        elif equals and re.fullmatch(r"[\w.+-]+", name) and is_secret_name(name):
            result.append(f"{name}={HIDDEN}")
        else:
            result.append(_plain(item, above))
    return result


def _text(text: str) -> str:
    # Command lines can hold bytes that are not UTF-8, which JSON writers refuse.
    text = text.encode(errors="replace").decode()
    text = _KNOWN_TOKENS.sub(HIDDEN, text)
    text = _USER_INFO.sub(f"{HIDDEN}@", text)
    text = _WEBHOOK.sub(rf"\1{HIDDEN}", text)
    text = _SCHEME.sub(rf"\1{HIDDEN}", text)
    pieces, done = [], 0
    for match in _NAME.finditer(text):
        secret = match.start() >= done and is_secret_name(match[1] or match[2])
        if secret and (found := _VALUE.match(text, match.end())):
            pieces += [text[done : found.start()], HIDDEN]
            done = found.end()
    return "".join([*pieces, text[done:]])
