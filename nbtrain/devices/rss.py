"""The peak of the process's resident memory."""

from __future__ import annotations

import ctypes
import os
import sys

from nbtrain.devices.peaks import Sample

STATUS = "/proc/self/status"
CLEAR_REFS = "/proc/self/clear_refs"
_RESET_PEAK = b"5"
_STATUS_BYTES = 1 << 16  # a long list of groups comes before the memory lines


class RssCounter:
    """Linux's own high-water mark where it can be reset, and samples elsewhere."""

    source = "process RSS"

    def __init__(self) -> None:
        self._files: list[int] = []
        self._pid = 0
        self._lifetime_peak = 0

    def open(self) -> None:
        self._pid = os.getpid()
        try:
            self._files.append(os.open(STATUS, os.O_RDONLY))
            self._files.append(os.open(CLEAR_REFS, os.O_WRONLY))
            os.write(self._files[1], _RESET_PEAK)
            self.take()
            self.source = "process RSS"
        except (OSError, ValueError):
            self.close()
            self._lifetime_peak = _lifetime_peak()
            self.source = "process RSS, sampled"

    def take(self) -> Sample:
        if self._pid != os.getpid():
            # A forked child inherits files that still describe, and would reset, its parent.
            self.close()
            self.open()
        if not self._files:
            return self._sample()
        status, clear_refs = self._files
        text = os.pread(status, _STATUS_BYTES, 0)
        at = text.index(b"VmHWM:")
        fields = text[at : at + 64].split()
        peak, level = int(fields[1]) << 10, int(fields[4]) << 10
        if peak > level:
            os.write(clear_refs, _RESET_PEAK)
        return peak, level, None, None

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())

    def _sample(self) -> Sample:
        """The level now. A peak in between is seen only if it is the highest of the process's life."""
        import psutil

        level = psutil.Process().memory_info().rss
        before, self._lifetime_peak = self._lifetime_peak, _lifetime_peak()
        return max(level, self._lifetime_peak if self._lifetime_peak > before else 0), level, None, None


def release_freed_memory() -> None:
    """Have glibc's allocator give freed memory back to the system, which it seldom does by itself."""
    # Python's cache of attribute names keeps strings that are scattered over the freed blocks.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _lifetime_peak() -> int:
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
