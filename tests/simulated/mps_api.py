"""Stand-ins for `torch.mps`, for a simulated GPU that calls itself Apple's."""

import torch

from nbtrain.devices import mps, selection


def mps_stand_ins(card):
    """(owner, name, replacement) for each."""
    gpu = card.gpus[0]

    def synchronize():
        card.wait("synchronize", card.default_streams[0].free_at, reported=False)

    def allocated():
        return gpu.allocator.stats["allocated_bytes"]["all"]["current"]

    return [
        *((owner, "mps_available", lambda: True) for owner in (mps, selection)),
        (torch.mps, "synchronize", synchronize),
        (torch.mps, "current_allocated_memory", allocated),
        (torch.mps, "recommended_max_memory", lambda: gpu.total_bytes),
        (torch._C, "_accelerator_isAllocatorInitialized", lambda: True),
        (torch._C, "_accelerator_getDeviceIndex", lambda: 0),
        (torch._C, "_accelerator_getDeviceStats", lambda index: gpu.allocator.snapshot()),
        (torch._C, "_accelerator_resetPeakStats", lambda index: gpu.allocator.reset_peaks()),
    ]
