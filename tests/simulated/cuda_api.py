"""Stand-ins for `torch.cuda`, placed low, so that torch's own Python code runs above them."""

import os
from functools import partial
from types import SimpleNamespace

import torch

from tests.simulated.streams import Event, Graph, Stream, capture, on_stream

_CYCLES_PER_MS = 1_400_000


def cuda_stand_ins(card):
    """(owner, name, replacement) for each."""

    def allocator(index):
        if not card.started:
            raise RuntimeError(f"Invalid device argument {index}: did you call init?")
        return card.gpus[card.index(index)].allocator

    def statistics(index):
        card.host(card.statistics_ms)
        return allocator(index).snapshot()

    def synchronize():
        index = card.use()
        done = max(stream.free_at for stream in card.streams if stream.device_index == index)
        card.wait("synchronize", done, reported=False)

    def exchange_device(index):
        if index < 0:
            return -1
        card.start()
        before, card.local.device = card.index(), card.index(index)
        return before

    def properties(device=None):
        card.start()
        gpu = card.gpus[card.index(device)]
        major, minor = gpu.capability
        return SimpleNamespace(
            name=gpu.name,
            major=major,
            minor=minor,
            total_memory=gpu.total_bytes,
            uuid=gpu.uuid,
            multi_processor_count=108,
        )

    def mem_get_info(device=None):
        gpu = card.gpus[card.use(device)]
        return gpu.total_bytes - gpu.allocator.reserved, gpu.total_bytes

    def empty_cache():
        for gpu in card.gpus:
            gpu.allocator.empty_cache()

    def bound(base):
        def __init__(self, *args, **kwargs):
            base.__init__(self, card, *args, **kwargs)

        return type(base.__name__, (base,), {"__init__": __init__})

    class CUDAGraph(bound(Graph)):
        def replay(self):
            """As torch's does, it looks its base class's method up at each call."""
            super().replay()

    private = {
        "_CUDAGraph": Graph,
        "_cuda_getDevice": card.index,
        "_cuda_setDevice": lambda index: exchange_device(card.use(index)),
        "_cuda_hasPrimaryContext": lambda index: index in card.contexts,
        "_cuda_getCurrentRawStream": lambda index: card.current_stream(index).cuda_stream,
        "_cuda_synchronize": synchronize,
        "_cuda_sleep": lambda cycles: card.kernel(cycles / _CYCLES_PER_MS, name="spin_kernel"),
        "_cuda_emptyCache": empty_cache,
        "_cuda_clearCublasWorkspaces": card.workspaces.clear,
        "_cuda_setMemoryFraction": lambda share, index: setattr(card.gpus[index], "memory_fraction", share),
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cuda_memoryStats": statistics,
        "_cuda_memorySnapshot": lambda *_: {
            "segments": [segment for gpu in card.gpus for segment in gpu.allocator.describe_segments()]
        },
        "_cuda_resetPeakMemoryStats": lambda index: allocator(index).reset_peaks(),
        "_cuda_resetAccumulatedMemoryStats": lambda index: allocator(index).reset_accumulated(),
        "_cuda_set_sync_debug_mode": lambda mode: setattr(card, "sync_debug_mode", mode),
        "_cuda_get_sync_debug_mode": lambda: card.sync_debug_mode,
    }
    if hasattr(torch._C, "_accelerator_getDeviceStats"):
        private |= {
            "_accelerator_isAllocatorInitialized": lambda: card.started,
            "_accelerator_getDeviceIndex": card.index,
            "_accelerator_getStream": card.current_stream,
            "_accelerator_getDeviceStats": statistics,
            "_accelerator_resetPeakStats": lambda index: allocator(index).reset_peaks(),
        }
    public = {
        "_initialized": False,
        "_lazy_init": card.start,
        "_is_in_bad_fork": lambda: os.getpid() != card.pid,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "is_available": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: properties().major >= 8 or including_emulation,
        "device_count": lambda: len(card.gpus),
        "default_generators": tuple(torch.Generator() for _ in card.gpus),
        "get_device_properties": properties,
        "mem_get_info": mem_get_info,
        "current_stream": card.current_stream,
        "default_stream": lambda device=None: card.default_streams[card.index(device)],
        "is_current_stream_capturing": card.capturing,
        "stream": partial(on_stream, card),
        "graph": partial(capture, card),
        "Stream": bound(Stream),
        "Event": bound(Event),
        "CUDAGraph": CUDAGraph,
    }
    return [
        *((torch._C, name, value) for name, value in private.items()),
        *((torch.cuda, name, value) for name, value in public.items()),
        (torch.cuda.random, "_lazy_init", card.start),
        (torch.cuda.memory, "_lazy_init", card.start),
    ]
