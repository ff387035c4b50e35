"""What stops a step for a while: Python's garbage collector, and `torch.compile`."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from operator import getitem, mul, sub
from typing import Any

from nbtrain.capture.log import UNTIMED, EventLog, Kind
from nbtrain.capture.measurements.backward import BackwardProbe
from nbtrain.capture.measurements.fetches import FetchProbe
from nbtrain.capture.measurements.forward import ForwardProbe
from nbtrain.capture.probe import Probe
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.source.lines import describe, is_plumbing
from nbtrain.devices import clock, torch_compat
from nbtrain.patching import also_in_children
from nbtrain.record.secrets import cut_text
from nbtrain.record.state import Recompile

_NOT_IMPORTED = object()  # in place of Dynamo's list
_MAX_RECOMPILES = 16
_MAX_REASON_LENGTH = 200


def _on_each_read(actions: Iterator[object]) -> property:
    return property(partial(next, actions))


def _collector_callback(log: EventLog) -> Callable[[Any, Any], object]:
    """Logs the time of each collection, and runs no Python code.

    The first Python code after a long collection would receive a pending Ctrl-C, and the collector discards
    whatever its callbacks raise. So the callback is ``getattr(marks, "start" or "stop", info)``, and each of
    those two properties advances a chain of iterators.
    """
    started, readings = deque([0.0], maxlen=1), iter(clock.now, None)
    ms = map(mul, map(sub, readings, map(getitem, repeat(started), repeat(0))), repeat(1e3))
    # As `log.add(Kind.COUNT, ("gc_ms", ms))`.
    asides = zip(repeat(Kind.COUNT), zip(repeat("gc_ms"), ms))
    entries = zip(repeat(UNTIMED), repeat(None), asides)
    start, stop = (
        _on_each_read(map(started.append, readings)),
        _on_each_read(map(log.entries.extend, entries)),
    )
    return partial(getattr, type("Marks", (), {"start": start, "stop": stop})())


def recompile_reason(entry: Any) -> str:
    reason = getattr(entry, "recompile_reason", None)
    if reason is None:
        # Before torch 2.7 the reasons are only kept by code object.
        failures = torch_compat.guard_failures()
        place = (entry.co_filename, entry.co_firstlineno)
        ours = [
            each for code, each in list(failures.items()) if (code.co_filename, code.co_firstlineno) == place
        ]
        reason = ours[-1][-1] if ours and ours[-1] else ""
    # "0/1: tensor 'x' size mismatch ...  # the source line"
    first, _, rest = str(reason).partition("\n")[0].partition(": ")
    text = rest if "/" in first and " " not in first else f"{first}: {rest}" if rest else first
    return cut_text(text.partition("  #")[0].strip(), _MAX_REASON_LENGTH)


class PauseProbe(Probe):
    title = "Counting of garbage collections and compilations"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.compiles = 0
        self.on_compiled: list[Callable[[list[Any]], None]] = []  # called with Dynamo's new entries
        self._callback = _collector_callback(self.log)
        self._last_compiled = next(reversed(torch_compat.compilations() or ()), None)
        self._compilations: Any = _NOT_IMPORTED
        self._counts_compiles = True

    def install(self) -> None:
        self.undo(also_in_children(self._uninstall))
        self.recorder.on_start.append(lambda: gc.callbacks.append(self._callback))
        self.recorder.on_stop.append(self._uninstall)
        self._measures(True)
        self.recorder.on_pause.append(self.count_compiles)
        self.optional(torch_compat.SET_DYNAMO, "torch.compile may compile parts of nbtrain and slow the run")

    def _measures(self, measured: bool) -> None:
        for column in ("gc_ms", "compiles"):
            self.log.add(Kind.MEASURES, (column, measured))

    def _uninstall(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)

    def count_compiles(self) -> None:
        # Not `guarded`: this runs in every step, where Dynamo is suspended already.
        if not self._compilations:
            return
        try:
            log = self._compilations
            if type(log) is not deque:
                log = torch_compat.compilations()
                self._compilations = log if type(log) is deque else _NOT_IMPORTED
            if log and log[-1] is not self._last_compiled and self.on:
                self._book_compiles(list(log))
            elif log is None and self._counts_compiles:
                self._counts_compiles = False
                self.log.add(Kind.MEASURES, ("compiles", False))
                self.optional(torch_compat.COMPILATIONS, "Compilations are not counted")
        except Exception as error:
            self._measures(False)
            self.turn_off(error)

    def _book_compiles(self, log: list[Any]) -> None:
        seen = next((index for index, entry in enumerate(log) if entry is self._last_compiled), -1)
        self._last_compiled = log[-1]
        # Entries with no frame are backward graphs and autotuning, which belong to a frame's compilation.
        frames = [entry for entry in log[seen + 1 :] if entry.co_name]
        self.log.add(Kind.COUNT, ("compiles", len(frames)))
        self.compiles += len(frames)
        for listener in self.on_compiled:
            listener(log[seen + 1 :])
        # What compiles after an update must not count in the next step.
        for probe in (FetchProbe, ForwardProbe, BackwardProbe):
            self.recorder.probes[probe].before_call.append(self.count_compiles)
        for entry in frames:
            if entry.cache_size:
                known = self.recorder.rank.state.setdefault("recompiles", [])
                recompile = Recompile(reason=recompile_reason(entry))
                if not is_plumbing(entry.co_filename):
                    recompile["location"] = describe((entry.co_filename, entry.co_firstlineno))
                if len(known) < _MAX_RECOMPILES:
                    known.append(recompile)
