"""The finding about memory that grows: how fast, where in the run, and what holds it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nbtrain.analysis.finding import Finding, Severity
from nbtrain.analysis.findings.loop_bugs import report, seen
from nbtrain.analysis.findings.phrases import part_name
from nbtrain.analysis.findings.shares import REPEATS
from nbtrain.analysis.window import Floats, Window, measured, median
from nbtrain.record.state import Meta, is_rss
from nbtrain.units import format_bytes, format_count

LEAK_STEPS = 24
# Growth over the run. The allocator's count is exact, while RSS moves with the C library's heap.
LEAK_BYTES = 8e6
LEAK_RSS_BYTES = 32e6
# Above a list of losses, and above what nbtrain itself keeps.
LEAK_STEP_BYTES = 4e3
# A place has the growth if this share of it comes in its steps, and those are at most the second share.
PLACED_SHARE, PLACE_STEPS = 0.8, 0.7
# What one pass over a loader piles up is a note, and then a warning, from these shares of training's peak.
PILE_NOTE_SHARE, PILE_SHARE = 0.1, 0.5
_PARTS = 6


class _Growth(NamedTuple):
    per_step: float
    grown: float
    level: float


def _is_rss(window: Window) -> bool:
    return is_rss(window.state.get("memory_source"))


def _floor(window: Window) -> float:
    """The least growth that counts, for the way in which this run's memory was read."""
    return LEAK_RSS_BYTES if _is_rss(window) else LEAK_BYTES


def _growth(steps: Floats, levels: Floats, floor: float) -> _Growth | None:
    """Steady growth of the lowest level, which passes over buffers that fill and are emptied."""
    known = np.isfinite(levels)
    steps, levels = steps[known], levels[known]
    if len(levels) < LEAK_STEPS:
        return None
    edges = np.arange(_PARTS) * len(levels) // _PARTS
    # The first part is left out: caches, the optimizer's state and the heap settle there.
    rises = np.diff(np.minimum.reduceat(levels, edges)[1:])
    per_step = float(rises.sum() / max(steps[edges[-1]] - steps[edges[1]], 1))
    grown = per_step * float(steps[-1] - steps[0])
    # What settles rises less and less, and a one-off allocation rises once.
    if grown < floor or per_step < LEAK_STEP_BYTES or rises.min() < 0.4 * rises.mean():
        return None
    return _Growth(per_step, grown, float(levels[-1]))


def memory_leak(window: Window, meta: Meta) -> Finding | None:
    """Steps leave memory behind, or the batches of a validation do."""
    found = filter(None, (_left_behind(window, meta), _piled_up(window), _left_in_cycles(window)))
    return min(
        found, key=lambda each: (each.severity == "info", "variable" not in each.evidence), default=None
    )


def _left_behind(window: Window, meta: Meta) -> Finding | None:
    holder = seen(window, "memory_leak") or {}
    if window.steady_count < LEAK_STEPS:
        return _kept_in_vain(holder) if len(window) >= LEAK_STEPS else None
    steps = window.of_steady("step")
    rss, floor = _is_rss(window), _floor(window)
    room = window.state.get("device", {}).get("total_bytes")
    growth = _growth(steps, window.of_steady("end_bytes"), floor)
    if growth := growth or _growth_by_epoch(window, holder, floor):
        # A step needs its own peak on top of what is left behind.
        need = median(window.of_steady("peak_bytes") - window.of_steady("end_bytes")) or 0.0
        return _leak(window, growth, room - need if room else None, "GPU" if window.on_cuda else "", rss)
    if window.on_cuda and len(window.system["time_s"]) >= LEAK_STEPS:
        at = np.interp(window.system["time_s"], window.of_steady("start_s"), steps)
        if growth := _growth(at, window.system["rss_bytes"], LEAK_RSS_BYTES):
            return _leak(window, growth, meta.get("environment", {}).get("memory_bytes"), "Host", True)
    return _kept_in_vain(holder)


def _growth_by_epoch(window: Window, holder: dict[str, Any], floor: float) -> _Growth | None:
    """Growth in a few large steps, as from validation. So few need a variable that accounts for them."""
    levels, steps = window["end_bytes"], window["step"]
    if holder.get("held_bytes", 0) < floor or not np.isfinite(levels).all() or not window.is_whole_run:
        return None
    starts = np.flatnonzero(window["epoch_start"])
    edges = starts if len(starts) >= 3 else np.arange(3) * len(levels) // 3
    rises = np.diff(np.minimum.reduceat(levels, edges))
    if rises.sum() < floor or rises[len(rises) // 2 :].sum() < 0.2 * rises.sum():
        return None
    # Where batches differ in length so does what a step leaves, and the lowest level rises by chance.
    if levels[edges[-1] :].min() <= np.median(levels[: edges[1]]):
        return None
    per_step = float(rises.sum() / max(steps[edges[-1]] - steps[edges[0]], 1))
    return _Growth(per_step, per_step * len(steps), float(levels[-1]))


def _kept_in_vain(holder: dict[str, Any]) -> Finding | None:
    """Graphs and slices are a leak also where the heap has had room, or the growth has ended."""
    least = {"sum": 0, "average": 0, "graphs": LEAK_BYTES, "views": LEAK_RSS_BYTES}.get(
        holder.get("holds", "")
    )
    if least is None or holder.get("held_bytes", 0) < least:
        return None
    sentence, advice = _blame(holder, "`.item()`")
    return Finding("memory_leak", "warning", sentence, _facts(holder), advice, holder.get("location"))


def _facts(holder: dict[str, Any]) -> dict[str, Any]:
    return {key: holder[key] for key in ("variable", "code", "items", "held_bytes") if key in holder}


def _blame(holder: dict[str, Any], instead: str) -> tuple[str, str]:
    """A sentence on the variable that grows, and the advice."""
    name, fed = holder["variable"], f", from `{holder['code']}`" if "code" in holder else ""
    if holder["holds"] == "sum":
        return f"`{name}` keeps the graph of every step{fed}.", f"Add the value's {instead} to it instead."
    if holder["holds"] == "average":
        return f"`{name}` keeps the graph of every step{fed}.", "Call `.detach()` on what goes into it."
    if holder["holds"] == "figures":
        return (
            f"pyplot holds {format_count(holder['items'], 'figure')} that were never closed{fed}.",
            "Call `plt.close(fig)` once each is saved or shown. Or draw into one figure again.",
        )
    if holder["holds"] == "tensors":
        size = f"{format_bytes(holder['bytes'])} in {format_count(holder['tensors'], 'tensor')}"
        advice = f"Keep less in `{name}`, or empty it once it has been used."
        if holder["is_module"]:
            advice = f"Remove the hook, or empty the attribute, with which `{name}` keeps tensors."
        elif holder["type"] == "itertools.cycle":
            advice = (
                "Restart the loader in a generator instead: `while True: yield from loader`. "
                "`itertools.cycle` keeps every batch, and repeats the first epoch's order and augmentation."
            )
        return f"`{name}` ({holder['type']}) has grown to {size}{fed}.", advice
    size = f" and {format_bytes(holder['held_bytes'])}" if holder["held_bytes"] >= 1e6 else ""
    sentence = f"`{name}` has gained {format_count(holder['items'], 'item')}{size}{fed}."
    if holder["holds"] == "graphs":
        return (
            f"{sentence} Each keeps its graph.",
            f"Keep a number's {instead}, and a tensor's `.detach().cpu()`.",
        )
    if holder["holds"] == "views":
        return (
            f"{sentence} They are slices, {format_bytes(holder['used_bytes'])} in all, and each keeps "
            "the whole tensor that it was cut from.",
            "Call `.clone()` on each slice that you keep.",
        )
    return sentence, f"Keep less in `{name}`, or empty it once it has been used."


def _leak(window: Window, growth: _Growth, room: float | None, where: str, rss: bool) -> Finding:
    message = (
        f"{f'{where} memory' if where else 'Memory'} grows by {format_bytes(growth.per_step)} a step "
        f"({format_bytes(growth.grown)} so far)."
    )
    evidence: dict[str, Any] = {"bytes_per_step": growth.per_step, "grown_bytes": growth.grown}
    severity: Severity = "warning"
    if room:
        left = evidence["steps_left"] = int(max(room - growth.level, 0) / growth.per_step)
        message += f" At this rate it runs out in about {format_count(int(float(f'{left:.2g}')), 'step')}."
        planned = window.state.get("total_steps", 0) - (window.start + len(window))
        if left < planned or window.state.get("error", {}).get("out_of_memory"):
            severity = "critical"
    # On the host even a tiny tensor that is kept can pin the heap around it, and reading it costs no sync.
    instead = "`loss.detach()`" if window.on_cuda else "`loss.item()`"
    holder = seen(window, "memory_leak") or {}
    place = {} if where == "Host" else _place_of_growth(window)
    if place:
        evidence.update(place)
        phase = "" if place["phase"] == "other" else f"during {part_name(place['phase'])}, "
        message += f" It comes {phase}with {place['place']}."
    if holder and _accounts_for(holder, growth, rss):
        sentence, advice = _blame(holder, instead.replace("loss", ""))
        evidence.update(_facts(holder))
        # A replay buffer or a queue of features, while it fills.
        full = holder["held_bytes"] / holder["items"] * holder["max_items"] if "max_items" in holder else None
        if full and holder["holds"] == "data" and room and growth.level + full - holder["held_bytes"] < room:
            severity, advice = "info", "It fits in memory. Lower its `maxlen` if you need the room."
            message = f"Memory grows while `{holder['variable']}` fills, to about {format_bytes(full)}."
            del evidence["steps_left"]
        location = holder.get("location") or place.get("place")
        return Finding("memory_leak", severity, f"{message} {sentence}", evidence, advice, location)
    when = "on each call there" if place else "from step to step"
    if rss:
        advice = (
            f"Look for what is kept {when}: no variable was seen to hold it, so it may be a library's cache, "
            "and need not be tensors. A dataset that caches its samples, or maps a file, also grows until "
            "all of it has been read. `--lines` (`lines=True`) shows what each line leaves behind."
        )
    else:
        advice = (
            f"Look for tensors that are kept {when}, as by `losses.append(loss)` or `total += loss`, and "
            f"keep {instead} instead. `%gpumem` (`nbtrain.holders()`) names the variables that hold memory."
        )
    return Finding("memory_leak", severity, message, evidence, advice, place.get("place"))


def _accounts_for(holder: dict[str, Any], growth: _Growth, rss: bool) -> bool:
    # A graph's own nodes are on the host, and are too small and many to be weighed.
    if holder["holds"] == "average" or (rss and holder["holds"] in ("sum", "graphs")):
        return True
    # `share` is of the growth until it was last seen, since a function's variables go when it returns.
    share: float = max(holder.get("share", 0), holder.get("held_bytes", 0) / growth.grown)
    return share >= 0.25 and (rss or holder["holds"] != "figures")


def _place_of_growth(window: Window) -> dict[str, str]:
    """Work that only some steps have, such as a validation or a plot, after which memory stays higher."""
    places, steps, levels = window.places, window["step"], window["end_bytes"]
    known = np.isfinite(levels) & ~window.warming_up
    steps, rises = steps[known][1:], np.diff(levels[known])
    in_step, best, found = places["when"] == "step", PLACE_STEPS, {}
    for location in set(places["location"][in_step].tolist()) - {""} if rises.sum() > 0 else ():
        rows = in_step & (places["location"] == location)
        # Memory is read after the update, so what follows that shows in the next step.
        own = np.unique(places["step"][rows])
        near = np.isin(steps, [*own, *own + 1])
        if len(own) >= REPEATS and near.mean() < best and rises[near].sum() >= PLACED_SHARE * rises.sum():
            best, found = float(near.mean()), {"phase": str(places["part"][rows][0]), "place": location}
    return found


def _left_in_cycles(window: Window) -> Finding | None:
    """The garbage collector frees them now and then, so the lowest level need not rise."""
    cycle, levels = seen(window, "output_on_context"), measured(window["end_bytes"])
    if cycle is None or len(levels) < 3 or (grown := float(levels[1:].max() - levels[1])) < _floor(window):
        return None
    return report(
        "memory_leak",
        "warning",
        f"Memory rises by up to {format_bytes(grown)}. `{cycle['function']}` stores its output in "
        f"`{cycle['variable']}`, which is a reference cycle, so each step's graph waits for the garbage "
        "collector.",
        "Store it with `ctx.save_for_backward`, and read it from `ctx.saved_tensors`.",
        {**cycle, "grown_bytes": grown},
    )


def _piled_up(window: Window) -> Finding | None:
    """A pass over a loader keeps something large of every batch, until it ends."""
    if (pile := seen(window, "pile_up")) is None:
        return None
    each, batches = pile["bytes_per_batch"], pile["batches"]
    failed = bool(window.state.get("error", {}).get("out_of_memory"))
    usual = median(window["peak_bytes"]) if window.state.get("optimizers") else None
    # Collecting predictions is what a run with no training is for.
    if not failed and (usual is None or each * batches < max(PILE_NOTE_SHARE * usual, LEAK_RSS_BYTES)):
        return None
    what = "validation" if np.nansum(window["eval_ms"]) else "a pass with no training"
    message = (
        f"In {what}, `{pile['variable']}` keeps {format_bytes(each)} of every batch, which makes "
        f"{format_bytes(each * batches)} over {batches:,} batches (in the loop at {pile['holder_location']})."
    )
    if usual:
        message += f" Training itself peaks at {format_bytes(usual)}."
    advice = (
        "Keep only what the metric needs of each batch, such as its `argmax`. Or update it batch by batch."
    )
    if "transformers/trainer" in pile["holder_location"]:
        advice = (
            "Pass the Trainer `preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1)`. With "
            "`compute_metrics` it keeps all the logits. Or set `batch_eval_metrics=True`."
        )
    elif window.on_cuda:
        advice += " Or move them off the GPU with `.cpu()`."
    severity: Severity = "warning" if each * batches >= PILE_SHARE * (usual or 0) else "info"
    return report(
        "memory_leak", "critical" if failed else severity, message, advice, {**pile, "phase": "eval"}
    )
