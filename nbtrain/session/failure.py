"""What a run says about the exception that ended it."""

from __future__ import annotations

import contextlib
import sys
import traceback

from nbtrain.capture.checks.check import user_place
from nbtrain.capture.checks.shapes import ShapeCheck
from nbtrain.capture.measurements.updates import UpdateProbe
from nbtrain.capture.recorder import Recorder
from nbtrain.record.schema import PHASES
from nbtrain.record.secrets import cut_text
from nbtrain.record.state import ErrorInfo, Status

_MAX_MESSAGE_LENGTH = 2000


def status_after(error: BaseException | None) -> Status:
    # A generator that holds a profile is closed when the loop over it is left.
    if (
        error is None
        or isinstance(error, GeneratorExit)
        or (isinstance(error, SystemExit) and error.code in (0, None))
    ):
        return "finished"
    # Interrupting a cell that awaits cancels its task.
    cancelled = getattr(sys.modules.get("asyncio"), "CancelledError", KeyboardInterrupt)
    return "interrupted" if isinstance(error, KeyboardInterrupt | cancelled) else "failed"


def describe_failure(recorder: Recorder, error: BaseException) -> ErrorInfo:
    """Call it before the recorder finishes. Whatever cannot be found out is left out."""
    info = ErrorInfo(type=type(error).__name__)
    with contextlib.suppress(Exception):
        info["phase"] = PHASES[recorder.phase_of(error)]
        info["step"] = recorder.step
        info["message"] = cut_text(str(error), _MAX_MESSAGE_LENGTH)
        if status_after(error) == "failed":
            if info["phase"] == "other" and recorder.probes[UpdateProbe].is_outside_steps:
                info["outside_steps"] = True
            stack = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
            if place := user_place(tuple(reversed(stack))):
                info["location"], info["code"] = place["location"], place["code"]
        from nbtrain.memory.holding import is_out_of_memory, largest_holders

        if is_out_of_memory(error):
            info["out_of_memory"] = True
            info["holders"] = largest_holders(error)
            if batch := recorder.probes[ShapeCheck].failed_batch(error):
                info["batch"] = batch
    return info
