"""Which profiles are recording now."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nbtrain.capture.recorder import Recorder

# Outermost first. Read it as `active.recorders`: the tuple is replaced, never changed.
recorders: tuple[Recorder, ...] = ()
_lock = threading.RLock()


def add(recorder: Recorder) -> None:
    global recorders
    with _lock:
        recorders = (*recorders, recorder)


def discard(recorder: Recorder) -> None:
    global recorders
    with _lock:
        recorders = tuple(other for other in recorders if other is not recorder)


def _forget_in_child() -> None:
    # A forked DataLoader worker inherits the patches and even the thread's id, but records nothing.
    global recorders, _lock
    for recorder in recorders:
        recorder.log.thread = None
    recorders, _lock = (), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
