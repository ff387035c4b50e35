"""Finds the tensor storages that an object keeps alive.

It follows the garbage collector's references, so no property, `__getitem__` or iterator of the user's runs.
"""

from __future__ import annotations

import contextlib
import gc
import math
import sys
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from nbtrain.devices.autograd_graph import walk
from nbtrain.devices.torch_compat.tensors import inner_tensors, own_storage, saved_by
from nbtrain.frames import variables_of

# These belong to the whole program, so references to them are not followed.
_GLOBAL_TYPES = (type, types.ModuleType, types.CodeType, types.FrameType)
# The garbage collector does not see all that these hold.
_OPAQUE = (torch.Tensor, torch.UntypedStorage, types.TracebackType, types.GeneratorType)
_PLAIN = (list, tuple, dict)
_REPORTED_WHEN_SHARED = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)


@dataclass(frozen=True)
class StorageInfo:
    """One storage's device and size, and a weak reference to it."""

    device: str
    nbytes: int
    reference: StorageWeakRef


@dataclass(eq=False)
class Claim:
    """What one name holds that no earlier name does."""

    name: str
    storages: list[StorageInfo] = field(default_factory=list)
    # Later names that hold some of it too, so that deleting this one alone would not free it all.
    shared_with: dict[str, None] = field(default_factory=dict)
    shares: list[Claim] = field(default_factory=list)
    objects: int = 0  # that were looked at


class StorageWalker:
    """Attributes each storage to the first name that reaches it."""

    def __init__(self, barriers: Iterable[object]) -> None:
        modules = [module for module in list(sys.modules.values()) if isinstance(module, types.ModuleType)]
        # Read directly, because a lazy module imports itself when asked for any attribute.
        namespaces = [object.__getattribute__(module, "__dict__") for module in modules]
        # The objects are kept alive, so that their ids are not reused.
        self._seen: dict[int, tuple[object, Claim | None]] = {}
        self._nodes: set[object] = set()
        self._owners: dict[tuple[str, int], Claim] = {}
        self.exclude([*barriers, *namespaces])

    def exclude(self, barriers: Iterable[object]) -> None:
        """Never look inside these."""
        self._seen.update((id(barrier), (barrier, None)) for barrier in barriers)

    def claim(self, name: str, root: object, limit: float = math.inf) -> Claim:
        """It stops short after `limit` objects."""
        claim = Claim(name)
        pending = [root]
        while pending and claim.objects < limit:
            claim.objects += 1
            item = pending.pop()
            kind = type(item)
            if (seen := self._seen.get(id(item))) is not None:
                if seen[1] is not None and (item is root or issubclass(kind, _REPORTED_WHEN_SHARED)):
                    _share(seen[1], claim)
                    # A view holds the storage of another name.
                    for owner in seen[1].shares if not seen[1].storages else ():
                        _share(owner, claim)
            elif not issubclass(kind, _GLOBAL_TYPES):
                waiting = len(pending)
                pending.extend(filter(gc.is_tracked, gc.get_referents(item)))
                # A dataset may have millions of lists of plain numbers, which are not worth remembering.
                if len(pending) == waiting and issubclass(kind, _PLAIN):
                    continue
                self._seen[id(item)] = item, claim
                if issubclass(kind, _OPAQUE):
                    # Lazy, fake and freed tensors raise on these attributes, and hold no memory.
                    with contextlib.suppress(Exception):
                        self._look_inside(item, kind, claim, pending)
        return claim

    def _look_inside(self, item: Any, kind: type, claim: Claim, pending: list[object]) -> None:
        if issubclass(kind, torch.Tensor):
            # What autograd saved for a backward that has not run. It is read raw: unpacking could recompute.
            for node in walk([item], self._nodes):
                pending.extend(saved_by(node))
            if (item.is_leaf or item.retains_grad) and item.grad is not None:
                pending.append(item.grad)
            if (storage := own_storage(item)) is not None:
                self._count(storage, item.device, claim)
            else:
                pending.extend(inner_tensors(item) or ())
        elif kind is torch.UntypedStorage:
            self._count(item, item.device, claim)
        elif kind is types.TracebackType:
            pending.extend(variables_of(item.tb_frame).values())
        elif kind is types.GeneratorType and sys.version_info < (3, 11):
            pending.extend(variables_of(item.gi_frame).values())

    def _count(self, storage: torch.UntypedStorage, device: torch.device, claim: Claim) -> None:
        if storage.device.type == "meta" or not storage.nbytes():
            return
        key = str(storage.device), storage.data_ptr()
        if key in self._owners:
            _share(self._owners[key], claim)
        else:
            self._owners[key] = claim
            claim.storages.append(StorageInfo(str(device), storage.nbytes(), StorageWeakRef(storage)))


def _share(owner: Claim, other: Claim) -> None:
    if owner is not other and other.name not in owner.shared_with:
        owner.shared_with[other.name] = None
        other.shares.append(owner)
