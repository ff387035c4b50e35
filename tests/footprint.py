"""Everything that a profile changes in the process, so that tests can see that it is put back."""

import gc
import sys

import torch
from torch.nn.utils import clip_grad
from torch.optim import optimizer
from torch.utils.data import dataloader

_PATCHED = (
    torch.nn.Module,
    torch.autograd,
    torch.optim.Optimizer,
    torch.amp.GradScaler,
    torch.distributed,
    clip_grad,
    dataloader.DataLoader,
    dataloader._BaseDataLoaderIter,
)


def _is_ours(value):
    kind = type(value)
    code = getattr(value, "__code__", None) if kind.__name__ in ("function", "method") else None
    home = getattr(sys.modules.get("nbtrain"), "__path__", ["\0"])[0]
    return kind.__module__.startswith("nbtrain") or (code is not None and code.co_filename.startswith(home))


def footprint():
    active = sys.modules.get("nbtrain.capture.active")
    return {
        "patches": [name for owner in _PATCHED for name, value in vars(owner).items() if _is_ours(value)],
        "optimizer hooks": [
            hook
            for hooks in (optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks)
            for hook in hooks.values()
            if _is_ours(hook)
        ],
        "gc callbacks": [callback for callback in gc.callbacks if _is_ours(callback)],
        "tracing": _is_ours(sys.gettrace()),
        "recorders": getattr(active, "recorders", ()),
    }
