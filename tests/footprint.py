"""Everything that a profile changes in the process, so that tests can see that it is put back."""

import functools
import gc
import itertools
import signal
import sys
import threading
import types

import torch

# Where nbtrain patches: modules, and classes in them. One that has not been imported has no patches.
_OWNERS = {
    "torch": ["", "autocast", "amp.GradScaler", "nn.Module", "optim.Optimizer"],
    "torch._C": ["", "_autograd", "_CUDAGraph"],
    "torch.autograd": ["", "profiler", "profiler.record_function"],
    "torch.distributed": ["", "ProcessGroup", "Work"],
    "torch.distributed.checkpoint.state_dict_saver": [""],
    "torch.distributed.fsdp": ["FullyShardedDataParallel", "sharded_grad_scaler.ShardedGradScaler"],
    "torch.nn.utils.clip_grad": [""],
    "torch.serialization": [""],
    "torch.utils.checkpoint": [""],
    "torch.utils.data.dataloader": [
        "DataLoader",
        "_BaseDataLoaderIter",
        "_SingleProcessDataLoaderIter",
        "_MultiProcessingDataLoaderIter",
    ],
    "torch.utils.tensorboard.writer": ["SummaryWriter"],
    "safetensors.numpy": [""],
    "safetensors.torch": [""],
    "sys": ["stdout"],
    "tqdm.std": ["tqdm"],
    "warnings": [""],
}
# It follows a saved run or a job for as long as that goes on, and so belongs to no profile.
_FOLLOWER = "nbtrain-follower"
_DEFAULT = types.SimpleNamespace(stance="default")


def is_ours(value):
    kind = type(value)
    if kind is functools.partial:
        return any(map(is_ours, (value.func, *value.args)))
    if kind is types.MethodType:
        return is_ours(value.__func__)
    if kind is types.FunctionType:
        home = getattr(sys.modules.get("nbtrain"), "__path__", ["\0"])[0]
        return value.__code__.co_filename.startswith(home)
    return str(kind.__module__).startswith("nbtrain")


@functools.lru_cache(maxsize=1024)
def _may_be_ours(kind):
    """Every test asks about thousands of attributes, and most can be passed over by their type."""
    wrappers = functools.partial, types.MethodType, types.FunctionType
    return kind in wrappers or str(kind.__module__).startswith("nbtrain")


def patched():
    """The owner and the name of each attribute that holds something of nbtrain's."""
    for module, paths in _OWNERS.items():
        for path in paths:
            owner = sys.modules.get(module)
            for part in filter(None, path.split(".")):
                owner = getattr(owner, "__dict__", {}).get(part)
            attributes = dict(getattr(owner, "__dict__", {}))
            suspects = itertools.compress(attributes, map(_may_be_ours, map(type, attributes.values())))
            yield from ((owner, name) for name in suspects if is_ours(attributes[name]))


def footprint():
    threads = [thread.name for thread in threading.enumerate()]
    return {
        "patches": [name for _, name in patched()],
        # Also those on any other owner, by nbtrain's own count.
        "not undone": [name for _, name in getattr(sys.modules.get("nbtrain.patching"), "_layers", ())],
        "gc callbacks": [callback for callback in gc.callbacks if is_ours(callback)],
        "threads": sorted(name for name in threads if name.startswith("nbtrain") and name != _FOLLOWER),
        "signals": [each.name for each in (signal.SIGINT, signal.SIGTERM) if is_ours(signal.getsignal(each))],
        "tracing": is_ours(sys.gettrace()),
        "profile function": is_ours(sys.getprofile()),
        "switch interval": round(sys.getswitchinterval(), 6),
        "gc settings": (gc.isenabled(), gc.get_threshold(), gc.get_debug()),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "compiler's stance": getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", _DEFAULT).stance,
        "worker": getattr(sys.modules.get("nbtrain.capture.active"), "worker", None) is not None,
        "torch's profiler": torch.autograd._profiler_enabled(),
        "recorders": getattr(sys.modules.get("nbtrain.capture.active"), "recorders", ()),
    }


class WorkerFootprints(torch.utils.data.Dataset):
    """Each sample is the footprint of the process that loaded it. Load it with `batch_size=None`."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return types.SimpleNamespace(**footprint())
