"""A frame on a matplotlib figure."""

from __future__ import annotations

import base64
import io
import math
from contextlib import AbstractContextManager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from nbtrain.analysis.findings.phrases import part_name
from nbtrain.units import format_bytes, format_ms
from nbtrain.views.charts.frame import Frame, Ranks
from nbtrain.views.charts.heat_map import MAX_LABEL_CHARACTERS, Heat
from nbtrain.views.charts.panels import Line, Panel
from nbtrain.views.palette import HEAT, LIGHT, theme_css

MAX_PANELS = 12
_LEGEND_ROWS, _MAX_LEGEND_ENTRIES = 3, 12
# In inches. The layout is by hand, because matplotlib's own doubles the time that a figure takes.
_WIDTH, _ROW, _LEFT, _RIGHT, _ABOVE, _BELOW = 10.0, 1.95, 0.62, 0.16, 0.32, 0.52
_STYLE = {
    "font.size": 8,
    "text.color": LIGHT.text,
    # Users' names may hold dollar signs.
    "text.parse_math": False,
    "text.hinting": "force_autohint",
    "axes.edgecolor": LIGHT.border,
    "axes.axisbelow": True,
    "grid.color": LIGHT.grid,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
}


class RunFigure(Figure):
    """Shows itself in a notebook even if pyplot, which teaches IPython about figures, was never used."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """With HTML, so that the picture follows the notebook's theme."""
        png = base64.b64encode(self._repr_png_()).decode()
        html = f'<div class="nbtrain"><style>{theme_css()}</style>{themed_image(png, "Figure")}</div>'
        return {"image/png": png, "text/html": html}


def themed_image(png_base64: str, description: str) -> str:
    """An image that turns dark with the element of class ``nbtrain`` that holds it."""
    style = "max-width:100%;filter:var(--nbt-picture)"
    return f'<img alt="{description}" style="{style}" src="data:image/png;base64,{png_base64}">'


def own_style() -> AbstractContextManager[None]:
    """Sets the user's matplotlib style aside, since ours has its own colours."""
    return matplotlib.style.context(["default", _STYLE])


def draw_frame(frame: Frame, *, dpi: int = 100, heading: str | None = None) -> Figure:
    shown = [panel for panel in frame.panels if not panel.folded]
    # When there are too many panels, leave out logged values, which come straight after the loss.
    panels = shown if len(shown) <= MAX_PANELS else shown[:6] + shown[6 - MAX_PANELS :]
    count = len(panels) + (frame.ranks is not None)
    columns = 2 if count in (2, 4) else max(min(count, 3), 1)
    spare = -count % columns
    spans = [2 if spare and (index == 0 or index > count - spare) else 1 for index in range(count)]
    heat_height = 0.0 if frame.heat is None else 0.62 + max(0.115 * len(frame.heat.rows), 0.6)
    height = max(_ROW * math.ceil(count / columns) + heat_height, 1.0)
    with own_style():
        figure = RunFigure(figsize=(_WIDTH, height + (0.35 if heading else 0)), dpi=dpi)
        if heading:
            figure.text(0.015, (height + 0.1) / (height + 0.35), heading, fontsize=10)
        cell, width = 0, _WIDTH / columns
        for span, content in zip(spans, [*panels, frame.ranks], strict=False):
            left, bottom = cell % columns * width + _LEFT, height - (cell // columns + 1) * _ROW + _BELOW
            axes = _add_axes(figure, left, bottom, span * width - _LEFT - _RIGHT, _ROW - _ABOVE - _BELOW)
            if isinstance(content, Panel):
                _draw_panel(axes, content, frame)
            elif content is not None:
                _draw_ranks(axes, content)
            cell += span
        if frame.heat is not None:
            _draw_heat(figure, frame.heat, frame.span, heat_height)
        elif not count:
            figure.text(0.5, 0.5, "No steps to draw", ha="center", va="center", color=LIGHT.muted)
    return figure


def _add_axes(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    across, up = figure.get_size_inches()
    axes = figure.add_axes((left / across, bottom / up, width / across, height / up))
    axes.tick_params(length=0, labelsize=7, labelcolor=LIGHT.muted)
    axes.xaxis.set_major_locator(MaxNLocator(max(int(width * 1.7), 3), integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    return axes


def _title(axes: Axes, title: str, source: str | None = None) -> None:
    # With `y` given, matplotlib skips its slow search for the title's position.
    axes.set_title(_short(title, 28), loc="left", fontsize=9, fontweight="bold", y=1.0, pad=6)
    if source:
        axes.text(1, 1.075, source, transform=axes.transAxes, ha="right", fontsize=6.5, color=LIGHT.muted)


def _short(text: str, letters: int) -> str:
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= letters else "…" + text[1 - letters :]


def _colour(line: Line) -> str:
    if line.colour.startswith("series-"):
        return LIGHT.series[int(line.colour.removeprefix("series-"))]
    return LIGHT.phases.get(line.colour, LIGHT.muted)


def _tick(value: float, unit: str) -> str:
    if value == 0:
        return "0"
    if unit in ("ms", "bytes"):
        figure, _, suffix = (format_ms if unit == "ms" else format_bytes)(value).partition(" ")
        return f"{float(figure):g} {suffix}"
    if not unit and not 1e-3 <= abs(value) < 1e6:
        mantissa, _, exponent = f"{value:.4e}".partition("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:,g}{'' if unit in ('', '%') else ' '}{unit}"


def _step_tick(value: float, _: object) -> str:
    if value >= 1e6 and value % 1e4 == 0:
        return f"{value / 1e6:g}M"
    return f"{value / 1e3:,g}k" if value >= 1e3 and value % 500 == 0 else f"{value:.0f}"


def _draw_panel(axes: Axes, panel: Panel, frame: Frame) -> None:
    _title(axes, panel.title, None if panel.timed else panel.source)
    axes.grid(axis="y")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _tick(value, panel.unit)))
    seconds = FuncFormatter(lambda value, _: _tick(value * 1e3, "ms") if value < 60 else f"{value:,.0f} s")
    axes.xaxis.set_major_formatter(seconds if panel.timed else FuncFormatter(_step_tick))
    axes.set_xmargin(0.01)
    keys = _draw_stack(axes, panel) if panel.stacked else _draw_lines(axes, panel)
    if panel.threshold is not None:
        limits = axes.get_ylim()
        colour = LIGHT.text if panel.stacked else LIGHT.warning
        level = axes.axhline(panel.threshold, color=colour, linewidth=0.8, linestyle="--")
        keys[panel.threshold_label or ""] = level
        if panel.threshold > 4 * limits[1]:
            axes.set_ylim(limits)
        elif panel.stacked:
            axes.set_ylim(0, max(limits[1], 1.07 * panel.threshold))
    if panel.skips and frame.skipped is not None:
        keys["skipped"] = _mark(axes, frame.skipped, 0.03, "|", LIGHT.warning)
    if not panel.timed and frame.span and frame.span[1] > frame.span[0]:
        axes.update_datalim([(step, 0) for step in frame.span], updatey=False)
        axes.autoscale_view(scaley=False)
    _legend(axes, keys)


def _mark(axes: Axes, x: Any, height: float, marker: str, colour: str) -> Any:
    where = axes.get_xaxis_transform()
    y = np.full(len(x), height)
    return axes.plot(x, y, marker, color=colour, markersize=4, transform=where, clip_on=False)[0]


def _draw_lines(axes: Axes, panel: Panel) -> dict[str, Any]:
    keys, marks = {}, {}
    lowest = 0.0
    for line in panel.lines:
        if (points := line.points) is None:
            continue
        colour = _colour(line)
        if points.low is not None and points.high is not None:
            axes.fill_between(points.x, points.low, points.high, color=colour, alpha=0.25, linewidth=0.6)
        dots = len(points.x) == 1 or (panel.noisy and len(points.x) <= 24)
        style = ("--" if line.dashed else "-") + ("o" if dots else "")
        faded: dict[str, Any] = {"alpha": 0.55, "zorder": 0.9} if line.behind else {}
        keys[line.label] = axes.plot(
            points.x, points.y, style, color=colour, lw=1.1, ms=2.5, label=line.label, **faded
        )[0]
        lowest = min(lowest, points.y.min(initial=0))
        for label, marker, x in (("NaN", "x", points.nan), ("∞", "^", points.inf)):
            if x is not None:
                axes.vlines(x, 0, 1, LIGHT.critical, transform=axes.get_xaxis_transform(), alpha=0.4, lw=0.7)
                marks[label] = _mark(axes, x, 1, marker, LIGHT.critical)
    if panel.ceiling is not None:
        floor = axes.dataLim.y0
        top = panel.ceiling + (0.08 * (panel.ceiling - floor) or abs(panel.ceiling) or 1)
        axes.set_ylim(floor - (top - panel.ceiling), top)
        for points in filter(None, (line.points for line in panel.lines)):
            _mark(axes, points.x[points.y > top], 1, "^", LIGHT.muted)
    if not panel.noisy and lowest >= 0:
        axes.set_ylim(0, max(axes.dataLim.y1, 0) * 1.08 or 1)
    return {**(keys if len(keys) > 1 or panel.timed else {}), **marks}


def _draw_stack(axes: Axes, panel: Panel) -> dict[str, Any]:
    total = panel.lines[0].points
    if total is None or not len(total.x):
        return {}
    x = total.x if len(total.x) > 1 else total.x + np.array([-0.5, 0.5])
    top = np.broadcast_to(total.y if total.high is None else total.high, x.shape)
    axes.fill_between(x, 0, top, color=LIGHT.border, linewidth=0.6)
    keys, level = {}, np.zeros(len(x))
    for line in panel.lines[1:]:
        if line.points is not None:
            own = np.zeros(len(total.x))
            own[np.searchsorted((total.x[1:] + total.x[:-1]) / 2, line.points.x)] = line.points.y
            keys[line.label] = axes.fill_between(x, level, level + own, color=_colour(line), linewidth=0)
            level = level + own
    # A first step that compiles for a minute must not flatten the rest, so outliers get an arrow.
    median, high = np.quantile(total.y, [0.5, 0.93], method="lower")
    limit = float(min(top.max() * 1.07, max(high * 1.35, median * 1.7))) or 1.0
    axes.set_ylim(0, limit)
    _mark(axes, x[top > limit], 1, "^", LIGHT.muted)
    return keys


def _legend_columns(labels: list[str], inches: float) -> int:
    """The most that fit side by side. 0 if those would take more rows than there is room for."""
    for count in range(len(labels), math.ceil(len(labels) / _LEGEND_ROWS) - 1, -1):
        columns = np.array_split([*map(len, labels)], count)
        if sum(0.26 + 0.05 * column.max() for column in columns) <= inches:
            return count
    return 0


def _legend(axes: Axes, keys: dict[str, Any]) -> None:
    """Where not all the keys fit, the first ones are left out."""
    # matplotlib leaves out a label that starts with an underscore.
    labels = [" " * label.startswith("_") + _short(label, 22) for label in keys][-_MAX_LEGEND_ENTRIES:]
    inches = axes.get_position().width * _WIDTH + 0.4
    while labels and not (columns := _legend_columns(labels, inches)):
        del labels[0]
    if not labels:
        return
    axes.legend(
        [*keys.values()][-len(labels) :],
        labels,
        loc="upper left",
        bbox_to_anchor=(-0.25 / inches, -0.15),
        ncols=columns,
        frameon=False,
        fontsize=6.5,
        labelcolor=LIGHT.muted,
        handlelength=1.1,
        handletextpad=0.4,
        columnspacing=0.9,
        labelspacing=0.15,
        borderpad=0,
        borderaxespad=0.2,
    )


def _draw_ranks(axes: Axes, ranks: Ranks) -> None:
    _title(axes, "Ranks", f"median of the last {ranks.steps} steps")
    left, keys = np.zeros(len(ranks.ranks)), {}
    for phase, ms in zip(ranks.phases, np.nan_to_num(ranks.ms).T, strict=True):
        keys[part_name(phase)] = axes.barh(ranks.ranks, ms, left=left, color=LIGHT.phases[phase])
        left = left + ms
    axes.invert_yaxis()
    axes.set_yticks(shown := ranks.ranks[:: math.ceil(len(ranks.ranks) / 8)], [f"rank {r}" for r in shown])
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: _tick(value, "ms")))
    _legend(axes, keys)


def _draw_heat(figure: Figure, heat: Heat, span: tuple[int, int] | None, height: float) -> None:
    labels = [_short(label, 2 * MAX_LABEL_CHARACTERS) for label in heat.labels]
    left = max(0.2 + 0.055 * max(map(len, labels)), _LEFT)
    axes = _add_axes(figure, left, 0.28, _WIDTH - left - 0.8, height - 0.28 - _ABOVE)
    _title(axes, "Gradients by layer", "L2 norm")
    first, last = span or (heat.x[0], heat.x[-1])
    middles = (heat.x[1:] + heat.x[:-1]) / 2
    edges = np.concatenate(([min(first, heat.x[0]) - 0.5], middles, [max(last, heat.x[-1]) + 0.5]))
    rows = np.arange(len(labels) + 1)
    values = heat.grad_norm.astype(np.float64)
    positive = np.isfinite(values) & (values > 0)
    if positive.any():
        low, high = np.quantile(values[positive], [0.02, 1])
        # At least a decade, or mere noise would span every colour.
        widen = max(math.sqrt(10 * low / high), 1.0)
        low, high = low / widen, high * widen
        colours = LinearSegmentedColormap.from_list("nbtrain", HEAT, 24)
        scale = LogNorm(low, high)
        mesh = axes.pcolormesh(edges, rows, np.ma.array(values, mask=~positive), cmap=colours, norm=scale)
        bar = figure.colorbar(mesh, _add_axes(figure, _WIDTH - 0.7, 0.28, 0.09, height - 0.28 - _ABOVE))
        bar.set_ticks([low, high], labels=[f"{low:.2g}", f"{high:.2g}"])
        bar.ax.yaxis.set_minor_locator(NullLocator())
    for found, colour in ((values == 0, LIGHT.border), (np.isinf(values), LIGHT.critical)):
        if found.any():
            axes.pcolormesh(
                edges, rows, np.ma.array(found, float, mask=~found), cmap=ListedColormap([colour])
            )
    axes.set_yticks(rows[:-1] + 0.5, labels, fontsize=6.5)
    axes.set_ylim(len(labels), 0)
    axes.xaxis.set_major_formatter(FuncFormatter(_step_tick))
