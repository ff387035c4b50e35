"""What the steps that are still open would look like if the run ended now."""

from __future__ import annotations

from typing import Any

from nbtrain.capture.backlog import Backlog, by_phase, spans_ms
from nbtrain.capture.rows import StepRows
from nbtrain.capture.stretch import Stretch


def _finished_twin(backlog: Backlog, stretch: Stretch) -> StepRows:
    rows = backlog.labeller.rows.scratch()
    labeller = backlog.labeller.twin(rows)
    for waiting in dict.fromkeys([*backlog.stretches.copy(), stretch]):
        marks = list(waiting.marks)
        twin = waiting.twin()
        twin.host = by_phase(marks, spans_ms(marks))
        # Only the training thread may ask the device.
        twin.dropped = backlog.timeline is not None
        labeller.take(twin)
    labeller.finish()
    return rows


def open_steps(backlog: Backlog, stretch: Stretch, table: str = "steps") -> list[tuple[Any, ...]]:
    """Their rows of `table`. Safe on any thread; a race costs at most one row of one preview."""
    columns = _finished_twin(backlog, stretch).rank[table].columns()
    return list(zip(*(column.tolist() for column in columns.values()), strict=True))


def step_now(backlog: Backlog, stretch: Stretch, *, counted: bool) -> int:
    """The step under way. `counted` says that it has done enough to be a row already."""
    first = backlog.labeller.rows.first_step
    return max(_finished_twin(backlog, stretch).next_step - counted, first)
