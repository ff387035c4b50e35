"""The modules that a run has called from the top, held weakly."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nbtrain.capture.recorder import Recorder
from nbtrain.record.state import ModelInfo

_MOST_DESCRIBED = 16
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel")
_WRAPPER_NAMES = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


def unwrapped(module: nn.Module) -> tuple[nn.Module, str | None]:
    """The user's own module, and the name of the parallel wrapper that it was in."""
    wrapper = None
    while True:
        parallel = next((kind.__name__ for kind in type(module).__mro__ if kind.__name__ in _WRAPPERS), None)
        inner = module.module if parallel else dict(module._modules.items()).get("_orig_mod")
        if not isinstance(inner, nn.Module):
            return module, wrapper
        module, wrapper = inner, wrapper or parallel


def plain_name(name: str) -> str:
    """A parameter's or module's name without the parts that wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def _describe(module: nn.Module, parameters: list[nn.Parameter]) -> ModelInfo:
    inner, wrapper = unwrapped(module)
    kind = parameters[0].device.type
    autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return ModelInfo(
        name=type(inner).__name__,
        parameters=sum(parameter.numel() for parameter in parameters),
        trainable=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        dtype=str(parameters[0].dtype).removeprefix("torch."),
        autocast=str(torch.get_autocast_dtype(kind)).removeprefix("torch.") if autocast else None,
        compiled=any(
            "_orig_mod" in part._modules or vars(part).get("_compiled_call_impl") for part in module.modules()
        ),
        wrapper=wrapper,
    )


class Model:
    def __init__(self, module: weakref.ref[nn.Module], first: Tensor | None) -> None:
        self.module = module
        self.has_parameters = first is not None
        self.lazy = False  # its first call will make its parameters, so it is met again
        # A weak reference to the tensor itself would make `torch.utils.swap_tensors`, and so `.to()`, fail.
        self._holder: Callable[[], Any] = lambda: None
        self._name = ""
        self._device = None if first is None else first.device
        root = module()
        for part in root.modules() if root is not None and first is not None else ():
            if name := next((name for name, held in part._parameters.items() if held is first), None):
                self._holder, self._name = weakref.ref(part), name
                break

    def has_moved(self) -> bool:
        try:
            return self.lazy or bool(self._holder()._parameters[self._name].device != self._device)
        except (AttributeError, KeyError, RuntimeError):  # that parameter is gone, or there never was one
            return False


class Models:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.known: dict[int, Model] = {}
        # Set by other probes: called with each module that has parameters, when it is first seen.
        self.on_meet: list[Callable[[nn.Module], None]] = []

    def meet(self, module: nn.Module) -> Model:
        key, known = id(module), self.known
        first_sight = key not in known
        new = first_sight or known[key].lazy
        parameters = list(module.parameters())
        # By id, because some modules define their own equality and hash.
        reference = weakref.ref(module, partial(known.pop, key))
        model = known[key] = Model(reference, parameters[0] if parameters else None)
        model.lazy = any(map(nn.parameter.is_lazy, parameters))
        if parameters:
            places = dict.fromkeys(parameter.device for parameter in parameters)
            for device in sorted(places, key=lambda device: device.type == "cpu"):
                self._recorder.link.see(device)
            for index in getattr(module, "device_ids", ()) if isinstance(module, nn.DataParallel) else ():
                self._recorder.link.see(torch.device("cuda", index))
        described = self._recorder.rank.state.setdefault("models", []) if parameters else []
        if parameters and new and not model.lazy and len(described) < _MOST_DESCRIBED:
            described.append(_describe(module, parameters))
        for listener in self.on_meet if parameters and first_sight else ():
            listener(module)
        return model

    def __iter__(self) -> Iterator[nn.Module]:
        for model in list(self.known.values()):
            if model.has_parameters and (module := model.module()) is not None:
                yield module

    def parameter_names(self) -> dict[int, str]:
        """The name of each parameter, by id. With several models, each name starts with its model's."""
        roots = [unwrapped(module)[0] for module in self]
        parts = {id(part) for root in roots for part in root.modules() if part is not root}
        roots = list({id(root): root for root in roots if id(root) not in parts}.values())
        trained = [root for root in roots if any(p.grad is not None for p in root.parameters())] or roots
        kinds = [type(root).__name__ for root in roots]
        names: dict[int, str] = {}
        for index, root in enumerate(roots):
            kind = kinds[index]
            label = kind if kinds.count(kind) == 1 else f"{kind}{kinds[:index].count(kind)}"
            prefix = f"{label}." if len(trained) > 1 or root is not trained[0] else ""
            for name, parameter in root.named_parameters():
                names.setdefault(id(parameter), prefix + plain_name(name))
        return names
