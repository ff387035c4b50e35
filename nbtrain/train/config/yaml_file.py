"""Reading a YAML file as people save it, with the line of every key and errors that give the place."""

from __future__ import annotations

import json
import math
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import charset_normalizer
import yaml

from nbtrain.errors import NbtrainError, NbtrainWarning
from nbtrain.train.config.yaml_values import TAG, Loader

Key = tuple[str, ...]

MAX_EXPANDED_VALUES = 10_000
MAX_DEPTH = 50
# As indentation or after a key's colon, where text pasted from a web page has them.
_INVISIBLE = re.compile(r"[ -]*(?:[\w.-]+:)?([\u00a0\u2000-\u200b\u202f\u3000\ufeff])")
# Strings and YAML's comments come first, so that a "//" inside one is left alone.
_JSON_COMMENT = re.compile(r""""(?:\\.|[^"\\\n])*"?|'[^'\n]*'?|#.*|(?<!:)(//.*|/\*(?s:.*?)(?:\*/|\Z))""")


class ConfigError(NbtrainError, ValueError):
    """A config cannot be read or resolved."""


class MissingConfigError(ConfigError, FileNotFoundError):
    """There is no file at the path."""


def read_yaml(path: Path) -> tuple[dict[Any, Any], dict[Key, str]]:
    """The file's mapping, and for each key its place, such as "train.yaml, line 4"."""
    text = _decoded(path)
    # The parser refuses tabs on blank lines and before comments, where editors leave them.
    text = re.sub(r"(?m)^ *\t[ \t]*(?=#|$)", "", re.sub(r"\r\n?", "\n", text))
    uncommented = _JSON_COMMENT.sub(
        lambda found: " " + "\n" * found[1].count("\n") if found[1] else found[0], text
    )
    if re.match(r'\s*\{\s*"', uncommented):
        # JSON as editors' settings have it. YAML would read its comments as parts of keys and values.
        text = uncommented
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return _parsed(text, path)
    # YAML reads JSON too, and gives the places, but knows neither its surrogate pairs nor NaN.
    return content or {}, _parsed(re.sub(r"(?i)\\u(d[89a-f])", r"_u\1", text), path)[1]


def _parsed(text: str, path: Path) -> tuple[dict[Any, Any], dict[Key, str]]:
    try:
        _check_events(text, path)
        loader = Loader(text, lambda line: _at(path, line))
        root = loader.get_single_node()
        if root is None or root.tag == f"{TAG}null":
            return {}, {}
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"{_at(path, root.start_mark.line)}: expected lines of the form `key: value`")
        places = dict(_places(root, (), path))
        return loader.construct_document(root), places
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_explained(error, text, path)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(text.find(chr(error.character)), 0))
        raise ConfigError(
            f"{_at(path, line)}: remove the control character U+{error.character:04X}"
        ) from None


def _at(path: Path, line: int) -> str:
    return f"{path}, line {line + 1}"


def _decoded(path: Path) -> str:
    if not path.is_file():
        raise MissingConfigError(f"there is no file {path.absolute()}; check the path")
    # Its guess at what looks like text rejects or garbles short configs, so take any reading, Unicode first.
    readings = charset_normalizer.from_bytes(
        path.read_bytes(),
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    reading = min(readings, key=lambda one: one.encoding == "cp1252", default=None)
    if reading is None:
        raise ConfigError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text; save the config as UTF-8")
    text = str(reading)
    if reading.encoding == "cp1252":
        line = next((number for number, line in enumerate(text.split("\n")) if not line.isascii()), 0)
        warnings.warn(
            f"{_at(path, line)}: not UTF-8, so read as Windows-1252; save it as UTF-8",
            NbtrainWarning,
            stacklevel=4,
        )
    return text


def _check_events(text: str, path: Path) -> None:
    """Refuse runaway aliases and misleading text from the parser's events, before anything is built."""
    sizes: dict[str, float] = {}
    opened: list[tuple[str | None, float]] = []
    total = repeated = 0.0
    for event in yaml.parse(text, Loader):
        place = _at(path, event.start_mark.line if event.start_mark else 0)
        if isinstance(event, yaml.AliasEvent):
            # An alias inside its own anchor never ends.
            endless = any(anchor == event.anchor for anchor, _ in opened)
            size = float("inf") if endless else sizes.get(str(event.anchor), 0)
            total, repeated = total + size, repeated + size
            if repeated > MAX_EXPANDED_VALUES:
                raise ConfigError(
                    f"{place}: with *{event.anchor}, the aliases expand to more than {MAX_EXPANDED_VALUES:,} "
                    "values; nest them less"
                )
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
            if len(opened) > MAX_DEPTH:
                raise ConfigError(f"{place}: nested more than {MAX_DEPTH} levels deep; flatten it")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[str(anchor)] = total - before
        elif isinstance(event, yaml.ScalarEvent):
            # YAML would take it for part of the text, and say nothing.
            if not event.style and (found := _INVISIBLE.match(event.value)):
                raise ConfigError(f"{place}: U+{ord(found[1]):04X} only looks like a space; type a plain one")
            total += 1
            sizes[str(event.anchor)] = 1


def _places(node: yaml.Node, above: Key, path: Path) -> Iterator[tuple[Key, str]]:
    children: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    if isinstance(node, yaml.SequenceNode):
        children = {str(index): (item, item) for index, item in enumerate(node.value)}
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            name = str(key.value)
            if name in children and name != "<<":
                raise ConfigError(
                    f"{_at(path, key.start_mark.line)}: {name} is already set on line "
                    f"{children[name][0].start_mark.line + 1}; remove one of them"
                )
            children[name] = key, value
    for name, (key, value) in children.items():
        yield (*above, name), _at(path, key.start_mark.line)
        yield from _places(value, (*above, name), path)


def _explained(error: yaml.MarkedYAMLError, text: str, path: Path) -> str:
    """The parser's own words, and the lines that they are about, with invisible characters spelled out."""
    lines = text.split("\n")
    numbers = sorted({mark.line for mark in (error.context_mark, error.problem_mark) if mark}) or [0]
    context = f" ({error.context} from line {numbers[0] + 1})" if error.context and len(numbers) > 1 else ""
    quoted = [f"; line {at + 1} is {lines[at][:80]!r}" for at in numbers if at < len(lines) and lines[at]]
    hint = "; indent with spaces, not tabs" if any("\\t" in line for line in quoted) else ""
    return f"{_at(path, numbers[-1])}: {error.problem}{context}{''.join(quoted)}{hint}"
