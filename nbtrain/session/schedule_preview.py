"""The rates that a torch scheduler is going to set, found without advancing it."""

from __future__ import annotations

import copy
import warnings
from types import SimpleNamespace
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from nbtrain.errors import ArgumentError, ArgumentTypeError


def future_rates(scheduler: Any, steps: int) -> dict[str, list[float]]:
    """For each parameter group, its rate now and after each of the next `steps - 1` calls of `step()`."""
    if isinstance(scheduler, ReduceLROnPlateau):
        raise ArgumentError("ReduceLROnPlateau follows a metric, so its future is unknown; see run.steps.lr")
    if not isinstance(scheduler, LRScheduler):
        raise ArgumentTypeError(f"got {type(scheduler).__name__}; pass a torch.optim.lr_scheduler scheduler")
    if not isinstance(steps, int) or steps < 1:
        raise ArgumentError(f"steps={steps!r}; pass a whole number, 1 or more")
    optimizer = scheduler.optimizer
    # A scheduler only touches the groups' settings, so neither weights nor optimizer state are copied.
    shared: dict[int, Any] = {id(one): one for group in optimizer.param_groups for one in group["params"]}
    groups = copy.deepcopy(optimizer.param_groups, shared)
    shared[id(optimizer)] = SimpleNamespace(param_groups=groups, defaults=dict(optimizer.defaults), step=None)
    twin = copy.deepcopy(scheduler, shared)
    rates = [[float(group["lr"])] for group in groups]
    with warnings.catch_warnings():
        # They are about `optimizer.step()` not having been called.
        warnings.simplefilter("ignore", UserWarning)
        for done in range(1, steps):
            try:
                twin.step()
            except ValueError as error:
                raise ArgumentError(f"steps={steps}, but the scheduler ends after {done}: {error}") from error
            for curve, group in zip(rates, groups, strict=True):
                curve.append(float(group["lr"]))
    names = [str(group.get("name", "")) for group in groups]
    if not all(names) or len(set(names)) < len(names):
        names = [f"group {index}" for index in range(len(groups))]
    return dict(zip(names, rates, strict=True))
