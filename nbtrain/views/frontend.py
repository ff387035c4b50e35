"""What the kernel can know about the notebook in front of it, and outputs that can be rewritten."""

from __future__ import annotations

import sys
import uuid
from typing import Any


def kernel_shell() -> Any | None:
    """IPython's shell if this process is a notebook's kernel. IPython is never imported to find out."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_ipython() if get_ipython else None
    return shell if getattr(shell, "kernel", None) is not None else None


class Output:
    """One output of the cell in which it is first shown. Later bundles replace it there, whichever cell runs."""

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex
        self.shown = False

    def show(self, bundle: dict[str, Any]) -> None:
        from IPython.display import display

        display(bundle, raw=True, display_id=self._id, update=self.shown)
        self.shown = True
