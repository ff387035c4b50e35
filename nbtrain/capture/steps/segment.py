"""A segment: what ran between two cuts of the event log, which is mostly one batch."""

from __future__ import annotations

import copy

from nbtrain.capture.log import Epoch, Loader
from nbtrain.capture.source.lines import Stack
from nbtrain.capture.steps.totals import Totals

# What makes a step. A run moves up this list as it shows more.
NOTHING, FETCH, BATCH, BACKWARD_PASS, UPDATE, EXPLICIT = range(6)


class Segment:
    """Defaults sit on the class because one is made for every batch."""

    fetches = 0
    epochs: tuple[Epoch, ...] = ()  # the passes over loaders that the fetches were from
    batches = 1  # more, once the step detector has joined segments
    forwards = 0
    graphs = False  # a forward ran with gradients on
    train_mode = False  # one of those may be trained on
    inference = False  # a forward ran with gradients off, or in eval mode
    eval_mode = False
    stack: Stack = ()  # of the first forward
    module = 0  # the first that may be trained on, or else the first that ran
    tail = 0  # the gaps from this index on came after the last fetch or forward
    backwards = 0
    fresh_graph: bool | None = None  # the backward pass reached into no earlier batch; None if unknown
    optimizers = 0  # a bit for each that stepped
    exhausted = False  # a loader ran out, so whatever comes next is a new batch
    first = False  # nothing has happened yet in the profile
    opens = False  # `steps()` began a step here
    closes = False  # `step()` ended a step here
    ends_item = False  # `steps()` is about to fetch the next item

    def __init__(self, start: float) -> None:
        self.totals = Totals(start)

    @property
    def trains(self) -> bool:
        return bool(self.backwards or self.optimizers)

    @property
    def loaders(self) -> set[Loader]:
        return {epoch.loader for epoch in self.epochs}

    def copy(self, *, rows: bool = True) -> Segment:
        twin = copy.copy(self)
        twin.totals = self.totals.copy(rows=rows)
        return twin

    def add(self, later: Segment, *, rows: bool = True) -> Segment:
        if later.forwards or later.fetches or later.exhausted:
            self.tail = len(self.totals.gaps) + later.tail
        self.totals.add(later.totals, rows=rows)
        self.fetches += later.fetches
        self.epochs += tuple(epoch for epoch in later.epochs if epoch not in self.epochs)
        self.batches = self.batches * bool(self.forwards) + later.batches * bool(later.forwards) or 1
        self.forwards += later.forwards
        self.graphs |= later.graphs
        self.train_mode |= later.train_mode
        self.inference |= later.inference
        self.eval_mode |= later.eval_mode
        self.stack, self.module = self.stack or later.stack, self.module or later.module
        self.backwards += later.backwards
        self.optimizers |= later.optimizers
        self.closes = later.closes
        return self
