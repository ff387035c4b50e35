"""The step detector: decides which segments make a step, and which are something else."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from nbtrain.capture.log import DATA, EVAL, OTHER, Kind
from nbtrain.capture.source.lines import Stack
from nbtrain.capture.steps import passes
from nbtrain.capture.steps.counters import EpochCounter, SampleCounter
from nbtrain.capture.steps.naming import Place
from nbtrain.capture.steps.provisional import Provisional
from nbtrain.capture.steps.rows import StepRows
from nbtrain.capture.steps.segment import (
    BACKWARD_PASS,
    BATCH,
    EXPLICIT,
    FETCH,
    NOTHING,
    UPDATE,
    Segment,
)
from nbtrain.capture.steps.segmenter import Segmenter
from nbtrain.capture.steps.totals import Totals

_RULE_NAMES = {
    FETCH: "batch",
    BATCH: "batch",
    BACKWARD_PASS: "backward",
    UPDATE: "update",
    EXPLICIT: "explicit",
}
# An open step with more logged values than this writes them at once, so that a kill does not lose them.
MAX_OPEN_LOGS = 1000
_MAX_OPEN_SPANS = 4 * 2000


def _rule_of(segment: Segment) -> int:
    if segment.opens or segment.closes:
        return EXPLICIT
    if segment.optimizers:
        return UPDATE
    if segment.backwards:
        return BACKWARD_PASS
    return BATCH if segment.forwards else FETCH if segment.fetches else NOTHING


def _joined(first: Segment | None, second: Segment) -> Segment:
    return second if first is None else first.add(second)


def joins(step: Segment, later: Segment) -> bool:
    """Whether `later` is a second optimizer's update on the same batch, and so a part of `step`."""
    return bool(later.optimizers and not (later.fetches or later.optimizers & step.optimizers))


class StepDetector:
    """Takes the segmenter's segments, and hands each step to `rows` once nothing more can join it.

    A run shows its shape only as it goes: batches are steps until a backward pass is seen, and those until
    an optimizer steps. At each such change the rows so far are taken back.
    """

    def __init__(self, rows: StepRows, start: float, loop: Stack = ()) -> None:
        self.rows = rows
        self.rule = NOTHING
        self.segmenter = Segmenter(start, rows.namer, self._take, rows.tell)
        self.on_segment: Callable[[Segment], None] | None = None
        rows.namer.add_loop(loop)
        self._current: Segment | None = None  # the latest step
        self._ahead: Segment | None = None  # work since then that has not made a step yet
        self._loose: Segment | None = None  # a batch whose backward may still come
        self._trailer: Segment | None = None  # the exhausted fetch that followed it
        self._asides: list[Segment] = []  # in an explicit step: passes that it did not train on
        self.provisional = Provisional()
        self._sealed = False  # `step()`, or the next item of `steps()`, has ended the current step
        self._item_ended = False
        self._not_training = False  # the provisional steps look like validation, not like a first batch
        self._passes: tuple[Place, Place] | None = None  # those under way: their function, and the verdict
        self._samples, self._epochs = SampleCounter(), EpochCounter()
        self._unused = (0, 0.0, 0.0)  # training batches with no backward so far: count, time, samples
        self._unused_for_good = False

    def state_at_cut(self) -> tuple[Any, ...] | None:
        """All that the rules carry from one step into the next. None unless a step has just ended."""
        held = self._ahead or self._loose or self._trailer or self._asides or self._passes or self._unused[0]
        if held or self.rule < BACKWARD_PASS or (segments := self.segmenter.state_at_cut()) is None:
            return None
        return self.rule, self.rows.layout, segments, self._samples.state, self._epochs.state

    def take_step(self) -> Segment | None:
        """Remove the latest step, unwritten."""
        step, self._current = self._current, None
        return step

    def end_step_before(self, later: Segment) -> bool:
        """Write the latest step now, if what follows it begins like `later` and so cannot join it."""
        if self._current is None:
            return True
        if self.rule == UPDATE:
            held = self._ahead or self._loose or self._trailer
            ended = later.optimizers and not (held or joins(self._current, later))
        else:
            ended = later is not self.segmenter.segment  # a whole repeat has been seen
        if ended:
            self._write_current()
        return bool(ended)

    def skip_to(self, time: float) -> None:
        """The steps up to a later cut of the same kind were written in bulk."""
        self.segmenter.time = self.segmenter.segment.totals.start = time

    def keep_up(self) -> None:
        """Write out what has grown long in the open steps."""
        if self.segmenter.spans and len(self.segmenter.spans) > _MAX_OPEN_SPANS:
            self._write_spans()
        for held in (self._current, self._ahead, self._loose, self.segmenter.segment):
            rare = held and held.totals.rare
            if held and rare and len(rare.logs) > MAX_OPEN_LOGS:
                # Its step is not certain yet, but a batch that may be trained on mostly is.
                later = self._current not in (None, held) and (held.train_mode or held is self._ahead)
                logs, rare.logs = rare.logs, []
                self.rows.write_logs(logs, self.rows.next_step + later)

    def write_totals(self) -> None:
        self._write_spans()
        self.rows.write_totals()

    def _write_spans(self) -> None:
        if self.segmenter.spans and not self.rows.write_spans(self.segmenter.spans):
            self.segmenter.spans = None

    def fork(self) -> StepDetector:
        """A copy with tables of its own, which can read on and finish without disturbing this one."""
        twin = copy.copy(self)
        twin.rows, twin.on_segment = self.rows.fork(), None
        twin.segmenter = self.segmenter.fork(twin.rows.namer, twin._take, twin.rows.tell)
        held = (self._current, self._ahead, self._loose, self._trailer)
        twin._current, twin._ahead, twin._loose, twin._trailer = (each and each.copy() for each in held)
        twin._asides = [each.copy() for each in self._asides]
        twin.provisional = self.provisional.fork()
        twin._samples, twin._epochs = copy.copy(self._samples), copy.copy(self._epochs)
        return twin

    @property
    def completed(self) -> int:
        """How many steps had ended at the latest cut."""
        if self.rule == EXPLICIT:
            unwritten = self._current is not None and (self._sealed or self._item_ended)
        else:
            unwritten = self._current is not None
        return self.rows.count + unwritten + (self._loose is not None and self.rule <= BATCH)

    @property
    def epoch(self) -> int | None:
        return self._epochs.epoch

    @property
    def activity(self) -> str | None:
        """What the loop is doing in place of training steps."""
        if self._passes is None or self.segmenter.segment.train_mode:
            return None
        place = self._passes[1]
        return "validation" if place.part == "eval" else place.location or None

    def finish(self, end: float) -> None:
        """Write the last step, which ends with its last phase. Work after it made no step."""
        segmenter = self.segmenter
        last_line, last_time = segmenter.line, segmenter.time
        segmenter.cut()
        self._settle_loose(None)
        if self._unused_for_good and self._current is not None:
            self._current.totals.more.count("skipped_batches", self._unused[0])
        after = Totals(last_time) if self._ahead is None else self._ahead.totals
        if self._ahead is not None:
            self._book_asides(self._current, into=after)
        if self._current is not None and after.rare is not None:
            last = self._current.totals.more
            last.logs, last.rows = last.logs + after.rare.logs, last.rows + after.rare.rows
            for name, logged in after.rare.logged.items():
                last.logged.add(name, *logged)
            after.rare.logs, after.rare.rows = [], []
        self._write_current()
        self._ahead = None
        self.keep_up()
        self.rows.finish(after, end, last_line, segmenter.samples or [])

    def _take(self, segment: Segment) -> None:
        if self.on_segment is not None:
            self.on_segment(segment)
        self._item_ended = segment.ends_item
        loose = self._loose
        if loose is not None:
            if segment.exhausted and self._trailer is None and not segment.closes:
                self._trailer = segment
                return
            if self._continues(loose, segment):
                if self._trailer is not None:
                    loose.add(self._trailer)
                loose.fresh_graph = segment.fresh_graph
                segment = loose.add(segment)
                self._loose = self._trailer = None
            else:
                self._settle_loose(segment)
        if segment.forwards and not (segment.backwards or segment.optimizers or segment.closes):
            self._loose = segment
        else:
            self._settle(segment)

    def _continues(self, loose: Segment, segment: Segment) -> bool:
        """Whether `loose` is part of the same loss as the segment that follows it."""
        if segment.opens or not loose.graphs:
            return False
        if segment.backwards and not segment.forwards:
            return True  # the next batch was fetched between forward and backward
        if not (segment.forwards and loose.fetches) or loose.inference or self._trailer is not None:
            return False
        same_loaders = loose.loaders == segment.loaders
        if same_loaders and not self._epochs.trained.isdisjoint(loose.loaders):
            return False  # `_settle_training` decides
        if segment.trains:
            return not segment.fresh_graph
        # Validation that builds graphs, or a loss that is summed over batches: only what follows can tell.
        return self.rule >= BACKWARD_PASS and segment.train_mode and same_loaders

    def _settle_loose(self, following: Segment | None) -> None:
        loose, trailer, self._loose, self._trailer = self._loose, self._trailer, None, None
        if loose is None:
            return
        if trailer is not None:
            loose.tail = len(loose.totals.gaps)
        if not BACKWARD_PASS <= self.rule < EXPLICIT or loose.opens:
            self._settle(loose)
        elif self._was_for_training(loose, following, trailer):
            self._samples.use(loose)
            count, ms, samples = self._unused
            if loose.fetches:
                self._unused = (
                    count + loose.batches,
                    ms + sum(loose.totals.times),
                    samples + (loose.totals.samples or 0),
                )
            self._unused_for_good = trailer is not None
            self._ahead, self._passes = _joined(self._ahead, loose), None
        else:
            place = self._book_passes(loose, following, ends=trailer is not None)
            self._attach(loose)
            if trailer is not None:
                totals = trailer.totals
                ms = totals.move((DATA,), EVAL if place.part == "eval" else OTHER, [])
                totals.more.spend(place, 0, ms)
        if trailer is not None:
            self._settle(trailer)

    def _was_for_training(self, loose: Segment, following: Segment | None, trailer: Segment | None) -> bool:
        """A batch that was skipped or interrupted, or whose loss is kept for a later backward pass."""
        if not loose.train_mode:
            return False
        loaders = loose.loaders
        training = self._epochs.trained | (following.loaders if following and following.trains else set())
        if not loaders.isdisjoint(training):
            return True
        interrupted = following is None and loose.batches == 1
        return self._passes is None and trailer is None and (interrupted or not loaders)

    def _book_passes(self, segment: Segment, following: Segment | None, *, ends: bool) -> Place:
        namer = self.rows.namer
        function = passes.function_of(segment, namer)
        first = self._passes is None or self._passes[0] != function
        if first or self._passes is None:
            own_loader = self._epochs.trained.isdisjoint(segment.loaders)
            self._passes = function, passes.judge(segment, namer, own_loader=own_loader, step=self._current)
        place = self._passes[1]
        goes_on = (
            following is not None
            and bool(following.forwards)
            and not following.trains
            and (following.stack == segment.stack or passes.function_of(following, namer) == function)
        )
        passes.book(segment, place, namer, first=first, last=not goes_on)
        # A prefetcher's loader runs out before its last batch has been used.
        if not goes_on or (ends and following is not None and following.fetches):
            self._passes = None
        return place

    def _settle(self, segment: Segment) -> None:
        rule = UPDATE if segment.optimizers and not (segment.opens or segment.closes) else _rule_of(segment)
        if rule > self.rule:
            self._adopt(rule, segment)
        if segment.backwards or segment.optimizers:
            self._settle_training(segment)
        elif segment.forwards and self.rule < BACKWARD_PASS:
            self._samples.use(segment)
        if self.rule == EXPLICIT:
            self._settle_explicit(segment)
            return
        if segment.exhausted:
            # It may hold the end of the profile, or what the user does between epochs.
            segment.totals.forget_memory()
            self._not_training = True
        if NOTHING < self.rule <= BATCH:
            self.provisional.add_batch(segment)
        if rule == self.rule != NOTHING:
            self._not_training |= segment.inference
            self._begin_step(segment if self._ahead is None else self._ahead.add(segment))
        elif rule == BACKWARD_PASS:
            self._ahead = _joined(self._ahead, segment)
        else:
            if self.rule > FETCH:
                self._samples.keep(segment)
            self._attach(segment)

    def _settle_training(self, segment: Segment) -> None:
        totals, self._passes = segment.totals, None
        if segment.forwards:
            self._samples.use(segment)
        if self._unused[0] and segment.backwards:
            count, ms, samples = self._unused
            if segment.fresh_graph:
                totals.more.count("skipped_batches", count)
                totals.more.count("skipped_batches_ms", ms)
                if self._ahead is not None and self._ahead.totals.samples:
                    self._ahead.totals.samples -= samples
            self._unused, self._unused_for_good = (0, 0.0, 0.0), False
        self._epochs.label(segment, self.segmenter.ended_epochs)

    def _attach(self, extra: Segment) -> None:
        step = self._ahead or self._current
        if step is None:
            self.rows.before(extra.totals)
        else:
            step.totals.add(extra.totals)

    def _begin_step(self, step: Segment) -> None:
        current, self._ahead = self._current, None
        if current and joins(current, step):
            step.totals.inputs = None
            current.add(step)
        else:
            self._write_current()
            self._current = step

    def _write_current(self) -> None:
        step, self._current = self._current, None
        if step is None:
            return
        if self._asides:
            self._book_asides(step, into=step.totals)
        self.rows.write(step.totals)
        if BACKWARD_PASS <= self.rule < EXPLICIT:
            self.provisional.add_step(step)

    def _adopt(self, rule: int, segment: Segment) -> None:
        """Move to a stronger rule. The steps so far either open the first real step or precede it."""
        ahead, self._ahead = self._ahead, None
        self._write_current()
        # Accumulated micro-batches and prefetched batches belong to the step; a first validation does not.
        belongs = segment.closes if rule == EXPLICIT else self.rule == BACKWARD_PASS or not self._not_training
        belongs = belongs and not segment.opens
        earlier = self.provisional.take()
        self.rows.retract(keep_places=belongs)
        self._samples.prefetched *= belongs
        if belongs:
            self._ahead = self._first_part(earlier, ahead, segment)
        else:
            for each in earlier:
                if each.forwards and not each.trains:
                    self._book_earlier(each, segment)
                self.rows.before(each.totals)
            if ahead is not None:
                self.rows.before(ahead.totals)
        weaker, self.rule, self._not_training = self.rule, rule, False
        if BACKWARD_PASS in (rule, weaker):
            # With no optimizer to be seen, the weights may still be updated somewhere.
            self.rows.tell(Kind.MEASURES, ("optimizer_ms", rule > BACKWARD_PASS))
        self.rows.rank.state["step_rule"] = _RULE_NAMES[rule]  # type: ignore[typeddict-item]

    def _first_part(self, earlier: list[Segment], ahead: Segment | None, segment: Segment) -> Segment | None:
        """What the rows that were taken back give to the first real step."""
        first = None
        for each in earlier:
            each.totals.gaps = []  # these and the places were booked with the rows
            if each.totals.rare is not None:
                each.totals.rare.places = {}
            first = _joined(first, each)
        if first is not None:
            totals = first.totals
            if self.rule == FETCH:  # fetched ahead, and not used yet
                self._samples.keep(first)
                if _rule_of(segment) == BATCH:
                    self.provisional.add_batch(first)
            elif self.rule == BATCH and first.train_mode and first.loaders & segment.loaders:
                self._unused = first.batches, sum(totals.times), totals.samples or 0
            segment.epochs = segment.epochs or first.epochs
        return first if ahead is None else _joined(first, ahead)

    def _book_earlier(self, earlier: Segment, first_step: Segment) -> None:
        own_loader = earlier.loaders.isdisjoint(first_step.loaders)
        related = first_step.module in (0, earlier.module)
        place = passes.judge(earlier, self.rows.namer, own_loader=own_loader, ever_trained=related)
        passes.book(earlier, place, self.rows.namer, first=True, last=True)

    def _settle_explicit(self, segment: Segment) -> None:
        if segment.opens:
            if self._ahead is not None:
                ahead, self._ahead = self._ahead, None
                self._book_asides(self._current, into=ahead.totals)
                self._attach(ahead)
            self._write_current()
            self._current, self._sealed = Segment(segment.totals.start), False
        if self._ahead is None and (self._current is None or self._sealed):
            self._ahead = Segment(segment.totals.start)
        step = self._ahead or self._current
        assert step is not None
        if segment.forwards and not segment.trains:
            self._set_aside(segment)
        else:
            step.add(segment)
        if segment.closes:
            self._book_asides(step, into=step.totals)
            if self._ahead is not None:
                self._write_current()
                self._current, self._ahead = self._ahead, None
            self._sealed = True

    def _set_aside(self, segment: Segment) -> None:
        last = self._asides[-1] if self._asides else None
        if last is not None and last.stack == segment.stack:
            last.add(segment)
        else:
            self._asides.append(segment)

    def _book_asides(self, step: Segment | None, *, into: Totals) -> None:
        """Passes in an explicit step are its own work, unless it trains on something else."""
        asides, self._asides = self._asides, []
        for aside in asides:
            loaders = aside.loaders
            own_loader = self._epochs.trained.isdisjoint(loaders)
            if step is not None and step.trains and (not aside.train_mode or (loaders and own_loader)):
                place = passes.judge(aside, self.rows.namer, own_loader=own_loader)
                passes.book(aside, place, self.rows.namer, first=True, last=True)
            into.add(aside.totals)
