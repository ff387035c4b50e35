"""Names for the two halves of an epoch."""

from __future__ import annotations

from enum import Enum


class Phase(str, Enum):
    """Training or validation, as text. The dashboard draws "train/loss" and "val/loss" together.

    AverageMeter(f"{Phase.VAL}/loss")
    """

    TRAIN = "train"
    VAL = "val"

    def __str__(self) -> str:
        return self.value
