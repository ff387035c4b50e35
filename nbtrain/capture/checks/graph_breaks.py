"""Reads from Dynamo's own records where it cut the user's code into graphs, and where it gave up."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from nbtrain.capture.checks.check import Check
from nbtrain.capture.measurements.gc_and_compile import PauseProbe, recompile_reason
from nbtrain.capture.source.lines import Line, code_of, describe, is_plumbing, is_users
from nbtrain.devices import torch_compat
from nbtrain.record.secrets import cut_text

_MAX_BREAKS = 20
_MAX_REASON_LENGTH = 160
# A compiled training step always has these, on old torch in clipping too, and the last two are asked for.
_EXPECTED = re.compile(r"Tensor\.backward|Optimizer\.|zero_grad|_group_tensors|graph_break[( ]|\.disable\b")
_LIMIT = re.compile(r"(recompile|cache.size).limit", re.IGNORECASE)


def _first_line(reason: str) -> str:
    text = reason.strip().partition("\n")[0]
    return "Data-dependent branching" if "generic_jump" in text else cut_text(text, _MAX_REASON_LENGTH)


def _breaks(reasons: Sequence[Any], compilations: Sequence[Any]) -> Iterator[tuple[list[Line], str, bool]]:
    """Each one's lines, outermost first; its reason; and whether its whole function was left uncompiled."""
    for each in reasons:
        yield [(frame.filename, frame.lineno) for frame in each.user_stack], each.reason, False
    for each in compilations:
        if each.fail_reason and each.fail_user_frame_filename and not _LIMIT.search(each.fail_reason):
            lines = [(each.fail_user_frame_filename, each.fail_user_frame_lineno or 0)]
            yield [(each.co_filename or "", each.co_firstlineno or 0), *lines], each.fail_reason, True


class GraphBreakCheck(Check):
    """Dynamo's records cover the whole process, so older ones count only for this run's compiled models."""

    title = "The search for graph breaks"

    def install(self) -> None:
        self._read = len(torch_compat.graph_breaks())
        self._older = self._read, list(torch_compat.compilations() or ())
        self._breaks: dict[Line, dict[str, Any]] = {}
        self._facts: dict[str, Any] = {"graphs": 0}
        self.recorder.probes[PauseProbe].on_compiled.append(self.guarded(self._on_compiled))
        self.forward.models.on_meet.append(self.guarded(self._on_meet))

    def _on_compiled(self, compilations: list[Any]) -> None:
        reasons = torch_compat.graph_breaks()
        # `torch.compiler.reset()` empties the list.
        new, self._read = reasons[self._read if self._read <= len(reasons) else 0 :], len(reasons)
        self._note(new, compilations, lambda line: True, older=False)

    def _on_meet(self, module: nn.Module) -> None:
        count, compilations = self._older
        if not compilations:
            return
        kinds = {
            type(part)
            for each in module.modules()
            if torch_compat.is_compiled(each)
            for part in each.modules()
        }
        codes = filter(None, (getattr(kind.forward, "__code__", None) for kind in kinds))
        lines = {(code.co_filename, at) for code in codes for _, _, at in code.co_lines()}
        lines = {line for line in lines if not is_plumbing(line[0])}
        ours = [each for each in compilations if _frame_of(each) in lines]
        self._note(torch_compat.graph_breaks()[:count], ours, lines.__contains__, older=True)

    def _note(
        self,
        reasons: Sequence[Any],
        compilations: list[Any],
        is_ours: Callable[[Line], bool],
        *,
        older: bool,
    ) -> None:
        for stack, reason, whole in _breaks(reasons, compilations):
            lines = [line for line in stack if line[0] and not is_plumbing(line[0])]
            expected = _EXPECTED.search(reason.partition("Hint:")[0])
            if any(map(is_ours, lines)) and not expected and len(self._breaks) < _MAX_BREAKS:
                place = {"location": describe(lines[-1]), "code": code_of(lines[-1])}
                facts = {"reason": _first_line(reason), "users": is_users(lines[-1][0]), "uncompiled": whole}
                if whole or lines[-1] not in self._breaks:
                    self._breaks[lines[-1]] = {**place, **facts}
        for each in compilations:
            self._facts["graphs"] += bool(each.graph_op_count and not each.cache_size)
            if _LIMIT.search(_first_line(each.fail_reason or "")) and "limit" not in self._facts:
                step = None if older else self.recorder.step
                limit = self._facts["limit"] = {"step": step, "reason": recompile_reason(each)}
                if (line := _frame_of(each))[0] and not is_plumbing(line[0]):
                    limit["location"] = describe(line)
        if self._breaks or "limit" in self._facts:
            self.say("graph_breaks", {**self._facts, "breaks": list(self._breaks.values())})


def _frame_of(entry: Any) -> Line:
    """Where the compiled function begins. An entry at the recompile limit has only the function's number."""
    if entry.fail_reason and not entry.co_filename:
        number = str(entry.compile_id).partition("/")[0]
        earlier = (each for each in reversed(torch_compat.compilations() or ()) if each.co_filename)
        entry = next((each for each in earlier if str(each.compile_id).partition("/")[0] == number), entry)
    return entry.co_filename or "", entry.co_firstlineno or 0
