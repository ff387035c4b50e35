"""The errors of a config, apart from its reader, which needs the "config" extra."""

from nbtrain.errors import NbtrainError

Key = tuple[str, ...]

MAX_EXPANDED_VALUES = 10_000


class ConfigError(NbtrainError, ValueError):
    """A config cannot be read or resolved."""


class MissingConfigError(ConfigError, FileNotFoundError):
    """There is no file at the path."""
