"""Reads running frames without changing them. All that depends on the interpreter's version is here."""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import inspect
import os
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

# Before Python 3.13, reading a function's `f_locals` copies its variables into a dict that stays on the
# frame. That is the very dict which `locals()` returns, and where `exec` puts the variables that it makes.
_SHARED_SNAPSHOT = sys.version_info < (3, 13)
_ONLY_READ = frozenset({"DICT_MERGE", "DICT_UPDATE", "CONTAINS_OP"})
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_FILLERS = frozenset({"PRECALL", "EXTENDED_ARG"})

_reading = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child that was forked in the middle of a reading would never collect garbage.
    os.register_at_fork(
        before=_reading.acquire, after_in_parent=_reading.release, after_in_child=_reading.release
    )


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame and those that it was called from, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def frames_of(thread: int) -> list[FrameType]:
    """Those of another thread, which goes on running. Let go of them soon: they keep variables alive."""
    # Python 3.11 makes a frame's object on demand, which may start a collection. That can let the other
    # thread run and leave the frame, and then the interpreter crashes.
    with _reading, gc_paused() if sys.version_info[:2] == (3, 11) else contextlib.nullcontext():
        return list(callers(sys._current_frames().get(thread)))


def can_sample(ms: float) -> bool:
    """Whether another thread can tell where so much time went.

    It waits a switch interval for the GIL, so it would book shorter work to the torch call after it.
    """
    return ms >= 1e3 * sys.getswitchinterval()


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """No automatic garbage collection starts in this block."""
    enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if enabled:
            gc.enable()


def is_in_a_loop(frame: FrameType) -> bool:
    """By its bytecode, for code that has no source: a later instruction jumps back to before this one."""
    jumps = (step for step in dis.get_instructions(frame.f_code) if step.opcode in _JUMPS)
    return any(jump.argval <= frame.f_lasti <= jump.offset for jump in jumps)


def own_names(code: CodeType) -> tuple[str, ...]:
    """A function's variables. A module has none: Python 3.12 lists those of its comprehensions."""
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    return code.co_varnames + code.co_cellvars + code.co_freevars if is_function else ()


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's local variables. Let go of it soon: it keeps their values alive.

    It is empty for a module or a cell, whose variables are globals, and for a function that `keeps_locals`.
    """
    code = frame.f_code
    if keeps_locals(code) or (snapshot := frame.f_locals) is frame.f_globals:
        return {}
    variables = dict(snapshot)
    # The snapshot would keep every tensor until the function ends. But a debugger's is written back to the
    # frame, and more references than the frame's and ours mean that other code holds it too.
    is_snapshot = _SHARED_SNAPSHOT and code.co_flags & inspect.CO_OPTIMIZED
    if is_snapshot and sys.getrefcount(snapshot) <= 3 and frame.f_trace is None:
        for name in own_names(code):
            snapshot.pop(name, None)
    return variables


def first_argument(frame: FrameType) -> Any:
    """Such as `self`, or None. Trace functions use this: Python writes their frame's snapshot back."""
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount and not keeps_locals(code) else None


def keeps_locals(code: CodeType) -> bool:
    """Whether reading the function's variables could change a dict of its own, as in `config = locals()`."""
    return _SHARED_SNAPSHOT and ("locals" in code.co_names or "vars" in code.co_names) and _keeps(code)


def can_trace(code: CodeType) -> bool:
    """Python 3.10 reads a frame's variables before each call of its trace function."""
    return sys.version_info >= (3, 11) or not keeps_locals(code)


@functools.lru_cache(maxsize=256)
def _keeps(code: CodeType) -> bool:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _FILLERS]
    for at, step in enumerate(steps[:-2]):
        if step.opname == "LOAD_GLOBAL" and step.argval in ("locals", "vars"):
            before, call, after = steps[at - 1], steps[at + 1], steps[at + 2]
            has_argument = step.argval == "vars" and (call.arg != 0 or not call.opname.startswith("CALL"))
            into_dict = before.argval == "dict" and after.opname.startswith("CALL") and after.arg == 1
            # As in `vars(args)`, `dict(locals())`, `f(**locals())` and `locals().copy()`.
            if not (has_argument or into_dict or after.opname in _ONLY_READ or after.argval == "copy"):
                return True
    return False
