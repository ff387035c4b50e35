"""Keeps a recorder on the device where the work is, and puts its marks on that device's timeline."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from nbtrain import devices
from nbtrain.capture import backlog as backlogs

if TYPE_CHECKING:
    from nbtrain.capture.recorder import Recorder


class DeviceLink:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._rank, self._meters, self._backlog = recorder.rank, recorder.meters, recorder.backlog
        self._lost = False

    def mark(self) -> Any | None:
        """A mark on the device's timeline, which the caller hands to `backlog.release` when done with it."""
        recorder, backlog = self._recorder, self._backlog
        try:
            if recorder.options.sync:
                self._meters.device.synchronize()
            if backlog.timeline is None:
                return None
            mark = backlog.timeline.mark()
        except Exception as error:
            self.lose(error)
            return None
        recorder.capturing = mark is None
        if mark is None:
            return None
        backlog.unread_marks += 1
        if backlog.unread_marks > backlogs.MOST_MARKS:
            backlog.release(mark)
            recorder.stretch.dropped = True
            self._rank.note("The device fell far behind the host, so some of its timings were dropped.")
            return None
        return mark

    def see(self, device: torch.device) -> None:
        """A model is about to run on `device`."""
        if self._meters.wants(device):
            self._move(device)
        else:
            self._meters.also_watch(device)
            self.follow_cuda()

    def follow_cuda(self) -> None:
        """Start using CUDA's clock and allocator if the user's code has started CUDA since."""
        meters = self._meters
        if self._backlog.timeline is None and devices.cuda_started():
            if not meters.settled and meters.device.torch_device.type != "cuda":
                self._move(devices.resolve(None).torch_device)
            elif meters.device.torch_device.type == "cuda" and not self._lost:
                self.find_timeline()
                if self._backlog.timeline is not None:
                    self._announce()

    def find_timeline(self) -> None:
        device, state = self._meters.device, self._rank.state
        timeline = self._backlog.timeline = device.timeline()
        self._recorder.uses_device = self._recorder.options.sync or timeline is not None
        state["time_source"] = "host clock" if timeline is None else "CUDA events"
        state["device"] = device.describe()

    def lose(self, error: Exception) -> None:
        """Most often this is the user's own asynchronous CUDA error, which their next call raises again."""
        if self._backlog.timeline is not None:
            for stretch in (*self._backlog.stretches, self._recorder.stretch):
                stretch.dropped = True
        self._forget_marks()
        self._backlog.advance(give_up=True)
        if not self._lost:
            self._lost = True
            self._rank.note(
                f"Reading the device failed ({error!r}), so later times are the host's.", warn=True
            )

    def _move(self, device: torch.device) -> None:
        recorder = self._recorder
        if self._backlog.timeline is None:
            self._backlog.advance()
        else:
            # Marks on two cards cannot be compared, and these are from before any model ran.
            self._forget_marks()
        self._meters.move(device)
        recorder.stretch.peak = recorder.stretch.end = recorder.stretch.reserved = None
        if len(self._rank["steps"]):
            self._rank.note(f"The model moved to {device}; the steps before that were measured on the host.")
        self.find_timeline()
        self._announce()

    def _announce(self) -> None:
        for listener in self._recorder.on_device:
            listener()

    def _forget_marks(self) -> None:
        recorder, backlog = self._recorder, self._backlog
        for stretch in (*backlog.stretches, recorder.stretch):
            stretch.marks = [(phase, time, None, line) for phase, time, _, line in stretch.marks]
        recorder.regions.forget_marks()
        backlog.timeline, backlog.unread_marks, recorder.capturing = None, 0, False
