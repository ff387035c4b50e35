"""Ranks and collectives. Everything here also works in one process with no group.

from nbtrain import distributed

device = distributed.init()
model = distributed.wrap_ddp(model.to(device))
mean_loss = distributed.all_reduce_mean(loss, weight=len(batch))
"""

from typing import TYPE_CHECKING

from nbtrain._lazy import lazy_exports

if TYPE_CHECKING:
    from nbtrain.distributed.collectives import all_reduce_mean, barrier, broadcast, gather
    from nbtrain.distributed.console import main_only_print, progress
    from nbtrain.distributed.groups import init, new_group, wrap_ddp
    from nbtrain.distributed.placement import device, synchronize
    from nbtrain.distributed.ranks import is_initialized, is_main, local_rank, rank, world_size
    from nbtrain.distributed.saving import save_on_main
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "distributed.collectives": ("all_reduce_mean", "barrier", "broadcast", "gather"),
            "distributed.console": ("main_only_print", "progress"),
            "distributed.groups": ("init", "new_group", "wrap_ddp"),
            "distributed.placement": ("device", "synchronize"),
            "distributed.ranks": ("is_initialized", "is_main", "local_rank", "rank", "world_size"),
            "distributed.saving": ("save_on_main",),
        },
    )

__all__ = [
    "all_reduce_mean",
    "barrier",
    "broadcast",
    "device",
    "gather",
    "init",
    "is_initialized",
    "is_main",
    "local_rank",
    "main_only_print",
    "new_group",
    "progress",
    "rank",
    "save_on_main",
    "synchronize",
    "world_size",
    "wrap_ddp",
]
