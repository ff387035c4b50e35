"""What YAML's unquoted values mean: which are numbers, and which are text."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from nbtrain.errors import NbtrainWarning

TAG = "tag:yaml.org,2002:"


# The C parser, where there is one, also takes a tab between a key and its value.
class Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """YAML as OmegaConf reads it (1e-4 is a number, a date is text), but without octal and base 60."""

    def __init__(self, text: str, place: Callable[[int], str] = str) -> None:
        super().__init__(text)
        self._place = place

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        legacy = self.construct_yaml_int(node) if node.tag == f"{TAG}int" else self.construct_yaml_float(node)
        padded = isinstance(legacy, int) and re.fullmatch(r"[-+]?0[0-7_]+", node.value)
        value = int(node.value.replace("_", "")) if padded else node.value if ":" in node.value else legacy
        if value is not legacy and value != legacy:
            warnings.warn(
                f"{self._place(node.start_mark.line)}: {node.value} is read as {value!r}, though PyYAML "
                f"reads {legacy}; quote it if it is text, or write the number in plain decimal",
                NbtrainWarning,
                stacklevel=2,
            )
        return value

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError, AttributeError) as error:
            # A value that does not suit its tag, for which PyYAML gives no place.
            problem = f"not a valid {node.tag.removeprefix(TAG)}"
            raise yaml.constructor.ConstructorError(None, None, problem, node.start_mark) from error


Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in (f"{TAG}timestamp", f"{TAG}value")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
Loader.add_implicit_resolver(
    f"{TAG}float",
    re.compile(r"[-+]?(?:(?:\d[\d_]*\.?[\d_]*|\.\d[\d_]*)[eE][-+]?\d+|\.\d[\d_]*)$", re.ASCII),
    list("-+.0123456789"),
)
Loader.add_constructor(f"{TAG}int", Loader.construct_number)
Loader.add_constructor(f"{TAG}float", Loader.construct_number)
# What `yaml.dump` and `OmegaConf.save` write for tuples and paths.
Loader.add_constructor(f"{TAG}python/tuple", lambda loader, node: loader.construct_sequence(node, deep=True))
Loader.add_multi_constructor(
    f"{TAG}python/object/apply:pathlib.",
    lambda loader, _, node: Path(*map(str, loader.construct_sequence(node))),
)


def read_value(text: str, place: str) -> Any:
    """One value, as in an override, read by the same rules as a file's."""
    return Loader(text, lambda _: place).get_single_data()
