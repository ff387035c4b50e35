"""`--find-nan`: checks every operator's result, and follows bad values from where they arise to the loss."""

from __future__ import annotations

import math
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim import Optimizer

from nbtrain.capture.checks.check import Check, is_plain, user_place
from nbtrain.capture.checks.first_nan import bad_rows, is_mask
from nbtrain.capture.checks.graphs import leaves_of, nodes_of, operation_of
from nbtrain.capture.log import CHECKPOINT, COMM, DATA, OPTIMIZER, OVERHEAD, Epoch
from nbtrain.capture.measurements.batches import batch_length
from nbtrain.capture.measurements.models import plain_name, unwrapped
from nbtrain.capture.measurements.optimizers import parameters_of
from nbtrain.capture.source.lines import Stack, stack_from
from nbtrain.devices import torch_compat
from nbtrain.devices.torch_compat.tensors import (
    COMPILER_STANCE,
    DISPATCH_MODES,
    is_zero_tensor,
    watch_operators,
)
from nbtrain.frames import callers, variables_of
from nbtrain.patching import also_in_children

_SNAKE = re.compile("(?<=[a-z])(?=[A-Z])")
_MAX_TRACKED = 4096
_MAX_PLACES = 100_000
_UNCHECKED_PHASES = (DATA, OVERHEAD, CHECKPOINT, COMM)
# Their results hold whatever was in the memory before.
_UNINITIALIZED = ("empty", "new_empty", "resize", "set_")
# They write values that the user chose, and what they overwrite does not matter.
_FILLS = ("fill", "masked_fill", "index_fill", "full", "new_full", "scalar_tensor", "lift_fresh")
_OVERWRITES = ("copy_", "fill_", "zero_")

# The user's lines, and the outermost and innermost modules that were running.
_Place = tuple[Stack, "weakref.ref[nn.Module] | None", "weakref.ref[nn.Module] | None"]


@dataclass(frozen=True)
class _Origin:
    """Where values that are not finite arose."""

    operation: str
    place: _Place
    phase: str  # "forward", "backward" or "optimizer"; "inputs" or "weights" if they were there already
    value: str
    passes: int  # backward passes since the last update, which tells the micro-batch
    updates: int
    on_purpose: bool = False  # as in a mask
    after_mask: bool = False
    scalar: bool = False
    rows: tuple[int, ...] = ()  # of the batch


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        # One-byte floats have no `isfinite`.
        readable = value.is_floating_point() and value.element_size() > 1 and is_plain(value)
        if readable and value.numel() and not is_zero_tensor(value):
            yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)


def _is_bad(tensor: Tensor) -> bool:
    return not tensor.isfinite().all()


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _module_name(place: _Place, variables: dict[int, str | None]) -> str | None:
    outer, inner = (reference() if reference else None for reference in place[1:])
    if outer is None or inner is None:
        return None
    root = unwrapped(outer)[0]
    path = next((name for name, module in root.named_modules() if module is inner), None)
    if path is None:
        return type(inner).__name__
    label = variables.get(id(outer)) or type(root).__name__
    return plain_name(f"{label}.{path}" if path else label)


class NanOriginCheck(Check):
    """Code may make NaN and then mask it, so nothing is blamed until it reaches a loss or an update."""

    title = "The search for the first NaN"

    def wanted(self) -> bool:
        return self.recorder.options.find_nan

    def install(self) -> None:
        self._origins: dict[StorageWeakRef, _Origin] = {}
        self._places: dict[int, _Place] = {}  # by the number of autograd's node
        self._next_node = torch_compat.SEQUENCE_NUMBER.get()
        self._current_node = torch_compat.CURRENT_NODE.get()
        self._module_call = torch_compat.MODULE_PLAIN_CALL.get().__code__
        self._batch_size: int | None = None
        self._update_passes = 0
        self._found = self._noted = False
        self._paused = False
        self.listen(self.fetches, "on_batch", self._on_batch)
        self.listen(self.backward, "on_begin", self._on_backward)
        self.listen(self.updates, "on_begin", self._on_update)
        self.recorder.on_start.append(self._start)

    def _start(self) -> None:
        before, after, log = self.guarded(self._before), self.guarded(self._after), self.log

        def dispatch(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            __tracebackhide__ = True
            kwargs = kwargs or {}
            if self._found or self._paused or log.phase in _UNCHECKED_PHASES or log.thread is None:
                return func(*args, **kwargs)
            token = before(func, args, kwargs)
            result = func(*args, **kwargs)
            if token is not None:
                after(token, args, kwargs, result)
            return result

        # A compiled graph would hide its operators.
        if stance := self.optional(COMPILER_STANCE, "--find-nan does not see into compiled code"):
            self.patch(*COMPILER_STANCE.locate(), replace(stance, stance="force_eager"))
        watch_operators(dispatch, len(DISPATCH_MODES.get()()), lambda stop: self.undo(also_in_children(stop)))

    def _on_batch(self, batch: Any, epoch: Epoch) -> None:
        self._batch_size = batch_length(batch)

    def _before(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operator's name, what it writes in place, and its bad inputs if those may be overwritten."""
        name, written = torch_compat.operator_facts(func, args, kwargs)
        node = self._next_node() - 1
        if node not in self._places and self._current_node() is None:
            if len(self._places) >= _MAX_PLACES:
                self._places = dict(list(self._places.items())[_MAX_PLACES // 2 :])
            self._places[node] = self._here()
        if name is None or name.startswith(_UNINITIALIZED) or self.recorder.tracker.capturing:
            return None
        inputs = args[1:] if name in _OVERWRITES else (*args, *(v for k, v in kwargs.items() if k != "out"))
        return name, written, self._bad_inputs(name, inputs) if written else None

    def _bad_inputs(self, name: str, inputs: Any) -> list[tuple[_Origin, str]]:
        """Each one's origin, with the kind of value that it holds now."""
        found = []
        for tensor in filter(_is_bad, _tensors(inputs)):
            value = "NaN" if tensor.isnan().any() else "infinite"
            if (origin := self._origins.get(_storage(tensor))) is None:
                origin = self._new(name, value, "weights" if isinstance(tensor, nn.Parameter) else "inputs")
                mask = value == "infinite" and (tensor.numel() == 1 or is_mask(tensor))
                origin = self._with_rows(replace(origin, on_purpose=mask), tensor)
            found.append((origin, value))
        return found

    def _after(self, token: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name, written, inputs = token
        if isinstance(result, float) and math.isnan(result):
            self._note_read(args[0])
        outputs = list(_tensors([result, *written]))
        # Fused attention also returns statistics for its backward, which are infinite for a masked row.
        outputs = list(
            filter(_is_bad, outputs[:1] if "scaled_dot" in name and "back" not in name else outputs)
        )
        if not outputs:
            return
        if inputs is None:
            inputs = self._bad_inputs(name, (*args, *kwargs.values()))
        if len(self._origins) > _MAX_TRACKED:
            self._origins = {key: origin for key, origin in self._origins.items() if not key.expired()}
        for output in outputs:
            value = "NaN" if output.isnan().any() else "infinite"
            chosen = any(isinstance(each, float) and not math.isfinite(each) for each in args)
            # A NaN comes from a NaN; failing that, from an overflow; and a mask is never the cause of one.
            causes = [(each, now) for each, now in inputs if not each.on_purpose or now == value]
            causes.sort(key=lambda cause: (cause[1] != "NaN", cause[0].on_purpose))
            if causes:
                origin = causes[0][0]
            else:
                on_purpose = value == "infinite" and (chosen or name.startswith(_FILLS))
                origin = replace(self._new(name, value), on_purpose=on_purpose, after_mask=bool(inputs))
                origin = replace(origin, scalar=output.numel() == 1)
            if origin.phase == "forward" or not causes:
                origin = self._with_rows(origin, output)
            self._origins[_storage(output)] = origin

    def _with_rows(self, origin: _Origin, tensor: Tensor) -> _Origin:
        """The first tensor on the way that has a row for each sample tells which samples are bad."""
        if origin.rows or origin.on_purpose or not tensor.ndim or len(tensor) != self._batch_size:
            return origin
        if origin.phase in ("optimizer", "weights") or (origin.phase == "forward" and self._current_node()):
            return origin
        return replace(origin, rows=tuple(bad_rows(~tensor.isfinite())))

    def _new(self, name: str, value: str, phase: str | None = None) -> _Origin:
        passes, node = self.backward.passes - self._update_passes, self._current_node()
        operation = name.strip("_").removeprefix("foreach_")
        if node is None:
            place, now = self._here(), "optimizer" if self.log.phase == OPTIMIZER else "forward"
        else:
            place, now = self._places.get(torch_compat.node_number(node), ((), None, None)), "backward"
            operation, passes = _SNAKE.sub("_", operation_of(node)).lower(), passes - 1
        return _Origin(operation, place, phase or now, value, passes, self.recorder.updates)

    def _here(self) -> _Place:
        calls = [frame for frame in callers(sys._getframe(1)) if frame.f_code is self._module_call]
        inner, outer = (calls[0], calls[-1]) if calls else (None, None)
        first, last = (each and weakref.ref(variables_of(each)["self"]) for each in (outer, inner))
        return stack_from(sys._getframe(1)), first, last

    def _origin_of(self, tensors: Sequence[Any]) -> _Origin | None:
        self._paused = True
        try:
            with self.recorder.own_work():
                bad = filter(_is_bad, _tensors(tensors))
                origins = list(filter(None, (self._origins.get(_storage(tensor)) for tensor in bad)))
        finally:
            self._paused = False
        return origins[-1] if origins else None

    def _on_backward(self, roots: Sequence[Any]) -> None:
        origin = self._origin_of(roots)
        if origin is None and not self.recorder.updates and self._origins:
            # With no optimizer to ask, the last pass's gradients are looked at now.
            origin = self._origin_of([leaf.grad for leaf in leaves_of(nodes_of(roots))])
            origin = None if self.backward.scaled else origin
        # The scale itself may overflow a loss that was finite.
        if origin is not None and not (self.backward.scaled and origin.operation == "mul" and origin.scalar):
            self._conclude(origin)

    def _on_update(self, optimizer: Optimizer, index: int) -> None:
        # A GradScaler skips the call after an overflow, or has a fused optimizer skip by itself.
        grads = [] if "found_inf" in vars(optimizer) else [p.grad for p in parameters_of(optimizer)]
        if self._origins and (origin := self._origin_of(grads)):
            self._conclude(origin)
        self._update_passes = self.backward.passes

    def _note_read(self, tensor: Tensor) -> None:
        """A NaN that is only read, such as a validation loss, is kept in case the training has none."""
        origin = self._origins.get(_storage(tensor))
        if origin is not None and origin.phase != "backward" and not self._noted:
            self._noted = True
            self.say("nan_origin", {**self._describe(origin), "trained": False})

    def _conclude(self, origin: _Origin) -> None:
        if not self._found:
            self._found = True
            self.say("nan_origin", {**self._describe(origin), "trained": True})
            self._origins, self._places = {}, {}
            self.close()

    def _describe(self, origin: _Origin) -> dict[str, Any]:
        variables = {key: model.variable for key, model in self.forward.models.known.items()}
        this_step = self.recorder.updates - origin.updates <= bool(self.recorder.in_update)
        return {
            "operation": origin.operation,
            "module": _module_name(origin.place, variables),
            "phase": origin.phase,
            "value": origin.value,
            "mask": origin.on_purpose or origin.after_mask,
            "rows": list(origin.rows) if this_step else [],
            "micro_batch": origin.passes,
            **user_place(origin.place[0]),
        }
