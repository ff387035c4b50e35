"""Numbers a run's optimizers. The first one's values are `loss`, and the next one's `loss/1`."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from torch.optim import Optimizer

from nbtrain.record.model import RankRecord


@dataclass
class _Slot:
    optimizer: weakref.ref[Optimizer]
    parameters: frozenset[int]
    updates: int = 1


class Slots:
    """Optimizers are numbered as they first step. One that replaces another takes its number."""

    def __init__(self, rank: RankRecord) -> None:
        self._rank = rank
        self._slots: list[_Slot] = []

    def optimizer(self, number: int) -> Optimizer | None:
        return self._slots[number].optimizer()

    def of(self, optimizer: Optimizer) -> int:
        """Call it once for each update."""
        for number, slot in enumerate(self._slots):
            if slot.optimizer() is optimizer:
                slot.updates += 1
                return number
        ids = frozenset(id(parameter) for group in optimizer.param_groups for parameter in group["params"])
        # Two that share weights and take turns from the start, as in multi-task training, both stay.
        replaced = (
            number
            for number, slot in enumerate(self._slots)
            if slot.optimizer() is None or (slot.updates > 1 and slot.parameters <= ids)
        )
        number = next(replaced, len(self._slots))
        self._slots[number : number + 1] = [_Slot(weakref.ref(optimizer), ids)]
        self._rank.state.setdefault("optimizers", [])[number : number + 1] = [type(optimizer).__name__]
        return number
