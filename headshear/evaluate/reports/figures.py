"""Charts and heat maps as SVG."""

import io
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from headshear.evaluate.reports.blocks import Chart, HeatMap, Series

# Okabe and Ito's palette, which readers with a colour-vision deficiency can tell apart.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"]
_STYLE: Any = {
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "headshear",
    # A dollar sign in a model's name is not mathematics.
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "legend.frameon": False,
}


def _draw_series(axes: Any, series: Series, colour: str) -> None:
    line = {"line": "-", "dashed": "--", "points": ""}[series.style]
    marker = "o" if series.style == "points" or (series.style == "line" and len(series.x) <= 40) else ""
    axes.plot(
        series.x, series.y, linestyle=line, marker=marker, markersize=4, linewidth=1.5, color=colour, label=series.name
    )
    if series.low is not None and series.high is not None:
        if marker:
            axes.vlines(series.x, series.low, series.high, color=colour, alpha=0.5, linewidth=1.2)
        else:
            axes.fill_between(series.x, series.low, series.high, color=colour, alpha=0.15, linewidth=0)
    for label, x, y in zip(series.labels or (), series.x, series.y, strict=False):
        axes.annotate(label, (x, y), xytext=(4, 4), textcoords="offset points", fontsize=8)


def _draw_chart(axes: Any, chart: Chart) -> None:
    for index, series in enumerate(chart.series):
        _draw_series(axes, series, _COLOURS[index % len(_COLOURS)])
    if chart.log_x:
        axes.set_xscale("log", base=2)
    elif all(isinstance(x, int) for series in chart.series for x in series.x):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if chart.log_y:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.yaxis.set_minor_formatter(FuncFormatter(lambda y, _: f"{y:g}") if high < 8 * low else NullFormatter())
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.6g}"))
    axes.grid(color="#e6e6e6", linewidth=0.6)
    if len(chart.series) > 1:
        axes.figure.legend(loc="outside lower center", ncols=min(3, len(chart.series)), fontsize=8)


def _draw_heat_map(axes: Any, heat_map: HeatMap) -> None:
    values = np.ma.masked_invalid(np.array(heat_map.values, dtype=float))
    low, high = heat_map.limits or (None, None)
    if heat_map.diverging and heat_map.limits is None:
        high = float(np.abs(values.filled(0)).max()) or 1.0
        low = -high
    colours = matplotlib.colormaps["RdBu_r" if heat_map.diverging else "viridis"].with_extremes(bad="#dddddd")
    image = axes.imshow(values, cmap=colours, vmin=low, vmax=high, aspect="auto", interpolation="none")
    axes.figure.colorbar(image, ax=axes).outline.set_visible(False)
    for axis, ticks in ((axes.xaxis, heat_map.x_ticks), (axes.yaxis, heat_map.y_ticks)):
        if ticks is None:
            axis.set_major_locator(MaxNLocator(integer=True))
        else:
            axis.set_ticks(range(len(ticks)), ticks)


def to_svg(block: Chart | HeatMap) -> str:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The viewer draws the text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(5.2, 3.5), layout="constrained")
        axes = figure.add_subplot(xlabel=block.x_label, ylabel=block.y_label)
        if isinstance(block, Chart):
            _draw_chart(axes, block)
        else:
            _draw_heat_map(axes, block)
        stream = io.StringIO()
        figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    return stream.getvalue()
