"""What every training loop needs: meters, mixed precision, weights, checkpoints and configs.

All of it works alone, on any device and with any number of ranks. Inside a profile it also reports itself.

    from nbtrain import train

    start = train.resume("checkpoints", model=model, optimizer=optimizer).step
"""

from typing import TYPE_CHECKING

from nbtrain._lazy import lazy_exports

if TYPE_CHECKING:
    from nbtrain.devices.environment import environment
    from nbtrain.train.amp import AmpStep, amp_dtype
    from nbtrain.train.averaging import Metrics, average_metrics
    from nbtrain.train.checkpoint.folder import latest_checkpoint, resume, save_checkpoint
    from nbtrain.train.checkpoint.weights import load_weights, read_weights
    from nbtrain.train.cleanup import with_cleanup
    from nbtrain.train.config.formatting import collect_keys, format_config, run_name
    from nbtrain.train.config.loading import load_config
    from nbtrain.train.config.resolvers import register_resolvers
    from nbtrain.train.meters import AverageMeter, DurationMeter, MemoryMeter, format_duration
    from nbtrain.train.norms import grad_norm, log_tensor_stats
    from nbtrain.train.parameters import count_params, freeze, param_groups, unfreeze
    from nbtrain.train.phases import Phase
    from nbtrain.train.progress import ProgressMeter
    from nbtrain.train.seeding import seed_everything
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "devices.environment": ("environment",),
            "train.averaging": ("Metrics", "average_metrics"),
            "train.checkpoint.folder": ("latest_checkpoint", "resume", "save_checkpoint"),
            "train.cleanup": ("with_cleanup",),
            "train.config.loading": ("load_config",),
            "train.config.formatting": ("collect_keys", "format_config", "run_name"),
            "train.parameters": ("count_params", "freeze", "param_groups", "unfreeze"),
            "train.progress": ("ProgressMeter",),
            "train.meters": ("AverageMeter", "DurationMeter", "MemoryMeter", "format_duration"),
            "train.norms": ("grad_norm", "log_tensor_stats"),
            "train.phases": ("Phase",),
            "train.amp": ("AmpStep", "amp_dtype"),
            "train.config.resolvers": ("register_resolvers",),
            "train.seeding": ("seed_everything",),
            "train.checkpoint.weights": ("load_weights", "read_weights"),
        },
    )

__all__ = [
    "AmpStep",
    "AverageMeter",
    "DurationMeter",
    "MemoryMeter",
    "Metrics",
    "Phase",
    "ProgressMeter",
    "amp_dtype",
    "average_metrics",
    "collect_keys",
    "count_params",
    "environment",
    "format_config",
    "format_duration",
    "freeze",
    "grad_norm",
    "latest_checkpoint",
    "load_config",
    "load_weights",
    "log_tensor_stats",
    "param_groups",
    "read_weights",
    "register_resolvers",
    "resume",
    "run_name",
    "save_checkpoint",
    "seed_everything",
    "unfreeze",
    "with_cleanup",
]
