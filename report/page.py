"""report.html: one file with no scripts, whose pictures are images, so that no run's name can become markup."""

import base64
import html
import io
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from experiment.jobs import describe
from report.curves import MAX_POINTS as MAX_POINTS, read_curves
from report.results import Group, Results
from report.scaling import Fit
from settings.keys import spell

MAX_LEGEND = 20
STYLE = """body { font: 15px/1.5 system-ui, sans-serif; margin: 2em auto; max-width: 72em; padding: 0 1em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums } img { max-width: 100% }
th, td { white-space: nowrap;
  padding: .15em .8em; text-align: left; border-bottom: 1px solid #ddd } div { overflow-x: auto }"""


def page(
    title: str, rows: list[list[str]], notes: list[str], results: Results, fits: list[tuple[Fit, list[float]]]
) -> str:
    def cells(tag: str, texts: list[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    with rc_context({"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}):
        figures = [*_run_figures(results), *(_fit_figure(*entry) for entry in fits)]
        images = [_image(figure) for figure in figures]
    table = f"<tr>{cells('th', rows[0])}</tr>" + "".join(f"<tr>{cells('td', row)}</tr>\n" for row in rows[1:])
    head = f'<!doctype html><html lang="en"><meta charset="utf-8">{cells("title", [title])}<style>{STYLE}</style>'
    return "\n".join(
        [head, cells("h1", [title]), cells("p", notes), *images, f"<div><table>{table}</table></div></html>"]
    )


def _figure(title: str, x: str, y: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    return figure, figure.add_subplot(title=title, xlabel=x, ylabel=y)


def _image(figure: Figure) -> str:
    axes, file = figure.axes[0], io.BytesIO()
    handles, labels = axes.get_legend_handles_labels()
    if 0 < len(labels) <= MAX_LEGEND:
        figure.legend(
            handles, [textwrap.fill(label, 50, max_lines=2) for label in labels], loc="outside right upper", fontsize=8
        )
    figure.savefig(file, format="svg", metadata={"Date": None})
    source = base64.b64encode(file.getvalue()).decode()
    return f'<p><img alt="{html.escape(axes.get_title())}" src="data:image/svg+xml;base64,{source}"></p>'


def _run_figures(results: Results) -> Iterator[Figure]:
    logs = {run.name: read_curves(run.path) for group in results.groups for run in group.runs}
    for key in ("valid/loss", "train/loss"):
        if any(len(curves[key]) > 1 for curves in logs.values()):
            yield _curves(results, {name: curves[key] for name, curves in logs.items()}, key)
    if results.ranked:
        yield from (_against(results, axis) for axis in results.free_axes)


def _curves(results: Results, logs: dict[str, np.ndarray], key: str) -> Figure:
    figure, axes = _figure("Loss curves; dashed lines are branches", "tokens", key)
    by_name = {run.summary["settings"]["exp_name"]: run.name for group in results.groups for run in group.runs}
    late = []
    for index, group in enumerate(results.groups):
        for run in group.runs:
            points = logs[run.name][:, 1:]
            if (parent := run.summary["parent"]) and parent["exp_name"] in by_name:
                stem = logs[by_name[parent["exp_name"]]]
                points = np.vstack([stem[stem[:, 0] <= parent["step"]][-1:, 1:], points])
            label = describe(group.values) or run.name if run is group.runs[0] else None
            color = colormaps["tab10" if len(results.groups) <= 10 else "tab20"](index % 20)
            axes.plot(*points.T, "--" if parent else "-", color=color, linewidth=1, label=label)
            late += list(points[len(points) // 10 :, 1])
    if np.ptp(late):  # The first steps and a diverging run would squeeze the rest flat.
        low, high = min(late), np.quantile(late, 0.98)
        axes.set_ylim(low - 0.05 * (high - low), high + 0.15 * (high - low))
    return figure


def _against(results: Results, axis: str) -> Figure:
    figure, axes = _figure(f"Final loss against {axis}; bars are the std over seeds", axis, results.metric)
    values = [group.values[axis] for group in results.ranked]
    numeric = all(type(value) in (int, float) for value in values)
    others = set(results.free_axes) - {axis}
    lines: dict[str, list[Group]] = defaultdict(list)
    for group in sorted(results.ranked, key=lambda group: _order(group.values[axis])):
        lines[describe({name: value for name, value in group.values.items() if name in others})].append(group)
    for label, groups in sorted(lines.items()):
        x = [group.values[axis] if numeric else spell(group.values[axis]) for group in groups]
        spreads = [group.spread or 0 for group in groups]
        axes.errorbar(x, [group.loss for group in groups], spreads, fmt="o-", markersize=4, label=label or None)
    if numeric and 0 < 4 * min(values) <= max(values):
        _log_axis(axes, values)
    return figure


def _order(value: Any) -> tuple[float, str]:
    return value if type(value) in (int, float) else np.inf, spell(value)


def _fit_figure(fit: Fit, wanted: list[float]) -> Figure:
    figure, axes = _figure("Scaling law", fit.points.unit, "loss")
    ticks = [*fit.points.sizes, *wanted]
    sizes = np.geomspace(min(ticks), max(ticks), 100)
    losses, halves = fit.predict(sizes)
    axes.plot(sizes, losses, label=f"{fit.a:.4g} N^{fit.b:.3f} + {fit.c:.3f}")
    if halves is not None:
        axes.fill_between(sizes, losses - halves, losses + halves, alpha=0.2, label="95% interval")
    axes.plot(fit.points.sizes, fit.points.losses, "ko", markersize=4, label="measured")
    axes.plot(wanted, fit.predict(np.array(wanted))[0], "r*", markersize=10, label="predicted")
    _log_axis(axes, ticks)
    return figure


def _log_axis(axes: Any, values: list[float]) -> None:
    ticks = sorted(set(values))
    ticks = ticks[:: len(ticks) // 10 + 1]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:.4g}" for tick in ticks])
    axes.minorticks_off()
