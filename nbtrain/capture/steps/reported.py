"""Values that the code reports to something other than nbtrain. Each is recorded once."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Sequence

from nbtrain.record.schema import RESERVED_NAMES, STEPS

# Where a value came from. Of two that report the same thing, the earlier one in this list is kept.
LOGGED, FRAMEWORK, TENSORBOARD, WANDB, WATCHED, POSTFIX, PRINTED = range(7)

_PREFIX = "reported/"
_CAPTURED_SERIES = re.compile(r"(loss|grad_norm|lr)/(\d+(/group\d+)?|group\d+)|peak_bytes/.*")
# Names under which a tracker may be given the step's own loss, gradient norm or rate.
_STEP_VALUES = frozenset({f"{_PREFIX}loss", f"{_PREFIX}grad_norm", f"{_PREFIX}lr", "learning_rate"})
_MAX_NAMES = 10_000
_MAX_COMPARED = 64


class Reported(str):
    """The name of such a value in the event log. It is never one of nbtrain's own."""

    source: int
    rounding: float  # how far the value may be from the true one, where it was read from text

    @classmethod
    def of(cls, name: str, source: int, rounding: float = 0.0) -> Reported:
        taken = name in STEPS or name in RESERVED_NAMES or _CAPTURED_SERIES.fullmatch(name)
        reported = cls(_PREFIX + name if taken else name)
        reported.source, reported.rounding = source, rounding
        return reported


class Duplicates:
    """A name belongs to one source. A printed value that only repeats another series is left out."""

    def __init__(self) -> None:
        self._owners: dict[str, int] = {}
        self._distinct: set[str] = set()  # they have differed from every other series

    def fork(self) -> Duplicates:
        twin = copy.copy(self)
        twin._owners, twin._distinct = dict(self._owners), set(self._distinct)
        return twin

    def remove(
        self, logs: Sequence[tuple[str, float]], captured: Sequence[float | None]
    ) -> list[tuple[str, float]]:
        """`logs` are one step's, and `captured` its loss, gradient norm and rate."""
        owners = self._owners
        for name, _ in logs:
            source = name.source if type(name) is Reported else LOGGED
            if source < owners.get(name, PRINTED + 1) and (name in owners or len(owners) < _MAX_NAMES):
                owners[name] = source
        return [
            (str(name), value)
            for name, value in logs
            if type(name) is not Reported
            or (owners.get(name) == name.source and not self._repeats(name, value, logs, captured))
        ]

    def _repeats(
        self,
        name: Reported,
        value: float,
        logs: Sequence[tuple[str, float]],
        captured: Sequence[float | None],
    ) -> bool:
        if name in self._distinct:
            return False
        others = [other for other in captured if other is not None] if name in _STEP_VALUES else []
        if name.source >= POSTFIX:
            latest = logs[-_MAX_COMPARED:]
            others += [other for each, other in latest if getattr(each, "source", LOGGED) < name.source]
        if any(math.isclose(value, other, rel_tol=1e-6, abs_tol=name.rounding) for other in others):
            return True
        if value == value:
            self._distinct.add(name)
        return False
