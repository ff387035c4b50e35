"""`runs`: a table of the saved runs in a folder."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nbtrain.analysis.listing import COLUMNS, FIGURES, Listed, list_record, listing_rows
from nbtrain.errors import NbtrainWarning
from nbtrain.record.files import PathLike, StorageError, as_path
from nbtrain.record.folder import HEADER
from nbtrain.record.reader import read_record

if TYPE_CHECKING:
    import pandas as pd


def runs(path: PathLike) -> pd.DataFrame:
    """A row for each saved run in a folder or below it, the oldest first.

    The columns are `path`, `name`, `started`, `status`, `steps`, the speed, the peak, the settings that
    `compare` shows, and each metric's last value under its own name.

    >>> nbtrain.runs("runs").sort_values("accuracy")[["path", "optimizer.lr", "accuracy"]]
    """
    import pandas as pd

    rows = listing_rows(read_runs(path))
    frame = pd.DataFrame(rows, columns=list(rows[0] if rows else COLUMNS))
    frame["started"] = pd.to_datetime(frame["started"], utc=True)
    return frame.astype({name: "int64" if name == "steps" else "float64" for name in FIGURES})


def read_runs(path: PathLike) -> list[Listed]:
    """One run is in memory at a time. One that cannot be read is left out, with a warning."""
    root = as_path(path)
    if not root.is_dir():
        problem = "is a file" if root.exists() else "does not exist"
        raise StorageError(f"{root} {problem}; pass the folder that was given to save=, or one above it")
    listed = []
    for folder in _run_folders(root):
        try:
            # Under the folder as it was given, so that a relative path stays short.
            label = (root if os.fspath(path).startswith("~") else Path(path)) / folder.relative_to(root)
            listed.append(list_record(read_record(folder), str(label)))
        except StorageError as error:
            warnings.warn(f"nbtrain: a run is not listed: {error}", NbtrainWarning, stacklevel=3)
    return sorted(listed, key=lambda each: each.created or 0.0)


def _run_folders(root: Path) -> Iterator[Path]:
    for folder, children, files in os.walk(root):
        if HEADER in files:
            children.clear()
            yield Path(folder)
        # Hidden folders hold drafts, and other programs' files.
        children[:] = sorted(name for name in children if not name.startswith("."))
