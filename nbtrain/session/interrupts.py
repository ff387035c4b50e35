"""Postpones Ctrl-C and a notebook's Stop button while a run is being closed and its report is drawn."""

from __future__ import annotations

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# After this long an interrupt gets through again, so that a step that hangs can still be left.
SHUTDOWN_LIMIT_S = 5.0
REPORT_LIMIT_S = 60.0


@contextmanager
def interrupts_postponed(limit_s: float) -> Iterator[None]:
    """Deliver an interrupt at the end of the block, or drop it if an earlier one is being handled.

    It also works as a decorator.
    """
    __tracebackhide__ = True
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return
    already_interrupted = isinstance(sys.exc_info()[1], KeyboardInterrupt)
    deadline, pending = time.monotonic() + limit_s, False

    def postpone(number: int, frame: FrameType | None) -> None:
        nonlocal pending
        pending = time.monotonic() < deadline
        if not pending:
            previous(number, frame)

    signal.signal(signal.SIGINT, postpone)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if pending and not already_interrupted:
        previous(signal.SIGINT, None)
