"""Notes each storage when an operator first shows it, and its death through a weak reference.

It sees neither inside an operator, such as cuDNN's workspace, nor the buffers of a compiled graph.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from sys import _getframe
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, is_grad_enabled, nn
from torch.optim import Optimizer

from nbtrain.capture.log import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, OVERHEAD
from nbtrain.capture.measurements.batches import tensors_of
from nbtrain.capture.source.lines import NOWHERE, Line, is_users
from nbtrain.devices import autograd_graph, clock, torch_compat
from nbtrain.devices.torch_compat.tensors import inner_tensors, own_storage, watch_operators

# Births and deaths. Each takes about 200 bytes to remember.
MAX_EVENTS = 1_000_000
_PLAIN = frozenset({Tensor, nn.Parameter})
_SEQUENCES = frozenset({list, tuple})
_NUMBERS = frozenset({int, float, bool, type(None)})
_PRODUCTS = frozenset(
    map(id, (torch.ops.aten.prod.default, torch.ops.aten.prod.dim_int, torch.ops.aten.cumprod.default))
)
_PRODUCT_NODES = ("ProdBackward", "CumprodBackward")
_LASTING = ("weights", "gradients", "optimizer")

Place = tuple[str, Line]  # the module and the user's line
NO_PLACE: Place = ("", NOWHERE)
Levels = NDArray[np.int64]


class Life(weakref.ref[Any]):
    """One storage. `born` and `died` are positions among the tracer's events."""

    __slots__ = ("born", "device", "died", "dtype", "kind", "maker", "phase", "place", "shape", "size")
    born: int
    died: int
    size: int
    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    kind: str
    phase: int  # in which it was first seen
    maker: Any  # an operator, or the class of an autograd node; None if it was made out of sight
    place: Place


class Mark(NamedTuple):
    at: int
    phase: int
    label: Any


class Tracer:
    """Its owner tells it the phases, the module that runs, and what is a model, an optimizer or a batch."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self.lives: list[Life] = []
        self.events: list[float | Life] = [clock.now()]  # a birth's or a mark's time, or the life that ended
        self.marks: list[Mark] = []
        self.on = True
        self.phase, self.module = OTHER, ""
        self.since = 0  # what was made out of sight counts from this event on
        self.failure: tuple[int, Any, Place] | None = None  # of the latest operator that raised
        self.has_seen_a_step = False
        self._on_error, self._end = on_error, self.events.append
        self._known: dict[int, Life] = {}  # by the id of the storage, which torch keeps for its lifetime
        self._places: dict[int, Place] = {}  # by the number of autograd's node
        self._parameters: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._saw_product = False
        self._models: set[int] = set()
        self._update_place: Place | None = None
        self._next_node = torch_compat.SEQUENCE_NUMBER.get()
        self._current_node = torch_compat.CURRENT_NODE.get()

    def start(self, depth: int, undo: Callable[[Callable[[], None]], object]) -> None:
        """Begin above so many dispatch modes. `undo` is given what stops it."""

        def keep(stop: Callable[[], None]) -> None:
            self._stop = stop
            undo(stop)

        watch_operators(self._dispatcher(), depth, keep)

    # ---- What its owner knows

    def mark(self, phase: int, label: Any = None) -> None:
        if self.phase == BACKWARD != phase:
            self.note_gradients()
        self.phase, self._update_place = phase, ("", _user_line()) if phase == OPTIMIZER else None
        self.marks.append(Mark(len(self.events), phase, label))
        self.events.append(clock.now())

    def note_model(self, model: nn.Module) -> None:
        if id(model) not in self._models:
            self._models.add(id(model))
            self.note([*model.parameters(), *model.buffers()], "weights")
            self.note_gradients()

    def before_backward(self, roots: Sequence[Any]) -> None:
        """Under a dispatch mode, products use a formula that rounds otherwise. So they run without it.

        Autograd puts the mode back after each node.
        """

        def note_results(results: Any, _: Any) -> None:
            known, node = len(self.lives), self._current_node()
            self._meet(results, type(node))
            self._describe(self.lives[known:], None, None)

        for node in autograd_graph.walk(roots) if self._saw_product else ():
            if type(node).__name__.startswith(_PRODUCT_NODES):
                node.register_prehook(lambda _: self._stop())
                node.register_hook(note_results)

    def note_gradients(self) -> None:
        self.note([each.grad for each in self._parameters.values() if each.is_leaf], "gradients")

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self.note([each for group in optimizer.param_groups for each in group["params"]], "weights")
        states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        self.note([each for state in states for each in state.values()], "optimizer")

    def note_batch(self, batch: Any) -> None:
        """A slice of a whole dataset is left as it is."""
        for tensor in tensors_of(batch):
            life = None if tensor.requires_grad else self._meet([tensor])
            if life and life.kind not in _LASTING and life.size <= 2 * tensor.numel() * tensor.element_size():
                life.kind = "batch"

    def note(self, values: Iterable[Any], kind: str) -> None:
        """Those that are new to the tracer were there from its start."""
        since, self.since, found, known = self.since, 0, list[Life](), len(self.lives)
        self._meet(values, found=found)
        self.since = since
        for life in found if kind in _LASTING else self.lives[known:]:
            life.kind = kind

    # ---- Operators

    def _dispatcher(self) -> Callable[..., Any]:
        lives, meet, places, next_node = self.lives, self._meet, self._places, self._next_node
        lift = torch.ops.aten.lift_fresh.default

        def dispatch(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            __tracebackhide__ = True
            try:
                result = func(*args, **kwargs) if kwargs else func(*args)
            except Exception:
                self.failure = len(self.events), func, self._origin(func)[1]
                raise
            in_place = args and result is args[0]
            # An optimizer's many small operators work on tensors that `note_optimizer` finds.
            if not self.on or (in_place and self.phase == OPTIMIZER):
                return result
            try:
                # `torch.tensor` and `from_numpy` make their tensor first, and then show it to an operator.
                source, known = None if (fresh := func is lift) else meet(args), len(lives)
                if fresh or not in_place:
                    meet((result,), func)
                if len(lives) > known:
                    self._describe(lives[known:], func, source)
                elif is_grad_enabled() and (node := next_node() - 1) not in places:
                    places[node] = self.module, _user_line()
            except Exception as error:
                self.on = False
                self._on_error(error)
            return result

        return dispatch

    def _meet(self, values: Iterable[Any], maker: Any = None, found: list[Life] | None = None) -> Life | None:
        """Add the storages that are new. Returns the first tensor's."""
        first = None
        for value in values:
            if (kind := type(value)) in _NUMBERS:
                continue
            if kind in _SEQUENCES:
                life = self._meet(value, maker, found) if value and type(value[0]) is not int else None
            elif kind not in _PLAIN and not (issubclass(kind, Tensor) and not nn.parameter.is_lazy(value)):
                continue
            elif (storage := own_storage(value)) is None:
                if isinstance(value, nn.Parameter):
                    self._parameters[id(value)] = value
                life = self._meet(inner_tensors(value) or (), maker, found)
            else:
                life, size = self._known.get(id(storage)), storage.nbytes()
                if life is None or life() is not storage or life.size != size:
                    life = self._add(value, storage, maker)
                if found is not None:
                    found.append(life)
                    if isinstance(value, nn.Parameter):
                        self._parameters[id(value)] = value
            first = first or life
        return first

    def _add(self, tensor: Tensor, storage: Any, maker: Any) -> Life:
        earlier, events = self._known.get(id(storage)), self.events
        life = self._known[id(storage)] = Life(storage, self._end)
        life.size, life.dtype, life.device = storage.nbytes(), tensor.dtype, tensor.device
        whole = not tensor.is_nested and tensor.nbytes == life.size
        life.shape = tensor.shape if whole else (life.size // tensor.element_size(),)
        life.kind, life.phase, life.maker, life.place, life.born = (
            "other",
            self.phase,
            maker,
            NO_PLACE,
            self.since,
        )
        resized = earlier is not None and earlier() is storage
        if earlier is not None and resized:
            events.append(earlier)
            life.kind = earlier.kind
        if resized or maker is not None:
            life.born = len(events)
            events.append(clock.now())
        elif isinstance(tensor, nn.Parameter):
            life.kind, life.born, self._parameters[id(tensor)] = "weights", 0, tensor
        elif self.since and self.phase in (FORWARD, BACKWARD):
            # A compiled graph's buffer shows only once an operator takes it. In a first step it may be older.
            life.born, life.kind = len(events), "activations" if self.has_seen_a_step else "other"
            events.append(clock.now())
        self.lives.append(life)
        self.on &= len(events) < MAX_EVENTS
        return life

    def _origin(self, func: Any) -> tuple[Any, Place]:
        """What backward makes is booked to its forward's place. A checkpoint's repeat has gradients on."""
        if self._update_place is not None:
            return func, self._update_place
        if is_grad_enabled():
            place = self.module, _user_line()
            self._places.setdefault(self._next_node() - 1, place)
            return func, place
        if (node := self._current_node()) is None:
            return func, (self.module, _user_line())
        return type(node), self._places.get(torch_compat.node_number(node), NO_PLACE)

    def _describe(self, lives: list[Life], func: Any, source: Life | None) -> None:
        maker, place = self._origin(func)
        self._saw_product |= id(func) in _PRODUCTS
        if maker is not func or self.phase in (OPTIMIZER, OVERHEAD):
            kind = "temporary"
        elif self.phase == DATA or (self.phase == OTHER and source is not None and source.kind == "batch"):
            kind = "batch"
        else:
            kind = "activations"
        for life in lives:
            life.kind, life.maker, life.place = kind, maker, place

    # ---- Afterwards

    def settle(self, device: torch.device) -> list[Life]:
        """The lives on a device, each with `died`. For those still alive that is after the last event."""
        events = self.events[:]
        for life in self.lives:
            life.died = len(events)
        for at, event in enumerate(events):
            if isinstance(event, Life):
                event.died = min(event.died, at)
        # MPS has no index as a device, and the index 0 on a tensor.
        names = {device, torch.device(device.type, device.index or 0)}
        return [life for life in self.lives if life.size and life.device in names]


def levels_of(born: Levels, died: Levels, sizes: NDArray[Any], events: int) -> Levels:
    """The bytes that are alive after each event."""
    change = np.bincount(born, sizes, events + 1) - np.bincount(died, sizes, events + 1)
    return change[:events].cumsum().astype(np.int64)


def _user_line() -> Line:
    frame: Any = _getframe(2)
    while frame is not None:
        if is_users(filename := frame.f_code.co_filename):
            return filename, frame.f_lineno
        frame = frame.f_back
    return NOWHERE
