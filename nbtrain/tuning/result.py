"""`Tuning`: what `tune` found."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from nbtrain.views.report.forecast import Estimate
from nbtrain.views.report.tuning import plot_tuning, tuning_html, tuning_text
from nbtrain.views.report.tuning_outcome import Outcome

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_COLUMNS = (
    *("settings", "status", "speedup", "step_ms", "peak_bytes", "loss_agrees", "numerics", "verdict"),
    *("startup_ms", "break_even_steps", "trials", "error", "time_s"),
)


class Tuning:
    """What `tune` or `%%gputune` found. It shows itself as a report.

    tuning = nbtrain.tune(train)
    tuning.best, tuning.before_s, tuning.after_s
    print(tuning.code)
    """

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    @property
    def best(self) -> dict[str, Any]:
        """The settings to use, by name. Empty when nothing helps."""
        return dict(self._outcome.best)

    @property
    def speedup(self) -> float:
        """How many times faster the whole code is with `best`: 1.0 if that is empty, NaN if not measured.

        Where `before_s` is NaN, it is that of the training steps, and the report says what is left out.
        """
        return self._outcome.speedup

    @property
    def step_speedup(self) -> float:
        """How many times faster a training step is with `best`."""
        return self._outcome.step_speedup

    @property
    def before_s(self) -> float:
        """The seconds that the whole cell, function or script takes as written. NaN if they are unknown."""
        return self._outcome.whole_s({})

    @property
    def after_s(self) -> float:
        """The same with `best`."""
        return self._outcome.whole_s(self._outcome.best)

    @property
    def projected(self) -> bool:
        """True unless `before_s` and `after_s` were both timed to the code's end."""
        return self._outcome.projected

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `speedup`."""
        return self._outcome.interval

    @property
    def code(self) -> str:
        """The lines to change for `best`, each under a comment that says where."""
        return self._outcome.code

    @property
    def max_batch_size(self) -> int | None:
        """With ``goal="memory"``, the largest batch size that ran within the limit, or is forecast to fit."""
        return self._outcome.max_batch_size

    @property
    def forecast(self) -> pd.DataFrame:
        """With `gpu`, rows for each choice of settings: as written, the largest batch, the longest sequence.

        `peak_bytes` is of tensors. From `low_bytes` to `high_bytes` is all that the GPU must hold, and `fits`
        says whether it has room for the high end. It is empty where there is no forecast.
        """
        import pandas as pd

        rows = self._outcome.forecast.rows if self._outcome.forecast else []
        copies = [row._replace(settings=dict(row.settings)) for row in rows]
        return pd.DataFrame(copies, columns=list(Estimate._fields)).drop(columns=["description", "bounded"])

    @property
    def status(self) -> str:
        """ "finished" or "interrupted"."""
        return self._outcome.status

    @property
    def not_tried(self) -> dict[str, str]:
        """The settings that got no trial, each with the reason."""
        return dict(self._outcome.not_tried)

    @property
    def tracebacks(self) -> list[str]:
        """For each row of `table`, the traceback of its failure, or ""."""
        return [row.details for row in self._outcome.rows]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each combination that was tried, the baseline first, and a column for each setting."""
        import pandas as pd

        rows = self._outcome.rows
        names = list(dict.fromkeys(name for row in rows for name in row.settings))
        values = [[row.settings.get(name, math.nan) for name in names] for row in rows]
        figures = [[getattr(row, name) for name in _COLUMNS] for row in rows]
        return pd.DataFrame(
            [a + b for a, b in zip(values, figures, strict=True)], columns=[*names, *_COLUMNS]
        )

    def plot(self) -> Figure:
        """Each combination's speed-up and peak memory, as a matplotlib figure."""
        return plot_tuning(self._outcome)

    def __repr__(self) -> str:
        return tuning_text(self._outcome)

    def _repr_html_(self) -> str:
        return tuning_html(self._outcome)
