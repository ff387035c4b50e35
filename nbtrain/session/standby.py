"""A profile of code that may not train at all. Until it does, nothing is shown, saved or remembered."""

from __future__ import annotations

import contextlib
from typing import Any

from nbtrain.capture import active
from nbtrain.errors import NbtrainError
from nbtrain.session import destinations
from nbtrain.session.baselines import find_baseline
from nbtrain.session.interrupts import REPORT_LIMIT_S, interrupts_postponed
from nbtrain.session.profiling import profile
from nbtrain.session.run import Run, last_run, set_last_run
from nbtrain.views.live.view import View, open_view

# The arguments of `profile` that have an effect outside the run, with their defaults.
_DEFERRED = {"live": "auto", "report": True, "save": None, "tensorboard": None, "baseline": None}
# A lone backward pass is as likely a look at a gradient.
_MIN_STEPS = {"update": 1, "explicit": 1, "backward": 2}


class Standby:
    """It starts at once, and takes the arguments of `profile`."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._deferred = {name: arguments.get(name, default) for name, default in _DEFERRED.items()}
        measuring = {name: value for name, value in arguments.items() if name not in _DEFERRED}
        self._previous = last_run()
        self._profile = profile(**measuring, live=False, report=False)
        self._run = self._profile.__enter__()
        set_last_run(self._previous)
        self._recorder = active.recorders[-1]
        self._recorder.on_tick.append(self._tick)
        self._outputs = contextlib.ExitStack()
        self._view: View | None = None
        self._trains = False

    def close(self, error: BaseException | None) -> Run | None:
        """The run, if the code trained."""
        latest, self._recorder.is_wanted = last_run(), self._recorder.may_have_trained
        with interrupts_postponed(REPORT_LIMIT_S), self._outputs:
            try:
                self._profile.__exit__(None if error is None else type(error), error, None)
            finally:
                set_last_run(latest)
            self._notice_training()
        return self._run if self._trains else None

    def _tick(self) -> None:
        try:
            self._notice_training()
            if self._view is not None:
                self._view.refresh()
        except Exception as error:
            self._recorder.on_tick.remove(self._tick)
            self._recorder.rank.note(f"The live view was turned off after {error!r}.", warn=True)

    def _notice_training(self) -> None:
        record, rank, given = self._run._record, self._recorder.rank, self._deferred
        needed = _MIN_STEPS.get(rank.state.get("step_rule", ""))
        # Code that has begun a profile or a job of its own gets that one's report.
        if self._trains or not needed or len(rank["steps"]) < needed or last_run() is not self._previous:
            return
        self._trains = True
        try:
            if baseline := find_baseline(given["baseline"], given["save"]):
                record.meta["baseline"] = baseline
            if given["save"] is not None:
                launch = destinations.launch_for(given["save"], rank.rank, record.meta["world_size"])
                self._outputs.enter_context(
                    destinations.saving(record, rank, launch, self._recorder.open_rows)
                )
            if given["tensorboard"] is not None:
                self._outputs.enter_context(destinations.exporting(record, rank, given["tensorboard"]))
        except NbtrainError as error:
            rank.note(f"The run goes on without some of its flags: {error}.", warn=True)
        set_last_run(self._run)
        self._view = open_view(record, given["live"], report=given["report"])
        self._outputs.callback(self._view.close)
