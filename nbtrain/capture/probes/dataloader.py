"""The `data` phase: fetches from a DataLoader."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from nbtrain.capture.events import BACKWARD, DATA, OTHER, Epoch, Kind, Loader
from nbtrain.capture.probes.base import Probe
from nbtrain.capture.recorder import ENDED, FETCHED, Recorder
from nbtrain.capture.source_lines import Line, calling_line, describe
from nbtrain.devices import torch_compat
from nbtrain.record.state import LoaderInfo

_MAX_LOADERS = 32

_Token = tuple[Any, int, Line]  # the loader or its iterator, the interrupted phase and the user's line


def batch_length(batch: Any, depth: int = 3) -> int | None:
    """The leading dimension of the first tensor in a batch."""
    if isinstance(batch, Tensor):
        return batch.size(0) if batch.ndim and not batch.is_nested else None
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
    phase = DATA

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._busy = False
        self._loaders: list[tuple[LoaderInfo, Loader]] = []  # each with its description as first seen
        self._epochs: dict[int, tuple[Epoch, weakref.ref[Any]]] = {}  # by the iterator's id
        # Set by other probes: called with each batch and the pass that it is from.
        self.on_batch: list[Callable[[Any, Epoch], None]] = []
        # Likewise, with a loader and its new iterator.
        self.on_iterate: list[Callable[[DataLoader[Any], Any, Epoch], None]] = []

    def install(self) -> None:
        self.wrap(*torch_compat.LOADER_NEXT.locate(), self._begin, self._fetched)
        # Starting the workers is part of the wait for data.
        self.wrap(DataLoader, "__iter__", self._begin, self._started)

    def reset(self) -> None:
        self._busy = False

    def _begin(self, source: Any) -> _Token | None:
        outer = self.log.phase
        if self._busy or outer == BACKWARD:
            return None
        line = calling_line(3)
        if outer == OTHER and not self.recorder.in_update:
            self.recorder.boundary(DATA, line, Kind.FETCH, id(source))
        else:
            self.log.switch(DATA, line)
        self._busy = True
        return source, outer, line

    def _started(self, token: _Token, iterator: Any, error: BaseException | None) -> None:
        loader, outer, line = token
        self._busy = False
        if error is None:
            epoch = self._remember(iterator, self._known(_describe(loader, line)))
            for listener in self.on_iterate:
                listener(loader, iterator, epoch)
        self.log.switch(outer, line, Kind.ITERATING if error is None else Kind.SWITCH)

    def _remember(self, iterator: Any, loader: Loader) -> Epoch:
        key, epoch = id(iterator), Epoch(loader)
        self._epochs[key] = epoch, weakref.ref(iterator, partial(self._epochs.pop, key))
        self.log.add(Kind.MEASURES, ("data_ms", True))
        return epoch

    def _known(self, info: LoaderInfo) -> Loader:
        for seen, loader in self._loaders:
            if seen == info:
                return loader
        loader = Loader(info.copy())
        if len(self._loaders) < _MAX_LOADERS:
            self._loaders.append((info, loader))
            self.recorder.rank.state.setdefault("loaders", []).append(loader.info)
        return loader

    def _fetched(self, token: _Token, batch: Any, error: BaseException | None) -> None:
        iterator, outer, line = token
        self._busy = False
        key = id(iterator)
        known = self._epochs.get(key)
        epoch = known[0] if known else self._remember(iterator, Loader({}))  # made before the profile
        if error is None:
            self.recorder.ran |= FETCHED
            for listener in self.on_batch:
                listener(batch, epoch)
            samples = _samples(batch, epoch.loader.info.get("batch_size"))
            self.log.switch(outer, line, Kind.FETCHED, (key, epoch, samples))
        elif isinstance(error, StopIteration) and outer == OTHER:
            self.recorder.ran |= ENDED
            self.log.switch(outer, line, Kind.EXHAUSTED, epoch)
        else:
            self.log.switch(outer, line)
