"""Finds the variable that grows through a run, and the line that feeds it."""

from __future__ import annotations

import math
import re
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from nbtrain.capture.checks.check import Check, is_plain, users_forward
from nbtrain.capture.checks.weighing import Weights, gained, min_rise, open_figures, weigh
from nbtrain.capture.sampling import Look
from nbtrain.capture.source.feeding import defined_in, feeding_line, only_line
from nbtrain.capture.source.lines import Line, code_of, describe
from nbtrain.capture.source.variables import user_frames, visible_variables
from nbtrain.devices import clock, torch_compat
from nbtrain.devices.autograd_graph import parents_of, walk
from nbtrain.devices.torch_compat import node_number, own_buffers
from nbtrain.frames import variables_of
from nbtrain.memory.reach import StorageWalker

_CONTAINERS = (list, dict, deque, set)
_NEW_FIGURE = re.compile(r"^[^#]*\b(plt|pyplot)\.(figure|subplots|subplot_mosaic)\(")
# Fewer or smaller figures are results that the user wants to see.
_MIN_FIGURES, _MIN_FIGURE_BYTES = 4, 16e6
_MAX_PARTS = 64
_MAX_SOURCES = 32
_MAX_MODELS = 8
_SAMPLED_ITEMS = 4
_SAMPLED_PARTS = 12
_MIN_BYTES = 1e6
_VIEW_FACTOR = 4  # a slice that keeps so many times its own size alive is worth copying
_MIN_RISE_BYTES = 4e6
_LONG_RUN_S = 5.0
_CHAINED_STEPS = 8
_MAX_LINKS = 20_000
_MAX_NODES = 2000


def _parts(name: str, value: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """The containers and tensors in a variable, in its attributes and in its small dicts."""
    kind = type(value)
    if issubclass(kind, (Tensor, *_CONTAINERS)):
        yield name, value
        if depth and issubclass(kind, dict) and dict.__len__(value) <= _MAX_PARTS:
            for key, item in list(dict.items(value)):
                if type(key) is str:
                    yield from _parts(f"{name}[{key!r}]", item, 0)
    elif depth and kind.__module__ not in ("builtins", "nbtrain") and not issubclass(kind, type | Optimizer):
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        for key, item in list(islice(attributes.items(), _MAX_PARTS)):
            if not key.startswith("_"):
                yield from _parts(f"{name}.{key}", item, depth - 1)


def _plain(container: Any) -> Any:
    """Its built-in type, whose methods run no code of the user's."""
    return next(kind for kind in _CONTAINERS if issubclass(type(container), kind))


def _last_items(container: Any, count: int) -> list[Any]:
    kind = _plain(container)
    items: Any = dict.values(container) if kind is dict else container
    return list(islice(set.__iter__(items) if kind is set else type(items).__reversed__(items), count))


def _graph_age(item: Any) -> float:
    """The number of the oldest last node of the item's graphs."""
    parts = item.values() if type(item) is dict else item if type(item) in (list, tuple) else (item,)
    nodes = (part.grad_fn for part in islice(parts, _MAX_PARTS) if isinstance(part, Tensor))
    return min((node_number(node) for node in nodes if node is not None), default=math.inf)


def _chains_back(node: Any, mark: int) -> bool:
    """Whether its graph is a long sum that began before the node with this number, and went on after it."""
    if node_number(node) < mark:
        return False
    for links in range(_MAX_LINKS):
        node = min(parents_of(node), key=node_number, default=None)
        if node is None or node_number(node) < mark:
            return node is not None and links >= _CHAINED_STEPS // 2
    return False


def _reaches_back(tensor: Tensor, mark: int) -> bool:
    """Whether its graph began before the node with this number, and has grown ever since."""
    numbers = [node_number(node) for node in islice(walk([tensor]), _MAX_NODES)]
    # A fresh graph that uses one old tensor, such as a copy of the first weights, has nothing in between.
    return min(numbers, default=mark) < mark and any(
        mark <= each < (mark + numbers[0]) / 2 for each in numbers
    )


class LeakCheck(Check):
    """Counts the items in the user's containers, at the start and then rarely. It keeps only their ids.

    While memory rises, it also weighs all that the other variables reach.
    """

    title = "The search for the variable that grows"

    def install(self) -> None:
        self._lengths: dict[int, int] = {}  # at first sight, by the container's id
        self._tensors: dict[str, tuple[int, int]] = {}  # rows and bytes at first sight, by name
        self._sources: dict[str, None] = {}
        self._globals: dict[str, Any] = {}  # a cell's code has ended by the time of the last census
        self._next_node = torch_compat.SEQUENCE_NUMBER.get()
        # Passes, updates and the next node.
        self._marks: deque[tuple[int, int, int]] = deque(maxlen=_CHAINED_STEPS + 1)
        self._first_level: int | None = None  # of memory, a few steps into the run
        self._weighed: tuple[Weights, int] | None = None  # the first time, and the level of memory then
        self._weighed_at = 0  # the level at the latest
        self._figures = len(open_figures())
        self._found: dict[str, dict[str, Any]] = {}
        self._lines: dict[str, Line] = {}
        self.listen(self.backward, "on_begin", self._on_early_backward)
        self.scheduler.repeat(Look(first=0, gap=_CHAINED_STEPS, growth=1.1, share=math.inf), self._mark_again)
        self.scheduler.repeat(
            Look(first=0, next_at=16, growth=1.5, share=math.inf), self.guarded(self._look_if_risen)
        )
        self._counting = Look(first=0, growth=2)
        # A census takes about a millisecond, which a short run pays only if its memory has risen.
        self.scheduler.repeat(
            Look(first=0, next_at=16, growth=2, ready_at=clock.now() + _LONG_RUN_S, wait_s=_LONG_RUN_S),
            self.guarded(self._census),
        )
        self.recorder.on_stop.append(self.guarded(self._last_census))
        self.undo(lambda: setattr(self, "_globals", {}))

    def keeping_line(self) -> Line | None:
        """The line that feeds the variable which has grown most, by a census that is taken now."""
        self._census()
        worst = max(self._found.values(), key=_weight, default=None)
        return self._lines.get(worst["variable"]) if worst and _weight(worst) >= _MIN_BYTES else None

    def _on_early_backward(self, roots: object) -> None:
        if not self._marks:
            self._mark()
            with self.recorder.own_work():
                self._census()
        elif self.backward.passes >= self._marks[0][0] + _CHAINED_STEPS:
            self._first_level = self._level()
            self.close()
            # A function's running sum is gone by the last census, which may be a short run's only other.
            with self.recorder.own_work():
                for frame in islice(user_frames(), 2):
                    for name, value in variables_of(frame).items():
                        if type(value) is Tensor and not name.startswith("_") and self._is_running_sum(value):
                            self._keep({"variable": name, "holds": "sum"}, value)
                self._check_layers()

    def _mark(self) -> None:
        self._marks.append((self.backward.passes, self.recorder.updates, self._next_node()))

    def _mark_again(self) -> None:
        if self._marks:
            self._mark()

    def _level(self) -> int | None:
        reading = self.recorder.tracker.reading
        return reading and reading.end_bytes

    def _look_if_risen(self) -> None:
        first, now = self._first_level, self._level()
        if first is not None and now is not None and now - first > _MIN_RISE_BYTES:
            if self.scheduler.due(self._counting):
                self.scheduler.charged(self._counting, self._census)()
            self._weigh_if_risen(first, now)

    def _weigh_if_risen(self, first: int, now: int, *, ending: bool = False) -> None:
        """Each walk needs a rise half as large as all before it, so even a long leak gets few."""
        last = self._weighed_at or first
        counted = (_weight(each) for each in self._found.values() if each["holds"] != "tensors")
        wanted = max(min_rise(self.recorder), 0 if ending else (last - first) / 2)
        if max(counted, default=0) >= (now - first) / 2 or now - last < wanted:
            return
        self._count_figures()
        variables = self._variables()
        weights, self._weighed_at = weigh(variables), now
        self._weighed = before, level = self._weighed or (weights, now)
        if facts := gained(before, weights, now - level):
            name = facts["variable"]
            facts["share"] = min(facts["held_bytes"] / (now - level), 1.0)
            fetch = re.compile(rf"\bnext\({re.escape(name)}\b|\bin (\w+\()?{re.escape(name)}\b")
            line = only_line(fetch, [*self._sources]) if facts["type"] == "itertools.cycle" else None
            if self._found.get(name, facts)["holds"] == "tensors":
                self._keep(facts, variables.get(name.rpartition(".")[0]), line)

    def _count_figures(self) -> None:
        """pyplot keeps every figure until it is closed, and no variable need lead to it."""
        sizes = open_figures()[self._figures :]
        if len(sizes) >= _MIN_FIGURES and sum(sizes) >= _MIN_FIGURE_BYTES:
            facts = {"variable": "pyplot", "holds": "figures", "items": len(sizes), "held_bytes": sum(sizes)}
            self._keep(facts, None, only_line(_NEW_FIGURE, [*self._sources]))

    def _last_census(self) -> None:
        if self.backward.passes >= _CHAINED_STEPS:
            self._census()
            self._count_figures()
            if self._weighed and self._first_level is not None:
                self._weigh_if_risen(self._first_level, self._level() or 0, ending=True)

    def _variables(self) -> dict[str, Any]:
        frames = list(islice(user_frames(), _MAX_SOURCES))
        self._sources.update(dict.fromkeys(frame.f_code.co_filename for frame in frames))
        self._globals = self._globals or (frames[0].f_globals if frames else {})
        variables = {**self._globals, **visible_variables(), **self._layers()}
        return {
            name: value
            for name, value in variables.items()
            if isinstance(name, str) and not name.startswith("_") and name not in ("In", "Out")
        }

    def _census(self) -> None:
        self._check_layers()
        seen, grown, in_dict = set(), [], ""
        for variable, value in self._variables().items():
            for name, part in _parts(variable, value):
                if id(part) in seen:
                    continue
                seen.add(id(part))
                if isinstance(part, Tensor):
                    self._check_tensor(name, part, value)
                    continue
                length = _plain(part).__len__(part)
                # A list that a known dict has gained, as a defaultdict does, began empty.
                is_new = name.startswith(f"{in_dict}[")
                in_dict = name if isinstance(part, dict) and id(part) in self._lengths else in_dict
                if (added := length - self._lengths.setdefault(id(part), 0 if is_new else length)) > 0:
                    grown.append((name, part, added, value))
        self._lengths = {key: length for key, length in self._lengths.items() if key in seen}
        for name, part, added, owner in grown:
            if not any(other.startswith(f"{name}[") for other, *_ in grown):
                self._weigh(name, part, added, owner)

    def _layers(self, *, roots: bool = False) -> dict[str, nn.Module]:
        """The user's own layers inside the models, which no variable or attribute leads to."""
        return {
            path: layer
            for model in list(self.forward.models.known.values())[-_MAX_MODELS:]
            if (root := model.module()) is not None
            for path, layer in root.named_modules(prefix=model.variable or type(root).__name__)
            if (roots or layer is not root) and users_forward(layer)
        }

    def _check_layers(self) -> None:
        """A running average that is never detached keeps the graph of every step that went into it."""
        mark = self._old_mark()
        for path, layer in self._layers(roots=True).items() if mark else ():
            for key, value in [*vars(layer).items(), *own_buffers(layer).items()]:
                if type(value) is Tensor and _reaches_back(value, mark):
                    self._sources.update(dict.fromkeys(defined_in(layer)))
                    self._keep({"variable": f"{path}.{key}", "holds": "average"}, layer)

    def _check_tensor(self, name: str, tensor: Tensor, owner: object) -> None:
        if self._is_running_sum(tensor) and name not in self._found:
            self._keep({"variable": name, "holds": "sum"}, owner)
        elif is_plain(tensor) and tensor.ndim:
            rows, size = self._tensors.setdefault(name, (len(tensor), tensor.nbytes))
            # As by `kept = torch.cat([kept, new])`.
            if (added := len(tensor) - rows) > rows and (held := tensor.nbytes - size) >= _MIN_BYTES:
                self._keep({"variable": name, "holds": "data", "items": added, "held_bytes": held}, owner)

    def _old_mark(self) -> int:
        """A node from several backward passes ago. A graph that is older is not waiting for its own."""
        limit, now = self.backward.passes - _CHAINED_STEPS, self.recorder.updates
        # Meta-learning sums its tasks' losses over many inner passes, for one update.
        old = (
            node for passes, updates, node in self._marks if passes <= limit and not 0 < now <= updates + 1
        )
        return max(old, default=0)

    def _is_running_sum(self, tensor: Tensor) -> bool:
        node = tensor.grad_fn
        return node is not None and tensor.numel() == 1 and _chains_back(node, self._old_mark())

    def _weigh(self, name: str, container: Any, added: int, owner: object) -> None:
        items = _last_items(container, min(added, _SAMPLED_ITEMS) + 1)
        if all(type(item) in (int, float, bool) for item in items):
            return
        walker = StorageWalker([container])
        # What the items share, such as the weights in their graphs, is not growth.
        for module in self.forward.models:
            walker.claim("", list(module.parameters()))
        sizes = [_bytes(walker, item) for item in reversed(items)]
        sizes = sizes[1:] or sizes
        held = int(added * sum(sizes) / len(sizes))
        first = next(
            iter(dict.values(container))
            if isinstance(container, dict)
            else _plain(container).__iter__(container)
        )
        graph = _graph_age(first) < self._old_mark() and _graph_age(items[0]) < math.inf
        if held >= _MIN_BYTES or graph:
            facts: dict[str, Any] = {"variable": name, "holds": "graphs" if graph else "data", "items": added}
            if not graph and all(map(_is_small_view, items[: len(sizes)], reversed(sizes))):
                facts.update(holds="views", used_bytes=added * items[0].nbytes)
            if type(container) is deque and container.maxlen:
                facts["max_items"] = container.maxlen
            first_level, level = self._first_level, self._level()
            if first_level is not None and level is not None and level - first_level > _MIN_RISE_BYTES:
                facts["share"] = min(held / (level - first_level), 1.0)
            self._keep({**facts, "held_bytes": held}, owner)

    def _keep(self, facts: dict[str, Any], owner: object, line: Line | None = None) -> None:
        name = facts["variable"]
        earlier = self._found.get(name, {})
        if not earlier and (line := line or feeding_line(name, [*self._sources, *defined_in(owner)])):
            self._lines[name] = line
            facts.update(location=describe(line), code=code_of(line))
        self._found[name] = {**earlier, **facts}
        self.say("memory_leak", max(self._found.values(), key=_weight))


def _weight(facts: dict[str, Any]) -> int:
    return int(facts.get("held_bytes", 0))


def _is_small_view(item: Any, held_bytes: int) -> bool:
    return type(item) is Tensor and is_plain(item) and held_bytes >= _VIEW_FACTOR * item.nbytes


def _plain_bytes(item: Any, depth: int = 3) -> int:
    """Of the arrays, texts and numbers in it. A long list is weighed by its first few items."""
    if type(item) is np.ndarray:
        return item.nbytes
    if type(item) in (str, bytes, bytearray, float):
        return sys.getsizeof(item)
    if type(item) not in (list, tuple, dict) or not (item and depth):
        return 0
    parts = list(islice(item.values() if type(item) is dict else item, _SAMPLED_PARTS))
    return sum(_plain_bytes(part, depth - 1) for part in parts) * len(item) // len(parts)


def _bytes(walker: StorageWalker, item: Any) -> int:
    # The rows of one batch, as from `kept.extend(outputs)`, share its storage.
    least = item.nbytes if type(item) is Tensor and is_plain(item) else 0
    return max(_plain_bytes(item) + sum(storage.nbytes for storage in walker.claim("", item).storages), least)
