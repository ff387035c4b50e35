"""Giving memory back after a piece of work, however it ends."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar, overload

from nbtrain.errors import ArgumentTypeError
from nbtrain.memory.freeing import free_memory

if TYPE_CHECKING:
    from contextlib import _GeneratorContextManager

F = TypeVar("F", bound=Callable[..., Any])


@contextmanager
def _cleaning() -> Iterator[None]:
    try:
        yield
    except BaseException:
        # After a CUDA error the clean-up fails too, and must not take the place of the cause.
        with suppress(Exception):
            free_memory()
        raise
    free_memory()


@overload
def with_cleanup(fn: F, /) -> F: ...
@overload
def with_cleanup() -> _GeneratorContextManager[None]: ...
def with_cleanup(fn: Any = None, /) -> Any:
    """Call `nbtrain.free_memory()` after a function or a block, also when it fails.

    @with_cleanup
    def evaluate(model): ...

    with with_cleanup():
        evaluate(model)
    """
    if fn is not None and not callable(fn):
        raise ArgumentTypeError(f"with_cleanup got {fn!r:.60}; decorate a function, or call it with nothing")
    return _cleaning() if fn is None else _cleaning()(fn)
