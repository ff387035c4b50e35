"""Streams, events and graphs on the virtual clock."""

import collections
import contextlib
import struct

import torch


class Stream:
    def __init__(self, card, device=None, priority=0):
        self.card = card
        self.device_index = card.index(device)
        self.device = torch.device("cuda", self.device_index)
        self.stream_id = sum(other.device_index == self.device_index for other in card.streams)
        self.cuda_stream = self.stream_id
        self.free_at = 0.0
        self.queued = collections.deque()  # when each launch ends
        card.streams.append(self)

    def query(self):
        self.card.forbid_in_capture("Stream.query")
        return self.free_at <= self.card.now_ms

    def synchronize(self):
        self.card.wait("Stream.synchronize", self.free_at)

    def is_capturing(self):
        return self.card.graph is not None and self is self.card.graph.stream

    def wait_stream(self, other):
        self.free_at = max(self.free_at, other.free_at)

    def wait_event(self, event):
        self.free_at = max(self.free_at, event.at or 0.0)

    def record_event(self, event=None):
        event = event or Event(self.card)
        event.record(self)
        return event


@contextlib.contextmanager
def on_stream(card, stream):
    if stream is None:
        yield
        return
    index, device = stream.device_index, card.index()
    before = card.current_stream(index)
    vars(card.local)[index], card.local.device = stream, index
    try:
        yield
    finally:
        vars(card.local)[index], card.local.device = before, device


class Event:
    def __init__(self, card, enable_timing=False, blocking=False, interprocess=False):
        self.card, self.enable_timing = card, enable_timing
        self.at = self.index = None

    def record(self, stream=None):
        card = self.card
        stream = stream or card.current_stream()
        card.forbid_in_capture("Event.record")
        if self.index is None:
            self.index = card.use(stream.device_index)
            card.events_created += 1
        if self.index != stream.device_index:
            raise RuntimeError(f"Event device {self.index} does not match recording stream's device")
        card.host(card.event_ms)
        card.enqueue(stream, 0)
        self.at = stream.free_at

    @property
    def device(self):
        return None if self.index is None else torch.device("cuda", self.index)

    def query(self):
        self.card.forbid_in_capture("Event.query")
        self.card.host(self.card.event_ms)
        return self._is_reached()

    def _is_reached(self):
        return self.at is None or self.at <= self.card.now_ms

    def wait(self, stream=None):
        (stream or self.card.current_stream()).wait_event(self)

    def synchronize(self):
        self.card.wait("Event.synchronize", self.at or 0.0, reported=False)

    def elapsed_time(self, end):
        if not (self.enable_timing and end.enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self.at is None or end.at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self.query() and end._is_reached()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        if self.index != end.index:
            raise RuntimeError("CUDA error: invalid resource handle")
        return struct.unpack("f", struct.pack("f", end.at - self.at))[0]


class Collective:
    """As NCCL runs one: on a stream of its own, behind what the current stream has queued."""

    def __init__(self, card, ms):
        self.card, current = card, card.current_stream()
        if current.device_index not in card.nccl_streams:
            card.nccl_streams[current.device_index] = Stream(card)
        stream = card.nccl_streams[current.device_index]
        stream.wait_stream(current)
        with on_stream(card, stream):
            card.kernel(ms, name="ncclDevKernel")
        self.done = stream.record_event()

    def wait(self, timeout=None):
        """The current stream waits, and the host does not."""
        self.done.wait()
        return True


class Graph:
    def __init__(self, card):
        self.card = card
        self.stream = None
        self.ms = 0.0
        self.broken = False
        self._pool = None

    def pool(self):
        return self._pool

    def capture_begin(self, pool=None, **options):
        self.stream = self.card.current_stream()
        if self.stream in self.card.default_streams:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._pool = pool or (next(self.card.pool_numbers), 0)
        self.card.gpus[self.stream.device_index].allocator.graphs.add(self)
        self.card.graph = self

    def capture_end(self):
        self.card.graph = None
        if self.broken:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def replay(self):
        self.card.host(self.card.launch_ms)
        self.card.kernel(self.ms, self.stream.device_index, name="graph", call="cudaGraphLaunch")


@contextlib.contextmanager
def capture(card, graph, pool=None, stream=None, capture_error_mode="global"):
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with on_stream(card, stream or Stream(card)):
        graph.capture_begin(pool)
        try:
            yield
        finally:
            graph.capture_end()
