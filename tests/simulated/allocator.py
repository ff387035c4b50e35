"""A caching allocator with the sizes, statistics and retries of torch's."""

import weakref
from dataclasses import dataclass

import torch

MIB = 1 << 20
NO_GRAPH = (0, 0)
_POOLS = ("all", "small_pool", "large_pool")
_STATISTICS = (
    *("allocation", "segment", "active", "inactive_split", "allocated_bytes"),
    *("reserved_bytes", "active_bytes", "inactive_split_bytes", "requested_bytes"),
)


def _round_up(size, unit):
    return -(-size // unit) * unit


@dataclass(eq=False)
class Segment:
    pool: str
    size: int
    used: int = 0
    graph_pool: tuple[int, int] = NO_GRAPH


class Block:
    """Hangs on a storage, and goes back to the cache when that dies."""

    def __init__(self, allocator, segment, size, requested):
        self.allocator, self.segment, self.size, self.requested = allocator, segment, size, requested

    def __del__(self):
        self.allocator.book(self, -1)


class Allocator:
    def __init__(self, gpu):
        self.gpu = gpu
        self.segments = []
        self.graphs = weakref.WeakSet()  # each keeps its pool reserved
        self.retries = self.ooms = 0
        self.stats = {
            name: {pool: {"current": 0, "peak": 0, "allocated": 0, "freed": 0} for pool in _POOLS}
            for name in _STATISTICS
        }

    @property
    def reserved(self):
        return self.stats["reserved_bytes"]["all"]["current"]

    def allocate(self, requested, graph_pool=NO_GRAPH):
        size = _round_up(requested, 512)
        pool = "small_pool" if size <= MIB else "large_pool"
        fitting = [
            s
            for s in self.segments
            if (s.pool, s.graph_pool) == (pool, graph_pool) and s.size - s.used >= size
        ]
        segment = min(fitting, key=lambda s: s.size - s.used) if fitting else self._reserve(pool, size)
        segment.graph_pool = graph_pool
        block = Block(self, segment, size, requested)
        self.book(block, +1)
        return block

    def book(self, block, sign):
        segment = block.segment
        split_before = segment.size - segment.used if segment.used else 0
        segment.used += sign * block.size
        split = segment.size - segment.used if segment.used else 0
        self._add(segment.pool, allocation=sign, active=sign, requested_bytes=sign * block.requested)
        self._add(segment.pool, allocated_bytes=sign * block.size, active_bytes=sign * block.size)
        self._add(segment.pool, inactive_split_bytes=split - split_before)

    def empty_cache(self):
        kept = {graph.pool() for graph in self.graphs}
        for segment in [s for s in self.segments if not s.used and s.graph_pool not in kept]:
            self.segments.remove(segment)
            self._add(segment.pool, segment=-1, reserved_bytes=-segment.size)

    def snapshot(self):
        stats = {name: {pool: dict(pools[pool]) for pool in _POOLS} for name, pools in self.stats.items()}
        oversize = {"current": 0, "peak": 0, "allocated": 0, "freed": 0}
        counts = {"num_alloc_retries": self.retries, "num_ooms": self.ooms, "max_split_size": -1}
        return {**counts, **stats, "oversize_allocations": oversize, "oversize_segments": dict(oversize)}

    def describe_segments(self):
        return [
            {
                "device": self.gpu.index,
                "total_size": segment.size,
                "allocated_size": segment.used,
                "segment_pool_id": segment.graph_pool,
            }
            for segment in self.segments
        ]

    def reset_peaks(self):
        for pools in self.stats.values():
            for stat in pools.values():
                stat["peak"] = stat["current"]

    def reset_accumulated(self):
        self.retries = self.ooms = 0

    def _reserve(self, pool, size):
        wanted = (
            2 * MIB if pool == "small_pool" else 20 * MIB if size < 10 * MIB else _round_up(size, 2 * MIB)
        )
        if self.reserved + wanted > self.gpu.total_bytes * self.gpu.memory_fraction:
            self.retries += 1
            self.empty_cache()
        if self.reserved + wanted > self.gpu.total_bytes * self.gpu.memory_fraction:
            self.ooms += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {wanted / MIB:.2f} MiB.")
        self.segments.append(Segment(pool, wanted))
        self._add(pool, segment=1, reserved_bytes=wanted)
        return self.segments[-1]

    def _add(self, pool, **changes):
        for name, change in changes.items():
            pools = self.stats[name]
            for stat in (pools["all"], pools[pool]):
                stat["current"] += change
                if change <= 0:
                    stat["freed"] -= change
                else:
                    stat["allocated"] += change
                    if stat["current"] > stat["peak"]:
                        stat["peak"] = stat["current"]
