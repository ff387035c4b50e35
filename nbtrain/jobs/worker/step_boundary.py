"""Interrupts training between two steps, where weights, buffers, schedulers and counters agree."""

from __future__ import annotations

import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from types import FrameType

import torch

from nbtrain.devices.torch_compat.training import MODULE_CALL_FRAME
from nbtrain.frames import callers

# How long the current step may take to finish. After that, only `optimizer.step` is waited for.
FINISH_STEP_S = 0.8

_MODULE_CALLS = ("__call__", MODULE_CALL_FRAME, "forward")
# The second is torch's wrapper, which runs the optimizer's hooks.
_OPTIMIZER_STEPS = ("step", "wrapper")


class StepBoundaryInterrupt:
    """Raises KeyboardInterrupt at the first forward pass that follows a backward pass or an update.

    It watches through `sys.setprofile`, from the first signal on, and so costs nothing until then. A
    profile's hooks will not do: put in so late they miss the end of a call under way, and they never see a
    model that a compiled function calls.

    `may_stop` can refuse such a place, and `finish_s` is asked for the time limit when the signal comes.
    """

    def __init__(
        self,
        may_stop: Callable[[], bool] = lambda: True,
        finish_s: Callable[[], float] = lambda: FINISH_STEP_S,
    ) -> None:
        self._may_stop, self._finish_s = may_stop, finish_s
        self._timer: threading.Timer | None = None
        self._step_has_ended = False
        self._overdue = False

    def on_signal(self, frame: FrameType | None) -> None:
        if self._timer is None:
            self._timer = threading.Timer(
                self._finish_s(), signal.pthread_kill, (threading.get_ident(), signal.SIGINT)
            )
            self._timer.daemon = True
            self._timer.start()
        else:
            self._overdue = True
            self._raise_unless_updating(frame)
        sys.setprofile(self._watch)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            sys.setprofile(None)

    def _watch(self, frame: FrameType, event: str, _: object) -> None:
        if self._overdue:
            self._raise_unless_updating(frame)
        elif event == "return":
            # A reentrant checkpoint runs a backward pass of its own inside the step's.
            if (_is_backward(frame) or _is_optimizer_step(frame)) and not _in_backward(frame.f_back):
                self._step_has_ended = True
        elif event == "call" and self._step_has_ended and _is_method(frame, _MODULE_CALLS, torch.nn.Module):
            if self._may_stop():
                self._raise_unless_updating(frame)
            else:
                self._step_has_ended = False

    def _raise_unless_updating(self, frame: FrameType | None) -> None:
        if frame is None or not is_updating(traceback.walk_stack(frame)):
            self.cancel()
            raise KeyboardInterrupt


def is_updating(frames: Iterable[tuple[FrameType, int]]) -> bool:
    """Whether a stack or a traceback is inside `optimizer.step`, with only some parameters updated."""
    return any(_is_optimizer_step(frame) for frame, _ in frames)


def _is_method(frame: FrameType, names: tuple[str, ...], kind: type) -> bool:
    return frame.f_code.co_name in names and isinstance(frame.f_locals.get("self"), kind)


def _is_optimizer_step(frame: FrameType) -> bool:
    return _is_method(frame, _OPTIMIZER_STEPS, torch.optim.Optimizer)


def _is_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "backward" and frame.f_globals.get("__name__") == "torch.autograd"


def _in_backward(frame: FrameType | None) -> bool:
    return any(map(_is_backward, callers(frame)))
