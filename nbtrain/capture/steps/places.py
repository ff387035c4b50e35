"""Gives the time between phases a place in the source: the tables `gaps` and `places`."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from nbtrain.capture.durations import Durations
from nbtrain.capture.log import OTHER
from nbtrain.capture.source.lines import Line, Stack, code_of, label_of
from nbtrain.capture.steps.naming import Call, Namer, Place, import_place
from nbtrain.capture.steps.totals import ENOUGH_SAMPLES, Gap, Totals
from nbtrain.frames import can_sample
from nbtrain.record.model import RankRecord
from nbtrain.record.schema import PHASES

_MAX_GAPS = 200
_MAX_PLACES_IN_GAP = 64
# Shorter gaps get no place: a sample rarely falls into one.
_MIN_NAMED_MS = 0.2
# A gap with enough samples is a pause if it is also this many times as long as that gap usually is.
_PAUSE_FACTOR = 5
# Warm-up is looked for in the first steps, so each of them has rows of its own.
_DETAILED_STEPS = 400
_SUM_FOR_S = 1.0


class _GapStats:
    """All the gaps between one pair of lines."""

    __slots__ = ("durations", "ends", "samples")

    def __init__(self) -> None:
        self.durations = Durations()
        self.ends: list[Any] = []  # as the table has them
        self.samples: Counter[Place] = Counter()


class Places:
    """The event log measures each gap exactly. Sampled stacks only say how to divide it among functions."""

    def __init__(self, rank: RankRecord, namer: Namer) -> None:
        self._rank, self._namer = rank, namer
        self._gaps: dict[tuple[Line, Line], _GapStats] = {}
        self._unnamed: dict[tuple[Line, Line], list[float]] = {}  # count and time, since the last rows
        self._described: dict[Place, tuple[str, ...]] = {}  # as the table has them
        self._written_at = 0.0
        self._stage: int | None = None
        self._steps_in_stage = 0

    def book_step(self, totals: Totals, step: int, *, instrumented: bool) -> None:
        """Call it before the step's row is made: samples may prove a part of a gap to be another phase's."""
        for gap in totals.gaps:
            stats = self._stats(gap[:2])
            ms, rest = (gap[2], gap[2]) if gap[4] is None else self._use_samples(gap, stats, totals)
            if not instrumented:
                stats.durations.add(ms)
            if rest >= _MIN_NAMED_MS:
                self._add_unnamed(gap[:2], 1, rest)
        if totals.stage != self._stage and totals.stage is not None:
            self._stage, self._steps_in_stage = totals.stage, 0
        if totals.rare is not None and totals.rare.places:
            self._write(totals.rare.places, step, "step")
        self._end_steps(1, step, totals.start)

    def book_steps(
        self,
        first: int,
        last_start: float,
        lines: list[tuple[Line, Line]],
        ms: Any,
        sampled: dict[tuple[int, int], list[Stack]],
    ) -> None:
        """Plain steps: `ms` has a row for each and a column for each gap, and no gap has many samples."""
        gaps = [*map(self._stats, lines)]
        for stats, times in zip(gaps, ms.T.tolist(), strict=True):
            stats.durations.extend(times)
        for (step, gap), stacks in sampled.items():
            self._use_samples((*lines[gap], ms[step, gap], 0.0, stacks), gaps[gap], Totals(0.0))
        long = ms >= _MIN_NAMED_MS
        named = long.any(0).nonzero()[0].tolist()
        detailed = self._steps_in_stage < _DETAILED_STEPS and any(gaps[gap].samples for gap in named)
        # How often each gap was long, and for how long: in each step, or in all together.
        sums = np.stack((long, ms * long), -1)[:, named]
        size, sums = (1, sums) if detailed else (len(ms), sums.sum(0, keepdims=True))
        for at, row in enumerate(sums.tolist(), 1):
            for gap, (count, long_ms) in zip(named, row, strict=True):
                if count:
                    self._add_unnamed(lines[gap], int(count), long_ms)
            self._end_steps(size, first + at * size - 1, last_start)

    def _add_unnamed(self, key: tuple[Line, Line], count: int, ms: float) -> None:
        entry = self._unnamed.setdefault(key, [0, 0.0])
        entry[0] += count
        entry[1] += ms

    def _end_steps(self, count: int, last: int, start: float) -> None:
        detailed = self._steps_in_stage < _DETAILED_STEPS
        self._steps_in_stage += count
        if self._unnamed and (detailed or start > self._written_at + _SUM_FOR_S):
            self._written_at = start
            self.write_unnamed(last)

    def write_unnamed(self, step: int) -> None:
        """Divide each short gap's time as all its samples so far are divided."""
        places: dict[Place, tuple[int, float]] = {}
        for key, (count, ms) in self._unnamed.items():
            stats = self._gaps.get(key)
            samples = stats.samples if stats and can_sample(ms / count) else Counter()
            for place, seen in samples.items():
                times, before = places.get(place, (0, 0.0))
                places[place] = times + int(count), before + ms * seen / samples.total()
        self._unnamed.clear()
        self._write(places, step, "step")

    def book_outside(self, totals: Totals, step: int, when: str, whole_ms: float) -> None:
        """The time before the first step or after the last, which is `whole_ms` in all."""
        totals = totals.copy()
        part = "setup" if when == "before" else "teardown"
        for gap in totals.gaps:
            if gap[4] is not None:
                for place, ms in self._divide(gap, part, "pause").items():
                    totals.more.spend(place, place.kind in ("pause", "import"), ms)
        places = totals.more.places
        for phase, ms in zip(PHASES, totals.times, strict=True):
            rest = ms - sum(spent for place, (_, spent) in places.items() if place.part == phase)
            if rest > 0 and phase not in ("other", "eval", "checkpoint"):
                places[Place(phase, "code")] = 1, rest
        # The device's clock may run a little past the host's at either end.
        scale = min(whole_ms / (sum(ms for _, ms in places.values()) or 1), 1.0)
        self._write({place: (count, ms * scale) for place, (count, ms) in places.items()}, step, when)

    def forget(self, *, keep_steps: bool, step: int) -> None:
        """The rows so far were not steps. With `keep_steps` they are all parts of `step`."""
        table = self._rank["places"]
        if len(table):
            columns = table.columns()
            columns["step"][:] = step
            kept = (columns["when"] == "step") & keep_steps
            table.replace(zip(*(column[kept].tolist() for column in columns.values()), strict=True))
        self._steps_in_stage = 0
        if not keep_steps:
            self._gaps.clear()
            self._unnamed.clear()

    def write_gaps(self) -> None:
        rows = []
        for (start, end), stats in sorted(self._gaps.items(), key=lambda item: -item[1].durations.total):
            if (durations := stats.durations).count:
                stats.ends = stats.ends or [
                    part for line in (start, end) for part in (label_of(line[0]), line[1], code_of(line))
                ]
                rows.append((*stats.ends, durations.count, durations.total, *durations.quantiles(0.5)))
        if rows or len(self._rank["gaps"]):
            self._rank["gaps"].replace(rows)

    def _stats(self, key: tuple[Line, Line]) -> _GapStats:
        if (stats := self._gaps.get(key)) is not None:
            return stats
        if len(self._gaps) >= _MAX_GAPS:
            del self._gaps[min(self._gaps, key=lambda other: self._gaps[other].durations.total)]
        stats = self._gaps[key] = _GapStats()
        return stats

    def _use_samples(self, gap: Gap, stats: _GapStats, totals: Totals) -> tuple[float, float]:
        """Returns how much of the gap is still `other`, and how much of that still has no place."""
        _, _, ms, host_ms, stacks = gap
        assert stacks is not None
        long = len(stacks) >= ENOUGH_SAMPLES
        usual = stats.durations.total / stats.durations.count if stats.durations.count else 0.0
        other = rest = ms
        for place, share in self._divide(
            gap, "other", "pause" if long and ms > _PAUSE_FACTOR * usual else "code"
        ).items():
            if place.part == "other" and not long:
                code = place._replace(kind="code")
                if code in stats.samples or len(stats.samples) < _MAX_PLACES_IN_GAP:
                    stats.samples[code] += max(round(share / ms * len(stacks)), 1) if ms else 1
                continue
            rest -= share
            totals.more.spend(place, place.kind in ("pause", "code"), share)
            if place.part != "other":
                other -= share
                for times, whole in ((totals.host, host_ms), (totals.device, ms)):
                    if times is not None and ms:
                        times[OTHER] -= whole * share / ms
                        times[PHASES.index(place.part)] += whole * share / ms
            elif place.kind == "passes":
                totals.more.count("inference_ms", share)
        return max(other, 0.0), rest

    def _divide(self, gap: Gap, part: str, kind: str) -> dict[Place, float]:
        stacks: list[Stack] = gap[4] or []
        shares: Counter[Place] = Counter()
        lines: dict[object, Counter[Call]] = {}
        for stack in stacks:
            known = self._namer.proven_place(stack) or (part != "other" and import_place(stack, part))
            if known:
                shares[known] += 1
            elif (call := self._namer.call(stack, libraries=False)) is not None:
                lines.setdefault(call.line if call.in_loop else id(call.code), Counter())[call] += 1
        for calls in lines.values():
            # A function is one place, at the line where it spent the most.
            shares[calls.most_common(1)[0][0].place(part, kind)] += calls.total()
        return {place: gap[2] * count / len(stacks) for place, count in shares.items()}

    def _write(self, places: dict[Place, tuple[int, float]], step: int, when: str) -> None:
        append, described = self._rank["places"].append, self._described
        for place, (count, ms) in places.items():
            if ms > 0:
                if place not in described:
                    described[place] = place.part, place.kind, place.location, code_of(place.line)
                append((step, when, *described[place], int(count), ms))
