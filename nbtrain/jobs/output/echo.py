"""Showing a rank's output in the cell, at a rate that a browser can take."""

from __future__ import annotations

import re
import sys
import time
from pathlib import Path

from nbtrain.jobs.output.logs import LogReader
from nbtrain.units import format_count
from nbtrain.views.live.frontend import Output, kernel_shell

# A notebook gets this much at once, and then a limited rate: every line is saved in it and rendered.
BURST_CHARACTERS = 100_000
_CHARACTERS_PER_S = 100
_SAMPLE_S = 5.0
MAX_LINE_LENGTH = 2_000
_TAIL_LINES = 20

_OVERWRITTEN = re.compile(r"\r[^\r\n]*(?=\r[^\r\n])")
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class Echo:
    """Prints everything; for a terminal."""

    def __init__(self, log: Path) -> None:
        self._reader = LogReader(log)

    def refresh(self) -> None:
        if text := self._reader.read():
            self._show(text)

    def close(self) -> None:
        self.refresh()

    def add_message(self, text: str) -> None:
        """Say something about the job, after its output and before its report."""
        print(text, file=sys.stderr, flush=True)

    def _show(self, text: str) -> None:
        sys.stdout.write(text)
        sys.stdout.flush()


class LimitedEcho(Echo):
    """Prints through a token bucket, and samples the lines that exceed it; for a notebook."""

    def __init__(self, log: Path) -> None:
        super().__init__(log)
        self._allowance = float(BURST_CHARACTERS)
        self._refilled_at = self._sampled = time.monotonic()
        self._skipped = 0
        self._tail = ""

    def _show(self, text: str) -> None:
        now = time.monotonic()
        self._allowance = min(
            BURST_CHARACTERS, self._allowance + (now - self._refilled_at) * _CHARACTERS_PER_S
        )
        self._refilled_at = now
        if not self._skipped:
            text = _OVERWRITTEN.sub("", text) if len(text) < 10 * BURST_CHARACTERS else text
            # A progress bar redraws its line, and so takes no more room.
            redraw = text.startswith("\r") and "\n" not in text and len(text) < MAX_LINE_LENGTH
            fits = len(text) if redraw else min(len(text), int(self._allowance))
            if fits < len(text):
                fits, self._sampled = text.rfind("\n", 0, fits) + 1, now
            self._allowance -= 0 if redraw else fits
            super()._show(text[:fits])
            text = text[fits:]
        self._skipped += len(text)
        self._tail = (self._tail + text[-MAX_LINE_LENGTH:])[-MAX_LINE_LENGTH:]
        if self._skipped and now - self._sampled > _SAMPLE_S:
            self._sample(lines=1)

    def _sample(self, lines: int) -> None:
        latest = "\n".join(self._tail.splitlines()[-lines:])
        left_out = self._skipped - len(latest) - 1
        gap = f"[{format_count(left_out, 'character')} not shown; see job.logs[0]]\n" if left_out > 0 else ""
        super()._show(f"{gap}{latest}\n")
        self._allowance -= min(self._allowance, len(latest))
        self._skipped, self._tail, self._sampled = 0, "", time.monotonic()

    def close(self) -> None:
        self.refresh()
        if self._skipped:
            self._sample(lines=_TAIL_LINES)


class TailEcho(Echo):
    """The latest lines, in an output that stays in its cell. A print would land in the latest cell."""

    def __init__(self, log: Path) -> None:
        super().__init__(log)
        self._text = self._tail = ""
        self._messages: list[str] = []
        self._output = Output()
        self._output.show({"text/plain": ""})

    def _show(self, text: str) -> None:
        self._text = (self._text + text[-_TAIL_LINES * MAX_LINE_LENGTH :])[-_TAIL_LINES * MAX_LINE_LENGTH :]
        lines = _ESCAPES.sub("", self._text).rstrip("\n").split("\n")[-_TAIL_LINES:]
        shown = (line.rstrip("\r").rpartition("\r")[2][:MAX_LINE_LENGTH] for line in lines)
        self._tail = "\n".join(shown)
        self._draw()

    def add_message(self, text: str) -> None:
        self._messages.append(_ESCAPES.sub("", text))
        self._draw()

    def _draw(self) -> None:
        self._output.show({"text/plain": "\n\n".join(filter(None, [self._tail, *self._messages]))})


def open_echo(log: Path, *, background: bool) -> Echo:
    if kernel_shell() is None:
        return Echo(log)
    return TailEcho(log) if background else LimitedEcho(log)
