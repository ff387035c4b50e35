"""`--lines`: host time, device time and memory beside each line of the user's own source."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from nbtrain.capture.dives import listings
from nbtrain.capture.dives.dive import Dive, Turn
from nbtrain.capture.dives.line_clock import LineClock, LineTotals
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.sources import Line


class LineDive(Dive[LineClock]):
    name = option = "lines"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._starts: dict[str, dict[int, int]] = {}
        self._clocks: list[tuple[Turn, LineClock]] = []

    def begin(self, turn: Turn) -> LineClock:
        clock = LineClock(self, turn, listings.is_users, self._starts, detailed=True)
        self._clocks.append((turn, clock))
        clock.start()
        return clock

    def pause(self, data: LineClock) -> None:
        data.stop()

    def is_complete(self, data: LineClock) -> bool:
        return all(clock.ledger.collect() for _, clock in self._clocks)

    def write(self, turn: Turn, data: LineClock) -> None:
        self.is_complete(data)
        self.info["own_ms"] = data.ledger.own_ms
        outside: dict[Line, LineTotals] = {}
        for each, clock in self._clocks:
            for line, totals in clock.totals(range(each.page + 1)).items():
                if totals.calls:
                    outside.setdefault(line, totals)
        # A line that never began, in any turn, only called the code that is being profiled.
        inside = {line: totals for line, totals in data.totals(turn.counted).items() if line in outside}
        if turn.last and turn.steps > 1:
            # No cut comes between a loop's last step and the code after the loop.
            earlier = data.totals(turn.counted - {max(turn.counted)})
            inside = {line: totals for line, totals in inside.items() if line in earlier}
        inside = inside if turn.steps else {}
        labels = listings.distinct_labels(dict.fromkeys(filename for filename, _ in outside))
        rows = [
            _row(labels, line, inside.get(line, totals), turn.steps if line in inside else 0)
            for line, totals in outside.items()
        ]
        steps = max(len(self.recorder.rank["steps"]), turn.steps)
        self.publish(sorted(rows, key=lambda row: -_cost(row) * (steps if row["in_step"] else 1)))
        self._write_listing(labels, list(outside))

    def _write_listing(self, labels: dict[str, str], lines: list[Line]) -> None:
        ran = defaultdict(list)
        for filename, number in lines:
            ran[filename].append(number)
        rows = (
            {"label": labels[filename], "line": number, "code": listings.text_of(filename, number)}
            for filename, numbers in ran.items()
            for number in listings.lines_around(filename, numbers, self._starts[filename])
        )
        self.publish(rows, "listing")


def _cost(row: dict[str, Any]) -> float:
    """On a card, a line that only waits for earlier lines' kernels has cost nothing."""
    return float(row["self_host_ms"] if math.isnan(row["self_device_ms"]) else row["self_device_ms"])


def _row(labels: dict[str, str], line: Line, totals: LineTotals, steps: int) -> dict[str, Any]:
    share = 1 / max(steps, 1)
    return {
        "label": labels[line[0]],
        "line": line[1],
        "code": listings.text_of(*line).strip(),
        "in_step": steps > 0,
        "calls": totals.calls / max(steps, 1),
        "host_ms": totals.host * share,
        "self_host_ms": totals.self_host * share,
        "device_ms": totals.device * share,
        "self_device_ms": totals.self_device * share,
        "peak_increase_bytes": totals.peak,
        "net_bytes": totals.net * share,
    }
