"""Keeps nbtrain's own code out of the way of `torch.compile`.

Code that Dynamo *traces* checks `is_dynamo_compiling()` and does nothing. But after a graph break Dynamo
also tries to compile every frame that starts, ours included. So our entry points are marked as skipped,
and they suspend Dynamo while they work. `torch.compiler.disable` would do both, but it imports Dynamo
(seconds) and is an error under `fullgraph=True`; hence the private calls.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

_frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)

# `prior = set_dynamo(None)` suspends Dynamo on this thread, and `set_dynamo(prior)` resumes it.
set_dynamo: Callable[[Any], Any] = getattr(_frames, "set_eval_frame", lambda callback: None)

# `is_compiling()` is two calls; this is the flag behind it, which is set while export or a backend traces.
flags: dict[str, Any] = vars(torch.compiler)
TRACING = "_is_compiling_flag"


def uncompiled(fn: F) -> F:
    """Never compile `fn` as a frame of its own. What it calls is not affected."""
    if hasattr(_frames, "_FrameExecStrategy"):
        action = _frames._FrameAction
        _frames.set_code_exec_strategy(fn.__code__, _frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    elif hasattr(_frames, "skip_code"):
        _frames.skip_code(fn.__code__)
    return fn


@uncompiled
def without_dynamo(fn: Callable[..., None], *args: Any) -> None:
    """Call `fn`, and compile neither it nor what it calls."""
    prior = set_dynamo(None)
    try:
        fn(*args)
    finally:
        set_dynamo(prior)
