"""Opening a file of weights, whatever wrote it, and saying what is wrong with one that will not open."""

from __future__ import annotations

import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from nbtrain.errors import NbtrainError, import_extra
from nbtrain.train.checkpoint import unpickling
from nbtrain.units import format_bytes

# The pickled number with which torch.save began its files before they were zip archives.
_LEGACY_TORCH = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


class WeightsError(NbtrainError):
    """A file of weights or a checkpoint cannot be read, or does not fit the module."""


class MissingFileError(WeightsError, FileNotFoundError):
    """There is no file at the path."""


def read_file(path: Path, *, trust: bool, skip_settings: bool = False) -> Any:
    """The file's content, on the CPU. The format is told from its bytes, as names are often wrong."""
    if not path.exists():
        raise MissingFileError(f"there is no file {path.absolute()}; check the path")
    with path.open("rb") as file:
        head = file.read(256)
        file.seek(0)
        try:
            return _read(path, file, head, trust, skip_settings)
        except unpickling.ForbiddenGlobalError as error:
            raise WeightsError(
                f"{path} holds a pickle that could run code: it asks for {error}. Nothing was run. "
                "Pass trust=True only if you trust whoever made the file"
            ) from None
        except (NbtrainError, MemoryError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            # Trusted files import what they name, and that failure is not damage.
            if isinstance(error, ImportError | AttributeError) and trust:
                raise WeightsError(
                    f"{path} needs code that is not here ({cause}); import it first"
                ) from error
            raise WeightsError(
                f"{path} ({format_bytes(path.stat().st_size)}) is truncated or damaged ({cause}); "
                "copy or download it again"
            ) from error


def _read(path: Path, file: IO[bytes], head: bytes, trust: bool, skip_settings: bool) -> Any:
    is_zip = head.startswith(b"PK\x03\x04")
    # A safetensors file starts with its header's length in eight bytes, and then that header as JSON.
    if not is_zip and head[4:9] == b"\0\0\0\0{":
        safetensors = import_extra("safetensors.torch", "safetensors", f"Reading {path.name}")
        return safetensors.load_file(path)
    if is_zip:
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
        file.seek(0)
        if all(name.endswith(".npy") for name in names):
            return _read_npz(file, trust)
        if not any(name.endswith("/data.pkl") for name in names):
            raise WeightsError(f"{path} is a zip archive of other files ({names[0]}, ...); unpack it first")
        if not trust and any(name.endswith("/constants.pkl") for name in names):
            raise unpickling.ForbiddenGlobalError("a TorchScript program")
    allowed = unpickling.DATA | (unpickling.SETTINGS if skip_settings else {})
    if is_zip or _LEGACY_TORCH in head[:32]:
        if trust:
            return torch.load(file, map_location="cpu", weights_only=False)
        return unpickling.load_torch(file, allowed)
    # Pickles of protocol 2 and later say so; older ones start with a mark, a dict or a class.
    if not head.startswith((b"\x80", b"(", b"}", b"c")):
        raise WeightsError(
            f"{path} starts with {head[:40]!r}, so it is damaged or in an unknown format; pass an unpacked "
            "torch, safetensors, .npz or .pkl file. A failed download leaves an empty file, a web page or a "
            "Git LFS pointer (run `git lfs pull`)"
        )
    return pickle.load(file, encoding="latin1") if trust else unpickling.load_pickle(file, allowed)


def _read_npz(file: IO[bytes], trust: bool) -> dict[str, Any]:
    with np.load(file, allow_pickle=trust) as archive:
        try:
            arrays = dict(archive)
        except ValueError as error:
            if "allow_pickle" in str(error):
                raise unpickling.ForbiddenGlobalError("a NumPy array of objects") from None
            raise
    # `savez` wraps a dict in an array of one object.
    return {name: one.item() if one.dtype == object and not one.ndim else one for name, one in arrays.items()}


def is_intact(path: Path) -> bool:
    """Whether a `torch.save` file is whole and matches its checksums, which torch itself does not check."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # torch can be told to write no checksums.
                for entry in (entry for entry in archive.infolist() if entry.CRC):
                    with archive.open(entry) as content:
                        while content.read(1 << 24):
                            pass
                return any(name.endswith("/data.pkl") for name in archive.namelist())
        except Exception:  # damage can trip the zip reader anywhere
            return False
