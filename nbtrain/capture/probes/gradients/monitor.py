"""Gradient norms for each update: the total, and each layer's for sampled updates."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from nbtrain.capture.losses import first_value
from nbtrain.capture.probes.backward import BackwardProbe
from nbtrain.capture.probes.base import Probe
from nbtrain.capture.probes.forward import ForwardProbe
from nbtrain.capture.probes.gradients import shards
from nbtrain.capture.probes.gradients.norms import are_simple, tensor_norms
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.source_lines import Line, calling_line
from nbtrain.capture.stretch import BACKWARD, DATA, OPTIMIZER, OVERHEAD, Stretch
from nbtrain.devices.base import Later

_MOST_IDLE_NAMES = 200


@dataclass
class Norms:
    """Gradient norms on their way from the device."""

    # The ids of some parameters, their norms, and the loss scale that is still in them.
    groups: list[tuple[list[int], Later, Later | None]] = field(default_factory=list)

    def laters(self) -> list[Later]:
        return [later for _, norms, scale in self.groups for later in (norms, scale) if later is not None]

    def by_parameter(self) -> dict[int, float]:
        found: dict[int, float] = {}
        for keys, norms, scale in self.groups:
            values = norms.values or []
            if scale is not None:
                divisor = first_value(scale) or math.nan
                values = [value / divisor for value in values]
            found.update(zip(keys, values, strict=True))
        return found


class Layers:
    """What is known about the parameters of one optimizer."""

    def __init__(self) -> None:
        self.updates = 0
        self.next_sample = 0
        self.next_ratios = 0.0  # on the host's clock
        self.names: dict[int, str] = {}
        self.idle: dict[int, str] | None = None  # parameters that have had no gradient so far
        self.seen_non_finite = False
        self.simple = 0  # how many gradients the last sample had, if `quick_total` can take them
        self.shards: dict[int, int] = {}

    def is_due(self) -> bool:
        """Every update at first, then every eighth, and in the end about fifty for each factor of e."""
        due = self.updates >= self.next_sample
        self.updates += 1
        if due:
            self.next_sample = self.updates + (max(self.updates // 50, 7) if self.updates > 16 else 0)
        return due


class GradientProbe(Probe):
    """Reads gradients before any clipping changes them. The update probe asks for the rest."""

    title = "Measuring of gradients"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.scale: Later | None = None  # set while a GradScaler's scale is in the gradients
        self.clip_norm: float | None = None
        # Norms taken before clipping: as `Norms.groups`, but by the id of the gradient.
        self._early: list[tuple[list[int], Later, Later | None]] = []
        self._backward: BackwardProbe = recorder.probes[BackwardProbe]
        self._early_pass = 0  # the backward pass that they belong to
        self._clipping = False
        self._layers: dict[int, Layers] = {}

    def install(self) -> None:
        # Private, but these are reached even when `clip_grad_norm_` was imported before the profile.
        self.wrap(clip_grad, "_get_total_norm", self._before_norm, self._after_clip)
        self.wrap(clip_grad, "_clip_grads_with_norm_", self._before_clip, self._after_clip)
        # All that `clip_grad_value_` looks up in its module.
        self.wrap(clip_grad, "_group_tensors_by_device_and_dtype", self._before_grouping, self._after_clip)
        if fsdp := getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None):
            self.wrap(fsdp, "clip_grad_norm_", self._before_sharded_clip, self._after_clip)
        self.recorder.on_totals.append(self._publish)

    def reset(self) -> None:
        self._clipping = False

    def _early_norms(self) -> list[tuple[list[int], Later, Later | None]]:
        if self._early_pass != self._backward.passes:
            self._early, self._early_pass = [], self._backward.passes
        return self._early

    def measure(self, parameters: Iterable[Tensor], scale: Later | None) -> Norms:
        """The parameters' gradient norms, as they were before clipping."""
        owners = {}
        grads = []
        for parameter in parameters:
            grad = parameter.grad
            if grad is not None:
                owners[id(grad)] = id(parameter)
                grads.append(grad)
        norms = Norms()
        if self._early_norms():
            for keys, later, early_scale in self._early:
                # Key 0 stands for gradients that are not this optimizer's, or were used already.
                matched = [owners.pop(key, 0) for key in keys]
                keys[:] = [0 if owner else key for key, owner in zip(keys, matched, strict=True)]
                norms.groups.append((matched, later, early_scale))
            grads = [grad for grad in grads if id(grad) in owners]
        for indices, vector in tensor_norms(grads):
            keys = [owners[id(grads[index])] for index in indices]
            norms.groups.append((keys, self.recorder.reader.read(vector), scale))
        return norms

    def quick_total(self, optimizer: Optimizer, slot: int) -> float | None:
        """The norm of a small model on the CPU, where the general way would cost a tenth of the step.

        None whenever the general way is needed.
        """
        layers = self._layers.get(slot)
        if layers is None or not layers.simple or layers.updates >= layers.next_sample:
            return None
        if self._early and self._early_norms():
            return None
        used = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if len(used) != layers.simple or not used[0].is_cpu:
            return None
        try:
            # `tolist` gives a 0-d tensor's number without going through the dispatcher, as `item` does.
            norms: list[Any] = [
                norm.tolist() for norm in torch._foreach_norm([parameter.grad for parameter in used])
            ]
        except RuntimeError:  # a gradient has become sparse
            return None
        total, idle = math.hypot(*norms), layers.idle
        woke = idle and any(norm and id(p) in idle for p, norm in zip(used, norms, strict=True))
        if woke or not math.isfinite(total):
            return None
        layers.updates += 1
        return total

    def layers(self, slot: int, parameters: list[Tensor]) -> Layers:
        layers = self._layers.get(slot)
        if layers is None:
            layers = self._layers[slot] = Layers()
        if len(layers.names) != len(parameters) or (parameters and id(parameters[0]) not in layers.names):
            known = self.recorder.probes[ForwardProbe].models.parameter_names()
            suffix = f"/{slot}" if slot else ""
            layers.names = {
                id(parameter): known.get(id(parameter), f"parameter {index}{suffix}")
                for index, parameter in enumerate(parameters)
            }
            layers.idle = {id(p): layers.names[id(p)] for p in parameters if p.requires_grad}
            layers.shards = shards.shard_counts(parameters, self.recorder.probes[ForwardProbe].models)
            if layers.shards:
                # This rank's shard can be empty, or all zeros, while the parameter learns.
                layers.idle = {key: name for key, name in layers.idle.items() if key not in layers.shards}
                self.recorder.rank.state.setdefault("sharded_optimizers", []).append(slot)
                self.recorder.rank.note(shards.NOTE)
        if layers.updates >= layers.next_sample:
            grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
            layers.simple = len(grads) if not layers.shards and are_simple(grads) else 0
        return layers

    def total(self, norms: Norms, layers: Layers | None = None) -> tuple[float | None, dict[int, float]]:
        each = norms.by_parameter()
        each.pop(0, None)
        if layers is not None and layers.shards:
            # `record.shards` says why.
            each = {key: norm * math.sqrt(layers.shards.get(key, 1)) for key, norm in each.items()}
        if not each:
            return None, each
        total = math.hypot(*each.values())
        # `hypot` lets an infinity hide a NaN.
        return (math.nan if total == math.inf and any(v != v for v in each.values()) else total), each

    def keep(
        self, stretch: Stretch, layers: Layers, each: dict[int, float], ratios: dict[int, float] | None
    ) -> None:
        """Write a row for each layer."""
        for key, name in layers.names.items():
            if key in each:
                ratio = None if ratios is None else ratios.get(key)
                stretch.rows.append(
                    ("grad_norms", {"layer": name, "grad_norm": each[key], "update_ratio": ratio})
                )

    def _publish(self) -> None:
        idle = [name for layers in self._layers.values() for name in (layers.idle or {}).values()]
        if self.recorder.options.grad_norms and self._layers and not self.recorder.backlog.stretches:
            self.recorder.rank.state["no_gradient"] = idle[:_MOST_IDLE_NAMES]

    def _enter(self, grads: Any) -> tuple[int, Line] | None:
        recorder = self.recorder
        if recorder.phase in (BACKWARD, DATA):
            return None
        line = calling_line(4)
        outer = recorder.switch(OVERHEAD, line)
        if isinstance(grads, list) and recorder.options.grad_norms and not recorder.capturing:
            seen = {key for keys, _, _ in self._early_norms() for key in keys}
            fresh = [grad for grad in grads if id(grad) not in seen and not isinstance(grad, nn.Parameter)]
            for indices, vector in tensor_norms(fresh):
                self._early.append(
                    ([id(fresh[i]) for i in indices], recorder.reader.read(vector), self.scale)
                )
        recorder.switch(OPTIMIZER)
        self._clipping = True
        return outer, line

    def _before_norm(self, tensors: Any = None, *args: Any, **kwargs: Any) -> tuple[int, Line] | None:
        return self._enter(tensors)

    def _before_clip(self, parameters: Any = None, max_norm: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(max_norm, int | float) and math.isfinite(max_norm):
            self.clip_norm = float(max_norm)
        known = isinstance(parameters, list) and not self._early_norms()
        return self._enter([p.grad for p in parameters if p.grad is not None] if known else None)

    def _before_sharded_clip(self, model: nn.Module, max_norm: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._before_clip(list(model.parameters()), max_norm)

    def _before_grouping(self, lists: Any, *args: Any, **kwargs: Any) -> tuple[int, Line] | None:
        return None if self._clipping else self._enter(lists[0])

    def _after_clip(self, token: tuple[int, Line], result: Any, error: BaseException | None) -> None:
        self._clipping = False
        self.recorder.leave(*token)
