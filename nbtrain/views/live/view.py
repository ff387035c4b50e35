"""Choose the view of a run that is still going."""

from __future__ import annotations

from typing import Literal, Protocol

from nbtrain.errors import ArgumentError
from nbtrain.record.model import Record
from nbtrain.views.live.frontend import kernel_shell

Live = Literal["auto", "widget", "image", "text"] | bool | None
MODES = ("auto", "widget", "image", "text")

# A run that ends within this time shows only its report.
_AUTO_WAIT_S = 1.0


class View(Protocol):
    def refresh(self) -> None:
        """Show what is new, if it is time to. Call it as often as you like."""

    def close(self) -> None:
        """Take the live view away, and show the report if one was asked for. Only the first call acts."""


def check_live(live: object) -> str | None:
    """The mode that `live` names, or None for no live view."""
    if live is None or live is False:
        return None
    if live is True:
        return "auto"
    if isinstance(live, str) and live in MODES:
        return live
    raise ArgumentError(f'live={live!r} is not a view; pass "auto", "widget", "image", "text" or False')


def open_view(record: Record, live: Live | str, *, report: bool) -> View:
    """A view of `record` that stays blank until it is refreshed or closed."""
    mode = check_live(live)
    wait_s = _AUTO_WAIT_S if mode == "auto" else 0.0
    shell = kernel_shell()
    if shell is not None:
        from nbtrain.views.live.inline import InlineView

        return InlineView(record, shell, mode, report=report, wait_s=wait_s)

    from nbtrain.views.live.terminal import TerminalView, stderr_is_terminal

    # Outside a notebook every mode is text, and "auto" keeps log files clean.
    shown = stderr_is_terminal() if mode == "auto" else mode is not None
    return TerminalView(record, live=shown, report=report, wait_s=wait_s)
