"""Where a run's files lie: its header, its ranks' folders and the numbered launches under ``save=``."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from nbtrain.record.files import (
    PathLike,
    StorageError,
    as_path,
    decode_object,
    encode_json,
    read_if_there,
    reason,
    replacing,
    scratch_name,
)
from nbtrain.record.state import Meta
from nbtrain.version import __version__

FORMAT = "nbtrain-run"
# Raised only by a change that an older reader would misread. New tables, columns and keys keep it.
VERSION = 1

HEADER = "nbtrain.json"
STATE = "state.json"
META = "meta.json"
# An empty file needs no space, so a writer can leave this one even on a full disk.
ABANDONED = "abandoned"

RANK_ENTRY = re.compile(r"rank-(0|[1-9][0-9]{0,8})(\.exit\.json)?")


@dataclass(frozen=True)
class Launch:
    """The folder of one run, which all of its ranks write into."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", as_path(self.path))

    def rank_folder(self, rank: int) -> Path:
        return self.path / f"rank-{rank}"

    def exit_file(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.exit.json"


def header_bytes(**more: Any) -> bytes:
    return encode_json({"format": FORMAT, "version": VERSION, "nbtrain": __version__, **more}) + b"\n"


def parse_header(data: bytes, folder: Path) -> dict[str, Any]:
    """The header's content, if this release can read the run that it belongs to."""
    header = decode_object(data)
    if header is None:
        raise StorageError(f"{folder / HEADER} is damaged: it is not a JSON object; restore it from a copy")
    version = header.get("version")
    if header.get("format") != FORMAT or type(version) is not int or version < 1:
        raise StorageError(f"{folder} is not an nbtrain run: {HEADER} is not a run's header")
    if version > VERSION:
        raise StorageError(
            f"{folder} is in format {version}, written by nbtrain {header.get('nbtrain', '(later)')}, "
            f"but nbtrain {__version__} reads up to format {VERSION}; upgrade nbtrain"
        )
    return header


def ensure_header(launch: Launch) -> None:
    """Make `launch` a run's folder, unless it is one already."""
    launch.path.mkdir(parents=True, exist_ok=True)
    if (data := read_if_there(launch.path / HEADER)) is not None:
        parse_header(data, launch.path)
        return
    with replacing(launch.path / HEADER) as file:
        file.write(header_bytes())


def describe_launch(launch: Launch, meta: Meta) -> None:
    """Record what a launcher knows of the whole job. It overrides the ranks' facts; notes add up."""
    ensure_header(launch)
    header = parse_header((launch.path / HEADER).read_bytes(), launch.path)
    header["meta"] = {**header.get("meta", {}), **meta}
    with replacing(launch.path / HEADER) as file:
        file.write(header_bytes(**header))


def launches(parent: Path) -> list[Path]:
    """The numbered runs in a folder, oldest first."""
    try:
        names = [name for name in os.listdir(parent) if name.isascii() and name.isdigit()]  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [parent / name for name in sorted(names, key=int) if os.path.isfile(parent / name / HEADER)]  # noqa: PTH113


def find_launch(path: Path) -> Launch | None:
    """The run at `path`, or else the newest one in it."""
    if (path / HEADER).is_file():
        return Launch(path)
    found = launches(path)
    return Launch(found[-1]) if found else None


def new_launch(parent: PathLike, *, key: str | None = None) -> Launch:
    """The next numbered subfolder of `parent`.

    Processes that pass the same `key` get the same one, so a key must not be used for a second launch.
    """
    folder = as_path(parent)
    digest = None if key is None else hashlib.sha256(str(key).encode(errors="replace")).hexdigest()[:24]
    draft = folder / scratch_name()
    try:
        if (folder / HEADER).exists():
            raise StorageError(f"{folder} already holds a run; save to its parent or to another folder")
        if folder.exists() and not folder.is_dir():
            raise StorageError(f"{folder} is a file; pass a folder to save runs in")
        draft.mkdir(parents=True)
        (draft / HEADER).write_bytes(header_bytes(key=digest))
        return Launch(_claim(folder, draft, digest))
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"cannot save runs in {folder}: {reason(error)}; choose another folder") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _claim(parent: Path, draft: Path, digest: str | None) -> Path:
    # Renaming onto a folder that has files fails, also on NFS. So the rename is the lock, and whoever
    # loses it finds the winner's key already in place.
    earlier = launches(parent)
    if shared := next((path for path in reversed(earlier) if _has_key(path, digest)), None):
        return shared
    numbers = count(int(earlier[-1].name) + 1 if earlier else 1)
    while True:
        target = parent / f"{next(numbers):04d}"
        if not os.path.lexists(target):
            try:
                return draft.rename(target)
            except OSError:
                if not os.path.lexists(target):
                    raise
        if _has_key(target, digest):
            return target


def _has_key(folder: Path, digest: str | None) -> bool:
    if digest is None:
        return False
    try:
        return (decode_object((folder / HEADER).read_bytes()) or {}).get("key") == digest
    except OSError:
        return False
