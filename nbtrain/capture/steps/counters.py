"""Counts the samples and the epochs of the batches that are trained on."""

from __future__ import annotations

from nbtrain.capture.log import Epoch, Loader
from nbtrain.capture.steps.segment import Segment


class SampleCounter:
    """Counts samples when they are used: a prefetcher fetches them some steps before."""

    def __init__(self) -> None:
        self.prefetched = 0.0
        self._batch_size = 0.0  # the most that one batch takes

    @property
    def state(self) -> object:
        return self.prefetched, self._batch_size

    def use(self, segment: Segment) -> None:
        totals = segment.totals
        if totals.samples:
            if segment.fetches == 1 and not self.prefetched:
                if totals.samples > self._batch_size:
                    self._batch_size = totals.samples
                return
            self.keep(segment)
        if self.prefetched:
            totals.samples = min(self.prefetched, self._batch_size * segment.batches)
            self.prefetched -= totals.samples

    def keep(self, segment: Segment) -> None:
        """Its samples are for later batches, or were fetched just before a `break`."""
        samples, segment.totals.samples = segment.totals.samples or 0, None
        self.prefetched += samples
        # Fetches from one loader are batches for later; from several, they are parts of one batch.
        rounds = max(segment.fetches / (len(segment.loaders) or 1), 1)
        self._batch_size = max(self._batch_size, samples / rounds)


class EpochCounter:
    """Epochs are passes over one loader. Another that is cycled beside it, or in turn, does not count."""

    def __init__(self) -> None:
        self.epoch: int | None = None
        self.trained: frozenset[Loader] = frozenset()
        self._stage = 0
        self._main: Epoch | None = None

    @property
    def state(self) -> object:
        return self.epoch, self._stage, self._main

    def label(self, segment: Segment, ended: tuple[Epoch, ...]) -> None:
        """Give a segment that trains its stage and epoch. `ended` are the latest passes that ran out."""
        totals = segment.totals
        if totals.stage is None:
            totals.stage = self._stage
        elif totals.stage != self._stage:
            self._stage, self.epoch, self._main = totals.stage, None, None
        if segment.epochs and segment.epochs != (self._main,):
            self._count(segment, ended)
        totals.epoch = self.epoch

    def _count(self, segment: Segment, ended: tuple[Epoch, ...]) -> None:
        self.trained |= segment.loaders
        for epoch in segment.epochs:
            epoch.loader.info["training"] = True
        main = self._main
        for epoch in segment.epochs if main not in segment.epochs else ():
            if main is None or main in ended or epoch.loader is main.loader:
                self.epoch, self._main = 0 if self.epoch is None else self.epoch + 1, epoch
                return
