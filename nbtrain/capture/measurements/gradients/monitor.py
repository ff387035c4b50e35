"""Gradient norms for each update: the total, and each layer's for sampled updates."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from itertools import chain, count, repeat
from operator import attrgetter, itemgetter
from sys import _getframe
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from nbtrain import patching
from nbtrain.capture.hooks.wrappers import PLAIN_ENDING, Args, Ending, Kwargs, LeaveOut, is_traced
from nbtrain.capture.log import FORWARD, OPTIMIZER, OTHER, OVERHEAD, Kind
from nbtrain.capture.measurements.backward import BackwardProbe
from nbtrain.capture.measurements.forward import ForwardProbe
from nbtrain.capture.measurements.gradients import shards
from nbtrain.capture.measurements.gradients.layers import Joined, Layers, Layout
from nbtrain.capture.measurements.gradients.norms import NormPlan, are_reusable, tensor_norms
from nbtrain.capture.measurements.gradients.update_ratios import WeightPlan, WeightSample
from nbtrain.capture.measurements.optimizers import Tracked, parameters_of
from nbtrain.capture.probe import Probe
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.sampling import Look
from nbtrain.capture.source.lines import Line
from nbtrain.devices import clock, torch_compat
from nbtrain.devices.base import PendingValue
from nbtrain.devices.torch_compat import TOTAL_NORM_FRAME, opaque, uncompiled

uncompiled(patching.call_with)

_MAX_IDLE_NAMES = 200
# Sampled norms are charged the device's time too, which no clock of the host's shows: for each tensor and
# byte. MPS has no fused norm.
_DEVICE_SECONDS = {"cuda": (0.0, 1 / 3e11), "mps": (1e-4, 1 / 2e10)}
_MPS_NOTE = "On MPS, gradient norms are taken in only some steps, so that they cost little."

_parameters_of, _grad_of, _nbytes_of = itemgetter("params"), attrgetter("grad"), attrgetter("nbytes")
_dtype_of = attrgetter("dtype", "device")


def _unscaled(norms: Tensor, scale: Tensor | None) -> Tensor:
    return norms if scale is None else norms / scale.to(norms.device)


class GradientProbe(Probe):
    """Reads gradients before any clipping changes them. The update probe asks for the rest."""

    title = "Measuring of gradients"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.wanted_now = bool(recorder.options.grad_norms)
        self.scaler: Any = None  # a GradScaler, while its scale is in the gradients
        self._hold, self._tracker = recorder.reader.hold, recorder.tracker
        self._backward: BackwardProbe = recorder.probes[BackwardProbe]
        self._scheduler, self._models = recorder.scheduler, recorder.probes[ForwardProbe].models
        self._measure: Callable[[list[Any], Layers, Tensor | None], Ending] = lambda *_: PLAIN_ENDING
        self._look = Look(gap=0)
        self._follow_device()
        self._decided = -1, True  # the backward pass that the scheduler was last asked about, and its answer
        # Norms from before clipping, with their gradients' ids.
        self._early: list[tuple[list[int], PendingValue]] = []
        self._max_norm: Any = None  # of the clipping since the last update
        self._early_pass = -1  # the backward pass that they belong to
        self._expired_at = 0  # the run's count of updates when they were last dropped
        self._layers: dict[int, Layers] = {}  # of the latest optimizer with each index
        self._without_optimizer = Layers()

    def install(self) -> None:
        lost = "Where the gradients are clipped, grad_norm may be from after the clipping"
        within = OTHER, FORWARD, OPTIMIZER
        around = partial(patching.call_with, torch, "stack", self._stack) if self.wanted_now else None
        for cell in torch_compat.CLIP_NORM.get_or(None) or ():
            self.time(
                cell, "cell_contents", OPTIMIZER, within=within, depth=2, begin=self._clipping, around=around
            )
        # This is all of its module that the other ways to clip call.
        if self.optional(torch_compat.CLIP_GROUPING, lost):
            self.time(
                *torch_compat.CLIP_GROUPING.locate(), OPTIMIZER, within=(OTHER, FORWARD), begin=self._grouping
            )
        if fsdp := getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None):
            self.time(fsdp, "clip_grad_norm_", OPTIMIZER, within=within, begin=self._clipping_shards)
        self.recorder.on_totals.append(self._publish)
        self.recorder.tracker.on_move.append(self._follow_device)
        self.optional(torch_compat.FOREACH_NORM, "Gradient norms are taken one by one, which is slower")

    def switch_off(self) -> None:
        self.wanted_now, self._measure = False, lambda *_: PLAIN_ENDING
        super().switch_off()

    def _scale(self) -> Tensor | None:
        return self.scaler and torch_compat.loss_scale(self.scaler)

    def _follow_device(self) -> None:
        self._on_mps = self.recorder.tracker.device.torch_device.type == "mps"
        self._sampled = self._on_mps or self.recorder.options.grad_norms == "sampled"
        self._look.share = 1.0 if self._on_mps else 0.5
        if self.wanted_now:
            self._measure = self._sample if self._sampled else self._launch

    def measure_update(
        self, optimizer: Optimizer, tracked: Tracked, scale: Tensor | None, skipped: bool | PendingValue
    ) -> Ending:
        """`scale` is what a GradScaler has left in the gradients."""
        try:
            if tracked.updates >= tracked.next_sample:
                return self._measure_layers(tracked, optimizer, scale, skipped)
            grads = [*map(_grad_of, chain.from_iterable(map(_parameters_of, optimizer.param_groups)))]
            measure = self._use_early if self._early_pass == self._scheduler.passes else self._measure
            return measure(grads, tracked.gradients, scale)
        except Exception as error:
            self.fail(error)
            return PLAIN_ENDING

    def note_clipping(self, tracked: Tracked) -> None:
        """Keep the first optimizer's limit."""
        limit, self._max_norm = self._max_norm, None
        if not tracked.index and isinstance(limit, int | float) and math.isfinite(limit):
            self.recorder.rank.state["clip_norm"] = float(limit)

    def measure_models(self) -> None:
        """Until an optimizer shows itself, each backward is a step, and the norm is that of the models."""
        if not self.wanted_now or self.recorder.in_update:
            return
        with self.recorder.own_work():
            try:
                found = {id(p): p for model in self._models.take_recent() for p in model.parameters()}
                layers = self._without_optimizer
                if layers.keys != list(found):
                    layers.keys, layers.types = list(found), None
                    layers.whole = Layout(layers, layers.keys)
                kind, layout, norms = self._measure_all(list(found.values()), layers, self._scale())
            except Exception as error:
                self.fail(error)
                return
        if kind:
            self.log.record(kind, layout, norms)

    def _measure_all(self, parameters: list[Tensor], layers: Layers, scale: Tensor | None) -> Ending:
        """The parameters' gradient norms, as they were before clipping."""
        measure = self._use_early if self._early_pass == self._scheduler.passes else self._measure
        return measure([*map(_grad_of, parameters)], layers, scale)

    def _sample(self, grads: list[Any], layers: Layers, scale: Tensor | None) -> Ending:
        if not self._is_due(layers):
            return PLAIN_ENDING
        began, ending = clock.now(), self._launch(grads, layers, scale)
        self._charge(grads, began)
        return ending

    def _launch(self, grads: list[Any], layers: Layers, scale: Tensor | None) -> Ending:
        if [*map(type, grads)] != layers.types or (layers.plan.spare and not layers.plan.suits_memory()):
            self._plan(grads, layers)
        try:
            vector = layers.plan.norms(grads)
        except RuntimeError:  # one has become sparse, or has a new shape
            self._plan(grads, layers)
            vector = layers.plan.norms(grads)
        if scale is None and type(vector) is Tensor:
            return Kind.GRAD_NORM, layers.planned, self._hold(vector)
        parts = [
            self._hold(_unscaled(each, scale)) for each in (vector if type(vector) is list else [vector])
        ]
        layers.decoded |= not parts  # with no gradient at all, there is no norm to wait for
        return (Kind.GRAD_NORM, layers.planned, Joined(parts)) if parts else PLAIN_ENDING

    def _plan(self, grads: list[Any], layers: Layers) -> None:
        layers.plan, layers.types = (
            NormPlan(grads, self.recorder.tracker, final=layers.updates > layers.rows.first),
            [*map(type, grads)],
        )
        # Parameters that were added since they were last named have no key yet.
        keys = [layers.keys[at] if at < len(layers.keys) else -at for at in layers.plan.order]
        if keys != layers.planned.keys:
            layers.planned = Layout(layers, keys)

    def _use_early(self, grads: list[Any], layers: Layers, scale: Tensor | None) -> Ending:
        ids, norms = self._early[0]
        if layers.early is norms:  # its last update used them
            return self._measure(grads, layers, scale)
        layers.early = norms
        if ids == [*map(id, grads)]:
            return Kind.GRAD_NORM, layers.whole, norms
        # Only some were clipped, or those of several optimizers were, or some have no gradient.
        owners = dict(zip(map(id, grads), chain(layers.keys, count(-1, -1)), strict=False))
        owners.pop(id(None), None)
        keys = [*map(owners.pop, chain.from_iterable(map(itemgetter(0), self._early)), repeat(0))]
        parts = [*map(itemgetter(1), self._early)]
        if owners:
            if self._sampled and not self._is_due(layers):
                return PLAIN_ENDING
            rest = [grad for grad in grads if id(grad) in owners]
            for indices, vector in tensor_norms(rest):
                keys += [owners[id(rest[index])] for index in indices]
                parts.append(self._hold(_unscaled(vector, scale)))
        if not any(keys):
            return PLAIN_ENDING
        if keys != layers.mixed.keys:
            layers.mixed = Layout(layers, keys)
        return Kind.GRAD_NORM, layers.mixed, Joined(parts)

    def _is_due(self, layers: Layers | None = None) -> bool:
        """The answer holds for a whole backward pass, so that a norm is never that of a part."""
        if layers is not None and layers.shards:
            # The whole norm needs every rank's shard from the same step, so no rank's clock may decide.
            return layers.updates >= layers.rows.next_at
        if self._decided[0] != self._scheduler.passes:
            self._decided = self._scheduler.passes, self._scheduler.due(self._look)
            if self._on_mps and not self._decided[1]:
                self.recorder.rank.note(_MPS_NOTE)
        return self._decided[1]

    def _charge(self, grads: list[Any], began: float) -> None:
        each, per_byte = _DEVICE_SECONDS.get(self.recorder.tracker.device.torch_device.type, (0.0, 0.0))
        dense = (
            [grad for grad in grads if grad is not None and grad.layout is torch.strided] if per_byte else ()
        )
        # The host and the device work side by side.
        seconds = max(clock.now() - began, each * len(dense) + per_byte * sum(map(_nbytes_of, dense)))
        # The first time also loads kernels and makes the plan.
        self._scheduler.charge(self._look, seconds if self._look.taken > 1 or self._on_mps else 0.0)

    # ---- Each layer, in sampled steps

    def _measure_layers(
        self, tracked: Tracked, optimizer: Optimizer, scale: Tensor | None, skipped: bool | PendingValue
    ) -> Ending:
        self.note_clipping(tracked)
        if not self.wanted_now:
            return PLAIN_ENDING
        parameters = parameters_of(optimizer)
        layers, scheduler, weights = tracked.gradients, self._scheduler, None
        if layers is None or layers.keys != [*map(id, parameters)]:
            layers = self._name(tracked, parameters)
        if (dtypes := [*map(_dtype_of, parameters)]) != layers.dtypes:
            layers.dtypes, layers.types, layers.weights = dtypes, None, None
        # An optimizer that takes another's place goes on with its count.
        layers.updates = (before := tracked.updates_before) + tracked.updates - 1
        kind, layout, norms = ending = self._measure_all(parameters, layers, scale)
        if not (kind and scheduler.due(layers.rows, layers.updates)):
            return ending
        tracked.next_sample = layers.rows.next_at - before + 1
        if (
            (began := clock.now()) >= layers.ratios.ready_at
            and skipped is not True
            and scheduler.due(layers.ratios)
        ):
            if layers.weights is None or layers.weights.counts != [*map(Tensor.numel, parameters)]:
                layers.weights = WeightPlan(parameters)
            weights = WeightSample(layers.weights, parameters)
            scheduler.charge(layers.ratios, clock.now() - began)

        def rows() -> list[tuple[int, Any]]:
            moved = isinstance(skipped, bool) or not any(skipped.values or ())
            ratios = weights.by_parameter() if weights is not None and moved else None
            return [(Kind.ROWS, ("grad_norms", layout.rows(norms.values or (), ratios)))]

        def finish(weights: WeightSample) -> None:
            began = clock.now()
            self.log.when_read([norms, *weights.finish(self.recorder.reader)], rows)
            scheduler.charge(layers.ratios, clock.now() - began)

        if weights is None:
            self.log.when_read([norms], rows)
        else:
            self.recorder.at_next_pause(partial(self.guarded(finish), weights))
        return ending

    def _name(self, tracked: Tracked, parameters: list[Tensor]) -> Layers:
        layers: Layers = tracked.gradients or Layers()
        index = tracked.index
        tracked.gradients = self._layers[index] = layers
        layers.keys, layers.dtypes = [*map(id, parameters)], []
        ids = set(layers.keys)
        layers.names = {key: name for key, name in self._models.parameter_names(ids).items() if key in ids}
        for position, parameter in enumerate(parameters):
            layers.names.setdefault(id(parameter), f"parameter {position}" + (f"/{index}" if index else ""))
        layers.shards = shards.shard_counts(parameters, self._models.modules_holding(ids))
        # This rank's shard can be empty, or all zeros, while the parameter learns.
        layers.idle = {id(p) for p in parameters if p.requires_grad and id(p) not in layers.shards}
        layers.whole, layers.planned, layers.mixed = (Layout(layers, keys) for keys in (layers.keys, [], []))
        if layers.shards:
            self.recorder.rank.state.setdefault("sharded_optimizers", []).append(index)
            self.recorder.rank.note(shards.NOTE)
        return layers

    def _publish(self) -> None:
        state = self.recorder.rank.state
        if self._layers:
            # Until some norms have arrived, every parameter looks idle.
            known = (layers for layers in self._layers.values() if layers.decoded and layers.idle)
            idle = [each.names[key] for each in known for key in each.keys if key in each.idle]
            state["no_gradient"] = idle[:_MAX_IDLE_NAMES]

    # ---- Clipping

    def _clipping(self, line: Line, args: Args, kwargs: Kwargs) -> None:
        if not self._backward.loss_pending:
            self._clipping_with_no_loss()
        self._max_norm = args[1] if args[1:] else kwargs.get("max_norm")

    def _clipping_with_no_loss(self) -> None:
        """A graph's replay, or the user's own code, may have written the gradients anew since the update."""
        if is_traced():
            raise LeaveOut
        if self._expired_at != self.recorder.updates:
            self._expired_at, self._early_pass = self.recorder.updates, -1

    @uncompiled
    def _stack(self, stack: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """`clip_grad_norm_` takes each gradient's norm, and stacks them, so they need no second reading."""
        norms = stack(*args, **kwargs)
        if not is_dynamo_compiling():
            self._hear(norms, _getframe(1))
        return norms

    @opaque
    def _hear(self, norms: Tensor, caller: Any) -> None:
        try:
            while (name := caller.f_code.co_name) != TOTAL_NORM_FRAME:
                if name != "_stack":  # another profile's
                    return
                caller = caller.f_back
            if self.log.thread == get_ident() and not self._tracker.is_capturing():
                variables = caller.f_locals
                grads, passes = variables["tensors"], self._scheduler.passes
                if self._early_pass != passes and variables["norm_type"] == 2 and are_reusable(grads, norms):
                    held = self._hold(_unscaled(norms, self._scale()) if self.scaler else norms)
                    self._early, self._early_pass = [([*map(id, grads)], held)], passes
                else:
                    self._keep_norms(grads)
                    self.log.switch(OPTIMIZER)
        except Exception as error:
            self.recover(error, OPTIMIZER)

    def _keep_norms(self, grads: Any) -> None:
        """Take the norms of those gradients that have none yet."""
        if isinstance(grads, list) and self.wanted_now and not self.recorder.tracker.is_capturing():
            early = self._early if self._early_pass == self._scheduler.passes else ()
            seen = {key for keys, _ in early for key in keys}
            fresh = [grad for grad in grads if id(grad) not in seen and not isinstance(grad, nn.Parameter)]
            sharded = next((layers for layers in self._layers.values() if layers.shards), None)
            if fresh and (not self._sampled or self._is_due(sharded)):
                self.log.switch(OVERHEAD)
                began = clock.now()
                self._early, self._early_pass = [*early], self._scheduler.passes
                for indices, vector in tensor_norms(fresh):
                    ids = [id(fresh[index]) for index in indices]
                    self._early.append((ids, self._hold(_unscaled(vector, self._scale()))))
                if self._sampled:
                    self._charge(fresh, began)

    def _clipping_shards(self, line: Line, args: Args, kwargs: Kwargs) -> None:
        self._clipping(line, args, kwargs)
        self._keep_norms([p.grad for p in args[0].parameters() if p.grad is not None])

    def _grouping(self, line: Line, args: Args, kwargs: Kwargs) -> None:
        if not self._backward.loss_pending:
            self._clipping_with_no_loss()
        self._keep_norms(args[0][0])
