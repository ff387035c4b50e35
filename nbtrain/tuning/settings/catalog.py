"""Every setting, by name."""

from __future__ import annotations

from nbtrain.tuning.settings.autocast import Autocast
from nbtrain.tuning.settings.base import Setting
from nbtrain.tuning.settings.batch_size import BatchSize
from nbtrain.tuning.settings.channels_last import ChannelsLast
from nbtrain.tuning.settings.checkpointing import Checkpointing
from nbtrain.tuning.settings.compile import Compile
from nbtrain.tuning.settings.cudnn_benchmark import CudnnBenchmark
from nbtrain.tuning.settings.fused_optimizer import FusedOptimizer
from nbtrain.tuning.settings.num_workers import NumWorkers
from nbtrain.tuning.settings.persistent_workers import PersistentWorkers
from nbtrain.tuning.settings.pin_memory import PinMemory
from nbtrain.tuning.settings.prefetch_factor import PrefetchFactor
from nbtrain.tuning.settings.tf32 import Tf32
from nbtrain.tuning.settings.threads import Threads

# Settings are applied in this order: workers before what needs them, and autocast around the compiled model.
SETTINGS: dict[str, Setting] = {
    setting.name: setting
    for setting in (
        *(NumWorkers(), PersistentWorkers(), PrefetchFactor(), PinMemory(), BatchSize()),
        *(Threads(), FusedOptimizer(), Tf32(), CudnnBenchmark()),
        *(ChannelsLast(), Checkpointing(), Compile(), Autocast()),
    )
}
