"""Weighs what variables reach, with the walk of `%gpumem`, and finds what piles up during a validation."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import DataLoader

from nbtrain.capture.checks.check import Check, user_place
from nbtrain.capture.log import Epoch
from nbtrain.capture.measurements.batches import first_tensor
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.sampling import Look
from nbtrain.capture.source.lines import describe, is_users
from nbtrain.capture.source.variables import loop_frames, own_variables
from nbtrain.memory import roots
from nbtrain.memory.reach import StorageWalker
from nbtrain.record.state import is_rss

# A walk looks at so many objects of one variable, and of all. A variable that has more is not weighed.
_MAX_OBJECTS, _MAX_WALK = 20_000, 100_000
# A longer list is a dataset. If it does grow, counting its items shows that.
_MAX_ITEMS = 2000
_MAX_ATTRIBUTES = 64
_MAX_FRAMES = 4
_MAX_CALLS = 2000
# A walk is worth its milliseconds after this rise. RSS also moves with the C library's heap.
_MIN_RISE_BYTES, _MIN_RSS_RISE_BYTES = 2e6, 16e6
# Memory is read at this batch of a pass, and then whenever their number has doubled, up to the second.
_FIRST_BATCH, _LAST_BATCH = 2, 256
# Beside the pixels, a figure's artists take about this much.
_FIGURE_BYTES = 500_000


class Weight(NamedTuple):
    type: str
    is_module: bool
    tensors: int
    bytes: int


Weights = dict[str, Weight]


def min_rise(recorder: Recorder) -> float:
    return _MIN_RSS_RISE_BYTES if is_rss(recorder.rank.state.get("memory_source")) else _MIN_RISE_BYTES


def _attributes(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Those of the user's own objects and classes, which say more than the whole does."""
    kind = value if issubclass(type(value), type) else type(value)
    file = vars(sys.modules.get(kind.__module__, sys)).get("__file__")
    if kind.__module__ == "__main__" or (file and is_users(file)):
        try:
            attributes = vars(value) if kind is value else object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        own = set(vars(nn.Module())) if issubclass(kind, nn.Module) else ()
        for key, item in list(islice(attributes.items(), _MAX_ATTRIBUTES)):
            if key not in own and not key.startswith("__"):
                yield f"{name}.{key}", item


def weigh(variables: Mapping[str, Any]) -> Weights:
    """The tensors that each variable keeps alive. What several share counts for the first."""
    named = [*(each for item in variables.items() for each in _attributes(*item)), *variables.items()]
    # What a function's closure holds may have a name of its own.
    named.sort(key=lambda item: type(item[1]) in (FunctionType, MethodType))
    long = [value for _, value in named if type(value) in (list, tuple, dict) and len(value) > _MAX_ITEMS]
    walker = StorageWalker([*roots.barriers(roots.current_shell()), variables, *long])
    weights, left = {}, _MAX_WALK
    for name, value in named:
        claim = walker.claim(name, value, limit := min(left, _MAX_OBJECTS))
        left -= claim.objects
        if claim.objects < limit:
            kind = type(value)
            label = f"{kind.__module__}.{kind.__name__}" if kind.__module__ == "itertools" else kind.__name__
            sizes = [each.nbytes for each in claim.storages]
            weights[name] = Weight(label, issubclass(kind, nn.Module), len(sizes), sum(sizes))
    return weights


def gained(before: Weights, after: Weights, rise: float, swing: float = 1.0) -> dict[str, Any] | None:
    """The variable that gained most between two walks, if that is much of what memory rose by.

    One that holds no more tensors must have grown more than `swing` times, as a longer batch's output does.
    """
    gains = {name: weight.bytes - before[name].bytes for name, weight in after.items() if name in before}
    grown = (
        name
        for name in gains
        if after[name].tensors > before[name].tensors or after[name].bytes > swing * before[name].bytes
    )
    name = max(grown, key=gains.__getitem__, default="")
    # What one variable gains, another may have let go of.
    if not name or rise <= 0 or min(gains[name], sum(gains.values())) < rise / 4:
        return None
    return {
        "variable": name,
        "holds": "tensors",
        **after[name]._asdict(),
        "held_bytes": gains[name],
    }


def open_figures() -> list[int]:
    """About how many bytes each of pyplot's figures takes, once it has been drawn."""
    # The public way to a figure would make it the current one.
    registry = getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
    boxes = [each.canvas.figure.bbox for each in registry.get_all_fig_managers()] if registry else []
    return [int(4 * box.width * box.height) + _FIGURE_BYTES for box in boxes]


class PileUpCheck(Check):
    """Follows memory through a pass over a loader that does not train. A library's variables count too."""

    title = "The search for what piles up in validation"

    def install(self) -> None:
        self.look = Look(first=8, growth=2, share=float("inf"))
        self._epoch: Epoch | None = None
        self.fetches.on_iterate.append(self.guarded(self._on_iterate))

    def _on_iterate(self, loader: DataLoader[Any], iterator: Any, epoch: Epoch) -> None:
        if not epoch.loader.info.get("training") and self.scheduler.due(self.look):
            self.close()
            self._epoch, self._passes, self._next_batch = epoch, self.backward.passes, _FIRST_BATCH
            self._level: int | None = None
            self._weighed: tuple[Weights, int, int] | None = None  # with the level and the batch
            self._calls = 0
            self._sizes: set[int] = set()  # of the model's input
            self.listen(self.fetches, "on_batch", self._on_batch)
            self.listen(self.forward, "on_begin", self._on_forward)
            self.listen(self.backward, "on_begin", lambda roots: self.close())

    def _on_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._calls += 1
        if self._calls > _MAX_CALLS:
            self.close()
        elif (tensor := first_tensor([*args, kwargs])) is not None:
            self._sizes.add(tensor.numel() or 1)

    def _on_batch(self, batch: object, epoch: Epoch) -> None:
        reading = self.recorder.tracker.reading
        # With gradients on, it is the graphs that pile up, and that is a finding of its own.
        if self.backward.passes != self._passes or epoch.batches > _LAST_BATCH or self.forward.unused_graphs:
            self.close()
        elif epoch is self._epoch and epoch.batches >= self._next_batch and reading is not None:
            self._next_batch, level = epoch.batches * 3 // 2, reading.end_bytes
            self._level = level if self._level is None else self._level
            if level - self._level >= min_rise(self.recorder) and not self.recorder.tracker.capturing:
                with self.recorder.own_work():
                    self._walk(level, epoch)
                self._level = level

    def _walk(self, level: int, epoch: Epoch) -> None:
        variables: dict[str, Any] = {}
        homes: dict[str, str] = {}
        for frame in loop_frames(_MAX_FRAMES):
            home = describe((frame.f_code.co_filename, frame.f_lineno))
            for name, value in own_variables(frame).items():
                if not name.startswith("_") and name not in variables and name not in ("In", "Out"):
                    variables[name], homes[name] = value, home
        weights = weigh(variables)
        self._weighed = before, first_level, first_batch = self._weighed or (weights, level, epoch.batches)
        # A tenth more, for the position that a shift drops, or the token that a model adds.
        swing = 1.1 * max(self._sizes, default=1) / min(self._sizes, default=1)
        facts = gained(before, weights, level - first_level, swing)
        if facts is None:
            return
        self.close()
        each = facts["held_bytes"] // (epoch.batches - first_batch)
        batches = epoch.loader.info.get("length") or epoch.batches
        known = self.recorder.rank.state.get("learning", {}).get("pile_up", {})
        if each * batches > known.get("bytes_per_batch", 0) * known.get("batches", 0):
            name = facts["variable"]
            holder = {"variable": name, "holder_location": homes[name.partition(".")[0]]}
            self.say("pile_up", {**holder, "bytes_per_batch": each, "batches": batches, **user_place()})
