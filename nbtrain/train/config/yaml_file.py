"""Reading a YAML file as people save it, with the line of every key and errors that give the place."""

from __future__ import annotations

import codecs
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from nbtrain.errors import NbtrainError, NbtrainWarning

Key = tuple[str, ...]

MOST_REPEATED = 10_000
_DEEPEST = 50
# As indentation or after a key's colon, where text pasted from a web page has them.
_INVISIBLE = re.compile(r"[ -]*(?:[\w.-]+:)?([\u00a0\u2000-\u200b\u202f\u3000\ufeff])")
_TAG = "tag:yaml.org,2002:"


class ConfigError(NbtrainError, ValueError):
    """A config cannot be read or resolved."""


class MissingConfigError(ConfigError, FileNotFoundError):
    """There is no file at the path."""


# The C parser, where there is one, also takes a tab between a key and its value.
class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """YAML as OmegaConf reads it: 1e-4 is a number and a date is text."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError, AttributeError) as error:
            # A value that does not suit its tag, for which PyYAML gives no place.
            problem = f"not a valid {node.tag.removeprefix(_TAG)}"
            raise yaml.constructor.ConstructorError(None, None, problem, node.start_mark) from error


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in (f"{_TAG}timestamp", f"{_TAG}value")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(
    f"{_TAG}float",
    re.compile(r"[-+]?(?:(?:\d[\d_]*\.?[\d_]*|\.\d[\d_]*)[eE][-+]?\d+|\.\d[\d_]*)$", re.ASCII),
    list("-+.0123456789"),
)
# What `yaml.dump` and `OmegaConf.save` write for tuples and paths.
_Loader.add_constructor(
    f"{_TAG}python/tuple", lambda loader, node: loader.construct_sequence(node, deep=True)
)
_Loader.add_multi_constructor(
    f"{_TAG}python/object/apply:pathlib.",
    lambda loader, _, node: Path(*map(str, loader.construct_sequence(node))),
)


def read_yaml(path: Path) -> tuple[dict[Any, Any], dict[Key, str]]:
    """The file's mapping, and for each key its place, such as "train.yaml, line 4"."""
    text = _decoded(path)
    # Editors leave tabs on blank lines and before comments, where they cannot mislead.
    text = re.sub(r"(?m)^ *\t[ \t]*(?=#|$)", "", re.sub(r"\r\n?", "\n", text))
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return _parsed(text, path)
    # YAML reads JSON too, and gives the places, but knows neither its surrogate pairs nor NaN.
    return content or {}, _parsed(re.sub(r"(?i)\\u(d[89a-f])", r"_u\1", text), path)[1]


def _parsed(text: str, path: Path) -> tuple[dict[Any, Any], dict[Key, str]]:
    try:
        _check_events(text, path)
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None or root.tag == f"{_TAG}null":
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
    data = path.read_bytes()
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        place = _at(path, error.object.count(b"\n", 0, error.start))
    try:
        text = None if utf16 or b"\0" in data else data.decode("cp1252")
    except UnicodeDecodeError:
        text = None
    if text is None:
        raise ConfigError(f"{place}: this is not UTF-8 text; save the config as UTF-8")
    warnings.warn(
        f"{place}: not UTF-8, so read as Windows-1252; save it as UTF-8", NbtrainWarning, stacklevel=4
    )
    return text


def _check_events(text: str, path: Path) -> None:
    """Refuse runaway aliases and misleading text from the parser's events, before anything is built."""
    sizes: dict[str, float] = {}
    opened: list[tuple[str | None, float]] = []
    total = repeated = 0.0
    for event in yaml.parse(text, _Loader):
        place = _at(path, event.start_mark.line if event.start_mark else 0)
        if isinstance(event, yaml.AliasEvent):
            # An alias inside its own anchor never ends.
            endless = any(anchor == event.anchor for anchor, _ in opened)
            size = float("inf") if endless else sizes.get(str(event.anchor), 0)
            total, repeated = total + size, repeated + size
            if repeated > MOST_REPEATED:
                raise ConfigError(
                    f"{place}: with *{event.anchor}, the aliases expand to more than {MOST_REPEATED:,} "
                    "values; nest them less"
                )
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
            if len(opened) > _DEEPEST:
                raise ConfigError(f"{place}: nested more than {_DEEPEST} levels deep; flatten it")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[str(anchor)] = total - before
        elif isinstance(event, yaml.ScalarEvent):
            if not event.style and _INVISIBLE.match(event.value):
                raise ConfigError(f"{place}: {_pasted(event.value)}")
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


def _pasted(line: str) -> str | None:
    """What is wrong with a line that was copied from elsewhere, if that is known."""
    if found := _INVISIBLE.match(line):
        return f"U+{ord(found[1]):04X} looks like a space, but is not one; type a plain space instead"
    if line.lstrip().startswith("```"):
        return "this is a Markdown fence; remove it, and the closing one"
    return "a comment starts with #, not //" if line.lstrip().startswith("// ") else None


def _explained(error: yaml.MarkedYAMLError, text: str, path: Path) -> str:
    mark = error.problem_mark or error.context_mark
    number = mark.line if mark else 0
    lines = [*text.split("\n"), ""]
    line = lines[min(number, len(lines) - 1)]
    # The parser often notices only on the next line.
    for near in range(max(number - 1, 0), min(number + 1, len(lines))):
        if problem := _pasted(lines[near]):
            return f"{_at(path, near)}: {problem}"
    if "\t" in line[: len(line) - len(line.lstrip())]:
        return f"{_at(path, number)}: the line is indented with a tab, which YAML forbids; use spaces"
    since = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
    context = f" ({error.context}{since})" if error.context else ""
    return f"{_at(path, number)}: {error.problem}{context}" + (
        f": {line.strip()[:80]}" if line.strip() else ""
    )
