"""What a config says: as text to read, as a folder's name, and as the values of one key."""

from __future__ import annotations

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from nbtrain.errors import ArgumentError, ArgumentTypeError
from nbtrain.record.redaction import redact
from nbtrain.record.secrets import HIDDEN
from nbtrain.train.checkpoint.prefixes import sample_of
from nbtrain.train.config.resolvers import omegaconf

_DIGEST_LENGTH = 8


def _plain(config: Any, *, resolve: bool) -> Any:
    if type(config).__module__.startswith("omegaconf"):
        return omegaconf().OmegaConf.to_container(config, resolve=resolve)
    return config


def format_config(config: Any, *, resolve: bool = True) -> str:
    """The config as YAML, for people to read. Tokens and passwords are taken out.

    print(format_config(config))
    """
    omegaconf()
    import yaml

    shown = redact(_plain(config, resolve=resolve))
    return yaml.safe_dump(shown, sort_keys=False, allow_unicode=True, width=110)


def collect_keys(config: Any, pattern: str = "", *, key: str = "dict_key") -> list[Any]:
    """Every value of `key` in or under a node whose `_target_` matches the regular expression, in order.

    collect_keys(config.data, "collate_fn")
    """
    try:
        wanted = re.compile(pattern)
    except re.error as error:
        raise ArgumentError(
            f"pattern={pattern!r} is not a regular expression ({error}); use .* for *"
        ) from None

    def walk(node: Any, matched: bool) -> Iterator[Any]:
        if isinstance(node, Mapping):
            matched = matched or ("_target_" in node and bool(wanted.search(str(node["_target_"]))))
            for name, child in node.items():
                yield from [child] if matched and name == key else walk(child, matched)
        elif isinstance(node, Sequence) and not isinstance(node, str | bytes):
            for child in node:
                yield from walk(child, matched)

    return list(walk(_plain(config, resolve=True), False))


def run_name(config: Any, keys: str | Iterable[str] | None = None, *, max_length: int = 100) -> str:
    """A folder name from the hyperparameters, or from those under the dotted `keys`; secrets are left out.

    Where characters had to be replaced or cut, a hash at the end keeps different settings apart.

        run_name({"lr": 3e-4, "model": {"depth": 12}})  # "lr=0.0003_model.depth=12"
    """
    if max_length < 2 * _DIGEST_LENGTH:
        raise ArgumentError(f"max_length={max_length}; pass {2 * _DIGEST_LENGTH} or more")
    settings = redact(_plain(config, resolve=True))
    if not isinstance(settings, dict):
        raise ArgumentTypeError(f"run_name got {type(config).__name__}; pass a dict or a config")
    leaves = dict(sorted(_leaves(settings), key=lambda leaf: leaf[0]))
    if keys is not None:
        leaves = _chosen(leaves, [keys] if isinstance(keys, str) else keys)
    leaves = {name: value for name, value in leaves.items() if value != HIDDEN}
    exact = "_".join(f"{name}={_text(value)}" for name, value in leaves.items())
    unaccented = "".join(
        one for one in unicodedata.normalize("NFKD", exact) if not unicodedata.combining(one)
    )
    # A leading dot hides a folder, a leading dash reads as a flag, and Windows drops a trailing dot.
    safe = re.sub(r"[^A-Za-z0-9.=+_-]+|\.{2,}", "-", unaccented).strip(".-")
    if safe == exact and len(safe) <= max_length:
        return safe or "run"
    digest = hashlib.sha256(json.dumps(leaves).encode()).hexdigest()[:_DIGEST_LENGTH]
    return f"{safe[: max_length - _DIGEST_LENGTH - 1]}_{digest}"


def _leaves(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _chosen(leaves: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    for key in keys:
        found = {name: value for name, value in leaves.items() if f"{name}.".startswith(f"{key}.")}
        if not found:
            raise ArgumentError(f"the config has no key {key!r}; it has {sample_of(leaves, 12)}")
        chosen |= found
    return chosen


def _text(value: Any) -> str:
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        return "+".join(map(str, value))
    return str(value)
