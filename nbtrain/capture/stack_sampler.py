"""Samples the training thread's stack between phases, so that the time there can be named.

The thread makes no torch or CUDA call: a CUDA call from a second thread would break a graph capture.
"""

from __future__ import annotations

import itertools
import sys
import threading
import time

from nbtrain.capture.events import OTHER, Kind
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.source_lines import stack_from
from nbtrain.devices import clock

# Each sample takes the GIL from the training for a moment, so they thin out as the run grows old.
_SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S = 0.01, 0.05
_AGE_SHARE = 1 / 500
# Intervals vary by this irrational step, so that they do not fall into step with the loop.
_GOLDEN_RATIO = 0.6180339887


class StackSampler:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="nbtrain-sampler", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        recorder, log, began = self._recorder, self._recorder.log, time.perf_counter()
        try:
            for count in itertools.count():
                slept = time.perf_counter()
                age = slept - began
                interval = min(max(age * _AGE_SHARE, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S)
                if self._stopped.wait(interval * (0.5 + count * _GOLDEN_RATIO % 1)):
                    return
                # Samples are spaced in real time, so they say nothing about a virtual clock's.
                if clock.now is time.perf_counter:
                    if log.phase == OTHER and log.thread is not None:
                        now, frame = clock.now(), sys._current_frames().get(log.thread)
                        stack = stack_from(frame)
                        del frame
                        # A call that holds the GIL, such as gc.collect(), delays this thread until it
                        # returns. The late sample then stands for all those that were missed.
                        for missed in reversed(range(max(int((now - slept) / interval), 1))):
                            log.add(Kind.SAMPLE, (now - missed * interval, stack))
                    recorder.keep_up()
        except Exception as error:
            recorder.rank.note(f"Time between phases is no longer named, after {error!r}.", warn=True)
