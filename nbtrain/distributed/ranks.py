"""Which rank this process is: from the process group, or before there is one, from the launcher."""

from __future__ import annotations

import os
import sys
import warnings
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from nbtrain.errors import ArgumentError, NbtrainWarning

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Group: TypeAlias = "ProcessGroup | None"


class _Launcher(NamedTuple):
    """The variables that a launcher sets."""

    rank: str
    local_rank: str
    sizes: tuple[str, ...]


_TORCHRUN = _Launcher("RANK", "LOCAL_RANK", ("WORLD_SIZE",))
_SLURM = _Launcher("SLURM_PROCID", "SLURM_LOCALID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"))
_OPEN_MPI = _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", ("OMPI_COMM_WORLD_SIZE",))
_JSM = _Launcher("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_LOCAL_RANK", ("JSM_NAMESPACE_SIZE",))


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    try:
        value = int(text)
    except ValueError:
        raise ArgumentError(
            f"the environment variable {variable} is {text!r}; set it to a whole number, or unset it"
        ) from None
    # Several trainers export -1 for "not distributed".
    return value if value >= 0 else None


def _launchers() -> list[_Launcher]:
    """The launchers that gave this process a rank, in order of precedence."""
    # A batch script inherits the whole allocation's task count, yet is one process until `srun` makes a step.
    in_batch_script = os.environ.get("SLURM_JOB_ID") and not os.environ.get("SLURM_STEP_ID")
    known = (_TORCHRUN, _OPEN_MPI, _JSM) if in_batch_script else (_TORCHRUN, _SLURM, _OPEN_MPI, _JSM)
    return [launcher for launcher in known if _number(launcher.rank) is not None]


def launched() -> bool:
    """Whether a launcher gave this process a rank."""
    return bool(_launchers())


def is_initialized() -> bool:
    """Whether there is a process group, whoever started it."""
    # With torch not imported there can be no group, and asking for a rank should not import it.
    dist = sys.modules.get("torch.distributed")
    return dist is not None and bool(dist.is_available() and dist.is_initialized())


def is_member(group: Group) -> bool:
    """Whether this process belongs to `group`."""
    return not is_initialized() or sys.modules["torch.distributed"].get_rank(group) >= 0


def require_member(group: Group) -> None:
    """torch answers -1 or does nothing for a rank outside the group, which would look like a result."""
    if not is_member(group):
        raise ArgumentError(f"rank {rank()} is not in this group; make the call only on the group's ranks")


def rank(group: Group = None) -> int:
    """This process's rank among all, or within `group`; 0 in a lone process.

    shard = files[distributed.rank() :: distributed.world_size()]
    """
    if is_initialized():
        require_member(group)
        return int(sys.modules["torch.distributed"].get_rank(group))
    return next((_number(launcher.rank) or 0 for launcher in _launchers()), 0)


def world_size(group: Group = None) -> int:
    """The number of ranks in all, or in `group`; 1 in a lone process."""
    if is_initialized():
        require_member(group)
        return int(sys.modules["torch.distributed"].get_world_size(group))
    sizes = (_number(variable) for launcher in _launchers() for variable in launcher.sizes)
    return next((size for size in sizes if size), 1)


def has_peers(group: Group = None) -> bool:
    """Whether the group has other ranks. Warns if ranks were launched and no group was started."""
    size = world_size(group)
    if size > 1 and not is_initialized():
        warnings.warn(
            f"this is rank {rank()} of {size}, but there is no process group, so the ranks share nothing and "
            "only rank 0 saves; call nbtrain.distributed.init() first, or if each task is to work alone, "
            "set RANK=0 and WORLD_SIZE=1",
            NbtrainWarning,
            # From this one line, so that it is shown once.
            stacklevel=1,
        )
        return False
    return size > 1


def local_rank() -> int:
    """This process's rank on its own machine. Where no launcher says, all ranks count as one machine's."""
    own = rank()
    # An outer launcher's local rank is about this process only if its global rank is.
    agreeing = [launcher for launcher in _launchers() if _number(launcher.rank) == own]
    values = (_number(launcher.local_rank) for launcher in (_TORCHRUN, *agreeing))
    return next((value for value in values if value is not None), own)


def is_main(group: Group = None) -> bool:
    """Whether this is rank 0 of all, or of `group`.

    if distributed.is_main():
        print(accuracy)
    """
    return is_member(group) and rank(group) == 0
