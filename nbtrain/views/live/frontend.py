"""What the kernel can know about the notebook in front of it, and outputs that can be rewritten.

All that the views need of IPython's and ipywidgets' private parts is read here, with a fallback.
"""

from __future__ import annotations

import re
import sys
import uuid
from collections.abc import Callable
from typing import Any


def kernel_shell() -> Any | None:
    """IPython's shell if this process is a notebook's kernel. IPython is never imported to find out."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_ipython() if get_ipython else None
    # Spyder's console has a kernel, but shows no HTML and cannot rewrite an output.
    if getattr(shell, "kernel", None) is None or type(shell).__name__ == "SpyderShell":
        return None
    return shell


def _request(shell: Any) -> dict[str, Any]:
    return getattr(shell, "parent_header", None) or {}


def is_watched(shell: Any) -> bool:
    """False under `%%capture`, and under nbconvert or papermill, whose requests do not allow input()."""
    if type(shell.display_pub).__name__ == "CapturingDisplayPublisher":
        return False
    return bool(_request(shell).get("content", {}).get("allow_stdin", True))


def cell_id(shell: Any) -> str | None:
    """The same for every run of a cell; None where the front end does not say."""
    metadata = _request(shell).get("metadata") or {}
    found = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    return str(found) if found else None


def execution_id(shell: Any) -> object:
    """Different for every run of a cell."""
    return _request(shell).get("header", {}).get("msg_id"), shell.execution_count


def page_id(shell: Any) -> object:
    """Tells the page that asked for the running cell from other pages, and from itself after a reload."""
    return _request(shell).get("header", {}).get("session")


def kernel_id() -> str | None:
    """What a Jupyter server calls this kernel, which is in the name of its connection file."""
    try:
        from ipykernel.connect import get_connection_file

        found = re.search(r"kernel-([\w-]+)\.json$", get_connection_file())
    except (ImportError, RuntimeError, OSError):  # another kind of kernel
        return None
    return found[1] if found else None


def _inside_output_widget() -> bool:
    module = sys.modules.get("ipywidgets.widgets.widget")
    if module is None:
        return False
    widgets = getattr(module, "_instances", None) or getattr(module.Widget, "widgets", {})
    return any(getattr(widget, "msg_id", "") for widget in list(widgets.values()))


class CellObserver:
    """Tells a view when its cell ends, and when the user's code clears the cell's outputs."""

    def __init__(self, shell: Any, *, on_end: Callable[[], None], on_clear: Callable[[], None]) -> None:
        self._shell, self._on_end, self._publisher = shell, on_end, shell.display_pub
        self._on_clear = on_clear
        # Colab's version of ipykernel does not run the publisher's hooks for clear_output.
        if not isinstance(self._publisher.clear_output, _ClearOutputHook):
            self._publisher.clear_output = _ClearOutputHook(self._publisher)
        self._clear: _ClearOutputHook = self._publisher.clear_output
        self._clear.listeners.append(on_clear)
        shell.events.register("post_run_cell", self._cell_ended)
        self._watching = True

    def stop(self) -> None:
        if self._watching:
            self._watching = False
            self._shell.events.unregister("post_run_cell", self._cell_ended)
            self._clear.remove(self._on_clear)

    def _cell_ended(self, result: object = None) -> None:
        # IPython still calls it if an earlier callback has just stopped it, as that of `%gputime --on` does.
        if self._watching:
            self.stop()
            self._on_end()


class _ClearOutputHook:
    """Replaces a publisher's `clear_output` for as long as it has a listener."""

    def __init__(self, publisher: Any) -> None:
        self.listeners: list[Callable[[], None]] = []
        self._publisher, self._original = publisher, publisher.clear_output
        self._was_patched = "clear_output" in vars(publisher)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._original(*args, **kwargs)
        if not _inside_output_widget():
            for listener in list(self.listeners):
                listener()

    def remove(self, listener: Callable[[], None]) -> None:
        self.listeners.remove(listener)
        if not self.listeners and self._publisher.clear_output is self:
            del self._publisher.clear_output
            if self._was_patched:
                self._publisher.clear_output = self._original


class Output:
    """One output of the cell in which it is first shown. Later bundles replace it there, whatever runs."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Make the next bundle a new output, because the cell was cleared."""
        self._id = uuid.uuid4().hex
        self.shown = self.filled = False

    def show(self, bundle: dict[str, Any]) -> None:
        from IPython.display import display

        display(bundle, raw=True, display_id=self._id, update=self.shown)
        self.shown, self.filled = True, any(bundle.values())

    def reserve(self) -> None:
        """Take a place in the running cell, for what comes later."""
        if not self.shown:
            self.show({"text/plain": ""})

    def empty(self) -> None:
        """Leave nothing to see. clear_output would take the user's prints too."""
        if self.filled:
            self.show({"text/plain": ""})
