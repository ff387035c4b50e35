"""Sees `optimizer.step()` begin and end, through the `record_function` block that torch runs it in.

Global optimizer hooks would be simpler. But they are among Dynamo's guards, so a compiled step would be
compiled again; adding one crashes a step on another thread; and they are not told when a step raises.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from sys import _getframe
from typing import Any

from torch.autograd.profiler import record_function
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from nbtrain.devices.torch_compat import opaque, uncompiled
from nbtrain.frames import callers
from nbtrain.patching import Patches

# A class that was pickled by value, as a notebook's is for its ranks, has an equal copy of this code.
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


def is_nested_step() -> bool:
    """Whether the `step` that is beginning was called from inside another."""
    return sum(frame.f_code == _STEP_WRAPPER for frame in callers(_getframe())) > 1


def watch_steps(
    patches: Patches,
    begin: Callable[[Any], Any],
    end: Callable[[Any, BaseException | None], None],
) -> None:
    """`begin(variables)` gets each call of a `step`, on any thread: its `func`, `args` and `kwargs`.

    Unless it returns None, `end(token, error)` gets what it returned.
    """
    begin, end = opaque(begin), opaque(end)
    tokens: dict[object, Any] = {}

    def entering(enter: Callable[..., Any]) -> Callable[..., Any]:
        def __enter__(block: Any) -> Any:
            if "Optimizer.step" not in block.name or is_dynamo_compiling():
                return enter(block)
            frame: Any = _getframe(1)
            while frame.f_code is not _STEP_WRAPPER and frame.f_code != _STEP_WRAPPER:
                if frame.f_code.co_name != "__enter__":  # or else it is an enclosing profile's
                    return enter(block)
                frame = frame.f_back
            if (token := begin(frame.f_locals)) is None:
                return enter(block)
            try:
                tokens[block] = token
                return enter(block)
            except BaseException as interrupt:
                end(tokens.pop(block, token), interrupt)
                raise

        return functools.update_wrapper(uncompiled(__enter__), enter, (), ())

    def exiting(exit: Callable[..., Any]) -> Callable[..., Any]:
        def __exit__(block: Any, kind: Any, error: Any, traceback: Any) -> Any:
            if block not in tokens:
                return exit(block, kind, error, traceback)
            try:
                return exit(block, kind, error, traceback)
            finally:
                end(tokens.pop(block), error)

        return functools.update_wrapper(uncompiled(__exit__), exit, (), ())

    patches.wrap(record_function, "__enter__", entering)
    patches.wrap(record_function, "__exit__", exiting)
