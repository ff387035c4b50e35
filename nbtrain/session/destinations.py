"""Where a profile writes while it runs: its folder and TensorBoard."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator

import psutil

from nbtrain.errors import NbtrainWarning
from nbtrain.record.files import PathLike
from nbtrain.record.folder import Launch, new_launch
from nbtrain.record.model import OpenRows, RankRecord, Record

# What the ranks of one launch have in common, and another launch mostly has not.
_LAUNCH_VARIABLES = (
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "PMIX_NAMESPACE", "LSB_JOBID"),
)
_TENSORBOARD_FLUSH_S = 2.0


def _launch_key(world_size: int) -> str:
    parts = [str(world_size), *(os.environ.get(name, "") for name in _LAUNCH_VARIABLES)]
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_WORLD_SIZE") == str(world_size):
        # One torchrun agent started every rank, which tells this launch from all others.
        with contextlib.suppress(psutil.Error):
            parts += [str(os.getppid()), f"{psutil.Process(os.getppid()).create_time():.0f}"]
    return "\n".join(parts)


def launch_for(save: PathLike | Launch, rank: int, world_size: int) -> Launch:
    """The folder to write into. Ranks agree on it without a collective."""
    if isinstance(save, Launch):
        return save
    if world_size == 1:
        return new_launch(save)
    key = _launch_key(world_size)
    # A launch that already has this rank is an earlier one, or an earlier profile of this script.
    launches = (new_launch(save, key=f"{key}\n{attempt}") for attempt in itertools.count())
    return next(launch for launch in launches if not launch.rank_folder(rank).exists())


@contextlib.contextmanager
def saving(record: Record, rank: RankRecord, launch: Launch, open_rows: OpenRows) -> Iterator[None]:
    from nbtrain.record.writer import Writer

    writer = Writer(record, rank, launch, open_rows)
    try:
        writer.start()
        yield
    finally:
        writer.close()


@contextlib.contextmanager
def exporting(record: Record, rank: RankRecord, path: PathLike) -> Iterator[None]:
    from nbtrain.views.export.tensorboard import TensorBoardExport

    export = TensorBoardExport(record, path)
    ending = threading.Event()

    def keep_exporting() -> None:
        try:
            with contextlib.closing(export):
                while not ending.wait(_TENSORBOARD_FLUSH_S):
                    export.flush()
        except Exception as error:
            with contextlib.suppress(NbtrainWarning):
                rank.note(f"Writing to TensorBoard stopped after {error!r}.", warn=True)

    thread = threading.Thread(target=keep_exporting, name="nbtrain-tensorboard", daemon=True)
    try:
        thread.start()
        yield
    finally:
        ending.set()
        if thread.is_alive():
            thread.join()
