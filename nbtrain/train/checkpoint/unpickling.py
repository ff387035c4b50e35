"""Reading pickles so that they can build data, but cannot run code."""

from __future__ import annotations

import argparse
import codecs
import collections
import datetime
import decimal
import functools
import pathlib
import pickle
import re
import types
from typing import IO, Any, SupportsIndex

import numpy as np
import torch
from torch.torch_version import TorchVersion


class ForbiddenGlobalError(pickle.UnpicklingError):
    """The pickle names a class or function that is not known to be plain data."""


class _Dtype:
    """Stands in for `numpy.dtype`, whose own unpickling lets a file pass bytes off as object pointers."""

    def __init__(self, code: str, *_flags: Any) -> None:
        self._code = code
        self._order = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._order = state[1]

    def checked(self) -> np.dtype[Any]:
        if not re.fullmatch(r"[biufcSU]\d+", self._code):
            raise ForbiddenGlobalError(f"a NumPy array of objects or records (dtype {self._code!r})")
        return np.dtype(self._code).newbyteorder(self._order)  # type: ignore[arg-type]


class _Array(np.ndarray):  # type: ignore[type-arg, unused-ignore]
    """Stands in for `numpy.ndarray`, and takes only a checked dtype."""

    def __new__(cls, *_ignored: Any) -> _Array:
        return super().__new__(cls, (0,))

    def __setstate__(self, state: Any) -> None:
        version, shape, dtype, fortran, data = state
        super().__setstate__((version, shape, _Dtype.checked(dtype), fortran, data))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _scalar(dtype: _Dtype, data: bytes | str) -> Any:
    # Python 2 wrote bytes as text.
    raw = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(raw, _Dtype.checked(dtype))[0] if raw else ""


def _from_buffer(data: bytes, dtype: _Dtype, shape: Any, order: Any, axes: Any = None) -> Any:
    flat = np.frombuffer(data, _Dtype.checked(dtype))
    array = flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)
    return array.copy().view(_Array)


def _encode(text: str, _encoding: str = "latin1") -> bytes:
    return codecs.encode(text, "latin1")


def _empty_dict(*_ignored: Any) -> dict[Any, Any]:
    return {}


def _empty_list(*_ignored: Any) -> list[Any]:
    return []


def _empty_bytes() -> bytes:
    return b""


class _Skipped:
    """Takes the place of settings that were saved beside the weights."""

    def __init__(self, *_ignored: Any) -> None:
        pass

    def __setstate__(self, _state: Any) -> None:
        pass


# These appear only as a defaultdict's factory or as a setting's type, and must not be called.
_TYPES: dict[type, type] = {
    type(kind.__name__, (_Skipped,), {}): kind for kind in (dict, list, int, float, str)
}


def from_stand_in(value: Any) -> Any:
    """What a stand-in stands for. Any other value is returned as it is."""
    if isinstance(value, _Array):
        return np.asarray(value)
    if isinstance(value, _Dtype):
        return value.checked()
    return _TYPES.get(value, value) if isinstance(value, type) else value


# Classes that a file may name without trust, and that are rebuilt as they were.
DATA: dict[str, Any] = {
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
    "collections.defaultdict": _empty_dict,
    "builtins.bytes": _empty_bytes,
    "builtins.xrange": range,  # its name in protocol 2
    **{
        f"{kind.__module__}.{kind.__name__}": kind
        for kind in (
            *(range, slice, set, frozenset, complex, decimal.Decimal, TorchVersion),
            *(datetime.datetime, datetime.date, datetime.time, datetime.timedelta, datetime.timezone),
        )
    },
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    **{
        f"numpy.{core}.{name}": stand_in
        for core in ("core", "_core")
        for name, stand_in in (
            ("multiarray._reconstruct", _Array),
            ("multiarray.scalar", _scalar),
            ("numeric._frombuffer", _from_buffer),
        )
    },
    **{
        f"{module}.{kind}Path": pathlib.Path
        for module in ("pathlib", "pathlib._local")
        for kind in ("", "Posix", "Windows")
    },
    **{f"builtins.{kind.__name__}": stand_in for stand_in, kind in _TYPES.items()},
}
# Also allowed when only the weights are wanted, since these are dropped instead of rebuilt.
SETTINGS: dict[str, Any] = dict.fromkeys(
    (
        "typing.Any",
        "builtins.object",
        "fractions.Fraction",
        "uuid.UUID",
        "omegaconf.base.ContainerMetadata",
        "omegaconf.base.Metadata",
        "omegaconf.dictconfig.DictConfig",
        "omegaconf.listconfig.ListConfig",
        *(f"omegaconf.nodes.{kind}Node" for kind in ("Any", "Boolean", "Float", "Integer", "Path", "String")),
    ),
    _Skipped,
) | {"collections.deque": _empty_list}  # torch's reader appends to nothing but lists


class _DataUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], allowed: dict[str, Any]) -> None:
        super().__init__(file, encoding="latin1")
        self._allowed = {
            **allowed,
            "collections.OrderedDict": collections.OrderedDict,
            "_codecs.encode": _encode,
        }

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full_name not in self._allowed:
            raise ForbiddenGlobalError(full_name)
        # A pickle can set attributes on whatever it is given, so it gets nothing that would keep them.
        found = self._allowed[full_name]
        if found in (argparse.Namespace, pathlib.Path, TorchVersion):
            return _Skipped
        return found if isinstance(found, type) else functools.partial(found)


def load_pickle(file: IO[bytes], allowed: dict[str, Any]) -> Any:
    """A plain pickle of containers and arrays. Paths and parsed arguments in it are dropped."""
    return _DataUnpickler(file, allowed).load()


def load_torch(file: IO[bytes], allowed: dict[str, Any]) -> Any:
    """A `torch.save` file, through torch's own restricted reader, on the CPU."""
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    try:
        with torch.serialization.safe_globals([(value, name) for name, value in allowed.items()]):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if not is_zip and not file.read(1):
            # The older format was cut in the middle of a name, which torch then did not know.
            raise EOFError("the file ends within its pickle") from None
        # torch replaces the error with a page of advice, from which only the cause is wanted.
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise ForbiddenGlobalError(found[1]) from None
        cause = re.search(r"WeightsUnpickler error:\s*(.+)", str(error))
        raise ForbiddenGlobalError(f"something that torch refuses ({cause[1] if cause else error})") from None
