"""Choosing and renaming the keys of a state dict by their leading components."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from nbtrain.errors import ArgumentError, ArgumentTypeError

Prefixes = str | Iterable[str] | None


def sample_of(names: Iterable[str], limit: int = 6) -> str:
    """The first few names, for a message."""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - limit} more" if len(distinct) > limit else ""
    return ", ".join(distinct[:limit]) + more


def _rest(key: str, prefix: str) -> str | None:
    """What follows `prefix` in `key`, or None. "enc" is a prefix of "enc.w", and not of "encoder.w"."""
    if not prefix:
        return key
    return key[len(prefix) + 1 :] if key == prefix or key.startswith(f"{prefix}.") else None


def _listed(argument: str, prefixes: Prefixes) -> list[str]:
    found = [] if prefixes is None else [prefixes] if isinstance(prefixes, str) else list(prefixes)
    if not all(isinstance(prefix, str) for prefix in found):
        raise ArgumentTypeError(f"{argument}={prefixes!r}; pass a name, or several")
    return [prefix.removesuffix(".") for prefix in found]


def _paired(argument: str, pairs: Mapping[str, str] | None) -> dict[str, str]:
    if pairs is not None and not isinstance(pairs, Mapping):
        raise ArgumentTypeError(f'{argument}={pairs!r}; pass a dict such as {{"old": "new"}}')
    pairs = pairs or {}
    return dict(zip(_listed(argument, pairs.keys()), _listed(argument, pairs.values()), strict=True))


class KeyEdit:
    """The options of `read_weights`. A prefix may name a key as the file has it, or once stripped."""

    def __init__(
        self,
        only: Prefixes,
        ignore: Prefixes,
        rename: Mapping[str, str] | None,
        copy: Mapping[str, str] | None,
        strip_prefix: Prefixes,
    ) -> None:
        self._only = _listed("only", only)
        self._ignore = _listed("ignore", ignore)
        self._rename = _paired("rename", rename)
        self._copy = _paired("copy", copy)
        self._strip = _listed("strip_prefix", strip_prefix)

    def apply(self, state: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The edited state, and the names that `only` and `ignore` left out."""
        self._require_matches(list(state))
        edited: dict[str, Any] = {}
        copies: dict[str, Any] = {}
        left_out = []
        for key, value in state.items():
            # The most specific rename wins.
            renames = [old for old in self._rename if self._after(key, old) is not None]
            old = max(renames, key=len, default=None)
            name = self._stripped(key) if old is None else self._moved(key, old, self._rename[old])
            if (self._only and not self._under(key, self._only)) or self._under(key, self._ignore):
                left_out.append(name)
                continue
            if name in edited:
                raise ArgumentError(f"two keys would both become {name!r}; leave one out with ignore=")
            edited[name] = value
            for source, target in self._copy.items():
                if self._after(key, source) is not None:
                    copies[self._moved(key, source, target)] = (
                        value.clone() if hasattr(value, "clone") else value
                    )
        if not edited:
            raise ArgumentError(f"only={self._only} and ignore={self._ignore} leave no key; loosen one")
        return edited | copies, left_out

    def _stripped(self, key: str) -> str:
        for prefix in self._strip:
            key = _rest(key, prefix) or key
        return key

    def _after(self, key: str, prefix: str) -> str | None:
        rest = _rest(self._stripped(key), prefix)
        return _rest(key, prefix) if rest is None else rest

    def _under(self, key: str, prefixes: list[str]) -> bool:
        return any(self._after(key, prefix) is not None for prefix in prefixes)

    def _moved(self, key: str, source: str, target: str) -> str:
        return ".".join(filter(None, (target, self._after(key, source))))

    def _require_matches(self, keys: list[str]) -> None:
        def unmatched(argument: str, prefix: str, names: list[str]) -> ArgumentError:
            depth = prefix.count(".") + 1
            starts = sample_of((".".join(name.split(".")[:depth]) for name in names), 12)
            return ArgumentError(f"{prefix!r} in {argument}= matches no key; the keys start with {starts}")

        names = keys
        for prefix in self._strip:
            if not any(_rest(name, prefix) for name in names):
                raise unmatched("strip_prefix", prefix, names)
            names = [_rest(name, prefix) or name for name in names]
        options = {"only": self._only, "ignore": self._ignore, "rename": self._rename, "copy": self._copy}
        for argument, prefixes in options.items():
            for prefix in prefixes:
                if not any(self._under(key, [prefix]) for key in keys):
                    raise unmatched(argument, prefix, names)
