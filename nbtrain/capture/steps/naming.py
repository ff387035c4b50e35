"""Names time by the function that it went to, and says when that name is evidence of what the time was."""

from __future__ import annotations

import functools
import inspect
import re
from collections import Counter
from types import CodeType
from typing import NamedTuple

from nbtrain.capture.source.lines import NOWHERE, Line, Stack, describe, is_top_level, is_users

VALIDATION, INFERENCE, SAVING = "validation", "inference", "saving"

_WORDS = {
    VALIDATION: re.compile(
        r"val|valid|validat\w+|eval|evaluat\w+|test|testing|accuracy|perplexity|metrics?|scores?|estimate_loss"
    ),
    INFERENCE: re.compile(
        r"generat\w+|sample|samples|sampling|rollouts?|collect|episodes?|play|act|extract|embed\w*|encode"
    ),
    SAVING: re.compile(r"save|saving|checkpoint|ckpt|snapshot"),
}
_PASS_THROUGH = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class Place(NamedTuple):
    """The part, kind, function and line of a row of the table `places`."""

    part: str
    kind: str
    function: str = ""
    line: Line = NOWHERE

    @property
    def location(self) -> str:
        if self.line == NOWHERE:
            return ""
        return f"{self.function} ({describe(self.line)})" if self.function else describe(self.line)


class Call(NamedTuple):
    """A function on a stack, and the line that it was on."""

    code: CodeType
    line: Line
    in_loop: bool  # it is one of the functions that hold the training loop

    @property
    def function(self) -> str:
        name = self.code.co_name
        return "" if name.startswith("<") else name

    def place(self, part: str, kind: str) -> Place:
        """A function that the loop calls is one place, whatever its line. The loop's own lines are many."""
        whole = not self.in_loop and kind != "pause"
        line = (self.code.co_filename, self.code.co_firstlineno) if whole else self.line
        return Place(part, kind, self.function, line)


@functools.lru_cache(maxsize=4096)
def meaning_of(function: str) -> str | None:
    """What a function's name says that it does. None where it says nothing, or two things."""
    words = [function, *re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", function).lower())]
    meanings = [meaning for meaning, pattern in _WORDS.items() if any(map(pattern.fullmatch, words))]
    if meanings == [VALIDATION, INFERENCE]:  # "evaluate_episodes"
        return VALIDATION
    return meanings[0] if len(meanings) == 1 else None


def _passes_on(code: CodeType) -> bool:
    """A lambda, a comprehension, or a decorator's wrapper: its name says nothing."""
    return code.co_name.startswith(("<", "wrapper", "wrapped")) or (
        code.co_flags & _PASS_THROUGH == _PASS_THROUGH and not code.co_argcount
    )


def import_place(stack: Stack, part: str) -> Place | None:
    """Where a stack is importing a library, as the first optimizer does `torch._dynamo`, for seconds."""
    importing = False
    for code, number in stack:
        if is_users(code.co_filename):
            return Place(part, "import", "imports", (code.co_filename, number)) if importing else None
        importing |= code.co_filename.startswith("<frozen importlib")
    return None


class Namer:
    """Knows the functions of the training loop, so that it can tell what else a stack was doing."""

    def __init__(self) -> None:
        self._loop: dict[int, CodeType] = {}  # by id, because code objects are slow to hash
        # Functions that were seen to validate, to generate or to save, as their names promise.
        self._proven: dict[int, tuple[CodeType, Place]] = {}
        # For each place of passes: the samples in the short gaps between them, and those outside it.
        self.samples_between: Counter[Place] = Counter()
        self.samples_elsewhere: Counter[Place] = Counter()

    def fork(self) -> Namer:
        twin = Namer()
        twin._loop, twin._proven = dict(self._loop), dict(self._proven)
        twin.samples_between, twin.samples_elsewhere = +self.samples_between, +self.samples_elsewhere
        return twin

    def add_loop(self, stack: Stack) -> None:
        self._loop.update((id(code), code) for code, _ in stack)

    def prove(self, call: Call, place: Place) -> None:
        """All of this function's time is of this kind, also before its first pass and after its last."""
        self._proven[id(call.code)] = call.code, place

    def proven_place(self, stack: Stack) -> Place | None:
        if not self._proven:
            return None
        found = (self._proven.get(id(call.code)) for call in self._split(stack)[1])
        return next((each[1] for each in found if each is not None), None)

    def by_meaning(self, stack: Stack, *meanings: str) -> tuple[Call, str] | None:
        """The outermost function whose name has one of these meanings."""
        calls = self._split(stack)[1]
        named = [
            (call, found) for call in calls if (found := meaning_of(call.function)) and found in meanings
        ]
        # `_evaluate` mostly calls `evaluate`, the name that users know. `_save_checkpoint` has no such twin.
        twins = [each for each in named[1:2] if each[0].function == named[0][0].function.lstrip("_")]
        return next(iter(twins or named), None)

    def call(self, stack: Stack, *, libraries: bool) -> Call | None:
        """The function that the training loop had called, or else the loop's own line.

        Without `libraries`, the user's line that called a library says more than the library's function.
        """
        loop, outside = self._split(stack)
        own = [call for call in outside if is_users(call.line[0]) and not _passes_on(call.code)]
        if own or (not libraries and loop and is_users(loop[-1].line[0])):
            outside = own
        telling = [call for call in outside if not (_passes_on(call.code) or call.function.startswith("_"))]
        return next(iter(telling or outside or loop[-1:]), None)

    def _split(self, stack: Stack) -> tuple[list[Call], list[Call]]:
        """The calls that the stack shares with the training loop, and those below them. Outermost first."""
        loop: list[Call] = []
        outside: list[Call] = []
        for code, number in reversed(stack):
            shared = not outside and (id(code) in self._loop or is_top_level(code))
            (loop if shared else outside).append(Call(code, (code.co_filename, number), shared))
        return loop, outside
