"""Loading a config from YAML files and overrides, with every reference followed and checked."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbtrain.errors import ArgumentError, ArgumentTypeError, import_extra
from nbtrain.train.config.errors import MAX_EXPANDED_VALUES, ConfigError, Key
from nbtrain.train.config.resolvers import IMPORTING, omegaconf, register_resolvers

if TYPE_CHECKING:
    from omegaconf import DictConfig

_OBJECTS = {"allow_objects": True}


def load_config(
    *sources: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Iterable[str] | Mapping[str, Any] = (),
    resolve: bool = True,
) -> DictConfig:
    """Merge YAML files or dicts, later ones winning, then `overrides`, and follow the references.

    The result holds plain values, so it also works in other processes. With `resolve=False`, references
    are kept, unchecked, and followed on each access.

    config = load_config("base.yaml", "small.yaml", overrides=["optimizer.lr=3e-4"])
    """
    register_resolvers()
    api = omegaconf().OmegaConf
    import_extra("charset_normalizer", "config", "Reading a config")
    # Imported late, because it needs the packages of the "config" extra.
    from nbtrain.train.config.yaml_file import read_value, read_yaml

    if not sources:
        raise ArgumentError("load_config got nothing to load; pass the path of a YAML file")
    config = api.create({}, flags=_OBJECTS)
    places: dict[Key, str] = {}
    for source in sources:
        if not isinstance(source, str | os.PathLike | Mapping):
            raise ArgumentTypeError(
                f"load_config got {source!r}; pass paths or dicts, and overrides= by name"
            )
        content, found = (source, {}) if isinstance(source, Mapping) else read_yaml(Path(source).expanduser())
        places |= found
        with _ExplainErrors(places, "a dict" if isinstance(source, Mapping) else str(source)):
            config.merge_with(api.create(content, flags=_OBJECTS))
    for override in _listed(overrides):
        name, value = override.partition("=")[::2] if isinstance(override, str) else override
        key, place = _split(name), f"the override of {name}"
        places = {other: at for other, at in places.items() if other[: len(key)] != key} | {key: place}
        with _ExplainErrors({}, place):
            if isinstance(override, str):
                api.update(config, name.strip(), read_value(value, place))
            else:
                api.update(config, name, value)
    if not resolve:
        return config  # type: ignore[no-any-return]
    _ExpansionLimit(api.to_container(config), places).check()
    return api.create(_resolved(config, (), places), flags=_OBJECTS)  # type: ignore[no-any-return]


def _listed(overrides: Iterable[str] | Mapping[str, Any]) -> list[Any]:
    if isinstance(overrides, Mapping):
        return list(overrides.items())
    listed = [overrides] if isinstance(overrides, str) else list(overrides)
    for override in listed:
        if not isinstance(override, str) or not re.match(r"\s*\w[^=]*=", override):
            raise ArgumentError(f'the override {override!r} is not of the form "key=value"')
    return listed


def _split(name: str) -> Key:
    return tuple(re.findall(r"[^.\[\]\s]+", name))


def _error(places: Mapping[Key, str], key: Key, problem: str, source: str = "the config") -> Exception:
    place = next((places[key[:end]] for end in range(len(key), 0, -1) if key[:end] in places), source)
    return ConfigError(f"{place}: {'.'.join(key)}: {problem}" if key else f"{place}: {problem}")


class _ExplainErrors:
    """Turns an error of OmegaConf's into one that gives the file and the line."""

    def __init__(self, places: Mapping[Key, str], source: str = "the config", key: Key = ()) -> None:
        self._places, self._source, self._key = places, source, key

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        if not isinstance(error, Exception):
            return
        problem = (str(error) or type(error).__name__).splitlines()[0]
        problem = re.sub(r"(\w+ raised while resolving interpolation: )+", "", problem)
        if isinstance(error, RecursionError) or "recursion" in problem.lower():
            problem = "its references go round in a circle"
        elif isinstance(error, omegaconf().errors.GrammarParseError):
            problem = f"a reference is not of the form ${{key}} or ${{name:a,b}} ({problem})"
        elif "Unsupported interpolation" in problem and problem.endswith(tuple(IMPORTING)):
            problem += ", which imports code; if you trust the config, call register_resolvers(imports=True)"
        elif "Unsupported interpolation" in problem:
            problem += "; register a resolver of that name, or pass resolve=False"
        key = self._key or _split(str(getattr(error, "full_key", None) or ""))
        raise _error(self._places, key, problem, self._source) from error


def _resolved(node: Any, key: Key, places: Mapping[Key, str], inside: tuple[int, ...] = ()) -> Any:
    """The node as plain data, with each reference replaced by its value."""
    api = omegaconf().OmegaConf
    if isinstance(node, str):
        # Text that only looks like a reference must stay text in the new config.
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", node)
    if not api.is_config(node):
        return node
    if id(node) in inside:
        raise _error(places, key, "its references go round in a circle")
    values = {}
    for name in node.keys() if api.is_dict(node) else range(len(node)):
        here = (*key, str(name))
        with _ExplainErrors(places, key=here):
            value = "???" if api.is_missing(node, name) else node[name]
        values[name] = _resolved(value, here, places, (*inside, id(node)))
    return values if api.is_dict(node) else list(values.values())


class _ExpansionLimit:
    """Counts the look-ups that references stand for, because OmegaConf repeats each one in full."""

    def __init__(self, root: Any, places: Mapping[Key, str]) -> None:
        self._places = places
        self._nodes: dict[Key, list[Key]] = {}
        self._index(root, ())
        self._costs: dict[Key, int] = {}

    def check(self) -> None:
        for key in self._nodes:
            try:
                self._cost(key)
            except RecursionError:
                raise _error(self._places, key, "its chain of references is too long; shorten it") from None

    def _index(self, node: Any, key: Key) -> None:
        """Note what each node needs: a container its children, and a value the keys that it refers to."""
        needs = self._nodes[key] = []
        if isinstance(node, dict | list | tuple):
            for name, child in node.items() if isinstance(node, dict) else enumerate(node):
                needs.append((*key, str(name)))
                self._index(child, needs[-1])
        elif isinstance(node, str):
            for dots, name in re.findall(r"\$\{\s*(\.*)([^${}:]+)\}", node):
                needs.append((*(key[: -len(dots)] if dots else ()), *_split(name)))

    def _cost(self, key: Key) -> int:
        # A path may lead through another reference, which is then what it costs.
        while key and key not in self._nodes:
            key = key[:-1]
            if not key:
                return 1
        if key not in self._costs:
            # Set first, so that a circle ends here; OmegaConf reports those.
            self._costs[key] = 1
            cost = self._costs[key] = 1 + sum(map(self._cost, self._nodes[key]))
            if cost > MAX_EXPANDED_VALUES + len(self._nodes):
                problem = f"its references expand to more than {MAX_EXPANDED_VALUES:,} values; nest them less"
                raise _error(self._places, key, problem)
        return self._costs[key]
