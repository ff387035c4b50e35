"""Lets a profile save itself when the process is told to end."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

# What each open profile saves, outermost first, with the process that it belongs to.
_savers: list[tuple[int, Callable[[], None]]] = []


def _save_and_die(number: int, frame: object) -> None:
    try:
        with contextlib.ExitStack() as saving:
            for pid, save in list(_savers):
                if pid == os.getpid():  # a forked worker inherits the handler
                    saving.callback(save)
    finally:
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)


@contextlib.contextmanager
def before_sigterm(save: Callable[[], None]) -> Iterator[None]:
    """Call `save` on SIGTERM, then die of the signal as the process would have.

    A program that handles SIGTERM itself keeps its handler, and the profile ends when its block does.
    """
    if not _may_replace(signal.SIG_DFL, _save_and_die):
        yield
        return
    entry = os.getpid(), save
    _savers.append(entry)
    signal.signal(signal.SIGTERM, _save_and_die)
    try:
        yield
    finally:
        _savers.remove(entry)
        # Only the main thread can take the handler off. With nothing to save, it does what the default does.
        if not _savers and _may_replace(_save_and_die):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _may_replace(*handlers: object) -> bool:
    on_main_thread = threading.current_thread() is threading.main_thread()
    return on_main_thread and signal.getsignal(signal.SIGTERM) in handlers
