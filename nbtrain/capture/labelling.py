"""Decides which stretches make a step, and which are evaluation."""

from __future__ import annotations

import copy

from nbtrain.capture.rows import StepRows
from nbtrain.capture.stretch import DATA, EVAL, Stretch

# What makes a step. A run moves up this list as it shows more, and its earlier rows are then revised.
NOTHING, FETCH, BATCH, BACKWARD, UPDATE, EXPLICIT = range(6)
_RULE_NAMES = {FETCH: "batch", BATCH: "batch", BACKWARD: "backward", UPDATE: "update", EXPLICIT: "explicit"}


def _rule_of(batch: Stretch) -> int:
    if batch.optimizers:
        return UPDATE
    if batch.backwards:
        return BACKWARD
    return BATCH if batch.forwards else FETCH if batch.fetches else NOTHING


def _joined(first: Stretch | None, second: Stretch) -> Stretch:
    return second if first is None else first.absorb(second)


class Labeller:
    """Takes stretches in order, and hands each step to `rows` once nothing more can join it."""

    def __init__(self, rows: StepRows) -> None:
        self.rows = rows
        self.rule = NOTHING
        self._current: Stretch | None = None  # the latest step
        self._ahead: Stretch | None = None  # work since then that has not made a step yet
        self._loose: Stretch | None = None  # a batch whose backward may still come
        self._trailer: Stretch | None = None  # the exhausted fetch that followed it
        self._stock = self._batch_size = 0.0  # samples fetched ahead, and the most that one batch takes
        self._sealed = False  # `step()` has ended the current step
        self._evaluated = False  # the provisional steps look like validation, not like a first batch

    def take(self, stretch: Stretch) -> None:
        loose = self._loose
        if loose is not None:
            if stretch.spent and self._trailer is None and not stretch.closes:
                self._trailer = stretch
                return
            if self._continues(loose, stretch):
                if self._trailer is not None:
                    loose.absorb(self._trailer)
                stretch = loose.absorb(stretch)
                self._loose = self._trailer = None
            else:
                self._settle_loose()
        if not stretch.closes and (stretch.unfinished or (stretch.forwards and not stretch.trains)):
            self._loose = stretch
        else:
            self._settle(stretch)

    def finish(self) -> None:
        """Write the last step. Work after it made no step, but the step takes what was logged there."""
        self._settle_loose()
        if self._current is not None:
            if self._ahead is not None:
                self._current.take_values(self._ahead)
                self._current.take_values(self._ahead.aside or Stretch())
            self._write_current()
        elif self._ahead is not None:
            self.rows.write_values(self._ahead)
        self._ahead = None

    def twin(self, rows: StepRows) -> Labeller:
        """A copy that can be finished without disturbing this one."""
        twin = copy.copy(self)
        twin.rows = rows
        held = (twin._current, twin._ahead, twin._loose, twin._trailer)
        twin._current, twin._ahead, twin._loose, twin._trailer = (part and part.twin() for part in held)
        return twin

    def _continues(self, loose: Stretch, stretch: Stretch) -> bool:
        if stretch.opens:
            return False
        if loose.unfinished:
            return True
        if not (stretch.trains and loose.graphs and (stretch.backwards or stretch.forwards)):
            return False
        # The next batch was fetched between forward and backward; or two loaders feed one loss.
        return not stretch.forwards or (bool(loose.fetches) and not loose.cold and self._trailer is None)

    def _settle_loose(self) -> None:
        loose, trailer, self._loose, self._trailer = self._loose, self._trailer, None, None
        if loose is not None:
            self._settle(loose)
        if trailer is not None:
            if BACKWARD <= self.rule < EXPLICIT:
                trailer.relabel((DATA,), EVAL)
            self._settle(trailer)

    def _settle(self, batch: Stretch) -> None:
        rule = EXPLICIT if batch.opens or batch.closes else _rule_of(batch)
        if rule > self.rule:
            self._adopt(rule, batch)
        if batch.forwards and (batch.trains or self.rule < BACKWARD):
            self._take_samples(batch)
        if batch.spent and self.rule < EXPLICIT:
            # It may hold the end of the profile, or what the user does between epochs.
            batch.peak = batch.end = batch.reserved = None
        if self.rule == EXPLICIT:
            self._settle_explicit(batch)
        elif rule == self.rule != NOTHING:
            self._evaluated |= batch.cold
            self._begin_step(_joined(self._ahead, batch))
        elif rule == BACKWARD:
            self._ahead = _joined(self._ahead, batch)
        else:
            self._evaluated |= batch.spent
            if batch.forwards:
                batch.make_eval()
            self._attach(batch)

    def _take_samples(self, batch: Stretch) -> None:
        """Count samples when they are used: a prefetcher fetches them some steps before."""
        if batch.samples:
            self._stock += batch.samples
            # Fetches from one loader are batches for later; from several, they are parts of this batch.
            rounds = batch.fetches / (len(set(map(id, batch.loaders))) or 1) if batch.fetches > 1 else 1
            self._batch_size = max(self._batch_size, batch.samples / rounds)
        if self._stock:
            batch.samples = min(self._stock, self._batch_size)
            self._stock -= batch.samples

    def _attach(self, extra: Stretch) -> None:
        step = self._ahead or self._current
        if step is None:
            self.rows.write_values(extra)
        else:
            step.absorb(extra)

    def _begin_step(self, step: Stretch) -> None:
        current, self._ahead = self._current, None
        same_batch = current and step.optimizers and not step.fetches
        if current and same_batch and not step.optimizers & current.optimizers:
            step.inputs = None
            current.absorb(step)
        else:
            self._write_current()
            self._current = step

    def _write_current(self) -> None:
        step, self._current = self._current, None
        if step is not None:
            aside, step.aside = step.aside, None
            if aside is not None:
                if step.trains:
                    aside.make_eval()
                step.absorb(aside)
            self.rows.write(step)

    def _adopt(self, rule: int, batch: Stretch) -> None:
        """Move to a stronger rule. The steps so far either open the first real step or precede it."""
        ahead, self._ahead = self._ahead, None
        self._write_current()
        # Accumulated micro-batches and prefetched batches belong to the step; a first validation does not.
        belongs = batch.closes if rule == EXPLICIT else self.rule == BACKWARD or not self._evaluated
        belongs = belongs and not batch.opens
        earlier = self.rows.retract(keep_gaps=belongs, fetched=self._batch_size > 0 or self.rule == FETCH)
        if ahead is not None:
            earlier = _joined(earlier, ahead)
        self._stock *= belongs
        if belongs and earlier is not None:
            if self.rule == FETCH:  # fetched ahead, and not used yet
                self._stock, earlier.samples, earlier.inputs = earlier.samples or 0.0, None, None
            earlier.backwards += self.rule >= BACKWARD
            self._ahead = earlier
        elif earlier is not None:
            self.rows.write_values(earlier)
        self.rule, self._evaluated = rule, False
        self.rows.rank.state["step_rule"] = _RULE_NAMES[rule]  # type: ignore[typeddict-item]

    def _settle_explicit(self, batch: Stretch) -> None:
        opens, closes = batch.opens, batch.closes
        if batch.forwards and not batch.trains:
            holder = Stretch()
            holder.aside, batch = batch, holder
        if opens:
            if self._ahead is not None:
                ahead, self._ahead = self._ahead, None
                self._attach(ahead)
            self._write_current()
            self._current, self._sealed = batch, False
        elif self._current is not None and not self._sealed:
            self._current.absorb(batch)
        else:
            self._ahead = _joined(self._ahead, batch)
        if closes:
            if self._ahead is not None:
                self._write_current()
                self._current, self._ahead = self._ahead, None
            self._sealed = True
