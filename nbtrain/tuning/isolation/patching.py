"""Replaces library functions for the rest of a trial's process, whenever their library is imported."""

from __future__ import annotations

import pathlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import FunctionType, ModuleType
from typing import Any

# Takes the real function, and gives its replacement.
Wrapper = Callable[[Any], Any]


def patch_libraries(patches: dict[str, dict[str, Wrapper]]) -> None:
    """`patches` has, for each module, wrappers by attribute: "save" or "Writer.__init__"."""
    _apply({name: patches[name] for name in patches if name in sys.modules})
    sys.meta_path.insert(0, _OnImport(patches))


def _apply(patches: dict[str, dict[str, Wrapper]]) -> None:
    replaced: dict[int, tuple[Any, Any]] = {}
    for module, wrappers in patches.items():
        for path, wrap in wrappers.items():
            *parents, name = path.split(".")
            # The function may be missing from this platform or version, or belong to a sealed native class.
            with suppress(AttributeError, TypeError):
                owner = sys.modules[module]
                for parent in parents:
                    owner = getattr(owner, parent)
                real = getattr(owner, name)
                setattr(owner, name, wrapper := wrap(real))
                replaced[id(real)] = real, wrapper
    # Modules that ran `from os import rename` have a reference of their own, and a pickle names posix's.
    for name, loaded in list(sys.modules.items()):
        if type(loaded) is ModuleType and not name.startswith("torch."):
            for attribute, value in list(vars(loaded).items()):
                if id(value) in replaced:
                    setattr(loaded, attribute, replaced[id(value)][1])
    # These two keep references in their classes: as attributes, and as the defaults of methods.
    classes = [each for module in (pathlib, tempfile) for each in vars(module).values() if type(each) is type]
    for owner_class in classes:
        for attribute, value in list(vars(owner_class).items()):
            if id(value) in replaced:
                setattr(owner_class, attribute, staticmethod(replaced[id(value)][1]))
            elif isinstance(value, FunctionType) and value.__defaults__:
                value.__defaults__ = tuple(
                    replaced.get(id(each), (None, each))[1] for each in value.__defaults__
                )


class _OnImport:
    """A finder that patches a module as soon as it has been executed."""

    def __init__(self, patches: dict[str, dict[str, Wrapper]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._patches else None
        if spec is None or spec.origin is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            _apply({name: self._patches[name]})

        loader.exec_module = execute_and_patch
        return spec
