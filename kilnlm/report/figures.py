"""The report's figures, each with a caption: comparisons first, then the runs' curves, and then scaling laws."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from kilnlm.report.comparisons import Cell, Comparison
from kilnlm.report.curves import COLUMNS, COSTS, mean_curve
from kilnlm.report.drawing import (
    MAX_LEGEND,
    STYLES,
    Colors,
    Picture,
    finish,
    line_colors,
    log_x_axis,
    new_figure,
    nth_color,
    variant_colors,
)
from kilnlm.report.findings import Findings, setting_of
from kilnlm.report.laws import Laws, PowerLaw, predicted_loss
from kilnlm.report.statistics import FAR_ABOVE
from kilnlm.report.table import Results, Row, Setting, plain
from kilnlm.report.wording import size_of
from kilnlm.settings import describe_values, spell

MAX_NORMS = 4  # settings whose layers' norms are drawn
Curves = dict[str, np.ndarray]  # of one run, by metric


def figures(found: Findings) -> Iterator[Picture]:
    """Each is drawn only when it is asked for, and has a name that is safe for a file."""
    parts = found.results.parts if found.results else []
    variants = [setting.variant for part in parts for setting in part.settings]
    colors = variant_colors([*variants, *(cell.variant for cell in found.cells)], found.baseline)
    pictures = itertools.chain(
        _comparison_figures(found, colors),
        _tuning_figures(found, colors),
        *(_part_figures(found, part, colors) for part in parts),
        _power_law_figures(found.power_laws, colors),
        *map(_law_figures, found.laws),
    )
    taken = set()
    for title, figure, caption in pictures:
        stem = re.sub(r"\W+", "_", title).strip("_").encode()[:100].decode(errors="ignore")
        name, count = stem, 1
        while name.casefold() in taken:  # Some file systems ignore case.
            count += 1
            name = f"{stem}_{count}"
        taken.add(name.casefold())
        yield Picture(name, finish(figure), caption)


def _comparison_figures(found: Findings, colors: Colors) -> Iterator[Picture]:
    """The gap and the saving against the size, or against the budget if there is only one size."""
    has_sizes = len({one.baseline.size for one in found.comparisons}) > 1
    has_budgets = len({one.baseline.budget for one in found.comparisons}) > 1
    along, unit = ("budget", "tokens") if has_budgets and not has_sizes else ("size", "parameters")
    side = "Above" if found.results and found.results.sign < 0 else "Below"
    quantities = {
        "gap": (f"{found.metric} minus the baseline's", 0, f"The final gap to the baseline. {side} 0 is better."),
        "saving": (
            "saving in tokens",
            1,
            "The baseline's tokens over each variant's, for one loss. Above 1 is better.",
        ),
    }
    for name, (label, level, caption) in quantities.items():
        points: dict[str, list[tuple[Comparison, Any]]] = defaultdict(list)
        for one in found.comparisons:
            value = one.gap_in_metric if name == "gap" else one.saving()
            if value[0] is not None and getattr(one.baseline, along):
                points[one.variant].append((one, value))
        if not points:
            continue
        figure, axes = new_figure("", unit, label)
        axes.axhline(level, color=colors[found.baseline], linewidth=0.8, label=found.baseline)
        places = [getattr(one.baseline, along) for own in points.values() for one, _ in own]
        step = 0.02 * max(math.log(max(places) / min(places)), 0.5)  # keeps the variants' bars apart
        for index, (variant, own) in enumerate(sorted(points.items())):
            shift = math.exp(step * (index - (len(points) - 1) / 2))
            _draw_intervals(
                axes, [(getattr(one.baseline, along) * shift, *value) for one, value in own], variant, colors
            )
        log_x_axis(axes, places)
        if name == "saving" and axes.dataLim.ymax > 3 * axes.dataLim.ymin:
            axes.set_yscale("log", base=2)
        axes.set_xlim(
            min(places) / math.exp(step * (len(points) + 2)), max(places) * math.exp(step * (len(points) + 2))
        )
        if any(value[1] is not None for own in points.values() for _, value in own):
            caption += " Bars are 95% intervals."
        if any((value[1] is None) != (value[2] is None) for own in points.values() for _, value in own):
            caption += " A dotted bar has no bound on its other side."
        if any(len({getattr(one.baseline, along) for one, _ in own}) < len(own) for own in points.values()):
            caption += " Each point is one budget, and lines join their means."
        yield Picture(f"{name} by {along}", figure, caption)


def _draw_intervals(axes: Any, points: list[tuple[Any, ...]], variant: str, colors: Colors) -> None:
    at = defaultdict(list)
    for x, value, low, high in points:
        at[x].append(value)
        ends = [value if end is None else end for end in (low, high)]
        axes.plot([x, x], ends, ":" if None in (low, high) else "_-", color=colors[variant])
        axes.plot(x, value, "o", color=colors[variant])
    axes.plot(sorted(at), [np.mean(at[x]) for x in sorted(at)], color=colors[variant], label=variant)


def _tuning_figures(found: Findings, colors: Colors) -> Iterator[Picture]:
    """For each tuned key, a figure at each size and budget."""
    panels: dict[tuple[str, str, float], list[Cell]] = defaultdict(list)
    for cell in found.cells:
        for key in cell.best.tuned_keys if cell.best else []:
            panels[key, cell.shape, cell.budget].append(cell)
    for (key, _, _), cells in panels.items():
        size = size_of(next((cell for cell in cells if cell.variant == found.baseline), cells[0]))
        figure, axes = new_figure(size, key, found.metric)
        values: list[float] = []
        has_crosses = False
        for cell in sorted(cells, key=lambda cell: cell.variant):
            assert cell.best
            curve, color = cell.best.curve(key), colors[cell.variant]
            chosen, sign = curve[cell.trial.tuned[key]], cell.trial.sign
            losses = [sign * loss if loss <= chosen + FAR_ABOVE * abs(chosen) else math.nan for loss in curve.values()]
            axes.plot(list(curve), losses, "o-", color=color, label=cell.variant)
            axes.plot(cell.trial.tuned[key], sign * chosen, "*", color=color, markersize=8)
            off_scale = [value for value, loss in zip(curve, losses, strict=True) if math.isnan(loss)]
            axes.plot(off_scale, [0.97] * len(off_scale), "x", color=color, transform=axes.get_xaxis_transform())
            values += curve
            has_crosses |= bool(off_scale)
        if min(values) > 0:
            log_x_axis(axes, values)
        caption = f"Tuning of {key}: the final score on the seeds that chose the best setting, which has a star."
        caption += " A setting with fewer seeds is drawn at its distance from the best on the seeds that both have."
        if has_crosses:
            caption += " A cross marks a setting that diverged or ended far higher."
        yield Picture(f"tuning {key}", figure, caption)


def _part_figures(found: Findings, part: Results, colors: Colors) -> Iterator[Picture]:
    if part.by:  # Only each variant's best setting is drawn, at the largest size and budget at which it is compared.
        compared = {cell for one in found.comparisons for cell in (one.idea, one.baseline)}
        cells = [cell for cell in found.cells if cell.best and cell.trial in part.settings]
        largest = {cell.variant: cell for cell in sorted(cells, key=lambda cell: cell in compared)}
        same_size = len({(cell.shape, cell.budget) for cell in largest.values()}) == 1
        shown = [
            (variant if same_size else f"{variant}, {size_of(cell)}", setting_of(cell))
            for variant, cell in sorted(largest.items())
        ]
    else:
        names = (describe_values({axis: one.values[axis] for axis in part.free_axes}) for one in part.settings)
        shown = [(name or one.runs[0].name, one) for name, one in zip(names, part.settings, strict=True)]
    shades = line_colors([setting.variant for _, setting in shown[:MAX_LEGEND]], colors)
    pictures = _run_figures(shown, shades, part)
    if not part.study:  # A study's settings have different seeds, and its tuning figures show them.
        pictures = itertools.chain(pictures, _final_losses(found, part, colors))
    for name, figure, caption in pictures:
        if part.label:
            figure.suptitle(f"Runs {part.label}", fontsize=8)
        yield Picture(f"{part.label} {name}", figure, caption)


def _run_figures(settings: list[tuple[str, Setting]], shades: list[Any], results: Results) -> Iterator[Picture]:
    shown = settings[:MAX_LEGEND]
    logs = [_curves_of_seeds(setting, results) for _, setting in shown]
    details = ""
    if len(settings) > len(shown):
        details += f" These are the best {len(shown)} of {len(settings)} settings."
    if any(len(seeds) > 1 for seeds in logs):
        details += " Lines are means over seeds, and bands span the lowest to the highest seed."
    if any(setting.runs[0].summary["parent"] for _, setting in shown):
        details += " Branches are dashed."
    keys = [key for seeds in logs for log in seeds for key in log if "_norm/" not in key]
    for key in dict.fromkeys([results.metric, *keys]):
        means = [mean_curve([log[key] for log in seeds if key in log]) for seeds in logs]
        for cost in COSTS if key in (results.metric, "train/loss") else COSTS[:1]:
            if any(np.isfinite(mean[:, COLUMNS.index(cost)]).sum() > 1 for mean in means):
                what = "A moving average of train/loss" if key == "train/loss" else key
                figure = _curves(shown, shades, means, key, cost)
                yield Picture(f"{key} by {cost}", figure, f"{what} against {figure.axes[0].get_xlabel()}.{details}")
    first_seeds = [(label, seeds[0]) for (label, _), seeds in zip(shown, logs, strict=True)]
    with_norms = [(label, log) for label, log in first_seeds if any("_norm/" in key for key in log)]
    for (label, log), kind in itertools.product(with_norms[:MAX_NORMS], ("weight", "grad", "update")):
        figure, axes = new_figure(label, "tokens", f"{kind} norm", yscale="log")
        layers = {key.partition("_norm/")[2]: log[key] for key in log if key.startswith(f"train/{kind}_norm/")}
        for index, (layer, curve) in enumerate(layers.items()):
            axes.plot(*curve[curve[:, 2] > 0, 1:3].T, color=nth_color(index, len(layers)), label=layer)
        yield Picture(f"{kind} norms {label}", figure, f"Each layer's {kind} norm, in the first seed of {label}.")


def _curves_of_seeds(setting: Setting, results: Results) -> list[Curves]:
    """A branch's curves start on those of its parent."""
    by_name: dict[str, Row] = {run.summary["settings"]["exp_name"]: run for one in results.settings for run in one.runs}
    logs = []
    for run in (run for run in setting.runs if run.held_out or not setting.held_out):
        log, parent = run.curves(), run.summary["parent"]
        if parent and parent["exp_name"] in by_name:
            for key, stem in by_name[parent["exp_name"]].curves().items():
                log[key] = np.vstack([stem[stem[:, 0] <= parent["step"]][-1:], log.get(key, stem[:0])])
        logs.append(log)
    return logs


def _curves(
    shown: list[tuple[str, Setting]], shades: list[Any], means: list[np.ndarray], key: str, cost: str
) -> Figure:
    figure, axes = new_figure("", "FLOPs" if cost == "flops" else cost, key)
    for (label, setting), color, mean in zip(shown, shades, means, strict=True):
        x, line = mean[:, COLUMNS.index(cost)], "--" if setting.runs[0].summary["parent"] else "-"
        axes.plot(x, mean[:, 2], "o" if len(mean) == 1 else line, color=color, label=label)
        axes.fill_between(x, mean[:, -2], mean[:, -1], color=color, alpha=0.2, linewidth=0)
    late = np.concatenate([mean[len(mean) // 10 :, 2] for mean in means])
    is_loss = plain(key).endswith("loss")
    if is_loss and np.ptp(late):  # The first steps and a diverging run would squeeze the rest flat.
        low, high = late.min(), np.quantile(late, 0.98)
        axes.set_ylim(low - 0.05 * (high - low), high + 0.15 * (high - low))
    return figure


def _final_losses(found: Findings, results: Results, colors: Colors) -> Iterator[Picture]:
    """For each axis, a line for each variant and size, through its best setting at each value."""
    tuned = {key for cell in found.cells if cell.best for key in cell.best.tuned_keys}
    for axis in results.free_axes if results.ranked else []:
        if axis in tuned or (found.comparisons and axis in results.by):  # These have figures of their own.
            continue
        lines: dict[tuple[str, str], dict[str, Setting]] = defaultdict(dict)
        for setting in results.ranked:  # the best first
            size = describe_values(
                {key: value for key, value in results.sizes(setting).items() if key not in (axis, *results.by)}
            )
            variant = "" if axis in results.kinds else setting.variant
            others = describe_values({key: setting.values[key] for key in results.kinds if key != axis})
            lines[variant or others, size].setdefault(repr(setting.values[axis]), setting)
        names = sorted(lines, key=lambda name: _natural(" ".join(name)))
        # A line that joins several variants is gray, so that it doesn't look like one of them.
        shades = line_colors([variant if variant in colors else "" for variant, _ in names], colors)

        figure, axes = new_figure("", axis, results.metric)
        values = [setting.values[axis] for setting in results.ranked]
        is_numeric = all(type(value) in (int, float) for value in values)
        sizes = sorted({size for _, size in names}, key=_natural)
        for name, color in zip(names, shades, strict=True):
            settings = sorted(lines[name].values(), key=lambda setting: _order(setting.values[axis]))
            x = [setting.values[axis] if is_numeric else spell(setting.values[axis]) for setting in settings]
            y = [results.sign * setting.loss for setting in settings]
            spreads = [np.std(list(setting.losses.values()), ddof=len(setting.losses) > 1) for setting in settings]
            style = STYLES[sizes.index(name[1]) % len(STYLES)]
            axes.errorbar(x, y, spreads, fmt=style, color=color, label=" ".join(name).strip() or None)
        if not is_numeric:
            axes.margins(x=0.25)
            ticks = set(map(spell, values))
            axes.tick_params("x", rotation=20 if max(map(len, ticks)) * len(ticks) > 40 else 0)
        elif 0 < 4 * min(values) <= max(values):
            log_x_axis(axes, values)
        caption = f"The best final {results.metric} at each {axis}. Any bars are standard deviations over seeds."
        yield Picture(f"final loss by {axis}", figure, caption)


def _order(value: Any) -> tuple[float, str]:
    return value if type(value) in (int, float) else np.inf, spell(value)


def _natural(text: str) -> str:
    """A key that sorts the numbers in a text by their values."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


def _power_law_figures(laws: list[tuple[PowerLaw, list[float]]], colors: Colors) -> Iterator[Picture]:
    """The variants' laws along one series share a figure."""
    by_unit = defaultdict(list)
    for law, wanted in laws:
        by_unit[law.points.unit].append((law, wanted))
    for number, (unit, own) in enumerate(by_unit.items(), 1):
        figure, axes = new_figure("", unit, "loss")
        ticks = [size for law, wanted in own for size in (*law.points.sizes, *wanted)]
        for law, wanted in own:
            color = colors.get(law.points.variant, "C0")
            sizes = np.geomspace(min(*law.points.sizes, *wanted), max(*law.points.sizes, *wanted), 100)
            losses, halves = law.predict(sizes)
            formula = f"{law.a:.4g} N^{law.b:.3f} + {law.c:.3f}"
            axes.plot(sizes, losses, color=color, label=": ".join(filter(None, [law.points.variant, formula])))
            if halves is not None:
                axes.fill_between(sizes, losses - halves, losses + halves, color=color, alpha=0.15, linewidth=0)
            axes.plot(law.points.sizes, law.points.losses, "o", color=color)
            axes.plot(wanted, law.loss(np.array(wanted)), "*", color=color, markersize=7, fillstyle="none")
        log_x_axis(axes, ticks)
        caption = "Scaling laws. Dots are runs, stars are predictions, and any bands are 95% intervals for one new run."
        yield Picture(f"scaling {number}", figure, caption)


def _law_figures(laws: Laws) -> Iterator[Picture]:
    for name, law in laws.found.items():
        if name == "isoflop":
            figure, axes = new_figure(laws.label, "parameters", "loss", xscale="log")
            for index, low in enumerate(law["minima"]):
                n, loss = (np.array([row[key] for row in low["runs"]]) for key in ("n_params", "loss"))
                sizes, color = np.geomspace(min(n), max(n)), nth_color(index, len(law["minima"]))
                axes.plot(n, loss, "o", color=color, label=f"{low['flops']:.2g} FLOPs")
                axes.plot(sizes, np.polyval(low["parabola"], np.log(sizes)), color=color)
                axes.plot(low["n_params"], low["loss"], "k*", markersize=5)
            caption = "IsoFLOP curves: a parabola through the runs of each compute budget, with a star at its minimum."
        else:
            rows = laws.points if name == "loss" else law["best_runs"]
            n, d, measured = (np.array([row[key] for row in rows]) for key in ("n_params", "tokens", name))
            if name == "loss":
                figure, axes = new_figure(laws.label, "the law's loss", "measured loss")
                fitted = predicted_loss(law, n, d)
            else:
                figure, axes = new_figure(laws.label, f"the law's {name}", f"best {name}", xscale="log", yscale="log")
                fitted = law["c"] * n ** law["n_exponent"] * d ** law["d_exponent"]
                log_x_axis(axes, [float(f"{x:.2g}") for x in np.geomspace(fitted.min(), fitted.max(), 3)])
                axes.set_yticks(axes.get_xticks(), [text.get_text() for text in axes.get_xticklabels()])
            ends = [fitted.min(), fitted.max()]
            axes.plot(ends, ends, "k")
            figure.colorbar(axes.scatter(fitted, measured, 8, 6 * n * d, norm="log"), label="FLOPs")
            caption = f"The best {name} at each size and budget, against its law in both. The law is exact on the line."
        yield Picture(f"law {name} {laws.label}", figure, caption)
