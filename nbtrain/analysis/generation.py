"""How long a generation takes to its first token, and for each one after it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nbtrain.analysis.window import median
from nbtrain.record.model import RankRecord
from nbtrain.record.schema import FIRST_TOKEN, NEXT_TOKEN


class Latency(NamedTuple):
    ms: float | None  # the median
    measured: int


def latencies(rank: RankRecord) -> tuple[Latency, Latency]:
    """Of the first tokens, and of the later ones."""
    metrics = rank["metrics"].columns(["name", "value"])
    names = np.asarray(metrics["name"], object)
    first, later = (metrics["value"][names == name] for name in (FIRST_TOKEN, NEXT_TOKEN))
    return Latency(median(first), len(first)), Latency(median(later), len(later))
