"""A trial that traces its tensors, a step at each of a few sequence lengths, for the forecast of memory."""

from __future__ import annotations

import copy
import re
from bisect import bisect_right
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nbtrain.capture.dives.tensors.tracer import Life, Tracer
from nbtrain.capture.log import BACKWARD, DATA, FORWARD, OPTIMIZER
from nbtrain.capture.measurements.batches import tensors_of
from nbtrain.capture.measurements.tokens import is_sequence_first, reads_tokens
from nbtrain.devices.torch_compat.tensors import DISPATCH_MODES
from nbtrain.tuning.measurements import Trace
from nbtrain.tuning.survey import LoaderKey
from nbtrain.tuning.trial.hooks import Hooks
from nbtrain.tuning.trial.loops import user_frames

# A framework may fetch a batch or two ahead. After so many steps at another length, it will not change.
MAX_STEPS_BEHIND = 3
_LENGTH_NAME = re.compile(
    r"block_size|(max_)?(seq(uence)?|context|ctx)_?(len(gth)?|size)?|max_len(gth)?|length", re.I
)


def _first_ids(batch: Any) -> Tensor | None:
    integers = (each for each in tensors_of(batch) if each.dtype in (torch.int64, torch.int32))
    return next((each for each in integers if each.ndim == 2 and not each.is_nested), None)


def token_length(model: nn.Module, inputs: list[Any]) -> int:
    """The length of a batch of token ids; 0 for any other input."""
    ids = _first_ids(inputs)
    return ids.size(1) if ids is not None and reads_tokens(model) and not is_sequence_first(model) else 0


def _resized(batch: Any, old: int, new: int) -> Any:
    """Positions are picked evenly, which keeps the share of padding."""
    if isinstance(batch, Tensor):
        follows = batch.ndim > 1 and batch.size(1) == old
        return batch[:, torch.arange(new, device=batch.device) * old // new] if follows else batch
    if isinstance(batch, MutableMapping):
        batch = copy.copy(batch)
        batch.update({key: _resized(part, old, new) for key, part in batch.items()})
    elif isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))([_resized(part, old, new) for part in batch])
    return batch


class TracedSteps:
    """Each of `lengths` gets a step, after one to warm up. A length of 0 leaves the batches as they are.

    It is also the listener of every epoch, so that a loader's own work is left out.
    """

    chooses = False

    def __init__(self, hooks: Hooks, lengths: tuple[int, ...], written_length: int) -> None:
        self._hooks, self._lengths, self._written = hooks, lengths, written_length
        self._tracer = Tracer(self._fail)
        self._errors: list[Exception] = []
        self._device: torch.device | None = None
        self._ends: list[tuple[int, int]] = []  # of each step: how many lives and events there were
        self._chosen: list[int] = []  # the steps that had the lengths
        self._seen: set[int] = set()  # the lengths of this step's passes
        self._extra = 0  # positions that a batch has beyond the model's input, as for shifted targets
        self._fetched: set[int] = set()  # the loader's own lengths
        self._variables: list[tuple[dict[str, Any], str]] = []  # globals that hold the length
        self._behind = 0
        hooks.follow_epoch = lambda loader, key: self
        hooks.before_fetch.append(lambda: setattr(self._tracer, "on", False))
        hooks.on_batch.append(self._batch)
        hooks.before_forward.append(self._forward)
        hooks.before_backward.append(self._backward)
        hooks.after_backward.append(lambda: self._tracer.mark(DATA))
        hooks.before_update.append(lambda _: self._tracer.mark(OPTIMIZER))
        hooks.on_step.append(self._step)
        hooks.on_no_more_steps.append(hooks.stop)

    def choose(self, indices: Iterator[Any]) -> Iterator[Any]:
        return indices

    def waited(self, seconds: float, cpu_seconds: float) -> None:
        self._tracer.on = not self._errors

    def is_over(self) -> bool:
        return False

    def delivered(self) -> None:
        pass

    ended = delivered

    def _fail(self, error: Exception) -> None:
        self._errors.append(error)

    @property
    def _wanted(self) -> int:
        return self._lengths[len(self._chosen)]

    def _batch(self, key: LoaderKey, batch: Any) -> Any:
        if self._wanted and (ids := _first_ids(batch)) is not None:
            self._fetched.add(ids.size(1))
            batch = _resized(batch, ids.size(1), self._wanted + self._extra)
        self._tracer.since = len(self._tracer.events)
        self._tracer.mark(DATA)
        self._tracer.note_batch(batch)
        return batch

    def _forward(self, model: nn.Module, inputs: list[Any]) -> None:
        if not torch.is_grad_enabled():
            return
        if self._device is None:
            self._device = next(each.device for each in model.parameters() if each.requires_grad)
            self._tracer.start(len(DISPATCH_MODES.get()()), self._hooks.undo.callback)
            for frame in user_frames():
                names = (
                    name
                    for name, value in frame.f_globals.items()
                    if type(value) is int and value == self._written
                )
                self._variables += ((frame.f_globals, name) for name in names if _LENGTH_NAME.fullmatch(name))
        self._tracer.note_model(model)
        self._tracer.mark(FORWARD)
        if self._wanted and (length := token_length(model, inputs)):
            self._seen.add(length)

    def _backward(self, loss: Any) -> Any:
        self._tracer.mark(BACKWARD)
        return loss

    def _step(self, optimizer: Optimizer) -> None:
        tracer, seen, self._seen = self._tracer, self._seen, set()
        tracer.note_optimizer(optimizer)
        tracer.since = len(tracer.events)
        self._ends.append((len(tracer.lives), tracer.since))
        tracer.mark(DATA)
        if len(self._ends) == 1:
            self._extra = int(bool(self._fetched) and seen == {self._wanted - 1})
        elif seen == {self._wanted} - {0}:
            self._chosen.append(len(self._ends) - 1)
            self._behind = 0
        else:
            self._behind += 1
        if len(self._chosen) == len(self._lengths) or self._behind == MAX_STEPS_BEHIND:
            self._hooks.stop()
        for variables, name in self._variables if self._wanted and not self._fetched else ():
            variables[name] = self._wanted

    def trace(self) -> Trace | None:
        """None unless every length has had its step."""
        if self._errors:
            raise self._errors[0]
        if len(self._chosen) < len(self._lengths) or self._device is None:
            return None
        lives, last = self._tracer.settle(self._device), self._chosen[-1]
        steps = [self._made_in(step) for step in self._chosen]
        start, stop = self._ends[last - 1][1], self._ends[last][1]
        # What the step before left is as large as what this one leaves, if both have one length.
        earlier = self._made_in(last - 1)
        carried = [(at, life) for at, life in enumerate(earlier) if start <= life.died < stop]
        replayed = [*enumerate(steps[-1]), *carried * (len(earlier) == len(steps[-1]))]
        own = {id(life) for _, life in carried}
        if self._device.type == "cpu":
            # What the loop cuts its batches from would mostly stay on the host.
            own |= {
                id(life) for life in lives if (life.phase, life.kind, life.maker) == (DATA, "other", None)
            }
        lasting = sum(life.size for life in lives if life.born < start <= life.died and id(life) not in own)
        spans = [(at, max(life.born - start, 0), min(life.died, stop) - start) for at, life in replayed]
        return Trace(
            [[str(life.maker) for life in step] for step in steps],
            [np.array([*(life.size for life in step), lasting], float) for step in steps],
            np.array([*spans, (-1, 0, stop - start)]),
            frozenset(length - self._extra for length in self._fetched),
        )

    def _made_in(self, step: int) -> list[Life]:
        """Without what came and went between two passes: making a batch takes tensors for each sample."""
        marks = [*(mark.at for mark in self._tracer.marks), len(self._tracer.events)]
        lives = self._tracer.lives[self._ends[step - 1][0] if step else 0 : self._ends[step][0]]
        return [
            life
            for life in lives
            if life.born and life.size and life.device == self._device
            if life.maker or life.kind == "batch" or life.died < marks[-1]  # else it is older than the trace
            if life.phase != DATA or life.died > marks[bisect_right(marks, life.born)]
        ]
