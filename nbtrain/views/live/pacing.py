"""Rate limits for the views, so that refreshing takes only a small share of the time."""

from __future__ import annotations

import time
from collections.abc import Callable

from nbtrain.record.model import Record

# Tests put a virtual clock here.
now: Callable[[], float] = time.perf_counter


def share_for(record: Record) -> float:
    """The share of the time that making frames may take. A job's ranks train in processes of their own."""
    return 0.05 if record.meta.get("world_size", 1) > 1 else 0.004


class Pace:
    """Spaces repeated work by at least `every_s`, and further if it would take more than `share` of the time.

    ``if pace.due():`` then ``with pace: work()``.
    """

    def __init__(self, every_s: float, *, share: float = 0.005, wait_s: float = 0.0) -> None:
        self.every_s, self._share = every_s, share
        self._next = now() + wait_s
        self._started = self._cost_s = 0.0

    @property
    def interval_s(self) -> float:
        """The longest that the next wait can be."""
        return max(self.every_s, self._cost_s / self._share)

    def due(self) -> bool:
        return now() >= self._next

    def __enter__(self) -> None:
        self._started = now()

    def __exit__(self, *error: object) -> None:
        ended = now()
        cost_s = ended - self._started
        # One slow call (imports, a garbage collection, a busy machine) must not freeze the view,
        # so it takes two in a row to lengthen the wait.
        self._next = ended + min(self.interval_s, max(self.every_s, cost_s / self._share))
        self._cost_s = cost_s
