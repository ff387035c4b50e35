"""Files that appear whole or not at all, and errors that say which path is at fault."""

from __future__ import annotations

import io
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nbtrain.errors import ArgumentError, ArgumentTypeError, NbtrainError
from nbtrain.record.secrets import redact_text

PathLike = str | os.PathLike[str]


class StorageError(NbtrainError, OSError):
    """A run or an export cannot be read from, or written to, the path that was given."""


def as_path(path: PathLike) -> Path:
    """The absolute form, so that a later ``os.chdir`` does not move a run that is being written."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str):
        raise ArgumentTypeError(f"expected a path, got {path!r}; pass a str or a pathlib.Path")
    if not text or "\0" in text:
        raise ArgumentError(f'{text!r} is not a path; pass a name such as "runs/first"')
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 - Path's raises for an unknown ~user


def reason(error: BaseException) -> str:
    """An error in a few words, without the number and the scratch file's name that an OSError prints."""
    return getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"


def scratch_name() -> str:
    # Not from `random`, whose state belongs to the user's training.
    return f".nbtrain-{os.urandom(6).hex()}.tmp"


class Unbuffered(io.FileIO):
    """Writes all that it is given, at once. A buffer could be flushed a second time by a forked worker."""

    def write(self, data: Any, /) -> int:
        rest = whole = memoryview(data).cast("B")
        while rest:
            rest = rest[super().write(rest) :]
        return len(whole)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, and put the result in its place only if the block succeeds."""
    scratch = path.with_name(scratch_name())
    try:
        with Unbuffered(scratch, "x") as file:
            yield file
        _move(scratch, path)
    except BaseException:
        with suppress(OSError):
            scratch.unlink()
        raise


def _move(source: Path, target: Path) -> None:
    # Windows refuses to replace a file for the moment in which a reader has it open.
    for _ in range(20 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.01)
    source.replace(target)


@contextmanager
def exporting(path: PathLike) -> Iterator[BinaryIO]:
    """`replacing` for a path that a user chose: makes its folder, and explains a failure."""
    target = as_path(path)
    try:
        if target.is_dir():
            raise StorageError(f"{target} is a folder; pass the name of the file to write")
        if target.exists() and not target.is_file():
            # A pipe or a terminal is written to, never replaced.
            with Unbuffered(target, "w") as file:
                yield file
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target.resolve()) as file:
            yield file
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"cannot write {target}: {reason(error)}; choose another path") from error


def encode_json(value: Any) -> bytes:
    """JSON of data that another thread may be changing, with no secret in its text."""
    return json.dumps(_snapshot(value), separators=(",", ":")).encode()


def _snapshot(value: Any) -> Any:
    """A deep copy. Each container is copied in one call, during which no other thread can change it."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, dict):
        return {
            _snapshot(key): _snapshot(item) for key, item in value.copy().items() if type(key) is not tuple
        }
    if isinstance(value, list | tuple):
        return list(map(_snapshot, tuple(value)))
    if isinstance(value, np.generic | np.ndarray):
        return _snapshot(value.tolist())
    # Rows of open steps, and a launcher's report of a rank's exit, get here without passing through a record.
    return redact_text(value if isinstance(value, str) else str(value))


def decode_object(data: bytes) -> dict[str, Any] | None:
    """The JSON object in `data`, or None if it holds anything else."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def read_if_there(path: Path) -> bytes | None:
    try:
        with path.open("rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, NotADirectoryError):
        return None
