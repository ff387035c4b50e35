"""Interrupts training between two steps, where weights, buffers, schedulers and counters agree."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn

from nbtrain.capture.hooks.module_calls import ModuleCalls
from nbtrain.capture.hooks.optimizer_steps import updates_in, watch_steps
from nbtrain.capture.log import EventLog
from nbtrain.devices.torch_compat import RUN_BACKWARD, opaque, uncompiled
from nbtrain.frames import callers
from nbtrain.patching import Patches, also_in_children

# How long the current step may take to finish. After that, only `optimizer.step` is waited for.
FINISH_STEP_S = 0.8
_RETRY_S = 0.005


class StepBoundaryInterrupt:
    """Raises KeyboardInterrupt at the first forward pass that follows a backward pass or an update.

    Its hooks go in at the first signal, so it costs nothing until then. `may_stop` can refuse such a place,
    and `finish_s` is asked for the time limit when the signal comes.
    """

    def __init__(
        self,
        may_stop: Callable[[], bool] = lambda: True,
        finish_s: Callable[[], float] = lambda: FINISH_STEP_S,
    ) -> None:
        self._may_stop, self._finish_s = may_stop, finish_s
        self._thread = threading.get_ident()
        self._timer: threading.Timer | None = None
        self._unhook: Callable[[], None] = lambda: None
        self._step_has_ended = False

    @opaque
    def on_signal(self, frame: FrameType | None) -> None:
        updating = bool(updates_in(callers(frame)))
        if self._timer is None:
            # The hooks come too late to see the end of an update that is under way.
            self._step_has_ended = updating
            self._signal_again(self._finish_s())
            self._hook()
        elif updating:
            self._signal_again(_RETRY_S)
        else:
            self._stop()

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._step_has_ended, self._thread = False, 0
        self._unhook()

    def _stop(self) -> None:
        self.cancel()
        raise KeyboardInterrupt

    def _signal_again(self, seconds: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
        self._timer.daemon = True
        self._timer.start()

    def _hook(self) -> None:
        patches, calls, run_backward = Patches(), ModuleCalls(EventLog()), RUN_BACKWARD.get()
        self._unhook = also_in_children(patches.undo)

        @uncompiled
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            self._before_forward()
            return calls.call(module, *args, **kwargs)

        @uncompiled
        def backward(*args: Any, **kwargs: Any) -> Any:
            result = run_backward(*args, **kwargs)
            # `autograd.grad` may be a part of the loss, as a gradient penalty is.
            self._step_has_ended |= bool(kwargs.get("accumulate_grad"))
            return result

        calls.install(patches, forward)
        patches.set(*RUN_BACKWARD.locate(), backward)
        watch_steps(patches, lambda variables: True, lambda *_: setattr(self, "_step_has_ended", True))

    @opaque
    def _before_forward(self) -> None:
        own_thread = threading.get_ident() == self._thread
        # A closure runs the model inside the update.
        if self._step_has_ended and own_thread and not updates_in(callers(sys._getframe())):
            self._step_has_ended = False
            if self._may_stop():
                self._stop()
