"""The report's figures, each as wide as a column of a paper."""

import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from kilnlm.report.curves import COLUMNS, COSTS, mean_curve
from kilnlm.report.laws import Laws, PowerLaw, predicted_loss
from kilnlm.report.results import Group, Results
from kilnlm.settings.keys import spell
from kilnlm.sweeps.jobs import describe

MAX_LEGEND, MAX_NORMS = 20, 4
STYLES = ("o-", "s--", "^:", "D-.")
WIDTH, HEIGHT, LEGEND_LINE = 3.3, 2.3, 0.135  # inches
RC: Any = {"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3, "pdf.fonttype": 42, "font.size": 8}
RC |= {"axes.titlesize": 8, "legend.fontsize": 7, "legend.frameon": False, "lines.linewidth": 1, "lines.markersize": 3}
RC |= {"axes.formatter.limits": (-3, 4)}
Named = tuple[str, Figure]


def figures(
    results: Results | None,
    fits: list[tuple[PowerLaw, list[float]]],
    shown: list[tuple[str, Group]] | None = None,
    laws: list[Laws] | None = None,
) -> Iterator[Named]:
    """Each with a name for its file. `shown` are the groups whose curves to draw; by default the best few."""
    found: list[Any] = []
    for part in results.parts if results else []:
        found.append(_part_figures(part, shown or []))
    found.append((f"scaling_{number}", _fit_figure(*entry)) for number, entry in enumerate(fits, 1))
    found += [_law_figures(one) for one in laws or []]
    taken = set()
    for title, figure in (named for some in found for named in some):
        stem = re.sub(r"\W+", "_", title).strip("_").encode()[:100].decode(errors="ignore")
        name, count = stem, 1
        while name.casefold() in taken:  # Some file systems ignore case.
            count += 1
            name = f"{stem}_{count}"
        taken.add(name.casefold())
        yield name, _with_legend(_with_plain_ticks(figure))


def _part_figures(part: Results, shown: list[tuple[str, Group]]) -> Iterator[Named]:
    every = [(describe(part.free_values(group)) or group.runs[0].name, group) for group in part.groups]
    own = [(label, group) for label, group in shown if any(group is other for other in part.groups)] or every
    for name, figure in itertools.chain(_run_figures(own[:MAX_LEGEND], len(own), part), _final_losses(part)):
        if part.label:
            figure.suptitle(f"Runs {part.label}", fontsize=8)
        yield f"{part.label} {name}", figure


def _figure(title: str, x: str, y: str, **scales: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(WIDTH, HEIGHT), layout="constrained")
    return figure, figure.add_subplot(title=textwrap.fill(title, 48, max_lines=2), xlabel=x, ylabel=y, **scales)


def _with_plain_ticks(figure: Figure) -> Figure:
    """A logarithmic axis writes its ticks as mathematics, which is off so that users' text stays text."""
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if isinstance(axis.get_major_formatter(), LogFormatter):
            axis.set_major_formatter("{x:g}")
        if isinstance(axis.get_minor_formatter(), LogFormatter):
            axis.set_minor_formatter(LogFormatter())
    return figure


def _with_legend(figure: Figure) -> Figure:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if 0 < len(labels) <= MAX_LEGEND:
        labels = [textwrap.fill(label, 50, max_lines=3) for label in labels]
        columns = max(min(54 // (max(map(len, labels)) + 7), 3), 1)
        lines = -(-sum(1 + label.count("\n") for label in labels) // columns)
        figure.set_figheight(HEIGHT + LEGEND_LINE * lines)
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, labelspacing=0.25, columnspacing=1)
    return figure


def _color(index: int, count: int) -> Any:
    return colormaps["tab10" if count <= 10 else "tab20"](index % 20)


def _run_figures(shown: list[tuple[str, Group]], total: int, results: Results) -> Iterator[Named]:
    logs = [[run.curves() for run in group.runs] for _, group in shown]
    runs = {run.summary["settings"]["exp_name"]: run for group in results.groups for run in group.runs}
    for (_, group), seeds in zip(shown, logs, strict=True):
        for run, log in zip(group.runs, seeds, strict=True):  # A branch's curve starts on its parent's.
            if (parent := run.summary["parent"]) and parent["exp_name"] in runs:
                for key, stem in runs[parent["exp_name"]].curves().items():
                    log[key] = np.vstack([stem[stem[:, 0] <= parent["step"]][-1:], log.get(key, stem[:0])])
    title = "Mean and range over seeds" * any(len(seeds) > 1 for seeds in logs)
    title = "; ".join(filter(None, [title, f"the best {len(shown)} of {total}" * (total > len(shown))]))
    keys = dict.fromkeys(
        ["valid/loss", *(key for seeds in logs for log in seeds for key in log if "_norm/" not in key)]
    )
    for key in keys:
        means = [mean_curve([log[key] for log in seeds if key in log]) for seeds in logs]
        for cost in COSTS if key == results.metric or key == "train/loss" else COSTS[:1]:
            if any(np.isfinite(mean[:, COLUMNS.index(cost)]).sum() > 1 for mean in means):
                yield f"{key} by {cost}", _curves(shown, means, title, key, cost)
    with_norms = [
        (label, seeds[0]) for (label, _), seeds in zip(shown, logs, strict=True) if "_norm/" in str(list(seeds[0]))
    ]
    for label, log in with_norms[:MAX_NORMS]:
        for kind in ("weight", "grad", "update"):
            figure, axes = _figure(label, "tokens", f"{kind} norm", yscale="log")
            layers = {key.partition("_norm/")[2]: log[key] for key in log if key.startswith(f"train/{kind}_norm/")}
            for index, (layer, curve) in enumerate(layers.items()):
                axes.plot(*curve[curve[:, 2] > 0, 1:3].T, color=_color(index, len(layers)), label=layer)
            yield f"{kind} norms {label}", figure


def _curves(shown: list[tuple[str, Group]], means: list[np.ndarray], title: str, key: str, cost: str) -> Figure:
    figure, axes = _figure(title, "FLOPs" if cost == "flops" else cost, key)
    for index, ((label, group), mean) in enumerate(zip(shown, means, strict=True)):
        x, color = mean[:, COLUMNS.index(cost)], _color(index, len(shown))
        style = "o" if len(mean) == 1 else "--" if group.runs[0].summary["parent"] else "-"
        axes.plot(x, mean[:, 2], style, color=color, label=label)
        axes.fill_between(x, mean[:, -2], mean[:, -1], color=color, alpha=0.2, linewidth=0)
    late = np.concatenate([mean[len(mean) // 10 :, 2] for mean in means])
    is_loss = key.partition(" @")[0].endswith("loss")
    if is_loss and np.ptp(late):  # The first steps and a diverging run would squeeze the rest flat.
        low, high = late.min(), np.quantile(late, 0.98)
        axes.set_ylim(low - 0.05 * (high - low), high + 0.15 * (high - low))
    return figure


def _final_losses(results: Results) -> Iterator[Named]:
    for axis in results.free_axes if results.ranked else []:
        figure, axes = _figure("Final loss, and its std over seeds", axis, results.metric)
        values = [group.values[axis] for group in results.ranked]
        numeric = all(type(value) in (int, float) for value in values)
        lines: dict[tuple[str, ...], dict[str, Group]] = defaultdict(dict)
        for group in results.ranked:  # the best first
            others = (results.variant(group), results.sizes(group))
            names = tuple(describe({k: v for k, v in part.items() if k != axis}) for part in others)
            lines[names].setdefault(repr(group.values[axis]), group)
        variants, sizes = (sorted(set(names), key=_natural) for names in zip(*lines, strict=True))
        crossed = len(variants) > 1 and 1 < len(sizes) <= len(STYLES)  # A colour for a variant, a style for a size.
        for index, names in enumerate(sorted(lines, key=lambda names: _natural(" ".join(names)))):
            groups = sorted(lines[names].values(), key=lambda group: _order(group.values[axis]))
            x = [group.values[axis] if numeric else spell(group.values[axis]) for group in groups]
            y, spreads = [group.loss for group in groups], [group.spread or 0 for group in groups]
            style, color, label = STYLES[0], _color(index, len(lines)), " ".join(names).strip() or None
            if crossed:
                style, color, label = (
                    STYLES[sizes.index(names[1])],
                    _color(variants.index(names[0]), len(variants)),
                    None,
                )
            axes.errorbar(x, y, spreads, fmt=style, color=color, label=label)
        if crossed:
            for index, name in enumerate(variants):
                axes.plot([], color=_color(index, len(variants)), label=name)
            for style, name in zip(STYLES, sizes, strict=False):
                axes.plot([], style, color="k", label=name)
        if not numeric:
            axes.margins(x=0.25)
            axes.tick_params("x", rotation=20 * (max(map(len, ticks := set(map(spell, values)))) * len(ticks) > 40))
        elif 0 < 4 * min(values) <= max(values):
            _log_axis(axes, values)
        yield f"final loss by {axis}", figure


def _order(value: Any) -> tuple[float, str]:
    return value if type(value) in (int, float) else np.inf, spell(value)


def _natural(text: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


def _fit_figure(fit: PowerLaw, wanted: list[float]) -> Figure:
    figure, axes = _figure("Scaling law", fit.points.unit, "loss")
    ticks = [*fit.points.sizes, *wanted]
    sizes = np.geomspace(min(ticks), max(ticks), 100)
    losses, halves = fit.predict(sizes)
    axes.plot(sizes, losses, label=f"{fit.a:.4g} N^{fit.b:.3f} + {fit.c:.3f}")
    if halves is not None:
        axes.fill_between(sizes, losses - halves, losses + halves, alpha=0.2, label="95% interval")
    axes.plot(fit.points.sizes, fit.points.losses, "ko", label="measured")
    axes.plot(wanted, fit.predict(np.array(wanted))[0], "r*", markersize=7, label="predicted")
    _log_axis(axes, ticks)
    return figure


def _law_figures(laws: Laws) -> Iterator[Named]:
    for name, law in laws.found.items():
        if name == "isoflop":
            figure, axes = _figure(laws.label or "IsoFLOP curves", "parameters", "loss", xscale="log")
            for index, low in enumerate(law["minima"]):
                n, loss = (np.array([row[key] for row in low["runs"]]) for key in ("n_params", "loss"))
                sizes, color = np.geomspace(min(n), max(n)), _color(index, len(law["minima"]))
                axes.plot(n, loss, "o", color=color, label=f"{low['flops']:.2g} FLOPs")
                axes.plot(sizes, np.polyval(low["parabola"], np.log(sizes)), color=color)
                axes.plot(low["n_params"], low["loss"], "k*", markersize=5)
        else:
            rows = laws.points if name == "loss" else law["best_runs"]
            n, d, measured = (np.array([row[key] for row in rows]) for key in ("n_params", "tokens", name))
            if name == "loss":
                figure, axes = _figure(laws.label or "L(N, D)", "the law's loss", "measured loss")
                fitted = predicted_loss(law, n, d)
            else:
                figure, axes = _figure(laws.label, f"the law's {name}", f"best {name}", xscale="log", yscale="log")
                fitted = law["c"] * n ** law["n_exponent"] * d ** law["d_exponent"]
                _log_axis(axes, [float(f"{x:.2g}") for x in np.geomspace(fitted.min(), fitted.max(), 3)])
                axes.set_yticks(axes.get_xticks(), [text.get_text() for text in axes.get_xticklabels()])
            axes.plot(*[[fitted.min(), fitted.max()]] * 2, "k")
            figure.colorbar(axes.scatter(fitted, measured, 8, 6 * n * d, norm="log"), label="FLOPs")
        yield f"law {name} {laws.label}", figure


def _log_axis(axes: Any, values: list[float]) -> None:
    ticks: list[float] = []
    for value in sorted(set(values)):  # far enough apart for their labels
        ticks += [value] * (not ticks or value / ticks[-1] > (max(values) / min(values)) ** (1 / 5.5))
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
    axes.minorticks_off()
