"""What a search asks of one trial, and what comes back."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbtrain.tuning.survey import Survey

# A value for each setting that is changed. Empty for the code as written.
Choice = dict[str, Any]

# A trial's first steps are compared with the baseline's, and never timed.
CHECKED_STEPS = 3
MIN_TIMED_STEPS = 3


@dataclass(frozen=True)
class Request:
    choice: Choice = field(default_factory=dict)
    survey: Survey | None = None  # None asks the trial to make one
    seconds: float = 1.0  # of steady steps to time; with 0 it stops after the checked steps
    max_epoch_s: float = 0.0  # epochs up to this long are timed whole
    max_step_ms: float = math.inf  # with slower steps it has lost, and stops after `seconds`
    batches: str | None = None  # "record" or "replay" the batches of the checked steps
    perturbed: bool = False  # other dropout masks, and weights that are off by a 16-bit rounding error
    memory_limit: int | None = None
    timeout: float | None = None


@dataclass(frozen=True)
class Update:
    """One optimizer step. `gradient` holds the same few elements of each parameter in every trial."""

    optimizer: int
    gradient: np.ndarray[Any, Any]
    gradient_norm: float
    update_norm: float


@dataclass
class Numerics:
    """The results of the checked steps."""

    losses: list[float] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    same_batches: bool = True  # the loader's own batches equalled the recorded ones


@dataclass(frozen=True)
class Timing:
    steps_ms: list[float]
    startup_ms: float = 0.0  # what the steps before these took beyond their steady time
    whole_epochs: bool = False

    @property
    def step_ms(self) -> float:
        """The mean, because waits for a loader come in bursts that a median would miss."""
        return sum(self.steps_ms) / len(self.steps_ms)


@dataclass
class Measurement:
    # "ok", "out of memory", "failed", "crashed" or "timeout"
    status: str = "ok"
    error: str | None = None
    details: str = ""
    timing: Timing | None = None
    numerics: Numerics | None = None
    survey: Survey | None = None
    peak_bytes: int | None = None
    memory_source: str = ""
    steps: int = 0
    finished: bool = False  # the code ended by itself, after `steps` steps


RunTrial = Callable[[Request], Measurement]
