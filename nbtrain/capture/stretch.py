"""A stretch of time between two cuts, and all that happened in it.

The recorder cuts wherever a new batch might begin. Stretches are then added up into steps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbtrain.capture.source_lines import Line
from nbtrain.devices.base import Later, Reading
from nbtrain.record.schema import PHASES
from nbtrain.record.state import LoaderInfo

DATA, FORWARD, BACKWARD, OPTIMIZER, COMM, EVAL, CHECKPOINT, OVERHEAD, OTHER = range(len(PHASES))

# The phase that begins here, the host's time, the device's mark, and the user's line.
Mark = tuple[int, float, Any, Line]


# One optimizer step: the optimizer's number, the loss, the gradient norm, each group's rate, and whether the
# step was skipped. None is "not measured". Plain tuples, as some are made for every step.
Update = tuple[int, float | None, float | None, list[float], bool]


def _sum(a: float | None, b: float | None) -> float | None:
    return b if a is None else a if b is None else a + b


def _max(a: float | None, b: float | None) -> float | None:
    return b if a is None else a if b is None else max(a, b)


class Stretch:
    # Defaults sit on the class because one of these is made for every batch.
    start = float("inf")  # the host's clock
    host = [0.0] * len(PHASES)  # milliseconds by phase; replaced, never changed in place
    device: list[float] | None = None  # the same on the device's timeline, where it has one
    dropped = False  # the device's timings were given up

    peak: float | None = None
    eval_peak: float | None = None
    end: float | None = None
    reserved: float | None = None
    retries: float | None = None
    card_peaks: dict[str, float] | None = None  # of further cards, by metric name

    fetches = 0
    samples: float | None = None  # as fetched
    inputs: float | None = None  # as the first forward saw them
    epoch_start = False
    spent = False  # a loader ran out here, so whatever comes next is a new batch
    forwards = 0
    graphs = False  # a forward ran with gradients on
    cold = False  # a forward ran with gradients off, or in eval mode
    backwards = 0
    optimizers = 0  # a bit for each optimizer that stepped
    # For a step with no optimizer: what it backpropagated, and the norm that this left.
    loss: float | None = None
    functional_loss: float | None = None
    grad_norm: float | None = None

    lead_in = False  # nothing has happened yet in the profile
    unfinished = False  # cut only because it grew long
    opens = False  # `steps()` began a step here
    closes = False  # `step()` ended a step here
    ends_item = False  # `steps()` is about to fetch the next item
    instrumented = False
    aside: Stretch | None = None  # batches with no backward in an explicit step: eval, if the step trains

    def __init__(self) -> None:
        self.marks: list[Mark] = []
        self.waiting: list[Later] = []
        self.callbacks: list[Callable[[Stretch], None]] = []

        self.gaps: list[tuple[Line, Line, float]] = []
        self.updates: list[Update] = []
        self.logs: list[tuple[str, float]] = []
        self.rows: list[tuple[str, dict[str, Any]]] = []  # for other tables; each still lacks its step
        self.counts: dict[str, float] = {}  # added up into columns of the step
        self.loaders: list[LoaderInfo] = []

    @property
    def trains(self) -> bool:
        return bool(self.backwards or self.optimizers)

    def twin(self) -> Stretch:
        twin = Stretch().absorb(self)
        twin.opens, twin.spent, twin.lead_in = self.opens, self.spent, self.lead_in
        return twin

    def fold(self, reading: Reading) -> None:
        """Take in a lap of the memory watch."""
        peak, self.end, reserved, retries = reading
        if self.peak is None or peak > self.peak:
            self.peak = peak
        if reserved is not None:
            self.reserved, self.retries = _max(self.reserved, reserved), _sum(self.retries, retries)

    def fold_cards(self, peaks: dict[str, float]) -> None:
        mine = self.card_peaks or {}
        self.card_peaks = mine | {name: max(peak, mine.get(name, 0)) for name, peak in peaks.items()}

    def absorb(self, later: Stretch) -> Stretch:
        """Add a later stretch to this one. `later` is not changed."""
        self.start = min(self.start, later.start)
        if self.device is not None or later.device is not None:
            mine, theirs = self.device or self.host, later.device or later.host
            self.device = [a + b for a, b in zip(mine, theirs, strict=True)]
        self.host = [a + b for a, b in zip(self.host, later.host, strict=True)]
        self.peak = _max(self.peak, later.peak)
        self.eval_peak = _max(self.eval_peak, later.eval_peak)
        self.end = self.end if later.end is None else later.end
        self.reserved = _max(self.reserved, later.reserved)
        self.retries = _sum(self.retries, later.retries)
        if later.card_peaks:
            self.fold_cards(later.card_peaks)
        self.samples = _sum(self.samples, later.samples)
        self.inputs = _sum(self.inputs, later.inputs)
        self.fetches += later.fetches
        self.forwards += later.forwards
        self.backwards += later.backwards
        self.optimizers |= later.optimizers
        self.loss = _sum(self.loss, later.loss)
        self.functional_loss = _sum(self.functional_loss, later.functional_loss)
        self.grad_norm = self.grad_norm if later.grad_norm is None else later.grad_norm
        self.dropped |= later.dropped
        self.epoch_start |= later.epoch_start
        self.graphs |= later.graphs
        self.cold |= later.cold
        self.instrumented |= later.instrumented
        self.unfinished, self.closes = later.unfinished, later.closes
        self.gaps += later.gaps
        self.updates += later.updates
        self.loaders += later.loaders
        if later.aside is not None:
            self.aside = (self.aside or Stretch()).absorb(later.aside)
        self.take_values(later)
        for name, amount in later.counts.items():
            self.counts[name] = self.counts.get(name, 0.0) + amount
        return self

    def take_values(self, other: Stretch) -> None:
        """Take what was logged in another stretch, without its time."""
        self.logs += other.logs
        self.rows += other.rows

    def relabel(self, phases: tuple[int, ...], to: int) -> None:
        def moved(times: list[float]) -> list[float]:
            result = [0.0 if phase in phases else ms for phase, ms in enumerate(times)]
            result[to] += sum(times[phase] for phase in phases)
            return result

        self.host, self.device = moved(self.host), self.device and moved(self.device)

    def make_eval(self) -> None:
        """Book it as evaluation, so that it distorts neither the typical step nor its memory."""
        self.relabel((DATA, FORWARD, BACKWARD, OPTIMIZER, COMM, OTHER), EVAL)
        self.eval_peak = _max(self.eval_peak, self.peak)
        self.peak = self.end = self.reserved = self.card_peaks = self.samples = self.inputs = None
        self.fetches = 0
        self.epoch_start = self.instrumented = False
        self.gaps, self.loaders = [], []
