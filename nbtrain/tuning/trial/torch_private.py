"""The private names of torch's that trials use."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch


def compiled_graph_count() -> int:
    """How many graphs Dynamo has compiled in this process. torch keeps no public count."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def wrap_module_call(module: Any, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(call, *args, **kwargs)` make the module's calls. Unlike a hook, it is never compiled."""
    module._compiled_call_impl = functools.partial(wrapper, module._compiled_call_impl or module._call_impl)


def let_optimizer_unscale(optimizer: Any) -> None:
    """As `fused=True` does in the constructor: a GradScaler then leaves unscaling to the fused kernel."""
    optimizer._step_supports_amp_scaling = True


def loader_state_without_workers(loader: Any) -> dict[str, Any]:
    """A DataLoader's attributes, less the iterator that holds its persistent workers."""
    return {**vars(loader), "_iterator": None}


def scale_in_place(tensors: list[torch.Tensor], factor: float) -> None:
    """One kernel for many tensors."""
    torch._foreach_mul_(tensors, factor)
