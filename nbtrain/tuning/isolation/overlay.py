"""A copy-on-write view of the file system: reads see the user's files, and writes go to a scratch folder."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from nbtrain.units import format_bytes

# A file that is opened for update is copied first, in every trial.
MAX_COPY_BYTES = 500_000_000


def _error(code: int, path: str, message: str | None = None) -> OSError:
    return OSError(code, message or os.strerror(code), path)


def _is_within(path: str, folders: Sequence[str]) -> bool:
    return any(path == folder or path.startswith(f"{folder}/") for folder in folders)


class Overlay:
    """Maps the paths that the user's code names to those that it really gets. The copy of /a/b is root/a/b.

    Paths under `direct` are really written. Its methods must be called with the file functions unpatched.
    """

    def __init__(self, root: Path, direct: Sequence[Path]) -> None:
        self._root = str(root)
        self._direct = [str(folder) for folder in direct]
        self._deleted: set[str] = set()

    def _named(self, path: str) -> str:
        """The absolute path as the user knows it, also where a copy's own path has leaked out."""
        absolute = os.path.abspath(path)  # noqa: PTH100 - links are not followed
        return absolute.removeprefix(self._root) or "/" if _is_within(absolute, [self._root]) else absolute

    def _is_direct(self, path: str) -> bool:
        if _is_within(path, ["/dev", "/proc"]):
            return not path.startswith("/dev/shm")
        return _is_within(os.path.realpath(path), self._direct)

    def _has_original(self, path: str) -> bool:
        return not _is_within(path, list(self._deleted)) and os.path.lexists(path)

    def to_read(self, path: str) -> str:
        named = self._named(path)
        copy = self._root + named
        if os.path.lexists(copy):
            return named if Path(copy).is_dir() and self._has_original(named) else copy
        if self._deleted and _is_within(named, list(self._deleted)):
            return copy
        return path if self._root not in str(Path.cwd()) else named

    def to_list(self, path: str) -> tuple[str, str | None, set[str]]:
        """The folder to list, one whose entries are added, and the names to leave out of the first."""
        named, first = self._named(path), self.to_read(path)
        copy = self._root + named
        if first == copy:
            return first, None, set()
        deleted = {Path(gone).name for gone in self._deleted if str(Path(gone).parent) == named}
        return first, copy if Path(copy).is_dir() else None, deleted

    def to_write(self, path: str, *, keep: bool = False, append: bool = False, new: bool = False) -> str:
        """With `keep` the content is needed, and with `new` the path must not exist yet."""
        named = self._named(path)
        if self._is_direct(named):
            return path
        copy = Path(self._root + named)
        has_original = self._has_original(named)
        if new and has_original:
            raise _error(errno.EEXIST, path)
        if not Path(self.to_read(str(Path(named).parent))).is_dir():
            raise _error(errno.ENOENT, path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if has_original and Path(named).is_dir():
            copy.mkdir(exist_ok=True)
        elif has_original and (keep or append) and not os.path.lexists(copy):
            if Path(named).stat().st_size <= MAX_COPY_BYTES:
                shutil.copy(named, copy)
            elif not append:
                why = f"A trial cannot copy a file of over {format_bytes(MAX_COPY_BYTES)}; open it read-only"
                raise _error(errno.EACCES, path, why)
        return str(copy)

    def to_delete(self, path: str, *, folder: bool) -> str:
        """Hide the original, and give a stand-in for the real function to delete."""
        named = self._named(path)
        if self._is_direct(named):
            return path
        if self._has_original(named):
            if folder != (Path(named).is_dir() and not Path(named).is_symlink()):
                raise _error(errno.ENOTDIR if folder else errno.EISDIR, path)
            self._deleted.add(named)
            copy = Path(self._root + named)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if folder:
                copy.mkdir(exist_ok=True)
            else:
                copy.touch()
        return self._root + named

    def to_move(self, path: str) -> str:
        """Hide the original, and give a whole copy for the real function to move."""
        named = self._named(path)
        if self._is_direct(named):
            return path
        if self._has_original(named):
            self.to_write(named, keep=True)
            for inner in Path(named).rglob("*"):
                if self._has_original(str(inner)):
                    self.to_write(str(inner), keep=True)
            self._deleted.add(named)
        return self._root + named
