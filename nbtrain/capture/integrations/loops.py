"""Reads the user's running loops: how many turns each will take, and what may end one early."""

from __future__ import annotations

import ast
import contextlib
import functools
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from nbtrain.capture.measurements.fetches import loader_length
from nbtrain.capture.source.code import UNKNOWN, ProfiledCode, Scope, attribute, called_name, walk_scope
from nbtrain.capture.source.lines import Line, is_top_level, is_users
from nbtrain.frames import callers, is_in_a_loop

# They give as many items as their first argument does.
_WRAPPERS = frozenset({"enumerate", "tqdm", "track", "steps", "list", "sorted", "reversed", "progress_bar"})
_FUNCTIONS: dict[str, Any] = {"int": int, "min": min, "max": max, "ceil": math.ceil, "floor": math.floor}
# Their `__len__` has no side effects.
_PLAIN_PACKAGES = ("builtins", "collections", "numpy", "pandas", "torch", "datasets")
# A longer loop that can be left early means "until then".
_MAX_WITH_EXIT = 1000


def is_bar(value: Any) -> bool:
    return any(kind.__module__ == "tqdm.std" for kind in type(value).__mro__)


def in_bars_constructor() -> bool:
    """`tqdm.auto` makes an iterator as the bar is built, never reads it, and makes another for the loop."""
    return any(
        frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__") == "tqdm.asyncio"
        for frame in callers(sys._getframe(1))
    )


def _is_loader(value: Any) -> bool:
    # Accelerate's only claims to be one. Other objects are not asked, since that may run their code.
    claims = type(value).__module__.startswith("accelerate.") and isinstance(value, DataLoader)
    return claims or issubclass(type(value), DataLoader)


def _count(value: Any) -> int | None:
    return int(value) if type(value) is int or isinstance(value, np.integer) else None


def _length_of(value: Any) -> int | None:
    if is_bar(value):
        total = _count(attribute(value, "total"))
        return _length_of(attribute(value, "iterable")) if total is None else total
    if _is_loader(value):
        return loader_length(value)
    owner = next((kind for kind in type(value).__mro__ if "__len__" in vars(kind)), None)
    if owner is not None and owner.__module__.partition(".")[0] in _PLAIN_PACKAGES:
        with contextlib.suppress(TypeError, OverflowError):
            return len(value)
    return None


class _Sizes(Scope):
    """Also knows the calls that the header of a loop is usually made of."""

    def value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute) and node.attr == "shape":
            owner = self.value(node.value)
            return tuple(owner.shape) if isinstance(owner, Tensor | np.ndarray) else UNKNOWN
        return super().value(node)

    def called(self, node: ast.Call) -> str:
        """The name of what is called; for tqdm's, whatever name the user gave it."""
        callee: Any = self.value(node.func)
        callee = callee.func if type(callee) is functools.partial else callee
        if type(callee) is FunctionType and (callee.__module__ or "").partition(".")[0] == "tqdm":
            return {"tqdm_notebook": "tqdm", "tnrange": "trange"}.get(callee.__name__, callee.__name__)
        bases = getattr(callee, "__mro__", ()) if issubclass(type(callee), type) else ()
        return "tqdm" if any(kind.__module__ == "tqdm.std" for kind in bases) else called_name(node)

    def call(self, node: ast.Call) -> Any:
        name, values = self.called(node), [self.value(argument) for argument in node.args]
        numbers = bool(values) and all(type(value) in (int, float) for value in values)
        with contextlib.suppress(TypeError, ValueError, OverflowError, IndexError):
            if name in ("range", "trange", "randperm", "arange") and numbers:
                return range(*values)
            if name in _FUNCTIONS and numbers:
                return _FUNCTIONS[name](*values)
            if name == "len" and (length := self.length(node.args[0])) is not None:
                return length
            if name == "size" and numbers and isinstance(tensor := self._owner(node), Tensor):
                return tensor.size(*values)
        return UNKNOWN

    def _owner(self, call: ast.Call) -> Any:
        return self.value(call.func.value) if isinstance(call.func, ast.Attribute) else UNKNOWN

    def length(self, node: ast.expr) -> int | None:
        node = _assigned(node)
        if not isinstance(node, ast.Call):
            return _length_of(self.value(node))
        name, args = self.called(node), node.args
        if name in _WRAPPERS and args:
            totals = (_count(self.value(each.value)) for each in node.keywords if each.arg == "total")
            lengths = [each for each in (self.length(args[0]), *totals) if each is not None]
            return min(lengths, default=None)
        if name in ("zip", "product") and args:
            parts = [self.length(part) for part in args if not _endless(part)]
            known = [part for part in parts if part is not None]
            if not known or len(known) < len(parts) or (name == "product" and node.keywords):
                return None
            return min(known) if name == "zip" else math.prod(known)
        if name == "islice" and len(args) == 2 and (stop := _count(self.value(args[1]))) is not None:
            return min(stop, self.length(args[0]) or stop)
        owner = self._owner(node)
        if name in ("items", "keys", "values") and isinstance(owner, dict):
            return _length_of(owner)
        if name == "split" and args:
            size = _count(self.value(args[0]))
            if size and isinstance(owner, Tensor | range) and len(args) + len(node.keywords) == 1:
                return -(-len(owner) // size)
            return _count(attribute(owner, "n_splits"))  # scikit-learn's folds
        return _length_of(self.value(node))


def _endless(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and called_name(node) in ("cycle", "count") and len(node.args) <= 1


def _assigned(node: ast.expr) -> ast.expr:
    """As in `for batch in (bar := tqdm(loader))`."""
    return node.value if isinstance(node, ast.NamedExpr) else node


def _unwrapped(node: ast.expr, scope: _Sizes) -> ast.expr:
    node = _assigned(node)
    while isinstance(node, ast.Call) and scope.called(node) in _WRAPPERS and node.args:
        node = _assigned(node.args[0])
    return node


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


@dataclass
class Loop:
    """One loop, as it stood at one moment. It holds none of the user's objects."""

    node: ast.For | ast.While
    length: int | None = None  # None where it is unknown, or the loop is unlikely to get that far
    index: int | None = None  # of the turn that is under way
    items: tuple[int, ...] = ()  # the ids of its variables' values, which differ from turn to turn
    over_loader: bool = False
    reassigns: bool = False  # its body assigns to its variables, so they do not tell the turn
    tests: list[ast.expr] = field(default_factory=list)  # of the `if`s between it and the running line
    # Comparisons that end it, such as `step >= max_steps`: the counter's value, and how far it has to go.
    limits: dict[ast.Compare, tuple[int, int]] = field(default_factory=dict)
    may_exit: bool = False  # in some other way

    @property
    def counts_epochs(self) -> bool:
        header = [self.node.target, self.node.iter] if isinstance(self.node, ast.For) else []
        return any(re.search(r"epoch|^(e|ep)$", ast.unparse(part), re.IGNORECASE) for part in header)


@dataclass(frozen=True)
class Bar:
    """A tqdm bar that the code updates by hand."""

    done: float
    total: float
    depth: int  # how many loops it is made inside of


def read_loops(
    code: ProfiledCode, frames: list[FrameType], loaders: dict[Line, int | None]
) -> tuple[list[Loop], dict[int, Bar]] | None:
    """The loops around the running line, outermost first, and the bars by id. None if source is missing.

    `loaders` has the length of the DataLoader that each line iterated last.
    """
    loops: list[Loop] = []
    bars: dict[int, Bar] = {}
    for frame in reversed(frames):
        if not is_users(filename := frame.f_code.co_filename):
            # `%%time` and `exec` run the user's code under a name with no source.
            if filename.startswith("<") and is_top_level(frame.f_code) and is_in_a_loop(frame):
                return None
            continue
        statements, scope, outside = code.statements(frame), _Sizes(frame), len(loops)
        if statements is None:
            return None
        for node in statements:
            if isinstance(node, ast.If) and loops:
                loops[-1].tests.append(node.test)
            elif isinstance(node, ast.For | ast.While) and _in_body(node, frame.f_lineno):
                loops.append(_read_loop(node, scope, frame, loaders))
        own = scope.globals if is_top_level(frame.f_code) else scope.locals
        for name, bar in list(own.items()):
            if is_bar(bar) and attribute(bar, "iterable") is None and bar.total and not bar.disable:
                depth = outside + sum(_assigns(loop.node, name) for loop in loops[outside:])
                bars.setdefault(id(bar), Bar(bar.n, bar.total - bar.initial, depth))
    _drop_unlikely(loops)
    return loops, bars


def _in_body(loop: ast.For | ast.While, line: int) -> bool:
    return loop.body[0].lineno <= line <= (loop.body[-1].end_lineno or line)


def _assigns(loop: ast.AST, name: str) -> bool:
    stores = (node for node in walk_scope(loop) if isinstance(getattr(node, "ctx", None), ast.Store))
    return any(getattr(node, "id", None) == name for node in stores)


def _read_loop(node: ast.For | ast.While, scope: _Sizes, frame: FrameType, loaders: dict[Line, Any]) -> Loop:
    loop, line = Loop(node), frame.f_lineno
    if isinstance(node, ast.For):
        _read_header(loop, node, scope)
        reassigned = {name for name in _names(node.target) if any(_assigns(part, name) for part in node.body)}
        counter = node.target.elts[0] if isinstance(node.target, ast.Tuple) else node.target
        loop.index = None if reassigned & _names(counter) else loop.index
        if reassigned and loop.items:
            loop.reassigns, loop.items = True, (0,)
        source = _unwrapped(node.iter, scope)
        if isinstance(source, ast.Call) and "loader" in called_name(source).lower():
            loop.over_loader, loop.length = True, loaders.get((frame.f_code.co_filename, node.lineno))
    else:
        loop.limits = dict(_limits(node.test, scope, (ast.Lt, ast.LtE)))
    for jump, test in _jumps(node.body, None):
        if isinstance(jump, ast.Continue):
            loop.tests += [test] if test is not None and jump.lineno < line else []
        elif test is None or re.search(r"time|perf_counter|monotonic|elapsed", ast.unparse(test)):
            loop.length = None
        else:
            limits = dict(_limits(test, scope, (ast.GtE, ast.Gt, ast.Eq)))
            own = isinstance(node, ast.For) and _names(node.target)
            for compare, (value, left) in limits.items():
                if own and own & _names(compare.left) and loop.index is not None:
                    stop = loop.index + left + (jump.lineno > line)
                    loop.length = min(stop, loop.length or stop)
                else:
                    # A counter that is 1 in the first step was raised before it.
                    loop.limits[compare] = value, left + (value == 1)
            loop.may_exit |= not limits or bool(loop.limits)
    return loop


def _read_header(loop: Loop, node: ast.For, scope: _Sizes) -> None:
    loop.length = scope.length(node.iter)
    source = scope.value(_unwrapped(node.iter, scope))
    source = attribute(source, "iterable") if is_bar(source) else source
    loop.over_loader = _is_loader(source)
    loop.items = tuple(id(scope.value(ast.Name(name))) for name in sorted(_names(node.target)))
    outer = _assigned(node.iter)
    while isinstance(outer, ast.Call) and scope.called(outer) in _WRAPPERS - {"enumerate"} and outer.args:
        outer = outer.args[0]
    if (
        isinstance(outer, ast.Call)
        and called_name(outer) == "enumerate"
        and isinstance(node.target, ast.Tuple)
    ):
        starts = [*outer.args[1:], *(each.value for each in outer.keywords), ast.Constant(0)]
        loop.index = _count(scope.value(ast.BinOp(node.target.elts[0], ast.Sub(), starts[0])))
    elif (
        type(source) is range and (value := _count(scope.value(node.target))) is not None and value in source
    ):
        loop.index = source.index(value)
    elif _names_phases(source):
        loop.length, loop.items = 1, ()


def _names_phases(items: Any) -> bool:
    """As in `for phase in ("train", "val")`, which trains in one turn."""
    few = type(items) in (list, tuple, dict) and len(items) <= 4
    return few and all(type(each) is str for each in items) and "train" in items


def _jumps(
    body: list[Any], test: ast.expr | None, inner: bool = False
) -> Iterator[tuple[ast.stmt, ast.expr | None]]:
    """A loop's own `break`, `continue` and `return` statements, each with the test that it stands under."""
    for node in body:
        if isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not inner):
            yield node, test
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            own = node.test if isinstance(node, ast.If) else test
            own = ast.Constant(True) if isinstance(node, ast.ExceptHandler) else own
            nested = inner or isinstance(node, ast.For | ast.While)
            yield from _jumps(list(ast.iter_child_nodes(node)), own, nested)


def _limits(
    test: ast.expr, scope: _Sizes, operators: tuple[type, ...]
) -> Iterator[tuple[ast.Compare, tuple[int, int]]]:
    for node in test.values if isinstance(test, ast.BoolOp) else [test]:
        if isinstance(node, ast.Compare) and len(node.ops) == 1 and isinstance(node.ops[0], operators):
            value, limit = _count(scope.value(node.left)), _count(scope.value(node.comparators[0]))
            if value is not None and limit is not None and limit >= value:
                yield node, (value, limit - value + isinstance(node.ops[0], ast.Gt | ast.LtE))


def _drop_unlikely(loops: list[Loop]) -> None:
    """Forget the length of an outer loop that trains in only some turns, or that is meant to be left."""
    for depth, loop in enumerate(loops[:-1]):
        tests = [test for inner in loops[depth:-1] for test in inner.tests]
        chosen = isinstance(loop.node, ast.For) and any(_names(loop.node.target) & _names(t) for t in tests)
        endless = (loop.length or 0) > _MAX_WITH_EXIT and loop.may_exit and not loop.over_loader
        if (chosen and loop.items) or endless:
            loop.length = None
