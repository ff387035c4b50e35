"""Has the Linux kernel refuse this process's writes outside some folders. Its children inherit the rule."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

# The system calls' numbers are the same on every architecture that torch is built for.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
# Writing a file, removing a file or folder, and making a node of any kind.
_WRITES = 1 << 1 | sum(1 << bit for bit in range(4, 13))
_MOVE_BETWEEN_FOLDERS, _TRUNCATE = 1 << 13, 1 << 14


def _syscall(*arguments: int | bytes | None) -> int:
    values = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    return int(ctypes.CDLL(None).syscall(*values))


def version() -> int:
    """Landlock's version; 0 before Linux 5.13, in some sandboxes, and on other systems."""
    return max(_syscall(_CREATE_RULESET, None, 0, _ASK_VERSION), 0) if sys.platform == "linux" else 0


def allow_writes_only_in(folders: Sequence[Path]) -> None:
    """It cannot be undone. Without Landlock it does nothing."""
    if not (available := version()):
        return
    rights = _WRITES | _MOVE_BETWEEN_FOLDERS * (available >= 2) | _TRUNCATE * (available >= 3)
    ruleset = _syscall(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for folder in folders:
        descriptor = os.open(folder, os.O_PATH)
        _syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
