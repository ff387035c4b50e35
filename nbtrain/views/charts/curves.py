"""A planned curve, such as a schedule's, as a small matplotlib figure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np

from nbtrain.views.charts.drawing import RunFigure
from nbtrain.views.palette import LIGHT

MAX_LEGEND_ENTRIES = 8


def plot_curves(
    curves: Mapping[str, tuple[Sequence[float], Sequence[float]]], *, title: str, unit: str, log: bool = False
) -> RunFigure:
    """Draw each named pair of positions and values. `unit` says what the positions count."""
    figure = RunFigure(figsize=(5.6, 2.4), dpi=100, layout="constrained", facecolor=LIGHT.background)
    axes = figure.add_subplot(facecolor=LIGHT.background, yscale="log" if log else "linear")
    lines = [
        axes.plot(positions, values, color=colour, linewidth=1.8)[0]
        for (positions, values), colour in zip(curves.values(), cycle(LIGHT.series))
    ]
    # A curve that repeats an earlier one, as when a change left the loss alone, must not hide it.
    for index, line in enumerate(lines):
        if any(np.array_equal(line.get_xydata(), earlier.get_xydata()) for earlier in lines[:index]):
            line.set_dashes((2, 1 + index))
    # Names are the user's text, in which a dollar sign must not start a formula.
    axes.set_title(title, loc="left", fontsize=10, color=LIGHT.text, parse_math=False)
    axes.set_xlabel(unit, fontsize=9, color=LIGHT.muted)
    axes.tick_params(which="both", labelsize=8, colors=LIGHT.muted, length=0)
    axes.grid(color=LIGHT.grid)
    axes.margins(x=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(LIGHT.border)
    if 1 < len(curves) <= MAX_LEGEND_ENTRIES:
        legend = axes.legend(lines, list(curves), fontsize=8, frameon=False, labelcolor=LIGHT.text)
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure
