"""Counting a module's parameters, and taking them out of training and back."""

from __future__ import annotations

from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from torch import nn
from torch.nn.parameter import is_lazy

from nbtrain.errors import ArgumentError
from nbtrain.train.wrappers import require_module

M = TypeVar("M", bound=nn.Module)

# What each frozen module was like. It is kept here, so that nothing is left on the user's modules.
_was_trainable: WeakKeyDictionary[nn.Module, dict[str, bool]] = WeakKeyDictionary()
_was_training: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class ParamCount(NamedTuple):
    """Numbers of elements."""

    total: int
    trainable: int
    frozen: int

    def __str__(self) -> str:
        return f"{self.total:,} parameters: {self.trainable:,} trainable, {self.frozen:,} frozen"


def count_params(module: nn.Module) -> ParamCount:
    """The total, trainable and frozen numbers of parameters. A tied weight counts once.

    total, trainable, frozen = count_params(model)
    """
    require_module(module, "count_params")
    total = trainable = 0
    for name, parameter in module.named_parameters():
        if is_lazy(parameter):
            raise ArgumentError(f"{name} is lazy and has no size yet; run one batch through the module first")
        total += parameter.numel()
        trainable += parameter.numel() if parameter.requires_grad else 0
    return ParamCount(total, trainable, total - trainable)


def freeze(module: M, *, eval_mode: bool = True) -> M:
    """Stop training the module's parameters, and put it in eval mode unless `eval_mode=False`.

    A later `train()` on it or its parent undoes the mode, though not the freezing.

    freeze(model.backbone)
    """
    require_module(module, "freeze")
    # A weight that is tied to one frozen earlier no longer shows what it was.
    trainable_before = {
        id(parameter)
        for part, flags in list(_was_trainable.items())
        for name, parameter in part.named_parameters(recurse=False)
        if flags.get(name)
    }
    for part in module.modules():
        _was_trainable[part] = {
            name: parameter.requires_grad or id(parameter) in trainable_before
            for name, parameter in part.named_parameters(recurse=False)
        }
        if eval_mode:
            _was_training[part] = part.training or _was_training.get(part, False)
    for parameter in module.parameters():
        parameter.requires_grad = False
        # An optimizer goes on applying a gradient that is left behind.
        parameter.grad = None
    if eval_mode:
        module.eval()
    return module


def unfreeze(module: M) -> M:
    """Restore what `freeze` changed in the module. If it changed nothing there, make all of it trainable.

    unfreeze(model.backbone.layer4)
    """
    require_module(module, "unfreeze")
    frozen = [part for part in module.modules() if part in _was_trainable]
    if not frozen:
        for parameter in module.parameters():
            parameter.requires_grad = parameter.is_floating_point() or parameter.is_complex()
    for part in frozen:
        flags = _was_trainable.pop(part)
        for name, parameter in part.named_parameters(recurse=False):
            parameter.requires_grad = flags.get(name, parameter.requires_grad)
        part.training = _was_training.pop(part, part.training)
    return module
