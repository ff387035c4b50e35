"""What every probe shares: patches that come off again, and faults that only turn the probe off."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from nbtrain.capture.compiling import TRACING, flags, set_dynamo, uncompiled
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.source_lines import Line
from nbtrain.capture.stretch import OTHER

T = TypeVar("T")

# `before(*args, **kwargs)` returns a token, or None to let the call pass unobserved.
Before = Callable[..., Any]
# `after(token, result, error)` runs on every way out.
After = Callable[[Any, Any, "BaseException | None"], None]

_ABSENT: Any = object()
# For each attribute that we have patched: the values that it had, then our replacements, oldest first.
_layers: dict[tuple[int, str], list[list[Any]]] = {}


def _put(owner: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _patch(owner: Any, name: str, replacement: Any) -> Callable[[], None]:
    key = (id(owner), name)
    layer = [vars(owner).get(name, _ABSENT), replacement, True]
    _layers.setdefault(key, []).append(layer)
    setattr(owner, name, replacement)

    def undo() -> None:
        # Profiles on two threads may end in any order, and someone else's patch may sit on top of ours.
        # A layer that cannot come off yet passes calls through, and comes off with the one above it.
        layer[2] = False
        layers = _layers.get(key, [])
        while layers and not layers[-1][2]:
            original, ours, _ = layers.pop()
            if vars(owner).get(name) is ours:
                _put(owner, name, original)
        if not layers:
            _layers.pop(key, None)

    return undo


class Probe:
    """One measurement. Its `install` makes every change through `patch`, `wrap` or `undo`."""

    title = "A probe"  # completes "... was turned off"

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.on = True
        self._undo = contextlib.ExitStack()

    def wanted(self) -> bool:
        return True

    def install(self) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        """Forget any call that is under way, after an interrupt."""

    def remove(self) -> None:
        self.on = False
        self._undo.close()

    def undo(self, action: Callable[[], object]) -> None:
        self._undo.callback(action)

    def patch(self, owner: Any, name: str, replacement: Any) -> None:
        self.undo(_patch(owner, name, replacement))

    def fail(self, error: Exception) -> None:
        """Turn the probe off, with one warning. Its patches pass calls through until the profile ends."""
        if self.on:
            self.on = False
            if self.recorder.thread == get_ident():
                with contextlib.suppress(Exception):
                    self.recorder.switch(OTHER)
            self.recorder.rank.note(f"{self.title} was turned off after {error!r}.", warn=True)

    def guarded(self, fn: Callable[..., T]) -> Callable[..., T | None]:
        """`fn` as a listener, hook or callback: out of Dynamo's sight, and unable to break the training."""

        def call(*args: Any, **kwargs: Any) -> T | None:
            if is_dynamo_compiling() or flags.get(TRACING) or not self.on:
                return None
            dynamo = set_dynamo(None)
            try:
                return fn(*args, **kwargs)
            except Exception as error:
                self.fail(error)
                return None
            except BaseException:
                self.recorder.interrupted()
                raise
            finally:
                if dynamo is not None:
                    set_dynamo(dynamo)

        return uncompiled(call)

    def observed(self, original: Callable[..., T], before: Before, after: After) -> Callable[..., T]:
        """`original`, with its calls on the recorder's thread observed."""
        recorder = self.recorder

        def call(*args: Any, **kwargs: Any) -> T:
            __tracebackhide__ = True
            if is_dynamo_compiling() or recorder.thread != get_ident() or flags.get(TRACING) or not self.on:
                return original(*args, **kwargs)
            dynamo = token = result = raised = None
            try:
                dynamo = set_dynamo(None)
                try:
                    token = before(*args, **kwargs)
                except Exception as error:
                    self.fail(error)
                if dynamo is not None:
                    set_dynamo(dynamo)
                try:
                    result = original(*args, **kwargs)
                    return result
                except BaseException as error:
                    raised = error
                    raise
                finally:
                    if token is not None and self.on and recorder.thread is not None:
                        if dynamo is not None:
                            set_dynamo(None)
                        try:
                            if raised is not None:
                                recorder.blame(raised)
                            after(token, result, raised)
                        except Exception as error:
                            self.fail(error)
                    raised = None  # or the traceback and this frame would keep each other alive
            except KeyboardInterrupt:
                recorder.interrupted()
                raise
            finally:
                if dynamo is not None:
                    set_dynamo(dynamo)

        return uncompiled(call)

    def wrap(self, owner: Any, name: str, before: Before, after: After) -> None:
        """Observe calls of a module's function or a class's method."""
        original = getattr(owner, name)
        # Not its __dict__: Dynamo follows the markers in there to the function underneath.
        wrapper = functools.update_wrapper(self.observed(original, before, after), original, updated=())
        self.patch(owner, name, wrapper)

    def leave(self, token: tuple[int, Line], result: Any = None, error: BaseException | None = None) -> None:
        """The usual `after`, for a token that holds the interrupted phase and the user's line."""
        self.recorder.leave(*token)
