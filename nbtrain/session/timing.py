"""`timed`: one synchronised measurement, with or without a profile."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from nbtrain import devices
from nbtrain.capture.api.regions import region
from nbtrain.devices import clock
from nbtrain.devices.base import Device, MemoryWatch
from nbtrain.errors import ArgumentTypeError, NbtrainError
from nbtrain.units import format_bytes, format_ms

F = TypeVar("F", bound=Callable[..., Any])
DeviceLike = str | int | torch.device | None


class Timing:
    """A measurement that waits for the device at its two ends. Its figures are None until it has stopped.

    ms                   from the start until the device was done
    host_ms              until the host had queued the work
    peak_bytes           the allocator's peak on CUDA, the process's RSS on the CPU
    peak_increase_bytes  how far the peak lay above the level at the start
    """

    def __init__(self, name: str | None = None, *, device: DeviceLike = None) -> None:
        if name is not None and not isinstance(name, str):
            raise ArgumentTypeError(
                f"a timing's name is text, not {name!r:.60}; as a decorator, write @timed()"
            )
        if device is not None:
            devices.resolve(device)
        self.name = name
        self.ms: float | None = None
        self.host_ms: float | None = None
        self.peak_bytes: int | None = None
        self.peak_increase_bytes: int | None = None
        self._wanted = device
        self._sources = ""
        self._running: contextlib.ExitStack | None = None

    def start(self) -> Timing:
        if self._running is not None:
            raise NbtrainError(
                f"{self!r} has already started; call stop() first, or make another with timed()"
            )
        self.ms = self.host_ms = self.peak_bytes = self.peak_increase_bytes = None
        device = devices.resolve(self._wanted)
        with contextlib.ExitStack() as stack:
            self._wait(device)
            stack.enter_context(region(self.name or "timed", memory=True))
            with contextlib.suppress(RuntimeError):  # a pluggable allocator keeps no statistics
                stack.callback(self._read_memory, device.watch_memory())
            timeline = device.timeline()
            mark = None if timeline is None else timeline.mark()
            stack.callback(self._read_time, device, mark, clock.now())
            self._running = stack.pop_all()
        return self

    def stop(self) -> Timing:
        running, self._running = self._running, None
        if running is None:
            raise NbtrainError(f"{self!r} has not started; call start() first")
        running.close()
        return self

    def __enter__(self) -> Timing:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # After a CUDA error the wait fails too, and must not hide the user's own exception.
        with contextlib.suppress(Exception) if error is not None else contextlib.nullcontext():
            if self._running is not None:
                self.stop()

    def __call__(self, fn: F) -> F:
        """As a decorator: each call is measured, and `fn.timing` holds the latest."""
        name, device = self.name or getattr(fn, "__name__", None), self._wanted

        @contextlib.contextmanager
        def measuring() -> Any:
            timing = Timing(name, device=device)
            try:
                with timing:
                    yield
            finally:
                wrapper.timing = timing

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with measuring():
                return await fn(*args, **kwargs)

        def called(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with measuring():
                return fn(*args, **kwargs)

        wrapper: Any = functools.wraps(fn)(awaited if inspect.iscoroutinefunction(fn) else called)
        wrapper.timing = None
        return cast(F, wrapper)

    def __repr__(self) -> str:
        title = f"Timing {self.name!r}" if self.name else "Timing"
        if self.ms is None:
            return f"<{title}>"
        memory = f"peak {format_bytes(self.peak_bytes)} (+{format_bytes(self.peak_increase_bytes)})"
        return f"<{title}: {format_ms(self.ms)}, host {format_ms(self.host_ms)}, {memory}; {self._sources}>"

    def _wait(self, device: Device) -> None:
        if self._wanted is None:
            devices.synchronize_all()
        else:
            device.synchronize()

    def _read_time(self, device: Device, start: Any, began: float) -> None:
        self.host_ms = (clock.now() - began) * 1e3
        timeline = None if start is None else device.timeline()
        end = None if timeline is None else timeline.mark()
        self._wait(device)
        self.ms, self._sources = (clock.now() - began) * 1e3, "host clock"
        if timeline is not None and end is not None and timeline.reached(end):
            # Events see one stream. When the wait was much longer, the work ran on another stream or GPU.
            events_ms = timeline.between(start, end)
            if self._wanted is not None or events_ms >= 0.9 * self.ms - 1.0:
                self.ms, self._sources = events_ms, "CUDA events"
            timeline.release(start)
            timeline.release(end)

    def _read_memory(self, watch: MemoryWatch) -> None:
        peak, start, source = watch.close().peak_bytes, watch.start_bytes, watch.source
        now = devices.resolve(self._wanted).torch_device
        if now.type == "cuda" and "CUDA" not in source:
            # The block itself started CUDA, so all that the allocator has ever held is the block's.
            peak, start, source = torch.cuda.max_memory_allocated(now), 0, "CUDA allocator"
        self.peak_bytes, self.peak_increase_bytes = peak, max(peak - start, 0)
        self._sources += f", {source}"


def timed(name: str | None = None, *, device: DeviceLike = None) -> Timing:
    """Measure a block's time and peak memory. Inside a profile it is also a region.

        with nbtrain.timed("matmul") as t:
            a @ b
        t.ms, t.peak_increase_bytes

    It also works as a decorator, and through `start()` and `stop()` across callbacks.
    """
    return Timing(name, device=device)
