"""The `data` phase: fetches from a DataLoader."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, dataloader

from nbtrain.capture.probes.base import Probe
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.source_lines import Line, calling_line, describe
from nbtrain.capture.stretch import BACKWARD, DATA, OPTIMIZER, OTHER
from nbtrain.record.state import LoaderInfo

_MOST_LOADERS = 32


def batch_length(batch: Any, depth: int = 3) -> int | None:
    """The leading dimension of the first tensor in a batch."""
    if isinstance(batch, Tensor):
        return next(iter(batch.shape), None) if not batch.is_nested else None
    if depth and isinstance(batch, tuple | list | Mapping):
        for part in islice(batch.values() if isinstance(batch, Mapping) else batch, 8):
            if (length := batch_length(part, depth - 1)) is not None:
                return length
    return None


def _length(loader: DataLoader[Any]) -> int | None:
    """Only torch's own samplers are asked: another's `__len__` may iterate, and so draw random numbers."""
    # Not len(loader): on an iterable dataset that call arms a warning inside the loader.
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    parts = (sampler, getattr(sampler, "sampler", sampler))
    if all(type(part).__module__.startswith("torch.") for part in parts):
        with contextlib.suppress(TypeError):  # an iterable dataset
            return len(sampler)
    return None


def _samples(batch: Any, size: int | None) -> int | None:
    first = batch[0] if type(batch) in (list, tuple) and batch else None
    if type(first) is tuple or (type(first) is list and len(first) == size):
        return len(first)  # not stacked, as detection models take their images
    length = batch_length(batch if first is None else first)
    # Graphs and packed sequences lead with something longer than the batch.
    return size if size and (length is None or length > size) else length


def _describe(loader: DataLoader[Any], line: Line) -> LoaderInfo:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return LoaderInfo(
        location=describe(line),
        training=False,
        length=_length(loader),
        batch_size=loader.batch_size or getattr(loader.batch_sampler, "batch_size", None),
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        persistent_workers=loader.persistent_workers,
        prefetch_factor=loader.prefetch_factor,
        sampler=type(sampler).__name__,
        dataset=type(loader.dataset).__name__,
    )


class FetchProbe(Probe):
    title = "Timing of data fetches"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._busy = False
        self._infos: dict[int, tuple[LoaderInfo, weakref.ref[Any]]] = {}  # by the iterator's id
        # Set by other probes: called with the batch and its loader's description, if that is known.
        self.on_batch: list[Any] = []

    def install(self) -> None:
        # Starting the workers is part of the wait for data.
        self.wrap(DataLoader, "__iter__", self._begin, self._started)
        # Private, but the base of every DataLoader's iterator, also of those made before the profile.
        self.wrap(dataloader._BaseDataLoaderIter, "__next__", self._begin, self._fetched)

    def reset(self) -> None:
        self._busy = False

    def _begin(self, source: Any) -> tuple[Any, int, Line] | None:
        recorder = self.recorder
        if self._busy or recorder.phase == BACKWARD:
            return None
        line = calling_line(3)
        if recorder.phase == OPTIMIZER:
            recorder.recover()
        outer = recorder.phase
        if outer == OTHER:
            recorder.boundaries.before_fetch(id(source), line)
        recorder.switch(DATA, line)
        self._busy = True
        return source, outer, line

    def _started(self, token: tuple[Any, int, Line], iterator: Any, error: BaseException | None) -> None:
        loader, outer, line = token
        self._busy = False
        if error is None:
            self.recorder.stretch.epoch_start = True
            key, infos = id(iterator), self._infos
            infos[key] = (
                self._known(_describe(loader, line)),
                weakref.ref(iterator, partial(infos.pop, key)),
            )
        self.recorder.leave(outer, line)

    def _known(self, info: LoaderInfo) -> LoaderInfo:
        """The run's entry for a loader. One that is built anew for each epoch is listed once."""
        listed = self.recorder.rank.state.setdefault("loaders", [])
        for known in listed:
            if {**known, "training": False} == info:
                return known
        if len(listed) < _MOST_LOADERS:
            listed.append(info)
        return info

    def _fetched(self, token: tuple[Any, int, Line], batch: Any, error: BaseException | None) -> None:
        iterator, outer, line = token
        recorder = self.recorder
        self._busy = False
        if error is None:
            recorder.boundaries.fetched(id(iterator))
            stretch = recorder.stretch
            info, _ = self._infos.get(id(iterator), (None, None))
            if info is not None:
                stretch.loaders.append(info)
            if (samples := _samples(batch, info["batch_size"] if info else None)) is not None:
                stretch.samples = (stretch.samples or 0) + samples
            for listener in self.on_batch:
                listener(batch, info)
        elif isinstance(error, StopIteration) and outer == OTHER:
            recorder.boundaries.exhausted()
        recorder.leave(outer, line)
