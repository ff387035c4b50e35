"""Writing one file for a whole job, so that it is never seen half written."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from nbtrain.distributed.collectives import broadcast
from nbtrain.distributed.ranks import Group, is_main
from nbtrain.errors import NbtrainError

PARTIAL_SUFFIX = ".partial"


class SaveError(NbtrainError, OSError):
    """A file could not be written. What was at its path before is still there."""


def save_on_main(obj: Any, path: str | os.PathLike[str], group: Group = None) -> Path:
    """`torch.save` on rank 0, atomically. Call it on every rank: all can read the file when it returns.

    If the write fails, every rank gets the error.

    distributed.save_on_main(model.state_dict(), "weights.pt")
    """
    target = Path(path).expanduser()
    if not is_main(group):
        if (message := broadcast(None, group=group)) is not None:
            raise SaveError(f"rank 0 {message}")
        return target
    try:
        _write_atomically(target, lambda file: torch.save(obj, file))
    except Exception as error:
        # torch's zip writer hides a full disk behind an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        message = f"could not save {target}: {cause}; any earlier file there is unchanged"
        broadcast(message, group=group)
        raise SaveError(message) from error
    broadcast(None, group=group)
    return target


def _write_atomically(path: Path, write: Callable[[Any], None]) -> None:
    # Through a symbolic link, as a plain write would go.
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}")
    try:
        with partial.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    # The new name survives a power cut only once its folder is flushed. Not every system can do that.
    with contextlib.suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
