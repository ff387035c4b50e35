"""Reads the event log, and cuts it into segments: one for each batch, as far as the events can tell."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, MutableSequence
from typing import Any, ClassVar, NamedTuple

from nbtrain.capture.log import (
    CHECKPOINT,
    OPTIMIZER,
    OTHER,
    OVERHEAD,
    Epoch,
    Kind,
    NormLayout,
)
from nbtrain.capture.source.lines import NOWHERE, Line, Stack
from nbtrain.capture.steps.events import Events
from nbtrain.capture.steps.generation import Generations, TokenTimer
from nbtrain.capture.steps.losses import Losses, plus
from nbtrain.capture.steps.naming import SAVING, VALIDATION, Namer, Place, meaning_of
from nbtrain.capture.steps.segment import BACKWARD_PASS, BATCH, FETCH, NOTHING, UPDATE, Segment
from nbtrain.devices.base import Reading
from nbtrain.record.schema import OVERRIDABLE

_MODEL = (Kind.FORWARD, Kind.BACKWARD)
# Updates are counted up to here, which is more than the optimizers that can take turns.
_MANY_UPDATES = 17


class _Update(NamedTuple):
    """What is known of the `optimizer.step()` that is under way."""

    optimizer: int
    norm: float | None = None
    rates: tuple[float, ...] = ()  # those that came one by one
    skipped: float = 0.0
    parameters: tuple[int, ...] = ()


class Segmenter:
    """Hands each finished segment to `take`, and all events that are about the whole run to `tell`."""

    def __init__(
        self,
        start: float,
        namer: Namer,
        take: Callable[[Segment], None],
        tell: Callable[[int, Any], None],
    ) -> None:
        self.namer, self.take, self.tell = namer, take, tell
        self.segment = Segment(start)
        self.segment.first = True
        self.shown = NOTHING  # the most that the run has done so far
        self.in_steps = False
        self.ended_epochs: tuple[Epoch, ...] = ()  # the latest few
        self.time = start  # of the latest change of phase
        self.line = NOWHERE
        self.samples: list[tuple[float, Stack]] | None = None  # of the gap that is under way
        # Unless it is None, it gets four numbers for each phase: its index, start, and host and device ms.
        self.spans: MutableSequence[float] | None = None
        self.at_cut = False  # the latest event began a segment
        self._phase = OTHER
        self._outer = OTHER  # the phase that the latest event interrupted, apart from our own
        self._update_now: _Update | None = None
        self._non_finite: tuple[object, ...] = ()  # the optimizers whose layers have had rows for that
        self._losses = Losses()
        self._next_logs: list[tuple[str, float]] = []
        self._updates = 0
        self._optimizer_count = 1
        self._since_inference: dict[int, int] = {}  # module: the updates since it last ran so
        self._trains_in_eval_mode: set[int] = set()
        self._unsure_of_inputs = False
        self._fetching = 0  # the iterator of the latest fetch
        # With no loader: the size of the last batch that was trained on, and of a pass that only measured.
        self._trained_inputs: float | None = None
        self._held_out_inputs: float | None = None
        self._save: tuple[Stack, float] = ((), 0.0)
        self._token_timer: TokenTimer | None = None
        # About the open segment alone.
        self._over = True  # whatever comes next begins a batch
        self._source: int | None = None  # the loader's iterator that it fetched from first
        self._first_module: int | None = None
        self._dive_row: dict[str, Any] | None = None
        self._inference: dict[int, bool] = {}  # module: whether it was in train mode all the same
        self._generations: Generations | None = None

    def fork(
        self, namer: Namer, take: Callable[[Segment], None], tell: Callable[[int, Any], None]
    ) -> Segmenter:
        twin = copy.copy(self)
        twin.namer, twin.take, twin.tell, twin.spans = namer, take, tell, None
        twin.segment, twin._losses = self.segment.copy(), self._losses.fork()
        for name in (
            "samples",
            "_next_logs",
            "_since_inference",
            "_generations",
            "_trains_in_eval_mode",
            "_inference",
            "_token_timer",
        ):
            setattr(twin, name, copy.copy(getattr(self, name)))
        return twin

    @property
    def has_begun(self) -> bool:
        return self.in_steps or self.shown > NOTHING

    @property
    def is_a_step_already(self) -> bool:
        """Whether the batch under way would be a row if the run ended now."""
        segment = self.segment
        if self.shown < BACKWARD_PASS:
            done = bool(segment.forwards) or self._source is not None
        else:
            done = bool(segment.optimizers if self.shown == UPDATE else segment.backwards)
        return self.in_steps or self._over or done

    def state_at_cut(self) -> tuple[Any, ...] | None:
        """All that the rules carry from one segment into the next. None if that includes measurements."""
        if not self.at_cut or self.segment.totals.rare or not self._losses.is_empty:
            return None
        inputs = self._trained_inputs, self._held_out_inputs, self._unsure_of_inputs
        updates = self._updates, self._optimizer_count, *self._since_inference.items()
        return self.shown, self.in_steps, len(self._trains_in_eval_mode), inputs, updates

    def read_all(self, events: Events) -> None:
        self.read(events)
        while self.at_cut and (events.at < len(events.keys) or events.asides):
            self.read(events)

    def read(self, events: Events) -> None:
        """Read to the end, or up to the event that makes the next cut."""
        handlers, asides = self._HANDLERS, events.asides
        self.at_cut = False
        while not self.at_cut:
            at = events.at
            if asides and asides[0][0] <= at:
                _, kind, details = asides.popleft()
                handlers[kind](self, details, None)
            elif at < len(events.keys):
                events.at = at + 1
                kind, phase, line, details = events.keys[at]
                if phase is not None:
                    self._end_phase(events, at, kind, line)
                    self._phase, self.time = phase, events.times[at]
                if kind:
                    handlers[kind](self, details, events.numbers[at])
            else:
                return

    def _end_phase(self, events: Events, at: int, kind: int, line: Line) -> None:
        ended, totals, ms = self._phase, self.segment.totals, events.host_ms[at]
        if ended != OVERHEAD:
            self._outer = ended
        if ended == OPTIMIZER and kind in _MODEL:
            ended = OTHER  # the start of a closure that could not be watched
        device_ms = totals.add_time(ended, ms, events.device_ms[at])
        if ended == OTHER:
            stacks = None if self.samples is None else self._sampled(events.times[at], device_ms)
            totals.gaps.append((self.line, line, device_ms, ms, stacks))
        elif self.spans is not None and ended != OVERHEAD:
            self.spans.extend((ended, self.time, ms, device_ms if totals.device else math.nan))
        if line is not NOWHERE:
            self.line = line
        if self._generations is not None:
            self._generations.add_time(ended, ms, device_ms)

    @property
    def _in_loop(self) -> bool:
        """The latest call came from the loop itself, so a batch may begin with it."""
        return self._outer == OTHER and self._update_now is None

    def _sampled(self, end: float, ms: float) -> list[Stack] | None:
        """A device idles at the end of the host's gap. Earlier samples show the host waiting for it."""
        samples, self.samples = self.samples or [], None
        return [stack for time, stack in samples if time >= end - ms / 1e3] or None

    def cut(self) -> None:
        ended, self.segment = self.segment, Segment(self.time)
        if self._dive_row is not None:
            if not (ended.first or ended.exhausted):
                ended.totals.more.rows.append(("turns", self._dive_row))
            self._dive_row = None
        if self._generations is not None and ended.train_mode:
            self._generations.book(ended.totals, self.namer)
        self._over, self._source, self._first_module, self._generations = False, None, None, None
        self.at_cut = True
        if self._inference:
            self._inference = {}
        if self._next_logs:
            self.segment.totals.more.logs, self._next_logs = self._next_logs, []
        if self._token_timer is not None:
            self._token_timer.cut(ended.totals)
        self.take(ended)

    def _fetch(self, source: int, numbers: None) -> None:
        segment = self.segment
        self._fetching = source
        # Fetches in a row are one batch (two loaders, or prefetching), unless fetching is all the loop does.
        again = self.shown <= FETCH and source == self._source
        if self._in_loop and (self._over or segment.forwards or segment.trains or again):
            self.cut()

    def _iterating(self, data: None, numbers: None) -> None:
        self.segment.totals.more.flags.add("epoch_start")

    def _fetched(self, data: tuple[Epoch, int | None], numbers: None) -> None:
        epoch, samples = data
        segment = self.segment
        if not self.shown:
            self.shown = FETCH
        if self._source is None:
            self._source, segment.epochs = self._fetching, (epoch,)
        elif epoch not in segment.epochs:
            segment.epochs += (epoch,)
        segment.fetches += 1
        if samples is not None:
            segment.totals.samples = (segment.totals.samples or 0) + samples

    def _exhausted(self, epoch: Epoch, numbers: None) -> None:
        segment = self.segment
        self.ended_epochs = (*self.ended_epochs[-7:], epoch)
        # A prefetcher that runs out on its first look ahead still has a batch to work on.
        if not segment.fetches and not segment.opens:
            segment.exhausted = self._over = True

    def _forward(self, data: tuple[int, bool, bool, int | None, Stack] | None, numbers: None) -> None:
        if data is None or (not data[0] and self.shown > BATCH):  # a loss or a metric
            return
        module, training, graph, size, stack = data
        may_train = graph and (training or module in self._trains_in_eval_mode)
        if self._in_loop and self._begins_batch(module, may_train, stack):
            self.cut()
        segment = self.segment
        totals = segment.totals
        if self._generations is not None or not graph:
            self._generations = self._generations or Generations()
            self._generations.begin_pass(() if graph else stack, self.namer, totals)
        segment.forwards += 1
        segment.tail = len(totals.gaps)
        if self._first_module is None:
            self._first_module, segment.stack, segment.module = module, stack, module
            self.shown = self.shown if self.shown > BATCH else BATCH
        if may_train:
            if not segment.train_mode:
                segment.module = module
            segment.graphs = segment.train_mode = True
        elif module:
            segment.graphs |= graph
            segment.inference = True
            segment.eval_mode |= not training
            self._inference[module] = training
        # A pass with no graph may be validation, so the next one that trains corrects its size.
        if (
            size is not None
            and not segment.fetches
            and (totals.inputs is None or (graph and self._unsure_of_inputs))
        ):
            totals.inputs, self._unsure_of_inputs = size, not graph
        elif size is not None and graph and module == segment.module and size != totals.inputs:
            self._correct_inputs(size)

    def _begins_batch(self, module: int, may_train: bool, stack: Stack) -> bool:
        segment = self.segment
        if self._over or segment.backwards or segment.optimizers:
            return True
        if self._source is not None:
            return False
        if self.shown < BACKWARD_PASS:
            return module == self._first_module or (may_train and module in self._inference)
        if not self._inference or segment.train_mode:
            return False
        return self._stood_apart(module) if may_train else self._changes_function(stack)

    def _correct_inputs(self, size: int) -> None:
        """The model runs again before backward. Its first pass may have scored the last update."""
        totals = self.segment.totals
        if totals.inputs is not None and (
            size == self._trained_inputs or totals.inputs == self._held_out_inputs
        ):
            self._held_out_inputs, totals.inputs = totals.inputs, size

    def _stood_apart(self, module: int) -> bool:
        """With no loader to tell: were the passes so far no part of the batch that `module` now trains on?

        Those that come before every update are part of the method: a teacher, or a policy that acts.
        """
        since, rare = self._since_inference, self.segment.totals.rare
        routine = all(since.get(each, self._updates) <= self._optimizer_count for each in self._inference)
        since.update(dict.fromkeys(self._inference, 0))
        if module in self._inference and (not self._inference[module] or (rare is not None and rare.logs)):
            return True  # the model itself ran in eval mode, or its result was logged
        return not routine or self.namer.by_meaning(self.segment.stack, VALIDATION) is not None

    def _changes_function(self, stack: Stack) -> bool:
        """As when `estimate_loss()` is followed by `generate()`. A teacher and its helpers run once each."""
        segment = self.segment
        if stack == segment.stack or not stack:
            return False
        before, now = (self.namer.call(each, libraries=True) for each in (segment.stack, stack))
        if before is None or now is None or before.code is now.code:
            return False
        return segment.forwards > len(self._inference) or meaning_of(before.function) == VALIDATION

    def _backward(self, data: tuple[bool, bool | None, Stack] | None, numbers: None) -> None:
        if data is None:  # a gradient penalty, or an inner loop
            return
        fills_grad, fresh_graph, stack = data
        if not fills_grad and self.shown == UPDATE:
            return  # where an optimizer trains, a batch that only differentiates is validation: saliency
        segment = self.segment
        if self._in_loop and (
            self._over or segment.optimizers or (segment.backwards and self.shown < UPDATE)
        ):
            self.cut()
            segment = self.segment
        if self._inference and segment.graphs and not segment.train_mode:
            # Pretrained models come in eval mode, and are often trained that way.
            self._trains_in_eval_mode.add(next(reversed(self._inference)))
        self.namer.add_loop(stack)
        self.namer.add_loop(segment.stack if segment.train_mode and not segment.inference else ())
        if fresh_graph is not None:
            segment.fresh_graph = fresh_graph
        segment.backwards += 1
        self._trained_inputs = segment.totals.inputs
        if self.shown < BACKWARD_PASS:
            self.shown = BACKWARD_PASS

    def _update(self, details: tuple[int, int], numbers: None) -> None:
        index, stage = details
        if self._in_loop and (self._over or self.segment.optimizers >> index & 1):
            self.cut()
        self.segment.optimizers |= 1 << index
        self.segment.totals.stage = stage
        self.shown, self._update_now = UPDATE, _Update(index)
        self._optimizer_count = max(self._optimizer_count, index + 1)
        self._updates = min(self._updates + 1, _MANY_UPDATES)
        self._since_inference = {
            module: count + 1 for module, count in self._since_inference.items() if count < _MANY_UPDATES
        }

    def _loop(self, stack: Stack, numbers: None) -> None:
        self.namer.add_loop(stack)

    def _grad_norm(self, layout: NormLayout, norms: Any) -> None:
        # A plan is made from the total itself.
        total = norms if isinstance(norms, float) else layout.totals([norms])[0] if norms else None
        if (update := self._update_now) is None:
            self.segment.totals.grad_norm = total
            return
        self._update_now = update._replace(norm=total)
        if not (total is None or total < math.inf or update.skipped or layout.owner in self._non_finite):
            self._non_finite = (*self._non_finite, layout.owner)
            self._row(("grad_norms", layout.rows(norms)), None)

    def _rate(self, details: None, numbers: Any) -> None:
        if (update := self._update_now) is not None:
            self._update_now = update._replace(rates=(*update.rates, *(numbers or ())))

    def _skipped(self, details: None, numbers: Any) -> None:
        if (update := self._update_now) is not None and numbers:
            self._update_now = update._replace(skipped=numbers[0])
            self.segment.totals.more.count("skipped", numbers[0])

    def _parameters(self, ids: tuple[int, ...], numbers: None) -> None:
        self._update_now = self._update_now and self._update_now._replace(parameters=ids)

    def _updated(self, groups: int, rates: Any) -> None:
        if (update := self._update_now) is not None:
            loss, self._update_now = self._losses.take(update.parameters), None
            self.segment.totals.updates.append((update.optimizer, loss, update.norm, [*update.rates, *rates]))

    def _loss(self, functional: bool, numbers: Any) -> None:
        loss = numbers[0] if numbers else None
        self._losses.add(loss, functional)
        if self.shown < UPDATE:
            totals = self.segment.totals
            if functional:
                totals.functional_loss = loss
            else:
                totals.loss = plus(totals.loss, loss)

    def _zeroed(self, key: int, numbers: None) -> None:
        self._losses.zeroed(key)

    def _abandoned(self, data: None, numbers: None) -> None:
        self._losses.take(())
        self._update_now = None

    def _saving(self, stack: Stack, numbers: None) -> None:
        self._save = stack, self.segment.totals.times[CHECKPOINT]

    def _saved(self, data: None, numbers: None) -> None:
        (stack, before), totals = self._save, self.segment.totals
        named = self.namer.by_meaning(stack, SAVING)
        call = named[0] if named else self.namer.call(stack, libraries=False)
        place = call.place("checkpoint", "save") if call else Place("checkpoint", "save")
        if named:
            self.namer.prove(named[0], place)
        # The files of one checkpoint count once.
        totals.more.spend(place, place not in totals.more.places, totals.times[CHECKPOINT] - before)

    def _step(self, stack: Stack | None, numbers: None) -> None:
        self.namer.add_loop(stack or ())
        self.segment.closes = True
        self.cut()

    def _next_item(self, stack: Stack | None, numbers: None) -> None:
        self.namer.add_loop(stack or ())
        self.segment.ends_item = True
        self.cut()

    def _item(self, got: bool, numbers: None) -> None:
        self.segment.opens, self.segment.exhausted = got, not got
        self.tell(Kind.MEASURES, ("data_ms", True))
        self.in_steps |= got

    def _memory(self, details: None, reading: Reading) -> None:
        self.segment.totals.read_memory(reading)

    def _peaks(self, peaks: dict[str, float], numbers: None) -> None:
        mine = self.segment.totals.more.peaks
        mine.update({name: max(peak, mine.get(name, 0)) for name, peak in peaks.items()})

    def _log(self, details: tuple[str, float], numbers: Any) -> None:
        if numbers:
            self._log_now((details[0], numbers[0]), None)

    def _log_now(self, entry: tuple[str, float], numbers: None) -> None:
        rare = self.segment.totals.more
        rare.logs.append(entry)
        if entry[0] in OVERRIDABLE:
            rare.logged.add(*entry)

    def _log_next(self, entry: tuple[str, float], numbers: None) -> None:
        self._next_logs.append(entry)

    def _row(self, row: tuple[str, Any], numbers: None) -> None:
        rows = self.segment.totals.more.rows
        if row[0] == "grad_norms" and row[1]:
            # A sampled step's rows replace those that it got for not being finite, which have no ratios.
            rows[:] = [
                each
                for each in rows
                if not (self._non_finite and each[0] == row[0] and each[1] and each[1][0][0] == row[1][0][0])
            ]
        rows.append(row)

    def _count(self, data: tuple[str, float], numbers: None) -> None:
        self.segment.totals.more.count(*data)

    def _tokens(self, details: tuple[str, bool], positions: Any) -> None:
        prefix, masked = details
        self.segment.totals.more.count(prefix + ("padding_tokens" if masked else "tokens"), positions[0])

    def _unmasked(self, prefix: str, numbers: Any) -> None:
        tokens = numbers[0] if numbers else math.nan
        self.segment.totals.more.count(f"{prefix}tokens", tokens)
        self.segment.totals.more.count(f"{prefix}padding_tokens", 0 - tokens)

    def _token(self, tokens: int, numbers: None) -> None:
        self._token_timer = self._token_timer or TokenTimer()
        self._token_timer.begin_pass(tokens, self.segment.totals, opens_segment=self.segment.forwards == 1)

    def _sample(self, sample: tuple[float, Stack], numbers: None) -> None:
        self.samples = self.samples or []
        self.samples.append(sample)

    def _instrumented(self, row: dict[str, Any], numbers: None) -> None:
        self._dive_row = row
        self.segment.totals.more.flags.add("instrumented")

    def _missed(self, phase: int, numbers: None) -> None:
        self.segment.totals.more.missed.add(phase)

    def _measures(self, data: tuple[str, bool], numbers: None) -> None:
        self.tell(Kind.MEASURES, data)

    def _batches(self, history: Any, numbers: None) -> None:
        self.tell(Kind.BATCHES, history)

    def _device(self, name: str, numbers: None) -> None:
        self.segment.totals.forget_memory()
        self.tell(Kind.DEVICE, name)

    _HANDLERS: ClassVar[dict[int, Callable[[Segmenter, Any, Any], None]]] = {
        Kind.FETCH: _fetch,
        Kind.ITERATING: _iterating,
        Kind.FETCHED: _fetched,
        Kind.EXHAUSTED: _exhausted,
        Kind.FORWARD: _forward,
        Kind.BACKWARD: _backward,
        Kind.UPDATE: _update,
        Kind.SAVE: _saving,
        Kind.SAVED: _saved,
        Kind.STEP: _step,
        Kind.NEXT_ITEM: _next_item,
        Kind.ITEM: _item,
        Kind.LOSS: _loss,
        Kind.ZEROED: _zeroed,
        Kind.UPDATED: _updated,
        Kind.ABANDONED: _abandoned,
        Kind.GRAD_NORM: _grad_norm,
        Kind.MEMORY: _memory,
        Kind.PEAKS: _peaks,
        Kind.LOG: _log,
        Kind.LOG_NOW: _log_now,
        Kind.TOKENS: _tokens,
        Kind.UNMASKED: _unmasked,
        Kind.RATE: _rate,
        Kind.PARAMETERS: _parameters,
        Kind.LOOP: _loop,
        Kind.SKIPPED: _skipped,
        Kind.LOG_NEXT: _log_next,
        Kind.ROW: _row,
        Kind.ROWS: _row,
        Kind.COUNT: _count,
        Kind.TOKEN: _token,
        Kind.SAMPLE: _sample,
        Kind.INSTRUMENTED: _instrumented,
        Kind.MISSED: _missed,
        Kind.MEASURES: _measures,
        Kind.DEVICE: _device,
        Kind.BATCHES: _batches,
    }
