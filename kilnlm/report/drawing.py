"""What all of the report's figures share: the width of a paper's column, colors, ticks and legends."""

import math
import textwrap
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from kilnlm.report.wording import short_count

MAX_LEGEND = 20
STYLES = ("o-", "s--", "^:", "D-.")
WIDTH, HEIGHT, LEGEND_LINE = 3.3, 2.3, 0.135  # inches
RC: Any = {
    "text.parse_math": False,  # A user's text stays text.
    "pdf.fonttype": 42,
    "svg.hashsalt": "kilnlm",  # The same runs give the same file.
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.grid": True,
    "axes.formatter.limits": (-3, 4),
    "grid.alpha": 0.3,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "lines.linewidth": 1,
    "lines.markersize": 3,
}
Colors = dict[str, Any]  # by variant


class Picture(NamedTuple):
    name: str
    figure: Figure
    caption: str


def new_figure(title: str, x: str, y: str, **scales: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(WIDTH, HEIGHT), layout="constrained")
    return figure, figure.add_subplot(title=textwrap.fill(title, 48, max_lines=2), xlabel=x, ylabel=y, **scales)


def variant_colors(variants: Iterable[str], baseline: str) -> Colors:
    """The baseline is black. The others go by name, so that a color doesn't change with the results."""
    others = sorted(variant for variant in set(variants) if not baseline or variant != baseline)
    colors = {variant: nth_color(index, len(others)) for index, variant in enumerate(others)}
    return colors | {baseline: "black"} if baseline else colors


def nth_color(index: int, count: int) -> Any:
    return colormaps["tab10" if count <= 10 else "tab20"](index % 20)


def line_colors(variants: list[str], colors: Colors) -> list[Any]:
    """A color for each line, given its variant. If there are several variants, each one's lines are its shades."""
    if len(colors) == 1:
        return [nth_color(index, len(variants)) for index in range(len(variants))]
    shades = []
    for index, variant in enumerate(variants):
        white = 0.75 * variants[:index].count(variant) / variants.count(variant)
        shades.append(tuple((1 - white) * np.array(to_rgb(colors.get(variant, "dimgray"))) + white))
    return shades


def log_x_axis(axes: Any, values: Iterable[float]) -> None:
    """Put ticks at those of the values whose labels have room."""
    values = sorted(set(values))
    n_spaces = min(5.5, 34 / (1 + max(len(short_count(value)) for value in values)))
    ticks, least_ratio = values[:1], (values[-1] / values[0]) ** (1 / n_spaces)
    for value in values[1:]:
        if value / ticks[-1] > least_ratio:
            ticks.append(value)
    axes.set_xscale("log")
    axes.set_xticks(ticks, [short_count(tick) for tick in ticks])
    axes.minorticks_off()


def finish(figure: Figure) -> Figure:
    """Write logarithmic ticks without mathematics, which is turned off, and put the legend below the axes."""
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if isinstance(axis.get_major_formatter(), LogFormatter):
            axis.set_major_formatter("{x:g}")
        if isinstance(axis.get_minor_formatter(), LogFormatter):
            axis.set_minor_formatter(LogFormatter())
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if 0 < len(labels) <= MAX_LEGEND:
        labels = [textwrap.fill(label, 50, max_lines=3) for label in labels]
        columns = max(min(54 // (max(map(len, labels)) + 7), 3), 1)
        lines = math.ceil(sum(1 + label.count("\n") for label in labels) / columns)
        figure.set_figheight(HEIGHT + LEGEND_LINE * lines)
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, labelspacing=0.25, columnspacing=1)
    return figure
