"""Turns finished steps into the rows of a rank's tables."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from nbtrain.capture.durations import Durations
from nbtrain.capture.source_lines import Line, code_of, label_of
from nbtrain.capture.stretch import COMM, Stretch, Update
from nbtrain.record.model import RankRecord
from nbtrain.record.schema import HOST_COLUMNS, OVERRIDABLE, PHASE_COLUMNS, PHASES, TABLES

NAN = math.nan
_UNTIMED = (NAN,) * (1 + len(PHASES))
_MOST_GAPS = 200
_MOST_GROUPS = 32


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)


def _known(value: float) -> float | None:
    return None if math.isnan(value) else value


def _named_values(updates: list[Update]) -> list[tuple[str, float]]:
    values = []
    for slot, loss, grad_norm, rates, _ in updates:
        suffix = f"/{slot}" if slot else ""
        if loss is not None:
            values.append((f"loss{suffix}", loss))
        if grad_norm is not None:
            values.append((f"grad_norm{suffix}", grad_norm))
        for group, rate in enumerate(rates[:_MOST_GROUPS]):
            values.append((f"lr{suffix}/group{group}" if group else f"lr{suffix}", rate))
    return values


class StepRows:
    def __init__(self, rank: RankRecord, started: float, first_step: int = 0) -> None:
        self.rank = rank
        self.started = started
        self.first_step = self.next_step = first_step
        self.measures_comm = False
        # Columns that read 0, and not "missing", in a step where nothing was counted.
        self.counted: dict[str, float] = {}
        self.first_start_s: float | None = None
        self.total_ms = 0.0
        self._gaps: dict[tuple[Line, Line], Durations] = {}
        self._steps, self._metrics = rank["steps"], rank["metrics"]

    def scratch(self) -> StepRows:
        """A writer that carries on from here into tables of its own."""
        rows = StepRows(RankRecord(), self.started, self.next_step)
        rows.measures_comm, rows.counted = self.measures_comm, self.counted
        return rows

    def write(self, step: Stretch) -> None:
        updates = step.updates
        samples = step.inputs if step.samples is None else step.samples
        if len(updates) == 1 and not updates[0][0] and len(updates[0][3]) == 1 and not step.logs:
            _, loss, grad_norm, rates, skipped = updates[0]
            rate: float | None = rates[0]
        else:
            values = self._values(step)
            loss, grad_norm, rate = values.get("loss"), values.get("grad_norm"), values.get("lr")
            samples, skipped = values.get("samples", samples), any(update[4] for update in updates)
        if step.card_peaks:
            step.logs += step.card_peaks.items()
        host = self._times(step.host)
        if step.dropped:
            main, beside = _UNTIMED, host
        elif step.device is None:
            main, beside = host, _UNTIMED
        else:
            main, beside = self._times(step.device), host
        counts = {**self.counted, **step.counts} if step.counts else self.counted
        # In the order of schema.STEPS. None becomes NaN when the rows are packed.
        row = (
            *(self.next_step, step.start - self.started, *main, *beside),
            *(step.peak, step.eval_peak, step.end, step.reserved, step.retries),
            *(loss, grad_norm, rate, samples, counts.get("gc_ms"), counts.get("compiles")),
            *(skipped, loss != loss, grad_norm != grad_norm, step.epoch_start, step.instrumented),
            *(None, None, None, 0, 0.0, 0.0, 0.0),
        )
        if step.logs or step.rows:
            self.write_values(step)
        self._steps.append(row)
        if self.next_step == self.first_step:
            self.first_start_s = step.start - self.started
        self.next_step += 1
        self.total_ms += host[0] if step.dropped else main[0]
        for loader in step.loaders:
            if not loader["training"] and step.trains:
                loader["training"] = True
        if not step.instrumented:
            self._book_gaps(step)

    def write_values(self, stretch: Stretch) -> None:
        """Write what was logged or attached, under the next step's number."""
        for name, value in stretch.logs:
            self._metrics.append((self.next_step, name, value))
        for table, columns in stretch.rows:
            self.rank[table].add(step=self.next_step, **columns)

    def retract(self, *, keep_gaps: bool, fetched: bool) -> Stretch | None:
        """Take back every step written so far, as one stretch. What they logged moves to the first step."""
        if not keep_gaps:
            self._gaps.clear()
        if self.next_step == self.first_step:
            return None
        steps = self._steps.columns()
        merged = Stretch()
        merged.start = self.started + steps["start_s"][0]
        merged.host = [float(np.nansum(steps[column])) for column in PHASE_COLUMNS]
        if not np.isnan(steps["host_step_ms"]).all():
            merged.device = merged.host
            merged.host = [float(np.nansum(steps[column])) for column in HOST_COLUMNS[1:]]
        merged.dropped = bool(np.isnan(steps["step_ms"]).any())

        def reduced(column: str, how: np.ufunc) -> float | None:
            known = steps[column][~np.isnan(steps[column])]
            return float(how.reduce(known)) if len(known) else None

        merged.peak, merged.eval_peak = reduced("peak_bytes", np.fmax), reduced("eval_peak_bytes", np.fmax)
        merged.reserved, merged.retries = reduced("reserved_bytes", np.fmax), reduced("alloc_retries", np.add)
        merged.loss = reduced("loss", np.add)
        values = zip(*(steps[name].tolist() for name in ("loss", "grad_norm", "lr", "skipped")), strict=True)
        merged.updates = [
            (0, _known(loss), _known(norm), [rate], skipped)
            for loss, norm, rate, skipped in values
            if rate == rate  # only an optimizer has a rate
        ]
        merged.inputs = reduced("samples", np.add)
        merged.samples = merged.inputs if fetched else None
        merged.counts = {name: reduced(name, np.add) or 0.0 for name in self.counted}
        merged.epoch_start = bool(steps["epoch_start"].any())
        merged.instrumented = bool(steps["instrumented"].any())
        for name, schema in TABLES.items():
            table = self.rank[name]
            if name != "steps" and "step" in schema and len(table):
                columns = table.columns()
                columns["step"][:] = self.first_step
                table.replace(zip(*(column.tolist() for column in columns.values()), strict=True))
        self._steps.replace()
        self.next_step, self.first_start_s, self.total_ms = self.first_step, None, 0.0
        return merged

    def write_gaps(self) -> None:
        rows = []
        for (start, end), durations in sorted(self._gaps.items(), key=lambda item: -item[1].total):
            ends = [part for line in (start, end) for part in (label_of(line[0]), line[1], code_of(line))]
            rows.append((*ends, durations.count, durations.total, *durations.quantiles(0.5)))
        if rows or len(self.rank["gaps"]):
            self.rank["gaps"].replace(rows)

    def _times(self, phases: list[float]) -> tuple[float, ...]:
        if self.measures_comm:
            return (sum(phases), *phases)
        return (sum(phases), *phases[:COMM], NAN, *phases[COMM + 1 : -1], phases[-1] + phases[COMM])

    def _values(self, step: Stretch) -> dict[str, float]:
        """The step's loss, gradient norm and rate. Captured values with no column join its logs."""
        own_loss = step.functional_loss if step.loss is None else step.loss
        updates = step.updates or [(0, own_loss, step.grad_norm, [], False)]
        captured = _named_values(updates)
        values = dict(captured)
        if len(values) < len(captured):
            values = self._means(captured)
        if step.logs:
            values |= self._means([entry for entry in step.logs if entry[0] in OVERRIDABLE])
        if len(updates) > 1 or updates[0][0] or len(updates[0][3]) > 1:
            taken = {name for name, _ in step.logs}.union(OVERRIDABLE)
            step.logs += [entry for entry in values.items() if entry[0] not in taken]
        return values

    @staticmethod
    def _means(entries: list[tuple[str, float]]) -> dict[str, float]:
        grouped = defaultdict(list)
        for name, value in entries:
            grouped[name].append(value)
        return {name: _mean(values) for name, values in grouped.items()}

    def _book_gaps(self, step: Stretch) -> None:
        for start, end, ms in step.gaps:
            durations = self._gaps.get((start, end))
            if durations is None:
                if len(self._gaps) >= _MOST_GAPS:
                    del self._gaps[min(self._gaps, key=lambda key: self._gaps[key].total)]
                durations = self._gaps[start, end] = Durations()
            durations.fresh.append(ms)
        if self.next_step % 256 == 0:
            for durations in self._gaps.values():
                durations.fold()
