"""What `%load_ext nbtrain` does."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any

from nbtrain import notebook


def register(shell: Any) -> None:
    """A magic is a file in this package with a `register` function."""
    for found in pkgutil.iter_modules(notebook.__path__):
        module = importlib.import_module(f"{notebook.__name__}.{found.name}")
        if module.__name__ != __name__ and hasattr(module, "register"):
            module.register(shell)
