"""The package's own errors and warnings."""

from __future__ import annotations

import importlib
import warnings
from types import ModuleType


class NbtrainError(Exception):
    """Base of every error that nbtrain raises."""


class ArgumentError(NbtrainError, ValueError):
    """A value that the caller passed cannot be used."""


class ArgumentTypeError(NbtrainError, TypeError):
    """A value that the caller passed is of the wrong kind."""


class MissingExtraError(NbtrainError, ImportError):
    """An optional dependency is not installed."""


class NbtrainWarning(UserWarning):
    """Something was turned off or left out, and the user's code carries on."""


def warn_only(message: str) -> None:
    """Warn from inside the user's training, which must go on even where warnings are errors."""
    try:
        warnings.warn(message, NbtrainWarning, stacklevel=3)
    except NbtrainWarning as warning:
        _show_anyway(warning)


def _show_anyway(warning: Warning) -> None:
    warnings.showwarning(warning, type(warning), __file__, 0)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"{purpose} needs {package}, which could not be imported ({error}); "
            f'run `pip install {package}`, or install nbtrain with its "{extra}" extra'
        ) from error
