"""Public names that are imported when first used, so that importing a package costs next to nothing."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any


def lazy_exports(
    package: str, homes: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a package. `homes` maps a module under nbtrain to its names."""
    home_of = {name: home for home, names in homes.items() for name in names}

    def find(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"nbtrain.{home_of[name]}"), name)
        setattr(sys.modules[package], name, value)
        return value

    return find, lambda: list(sys.modules[package].__all__)


def alias_moved_classes(moved: Mapping[str, str]) -> None:
    """Let pickles find classes that have moved. `moved` maps "old.module.Class" to its module of today."""
    for old, home in moved.items():
        module, _, name = f"nbtrain.{old}".rpartition(".")
        alias = sys.modules[module] = ModuleType(module, f"{name} has moved to nbtrain.{home}.")
        vars(alias)["__getattr__"], _ = lazy_exports(module, {home: (name,)})
