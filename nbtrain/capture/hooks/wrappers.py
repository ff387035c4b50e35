"""Makes the wrappers that stand in for torch's functions while a profile runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any, Protocol

from torch.compiler import is_dynamo_compiling

from nbtrain.capture.log import ALL_PHASES, EventLog, Kind
from nbtrain.capture.source.lines import PLUMBING, calling_line, lines_at
from nbtrain.devices.torch_compat import (
    IN_MODE,
    STAND_INS,
    TRACING,
    compiler_flags,
    dispatch_flags,
    dispatch_mode,
    opaque,
    uncompiled,
)

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Ending = tuple[int, Any, Any]  # an event's kind, details and numbers
PLAIN_ENDING: Ending = (Kind.SWITCH, None, None)

_line_above = opaque(calling_line)
opaque(type(PLUMBING).__missing__)  # or Dynamo would try to compile it, at the first call from each file


class LeaveOut(Exception):
    """From a hook's `begin`: this call is not to be recorded."""


def is_traced() -> bool:
    """Whether export, a compiler's backend or `make_fx` is running the code, on stand-ins for tensors."""
    return compiler_flags[TRACING] or (dispatch_flags[IN_MODE] and any(map(dispatch_mode, STAND_INS)))


class Owner(Protocol):
    """Is told when something goes wrong around a call."""

    def recover(self, error: Exception, phase: int) -> Any:
        """Our own code raised, in a call that had interrupted this phase."""

    def blame(self, error: BaseException) -> None:
        """The user's call raised."""

    def interrupted(self) -> None:
        """Ctrl-C, or the exception of a signal's handler, may have cut our own code short."""


@dataclass(eq=False)
class Hook:
    """What a wrapper records. It looks these up at each call, so a closer look can step in for a while."""

    phase: int
    kind: int = Kind.SWITCH
    # The phases that it may interrupt; in any other it only calls. Emptying it turns the wrapper off.
    within: set[int] = field(default_factory=lambda: {*ALL_PHASES})
    depth: int = 1  # the user's line is at least so many frames up
    begin: Callable[..., Any] = lambda *_: None  # `begin(line, args, kwargs)` gives the details
    # `end(result, args, kwargs)` gives the Ending, and so does `raised(error, args, kwargs)`.
    end: Callable[..., Any] | None = None
    raised: Callable[..., Any] | None = None
    # `around(original, args, kwargs)` makes the call, inside its phase.
    around: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        self.within = {*self.within}
        # After a graph break Dynamo would try to compile them.
        self.begin = opaque(self.begin)
        self.end, self.raised = (fn and opaque(fn) for fn in (self.end, self.raised))


def recording(log: EventLog, hook: Hook, original: Callable[..., Any], owner: Owner) -> Callable[..., Any]:
    """A wrapper that books the training thread's calls to the hook's phase. Every step runs this."""
    kind, phase, lines, outer_lines = hook.kind, hook.phase, lines_at(hook.depth), lines_at(hook.depth + 1)
    within, __tracebackhide__ = hook.within, True

    # It spells out `log.switch`, whose two calls would cost a quarter as much again.
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal __tracebackhide__  # IPython sees it among the locals, and it costs nothing
        if not is_dynamo_compiling() and (outer := log.phase) in within and log.thread == get_ident():
            try:
                line = next(lines)
                if PLUMBING[line[0]] and PLUMBING[(line := next(outer_lines))[0]]:
                    line = _line_above(hook.depth + 3)
                key = kind, phase, line, hook.begin(line, args, kwargs)
                log.phase = phase
                log.append((log.stamp(), key, None))
            except BaseException as error:
                contain(owner, error, outer)
            else:
                try:
                    result = hook.around(original, args, kwargs) if hook.around else original(*args, **kwargs)
                except BaseException as error:
                    try:
                        _end_with_error(log, hook, owner, (outer, line), error, args, kwargs)
                    except BaseException as fault:
                        contain(owner, fault, outer)
                    raise
                try:
                    ending, details, numbers = hook.end(result, args, kwargs) if hook.end else PLAIN_ENDING
                    log.phase = outer
                    log.append((log.stamp(), (ending, outer, line, details), numbers))
                except BaseException as error:
                    contain(owner, error, outer)
                return result
        return original(*args, **kwargs)

    return _like(original, call)


@opaque
def contain(owner: Owner, error: BaseException, outer: int) -> None:
    """Our own code raised. A fault of ours ends here, and an interrupt goes on."""
    if not isinstance(error, Exception):
        owner.interrupted()
        raise error
    if not isinstance(error, LeaveOut):
        owner.recover(error, outer)


@opaque
def _end_with_error(
    log: EventLog, hook: Hook, owner: Owner, resume: Any, raised: BaseException, args: Args, kwargs: Kwargs
) -> None:
    owner.blame(raised)
    log.switch(*resume, *(hook.raised(raised, args, kwargs) if hook.raised else ()))
    if not isinstance(raised, Exception):
        owner.interrupted()


def observing(log: EventLog, hook: Hook, original: Callable[..., Any], owner: Owner) -> Callable[..., Any]:
    """A wrapper for calls that are no phase, and are only looked at.

    Here `begin(*args, **kwargs)` returns a token, or None to leave the call alone, and
    `end(token, result, error)` runs on every way out.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling() or not hook.within or log.thread != get_ident() or compiler_flags[TRACING]:
            return original(*args, **kwargs)
        try:
            outer, token = log.phase, hook.begin(*args, **kwargs)
        except BaseException as error:
            contain(owner, error, log.phase)
            token = None
        if token is None or hook.end is None:
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as raised:
            try:
                hook.end(token, None, raised)
            except BaseException as error:
                contain(owner, error, outer)
            raise
        try:
            hook.end(token, result, None)
        except BaseException as error:
            contain(owner, error, outer)
        return result

    return _like(original, call)


def _like(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    # Not its __dict__: Dynamo follows the markers in there to the function underneath.
    return functools.update_wrapper(uncompiled(wrapper), original, updated=())
