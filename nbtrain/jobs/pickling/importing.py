"""Whether another process with this one's `sys.path` would find a module."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any


def ranks_can_import(package: str) -> bool:
    """False for a top-level module that was made by hand, or loaded from a file outside the path."""
    module = sys.modules.get(package)
    loaded_from = vars(module).get("__file__") if module is not None else None
    for finder in sys.meta_path:
        with suppress(Exception):
            spec = finder.find_spec(package, None)
            if spec is not None:
                if not (spec.has_location and spec.origin and loaded_from):
                    return True
                return os.path.realpath(spec.origin) == os.path.realpath(str(loaded_from))
    # An extension module may register others when it is imported; those have no code to send anyway.
    return module is not None and not _is_python(module, loaded_from)


def goes_by_value(obj: Any) -> bool:
    """Whether a rank could not find this function or class by its name."""
    home = str(obj.__module__)
    local = "<" in obj.__qualname__ or home == "__main__" or home not in sys.modules
    return local or not ranks_can_import(home.partition(".")[0])


def _is_python(module: object, loaded_from: str | None) -> bool:
    if loaded_from:
        return loaded_from.endswith(".py")
    # Running code in a module leaves `__builtins__` there; a package that was made up has a path.
    return "__builtins__" in vars(module) or "__path__" in vars(module) or _has_children(module)


def _has_children(module: object) -> bool:
    return any(type(value) is type(sys) for value in vars(module).values())
