"""Says what forward passes that were not trained on were for. Validation needs evidence."""

from __future__ import annotations

from nbtrain.capture.log import BACKWARD, COMM, DATA, EVAL, FORWARD, OPTIMIZER, OTHER
from nbtrain.capture.steps.naming import INFERENCE, VALIDATION, Namer, Place
from nbtrain.capture.steps.segment import Segment
from nbtrain.capture.steps.totals import ENOUGH_SAMPLES, Gap

_WORK = (DATA, FORWARD, BACKWARD, OPTIMIZER, COMM, OTHER)
# Short gaps between passes are named apart once this share of their samples is in another place.
_ELSEWHERE_SHARE = 0.2


def function_of(segment: Segment, namer: Namer) -> Place:
    """Where the passes ran, whatever they turn out to be."""
    named = namer.by_meaning(segment.stack, VALIDATION, INFERENCE)
    call = named[0] if named else namer.call(segment.stack, libraries=True)
    return call.place("", "passes") if call else Place("", "passes")


def judge(
    segment: Segment,
    namer: Namer,
    *,
    own_loader: bool,
    ever_trained: bool = True,
    step: Segment | None = None,
) -> Place:
    """Its place, with the part "eval" for validation and "other" for the rest, such as rollouts.

    `own_loader` says that its batches came from a loader which is never trained on, and `ever_trained` is
    false for passes before the first step whose modules have nothing to do with the training. `step` is
    the training step before them.
    """
    named = namer.by_meaning(segment.stack, VALIDATION, INFERENCE)
    call = named[0] if named else namer.call(segment.stack, libraries=True)
    if named:
        validates = named[1] == VALIDATION
    elif not ever_trained:
        validates = False
    elif segment.fetches:
        validates = own_loader or segment.eval_mode
    else:
        # A policy acts in eval mode too, but on one observation at a time, or in a function of its own.
        rare = segment.totals.rare
        # Passes that start at another module than training does, such as a VAE's decoder, may be sampling.
        same_model = step is None or step.inference or step.module in (0, segment.module)
        judged = (segment.eval_mode and same_model) or (rare is not None and bool(rare.logs))
        validates = judged and (call is None or call.in_loop) and segment.totals.inputs not in (0, 1)
    part = "eval" if validates else "other"
    place = call.place(part, "passes") if call else Place(part, "passes")
    if named:
        namer.prove(named[0], place)
    return place


def _leaves(gap: Gap, place: Place, namer: Namer) -> bool:
    """Whether the time between two passes went elsewhere, as to an environment between two actions."""
    (file, line), stacks = place.line, gap[4] or []
    elsewhere = sum(
        not any(code.co_filename == file and line in (code.co_firstlineno, number) for code, number in stack)
        for stack in stacks
    )
    if len(stacks) >= ENOUGH_SAMPLES:
        return elsewhere > 0
    if stacks:
        namer.samples_between[place] += len(stacks)
        namer.samples_elsewhere[place] += elsewhere
    return namer.samples_elsewhere[place] > _ELSEWHERE_SHARE * namer.samples_between[place]


def book(segment: Segment, place: Place, namer: Namer, *, first: bool, last: bool) -> None:
    """Take its time out of the training phases, so that it distorts neither the typical step nor its memory.

    What follows the `last` of a run of passes is not known to belong to them.
    """
    totals = segment.totals
    end = segment.tail if last else len(totals.gaps)
    between = [] if place.part == "eval" else [gap for gap in totals.gaps[:end] if _leaves(gap, place, namer)]
    ms = totals.move(_WORK, EVAL if place.part == "eval" else OTHER, between + totals.gaps[end:])
    rare = totals.more
    rare.spend(place, first, ms)
    if place.part != "eval":
        rare.count("inference_ms", ms)
    if totals.peak is not None:
        totals.eval_peak = max(totals.peak, totals.eval_peak or 0)
    totals.forget_memory()
    totals.samples = totals.inputs = None
    rare.flags -= {"epoch_start", "instrumented"}
    rare.rows = [row for row in rare.rows if row[0] != "turns"]
    segment.fetches, segment.epochs = 0, ()
