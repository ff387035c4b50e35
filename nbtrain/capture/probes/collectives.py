"""The `comm` phase: the time in which a rank waits for collectives, and so for its peers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nbtrain.capture.probes.backward import BackwardProbe
from nbtrain.capture.probes.base import Probe
from nbtrain.capture.probes.forward import ForwardProbe
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.source_lines import Line, calling_line
from nbtrain.capture.stretch import BACKWARD, COMM

# The methods of ProcessGroup that torch.distributed's functions call, in one version of torch or another.
# Patching these reaches a function however it was imported, and Dynamo, which knows the functions by
# identity, does not notice.
_METHODS = """
    allreduce allreduce_coalesced reduce broadcast gather scatter barrier monitored_barrier
    allgather allgather_coalesced _allgather_base allgather_into_tensor_coalesced
    all_gather_single all_gather_single_coalesced
    reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced
    reduce_scatter_single reduce_scatter_single_coalesced
    alltoall alltoall_base all_to_all_single send recv recv_anysource
"""
_FSDP_CLASSES = frozenset({"FullyShardedDataParallel", "FSDPModule"})


def has_peers() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


def is_fsdp(module: nn.Module) -> bool:
    # By name, because importing FSDP is slow.
    return any(kind.__name__ in _FSDP_CLASSES for kind in type(module).__mro__)


def _autograd_is_compiled() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))


class CollectiveProbe(Probe):
    """Patches nothing until there is a process group of several ranks, which may start at any time."""

    title = "Timing of communication"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.armed = False
        self.ddp = False  # a model that has run is, or holds, a DistributedDataParallel
        self.fsdp = False
        self.meshes: list[int] = []  # for each model with DTensors, the most dimensions of their meshes
        # Set by other probes: called once there are peers, and with each collective's name and arguments.
        self.on_arm: list[Callable[[], None]] = []
        self.on_call: list[Callable[[str, tuple[Any, ...]], None]] = []
        self._stream: Any = None
        self._hook: Any = None

    def wanted(self) -> bool:
        return dist.is_available()

    def install(self) -> None:
        self._look = self.guarded(self._look_around)
        self.recorder.on_cut.append(self._at_cut)

    def fail(self, error: Exception) -> None:
        self.recorder.rows.measures_comm = False
        super().fail(error)

    def _at_cut(self, stretch: object) -> None:
        if self.armed or dist.is_initialized():
            self._look()

    def _look_around(self) -> None:
        if not self.armed and has_peers():
            self._arm()
        if self.armed:
            self._stream = self._current_stream()

    def _arm(self) -> None:
        recorder = self.recorder
        self.armed = recorder.rows.measures_comm = True
        for name in _METHODS.split():
            if hasattr(dist.ProcessGroup, name):
                self.wrap(dist.ProcessGroup, name, partial(self._begin_call, name), self.leave)
        self.wrap(dist.Work, "wait", self._begin, self.leave)
        # DDP's broadcast of buffers, which is where ranks meet when the model has batch norm.
        self.wrap(dist, "_broadcast_coalesced", self._begin, self.leave)

        models, backward = recorder.probes[ForwardProbe].models, recorder.probes[BackwardProbe]
        models.on_meet.append(self.guarded(self._meet))
        for model in models:
            self._meet(model)
        backward.on_begin.append(self.guarded(self._before_backward))
        backward.on_end.append(self._unhook)
        self.undo(self._unhook)
        self._at_root, self._at_leaves = self.guarded(self._queue_mark), self.guarded(self._mark)
        for listener in self.on_arm:
            listener()

    def _meet(self, model: nn.Module) -> None:
        for part in model.modules():
            self.ddp |= isinstance(part, DistributedDataParallel)
            self.fsdp |= is_fsdp(part)
        meshes = (getattr(parameter, "device_mesh", None) for parameter in model.parameters())
        if dimensions := max((mesh.ndim for mesh in meshes if mesh is not None), default=0):
            self.meshes.append(dimensions)
        if self.fsdp or self.meshes:
            # Their collectives run on side streams or below Python. A part of the wait would mislead.
            self.recorder.rows.measures_comm = False
            self.recorder.rank.note(
                "With a sharded model, waiting for other ranks is part of the other phases."
            )

    def _current_stream(self) -> Any:
        if self.recorder.backlog.timeline is None:
            return None
        return torch.cuda.current_stream(self.recorder.meters.device.torch_device)

    def _begin_call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[int, Line] | None:
        for listener in self.on_call:
            listener(name, args)
        return self._begin()

    def _begin(self, *args: Any, **kwargs: Any) -> tuple[int, Line] | None:
        recorder = self.recorder
        if recorder.phase == COMM or not recorder.rows.measures_comm:
            return None
        # Training does not wait for a side stream, and a mark on one would be out of order.
        if self._stream is not None and self._current_stream() != self._stream:
            return None
        line = calling_line()
        return recorder.switch(COMM, line), line

    def _before_backward(self, roots: Sequence[Any]) -> None:
        """DDP waits for its gradients in a callback that the autograd engine runs when the graph is done.

        Callbacks run in the order in which they were queued, so one queued from the graph's root comes just
        before DDP's. The phase that it begins ends with the backward pass.
        """
        self._unhook()
        if self.ddp and self.recorder.rows.measures_comm and not _autograd_is_compiled():
            node = next(filter(None, (getattr(root, "grad_fn", None) for root in roots)), None)
            if node is not None:
                self._hook = node.register_prehook(self._at_root)

    def _queue_mark(self, gradients: object) -> None:
        # Private, but it is how DDP and FSDP queue their own.
        torch.autograd.Variable._execution_engine.queue_callback(self._at_leaves)

    def _mark(self) -> None:
        # On CUDA this is the engine's thread. The recorder's own is waiting for it, so nothing races.
        if self.recorder.phase == BACKWARD and self.recorder.thread is not None:
            self.recorder.switch(COMM)

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
