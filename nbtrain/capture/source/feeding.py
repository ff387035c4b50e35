"""Finds the line of the user's source that adds to a variable."""

from __future__ import annotations

import ast
import re

from nbtrain.capture.source.lines import Line, is_users
from nbtrain.capture.source.parsing import source_of
from nbtrain.capture.source.variables import user_frames

_FEEDERS = frozenset({"append", "appendleft", "extend", "add", "insert", "update", "setdefault", "push"})
_FEEDERS |= {"add_", "mul_", "lerp_", "copy_"}  # of a running average


def only_line(pattern: re.Pattern[str], sources: list[str]) -> Line | None:
    """The line that matches, if no other does."""
    numbered = ((name, *each) for name in sources for each in enumerate(source_of(name).lines, 1))
    lines = [(name, number) for name, number, text in numbered if pattern.search(text)]
    return lines[0] if len(lines) == 1 else None


def feeding_line(name: str, sources: list[str]) -> Line | None:
    """The line that adds to the variable. None if several do, since any of them might be the one."""
    tail = name.partition(".")[2]

    def is_it(node: ast.AST) -> bool:
        text = ast.unparse(node)
        # In a method, `trainer.losses` is `self.losses`.
        return text == name or (bool(tail) and text == f"self.{tail.rpartition('.')[2]}")

    def feeds(node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _FEEDERS:
            owner = node.func.value
            by_key = isinstance(owner, ast.Subscript) and not isinstance(owner.slice, ast.Constant)
            return is_it(owner) or (by_key and name.startswith(f"{ast.unparse(owner.value)}["))  # type: ignore[attr-defined]
        if isinstance(node, ast.Assign):
            target = node.targets[0]
            if isinstance(target, ast.Subscript) and is_it(target.value):
                return True
            return is_it(target) and any(map(is_it, ast.walk(node.value)))
        return isinstance(node, ast.AugAssign) and is_it(node.target)

    word = name.rpartition(".")[2].partition("[")[0]
    for filename in sources:
        source = source_of(filename)
        mentions = {number for number, text in enumerate(source.lines, 1) if word in text}
        nodes = ast.walk(source.tree) if source.tree and mentions else ()
        numbers = {at for node in nodes if (at := getattr(node, "lineno", 0)) in mentions and feeds(node)}
        lines = [(filename, number) for number in numbers]
        # Training and validation often each have a local variable of one name.
        code = next((frame.f_code for frame in user_frames() if name in frame.f_code.co_varnames), None)
        if len(lines) > 1 and code is not None:
            own = {(code.co_filename, number) for _, _, number in code.co_lines()}
            lines = [line for line in lines if line in own] or lines
        if lines:
            return lines[0] if len(lines) == 1 else None
    return None


def defined_in(owner: object) -> list[str]:
    """The user's files, or cells, that hold the methods of the object's class."""
    methods = (getattr(method, "__code__", None) for method in vars(type(owner)).values())
    return [code.co_filename for code in methods if code is not None and is_users(code.co_filename)][:1]
