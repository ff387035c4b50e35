"""The private names that the training helpers, jobs and tuning trials use."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from nbtrain.devices.torch_compat import FOREACH_NORM, PrivateName

# Each does in one call what Python would need one call for each tensor to do.
FLATTEN_TENSORS = PrivateName("torch._utils", "_flatten_dense_tensors")
FOREACH_MULTIPLY = PrivateName("torch", "_foreach_mul_")

# Parts of the keys in a state dict that need not hold a tensor.
EXTRA_STATE, PACKED_PARAMETERS = "_extra_state", "_packed_params"
# The function that every call of a module goes through, as it is named in a stack.
MODULE_CALL_FRAME = "_wrapped_call_impl"
# What torch imports during a first step. A process that forks ranks imports it once for all of them.
DYNAMO_MODULE = "torch._dynamo"
LATE_IMPORTS = (DYNAMO_MODULE, "torch.profiler._cupti_monitor")


def copy_layer_versions(source: Any, target: Any) -> None:
    """Between two state dicts. Without its version, a layer would convert the state as an old one."""
    target._metadata = getattr(source, "_metadata", None)


def compiled_function_parts(function: Any) -> tuple[Any, Any] | None:
    """The decorator and the user's function behind a function that `torch.compile` returned."""
    if function.__globals__.get("__name__") != "torch._dynamo.eval_frame":
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if not {"self", "fn"} <= cells.keys():
        return None
    return cells["self"].cell_contents, cells["fn"].cell_contents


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
    if multiply := FOREACH_MULTIPLY.get_or(None):
        multiply(tensors, factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


def all_finite(tensors: list[torch.Tensor]) -> bool:
    """It waits for the device once."""
    dense = [tensor.to_dense() for tensor in tensors]
    norms = FOREACH_NORM.get_or(lambda each: [tensor.norm() for tensor in each])(dense)
    return bool(torch.stack(list(norms)).isfinite().all())
