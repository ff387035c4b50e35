"""Chooses the device that a recorder measures, and watches its memory."""

from __future__ import annotations

import contextlib
from typing import Literal

import torch

from nbtrain import devices
from nbtrain.devices.base import MemoryWatch, Reading
from nbtrain.record.model import RankRecord

MemoryOption = bool | Literal["exact"]


class Meters:
    """The main device, which gives the step its times and its peak, and any further cards."""

    def __init__(
        self, rank: RankRecord, device: str | int | torch.device | None, memory: MemoryOption
    ) -> None:
        self._rank = rank
        self._memory = memory
        self.device = devices.resolve(device)
        self.given = device is not None
        # Until a model shows where the work is, the choice is a guess.
        self.settled = self.given
        self.watch: MemoryWatch | None = None
        self.others: dict[torch.device, MemoryWatch] = {}
        self._peak = 0
        self._cuda_came_first = devices.cuda_started()

    def start(self) -> None:
        state = self._rank.state
        state["device"] = self.device.describe()
        if self._memory:
            try:
                self.watch = self.device.watch_memory(exact=self._memory == "exact")
            except RuntimeError as error:  # a pluggable allocator keeps no statistics
                self._memory = False
                self._give_up(error)
                return
            self._peak = self.watch.start_bytes
            state["memory_source"], state["start_bytes"] = self.watch.source, self.watch.start_bytes

    def wants(self, seen: torch.device) -> bool:
        """Whether a model on `seen` should move the measurements there."""
        current = self.device.torch_device
        if self.given or seen.type not in ("cpu", "cuda", "mps"):
            return False
        settled, self.settled = self.settled, True
        return seen != current and (not settled or current.type == "cpu")

    def move(self, device: torch.device) -> None:
        watch, self.watch = self.watch, None
        for old in (watch, self.others.pop(device, None)):
            if old is not None:
                old.close()
        self.device = devices.resolve(device)
        self.start()
        if self.watch is not None and device.type == "cuda" and not self._cuda_came_first:
            # The block itself started CUDA, so all that the allocator has ever held is the block's.
            self._peak, self._rank.state["start_bytes"] = torch.cuda.max_memory_allocated(device), 0

    def also_watch(self, card: torch.device) -> None:
        if self._memory and card.type == "cuda" and card not in (self.device.torch_device, *self.others):
            self.others[card] = devices.resolve(card).watch_memory()

    def watch_part(self) -> MemoryWatch | None:
        """A watch of its own for a part of the run, unless memory is not measured."""
        return None if self.watch is None else self.device.watch_memory(exact=self._memory == "exact")

    def lap(self) -> Reading | None:
        if self.watch is None:
            return None
        try:
            reading = self.watch.lap()
        except Exception as error:
            self._give_up(error)
            return None
        if reading.peak_bytes > self._peak:
            self._peak = reading.peak_bytes
        return reading

    def lap_others(self) -> dict[str, float]:
        return {f"peak_bytes/{card}": watch.lap().peak_bytes for card, watch in self.others.items()}

    def publish(self) -> None:
        if self.watch is not None:
            self._rank.state["peak_bytes"] = self._peak

    def close(self) -> None:
        watch, self.watch = self.watch, None
        try:
            while self.others:
                self.others.popitem()[1].close()
        finally:
            if watch is not None:
                self._rank.state["peak_bytes"] = max(self._peak, watch.close().peak_bytes)

    def _give_up(self, error: Exception) -> None:
        with contextlib.suppress(Exception):
            self.close()
        self._rank.note(f"Memory is no longer measured, after {error!r}.", warn=True)
