"""Shows a tuning while it runs: its table in a notebook, and a line for each thing tried elsewhere."""

from __future__ import annotations

import sys
import time

from nbtrain.views.live.frontend import Output, kernel_shell
from nbtrain.views.live.terminal import stderr_is_terminal
from nbtrain.views.report.tuning import headline, tuning_html, tuning_text
from nbtrain.views.report.tuning_outcome import Outcome

# Drawing takes the cores from the trial, so between changes only the clock is redrawn, and seldom.
REDRAW_S = 3.0


class Progress:
    def __init__(self, mode: str | None) -> None:
        """`mode` is what `check_live` gave."""
        self._mode = mode
        self._output = Output() if kernel_shell() is not None else None
        self._began = self._drawn_at = time.monotonic()
        self._said = ""

    def show(self, outcome: Outcome) -> None:
        self._drawn_at = time.monotonic()
        outcome.elapsed_s = self._drawn_at - self._began
        if self._mode is None:
            return
        if self._output is not None:
            self._draw(outcome)
        elif outcome.activity not in ("", self._said) and (self._mode != "auto" or stderr_is_terminal()):
            self._said = outcome.activity
            print(f"[{outcome.elapsed_s:3.0f} s] {outcome.activity}", file=sys.stderr, flush=True)

    def tick(self, outcome: Outcome) -> None:
        if time.monotonic() - self._drawn_at > REDRAW_S:
            self.show(outcome)

    def end(self, outcome: Outcome, *, report: bool) -> None:
        """Leave the report, or only its headline where the caller gets a `Tuning` to show."""
        outcome.elapsed_s = time.monotonic() - self._began
        if report and self._output is None:
            print(tuning_text(outcome))
        elif report:
            self._draw(outcome)
        elif self._output is not None and self._output.shown:
            self._output.show({"text/plain": headline(outcome)})

    def clear(self) -> None:
        if self._output is not None:
            self._output.empty()

    def _draw(self, outcome: Outcome) -> None:
        assert self._output is not None
        page = {} if self._mode == "text" else {"text/html": tuning_html(outcome)}
        self._output.show({"text/plain": tuning_text(outcome), **page})
