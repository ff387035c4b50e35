"""Finds the user's source line, and names it as the user would."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from operator import attrgetter
from pathlib import Path
from sys import _getframe
from types import CodeType, FrameType
from typing import Any

import torch

from nbtrain.frames import callers
from nbtrain.record.secrets import cut_text

Line = tuple[str, int]  # file name, line number
NOWHERE: Line = ("", 0)
Stack = tuple[tuple[CodeType, int], ...]  # functions and their lines, innermost first

_OWN_FOLDERS = tuple(
    str(Path(file).parent / "_")[:-1] for file in (torch.__file__, Path(__file__).parents[1])
)
# As `normcase` gives them: Windows has its own separator, and spells its folder both "Lib" and "lib".
_LIBRARIES = tuple(
    os.path.normcase(folder + os.path.sep)
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")),
        site.getusersitepackages(),
    )
)
_INSTALLED = frozenset({"site-packages", "dist-packages"})
_MAX_CODE_LENGTH = 160
_MAX_STACKS = 256
_labels: dict[str, str] = {}


class _Plumbing(dict[str, bool]):
    def __missing__(self, filename: str) -> bool:
        ours = filename.startswith(_OWN_FOLDERS) or filename == contextlib.__file__
        return self.setdefault(filename, ours or Path(filename).parent.name == "tqdm")


# For each file, whether it only stands between the user's line and a probe. Every step looks some up.
PLUMBING = _Plumbing()
is_plumbing = PLUMBING.__getitem__


def calling_line(skip: int = 2) -> Line:
    """The innermost line outside torch and nbtrain, at least `skip` frames up. Each skipped frame is free."""
    try:
        frame: Any = _getframe(skip)
        while PLUMBING[filename := frame.f_code.co_filename]:
            frame = frame.f_back
    except (AttributeError, ValueError):  # the stack has ended
        return NOWHERE
    return filename, frame.f_lineno or 0


def lines_at(depth: int) -> Iterator[Line]:
    """Each `next` gives the line that is running so many frames above its caller, quicker than a function."""
    return map(attrgetter("f_code.co_filename", "f_lineno"), map(_getframe, repeat(depth)))


def is_top_level(code: CodeType) -> bool:
    """A module's or a cell's own code. Colab's IPython 7.34 calls a cell's statements "<cell line: 3>"."""
    return code.co_name.startswith(("<module>", "<cell line"))


def stack_of(frames: Iterable[FrameType]) -> Stack:
    """Those outside torch and nbtrain, from the innermost up to the user's cell or script."""
    stack = []
    for frame in frames:
        code = frame.f_code
        if not PLUMBING[code.co_filename]:
            stack.append((code, frame.f_lineno or 0))
            if is_top_level(code) and is_users(code.co_filename):
                break
    return tuple(stack)


def stack_from(frame: FrameType) -> Stack:
    return stack_of(callers(frame))


def calling_stack() -> Stack:
    return stack_from(_getframe(1))


class Stacks(dict[Line, Stack]):
    """For each of the user's lines, the stack with which it was first asked for."""

    def __missing__(self, line: Line) -> Stack:
        if len(self) >= _MAX_STACKS:
            self.clear()
        return self.setdefault(line, calling_stack())


def is_cell(filename: str) -> bool:
    label = label_of(filename)
    return label.startswith("cell ") or label == "an earlier cell"


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    """A cell, a script, or a module that is neither installed nor generated."""
    if is_cell(filename) or filename == "<stdin>" or filename.startswith("<python-input-"):
        return True
    generated = filename.startswith("<") or "torchinductor" in filename
    installed = os.path.normcase(filename).startswith(_LIBRARIES) or not _INSTALLED.isdisjoint(
        Path(filename).parts
    )
    return not (generated or installed or is_plumbing(filename))


def remember_labels(labels: Mapping[str, str]) -> None:
    """Give files their labels, for cells that this process's shell did not run."""
    _labels.update(labels)
    is_users.cache_clear()


def label_of(filename: str) -> str:
    """ "cell 3" for a notebook's cell, "transformers/trainer.py" for a library, else the file's name."""
    if filename in _labels:
        return _labels[filename]
    ipython = sys.modules.get("IPython")
    shell = getattr(ipython, "get_ipython", lambda: None)()  # another thread may be importing it
    compiler = getattr(shell, "compile", None)
    # IPython keeps the cells' numbers in this private map; without it the file's name will do.
    number = getattr(compiler, "_filename_map", {}).get(filename)
    if number is not None:
        return f"cell {number}"
    path = Path(filename)
    if filename.startswith("<ipython-input-"):
        return f"cell {filename.split('-')[2]}"
    if path.parent.name.startswith(("ipykernel_", "ipython-input-")):
        return _label_from_history(shell, filename)
    for packages in ("site-packages", "dist-packages"):
        if packages in path.parts:
            return "/".join(path.parts[path.parts.index(packages) + 1 :])
    return path.name


def _label_from_history(shell: object, filename: str) -> str:
    """IPython 7, which Colab has, keeps no map of its cells' files; the text tells which cell it is."""
    text = "".join(linecache.getlines(filename)).strip()
    cells = getattr(getattr(shell, "history_manager", None), "input_hist_parsed", ())
    numbers = (number for number in range(len(cells) - 1, 0, -1) if text and cells[number].strip() == text)
    return next((f"cell {number}" for number in numbers), "an earlier cell")


def code_of(line: Line) -> str:
    return cut_text(linecache.getline(*line).strip(), _MAX_CODE_LENGTH)


def describe(line: Line) -> str:
    """For example "cell 3, line 7"."""
    return f"{label_of(line[0])}, line {line[1]}"
