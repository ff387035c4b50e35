"""Lets a profile save itself when the process is told to end."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def before_sigterm(save: Callable[[], None]) -> Iterator[None]:
    """Call `save` on SIGTERM, then die of the signal as the process would have.

    A program that handles SIGTERM itself keeps its handler, and the profile ends when its block does.
    """
    previous = signal.getsignal(signal.SIGTERM)
    ours = previous is signal.SIG_DFL or getattr(previous, "__module__", None) == __name__
    if not ours or threading.current_thread() is not threading.main_thread():
        yield
        return
    pid = os.getpid()

    def handler(number: int, frame: object) -> None:
        try:
            if os.getpid() == pid:  # a forked worker inherits the handler
                save()
        finally:
            if callable(previous):  # an enclosing profile's
                previous(number, None)
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, previous)
