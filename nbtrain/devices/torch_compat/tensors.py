"""Private ways to see which memory a tensor or an autograd graph holds."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nbtrain.devices.torch_compat import DISPATCH_MODE_BASE, PrivateName, opaque

# Its `data` is what a node has saved, read without unpacking, which would run a checkpoint's hooks.
SAVED_TENSOR = PrivateName("torch._C", "_autograd.SavedTensor")
# Where that is missing (torch 2.6), these tell which nodes were made under such hooks.
PUSH_SAVE_HOOKS = PrivateName("torch._C", "_autograd._push_saved_tensors_default_hooks")
POP_SAVE_HOOKS = PrivateName("torch._C", "_autograd._pop_saved_tensors_default_hooks")
# A checkpoint keeps its inputs where no node shows them. From torch 2.14 on, it calls the second.
CHECKPOINT = PrivateName("torch.utils.checkpoint", "_checkpoint_without_reentrant_generator")
CHECKPOINT_IMPL = PrivateName("torch.utils.checkpoint", "_checkpoint_without_reentrant_generator_impl")
# Whether a dispatch mode of ours is on, so that its undo can be listed before it is entered.
DISPATCH_MODES = PrivateName("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack")
# Entering a mode with `with` would also set flags that keep older versions of Dynamo from compiling.
PUSH_MODE = PrivateName("torch.utils._python_dispatch", "_push_mode")
POP_MODE = PrivateName("torch.utils._python_dispatch", "_pop_mode")
# What `torch.compiler.set_stance` sets. That has no way to ask first what the stance is.
COMPILER_STANCE = PrivateName("torch._dynamo.eval_frame", "_stance")

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),  # the public two refuse a tensor that is not coalesced
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}


def checkpoint_generator() -> PrivateName:
    """The one that this version's `checkpoint` calls."""
    return CHECKPOINT_IMPL if CHECKPOINT_IMPL.get_or(None) or torch.__version__ >= "2.14" else CHECKPOINT


def watch_operators(
    run: Callable[..., Any], depth: int, undo: Callable[[Callable[[], None]], object]
) -> None:
    """Have `run` dispatch every operator. Compiled code stays compiled.

    `undo` is given what ends that, before it begins, so that Ctrl-C cannot come between the two.
    The mode goes above the lowest `depth` modes, so that the user's own can end before it does.
    """
    modes, push, pop = DISPATCH_MODES.get(), PUSH_MODE.get(), POP_MODE.get()

    class Watch(DISPATCH_MODE_BASE.get()):  # type: ignore[misc]
        supports_higher_order_operators = True
        ignore_compile_internals = classmethod(lambda cls: True)
        _should_skip_dynamo = classmethod(lambda cls: False)  # `opaque` does that, at no cost for each call
        __torch_dispatch__ = opaque(run)

    def restack(kept: int, *added: Any) -> None:
        above = [pop() for _ in modes()[kept:]]
        for mode in (*added, *(each for each in reversed(above) if each is not watch)):
            push(mode)

    watch = Watch()
    undo(lambda: restack(modes().index(watch)) if watch in modes() else None)
    restack(depth, watch)


def following_inference_mode(leave: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `inference_mode.__exit__`, which puts back the dispatch keys that it found on entry.

    If a mode began or ended inside it, they no longer match the stack of modes, and the next operator fails.
    """
    modes, push, pop, idle = DISPATCH_MODES.get(), PUSH_MODE.get(), POP_MODE.get(), DISPATCH_MODE_BASE.get()()

    def leave_and_match(*args: Any) -> None:
        leave(*args)
        stack = [pop() for _ in modes()]
        push(idle)  # the first mode sets the keys, and the last one's end clears them
        pop()
        for mode in reversed(stack):
            push(mode)

    return opaque(leave_and_match)


def inner_tensors(tensor: Any) -> list[Any] | None:
    """The parts of a sparse tensor, or of a wrapper such as a DTensor. None for a plain tensor."""
    if tensor.layout in _SPARSE_PARTS:
        return [getattr(tensor.detach(), part)() for part in _SPARSE_PARTS[tensor.layout]]
    if hasattr(type(tensor), "__tensor_flatten__"):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return None


def own_storage(tensor: Any) -> Any:
    """None for a tensor that is made of `inner_tensors`, and for one with no memory, such as a fake one."""
    try:
        if type(tensor) in _PLAIN:
            return tensor.untyped_storage()
        if torch.nn.parameter.is_lazy(tensor) or inner_tensors(tensor) is not None:
            return None
        return None if (storage := tensor.untyped_storage()).device.type == "meta" else storage
    except (RuntimeError, NotImplementedError):  # it is sparse, or one of torch.func's wrappers
        return None


def is_zero_tensor(tensor: Any) -> bool:
    """Autograd's stand-in for zeros has no memory. Reading it inside a dispatch mode crashes the process."""
    return bool(tensor._is_zerotensor())


def can_read_packed() -> bool:
    return hasattr(SAVED_TENSOR.get_or(None), "data")


def saved_by(node: Any, *, unpack: bool = False) -> Iterator[object]:
    """What an autograd node has saved for backward. Without `can_read_packed()`, only `unpack` finds any."""
    kind: type = type(node)
    for name in _saved_names(kind):
        # They were freed by an earlier pass, or changed in place; backward will say so if it matters.
        with contextlib.suppress(RuntimeError):
            if unpack:
                yield getattr(node, "saved_tensors" if name == "_raw_saved_tensors" else name[len("_raw") :])
            else:
                raw = getattr(node, name)
                yield from (getattr(one, "data", None) for one in (raw if type(raw) is tuple else [raw]))


@functools.lru_cache(maxsize=512)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensor(node: Any, name: str) -> torch.Tensor | None:
    """One that the node has saved, such as "target". None if reading it would run a hook."""
    with contextlib.suppress(RuntimeError):
        raw = getattr(node, f"_raw_saved_{name}", None)
        if getattr(raw, "unpack_hook", True) is None and isinstance(data := raw.data, torch.Tensor):  # type: ignore[union-attr]
            return data.detach()
    return None
