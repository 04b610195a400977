"""What a report says about a table of results: its rows, comparisons, scaling laws and warnings."""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from kilnlm.config import guess
from kilnlm.messages import UserError
from kilnlm.report import laws, wording
from kilnlm.report.comparisons import (
    COSTS,
    SAME_PARAMS,
    SAME_TOKENS,
    Cell,
    Comparison,
    Estimate,
    cells_of,
    compare_cells,
    matching_cell,
    nearly_equal,
    trends_of,
)
from kilnlm.report.laws import Laws, Points, PowerLaw, Row
from kilnlm.report.listing import BASELINE, Listing
from kilnlm.report.runs import collect
from kilnlm.report.table import SCORED_ON, SIZES, Results, Setting
from kilnlm.report.table_file import read_table
from kilnlm.report.table_rows import points_of, read_with_sizes, refuse_other_units, results_of, vary, with_both_sizes
from kilnlm.settings import describe_values, spell

SAME_TOKENS_PER_PARAM = 1.3
Result = tuple[float, float, list[float]]  # a setting's parameters and tokens (0 if unknown), and its seeds' losses


@dataclass(frozen=True)
class Question:
    """What the user asked of the report."""

    by: Sequence[str] = ()  # the keys whose values are the variants
    baseline: dict[str, str] = field(default_factory=dict)  # its value of some of those keys, as typed
    predict: Sequence[float] = ()  # sizes to predict the loss of
    flops: Sequence[float] = ()  # budgets to give the best size for
    drop_worst: int = 0
    metric: str | None = None


@dataclass
class Findings:
    rows: list[dict[str, Any]]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    power_laws: list[tuple[PowerLaw, list[float]]] = field(default_factory=list)  # each with the sizes to predict
    laws: list[Laws] = field(default_factory=list)  # for each variant, the best one's first
    results: Results | None = None  # None for a CSV table that has only the points of a law
    cells: list[Cell] = field(default_factory=list)  # The fields from here on need keys that tell variants apart.
    baseline: str = ""
    comparisons: list[Comparison] = field(default_factory=list)
    trends: dict[str, str] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)  # those of the notes that concern the verdicts
    study: Listing = field(default_factory=Listing)

    @property
    def metric(self) -> str:
        return self.results.metric if self.results else "loss"

    @property
    def sentences(self) -> list[str]:
        return wording.sentences(self.comparisons, self.trends, self.metric, self.study)

    @property
    def versions(self) -> dict[str, list[str]]:
        """What the runs were made with."""
        found: dict[str, dict[str, None]] = defaultdict(dict)
        for summary in filter(None, self.results.runs["summary"] if self.results else ()):
            own = {"kilnlm code": summary["kilnlm"], "commit": summary.get("git_commit")}
            for name, value in (own | dict(summary.get("versions") or {}) | summary["hardware"]).items():
                found[name][spell(value)] = None
        return {name: list(values) for name, values in found.items() if list(values) != ["null"]}

    def add_power_law(self, points: Points, question: Question) -> None:
        law, sizes = laws.fit_power_law(points), list(question.predict) or [2 * max(points.sizes)]
        self.power_laws.append((law, sizes))
        self.notes += laws.describe_power_law(law, sizes)

    def add_laws(self, rows: list[Row], question: Question, label: str = "") -> None:
        found = laws.fit_laws(rows, question.flops, label)
        self.laws.append(found)
        self.notes += laws.describe_laws(found)
        if question.flops or not self.baseline:  # A comparison seldom has the runs for these laws, and needs none.
            self.warnings += found.refusals

    def text_rows(self, rounded: bool) -> list[list[str]]:
        """The rows below a header. If rounded, an interval shares the column of its estimate."""
        keys = [key for key in self.rows[0] if not (rounded and key.endswith((" low", " high")))]

        def text(row: dict[str, Any], key: str) -> str:
            value, low, high = row[key], row.get(f"{key} low"), row.get(f"{key} high")
            if self.results and key in self.results.axes:
                return spell(value)
            if not rounded or not isinstance(value, float):
                return "" if value is None else str(value)
            if key.endswith(" saving"):
                return wording.saving_text(value, low, high)
            return wording.gap_text(value, low, high, ".4f") if key.endswith("gap") else f"{value:.4f}"

        return [keys, *([text(row, key) for key in keys] for row in self.rows)]

    def to_json(self) -> str:
        by_variant = {one.label: one.found for one in self.laws}
        content = {
            "metric": self.metric,
            "rows": self.rows,
            "comparisons": [one.to_json() for one in self.comparisons],
            "trends": self.trends,
            "sentences": self.sentences,
            "stopped": self.study.stopped,
            "failures": self.study.failures,
            "laws": next(iter(by_variant.values()), {}),
            "laws_by_variant": by_variant,
            "power_laws": [
                {"variant": law.points.variant, "unit": law.points.unit, "a": law.a, "b": law.b, "c": law.c}
                for law, _ in self.power_laws
            ],
            "versions": self.versions,
            "notes": self.notes,
            "warnings": self.warnings,
        }
        return json.dumps(content, allow_nan=False)


def setting_of(cell: Cell) -> Setting:
    return cast(Setting, cell.trial)


def report_on_runs(folder: Path, question: Question) -> Findings:
    """In the folder of `kilnlm compare`, the variants are the study's own, unless --by names other keys."""
    results = collect(folder, question.by, question.metric, as_study=set(question.by) <= set(question.baseline))
    found = _report_on(results, question)
    found.rows = found.rows or [
        {"rank": rank if setting.complete else None} | _row(results, setting)
        for part in results.parts
        for rank, setting in enumerate(part.settings, 1)
    ]
    if results.study:
        _warn_of_edges(found)
    for part in results.parts:
        if not results.study:
            found.warnings += _edges_with_advice(part)
        if part.ranked and not found.comparisons:
            best = part.ranked[0]
            setting = describe_values({key: value for key, value in best.values.items() if key != SCORED_ON})
            among = f"best of those {part.label}" if part.label else "best"
            found.notes.append(
                f"{among}: {setting or best.runs[0].name}, with {part.metric} {part.sign * best.loss:.4f}"
            )
        _add_laws(found, part, question)
    if question.predict and not found.power_laws:
        found.warnings.append(
            f"--predict needs a fit, from finished runs of at least {laws.MIN_SIZES} sizes or budgets"
        )
    return found


def report_on_table(path: Path, named_columns: dict[str, str], question: Question) -> Findings:
    if question.by:
        table = read_table(path, named_columns, keep_diverged=True)
        results = results_of(table, question.by)
        found = _report_on(results, question)
        _warn_of_edges(found)
        _add_laws(found, results, question, in_both_sizes=bool(question.flops or not question.baseline))
        if found.laws:
            refuse_other_units(table)
        return found

    table = read_with_sizes(path, named_columns)
    found = Findings([others | row for row, others in zip(table.rows, table.others, strict=True)], list(table.notes))
    rows = with_both_sizes(table.rows)
    if question.drop_worst:
        rows = sorted(rows, key=lambda row: row["loss"])[: -question.drop_worst]
    try:
        if "size" not in table.columns and vary(rows, "n_params") and vary(rows, "tokens"):
            refuse_other_units(table)
            found.add_laws(rows, question)
            if not found.laws[0].found:
                raise UserError("\n".join(found.warnings))
            if question.predict:
                found.warnings.append("--predict is for a law in one variable; use --flops with this one")
        else:
            found.add_power_law(points_of(table.columns, rows), question)
            if question.flops:
                found.warnings.append("--flops is for a law in both parameters and tokens; use --predict with this one")
    except UserError as error:
        raise UserError("\n".join([str(error), *table.notes])) from None
    return found


# Comparisons


def _report_on(results: Results, question: Question) -> Findings:
    """If there are variants, find each one's best settings and compare them with the baseline's."""
    found = Findings([], list(results.notes), list(results.warnings), results=results, study=results.study or Listing())
    if results.sign < 0:
        found.notes.append(f"a higher {results.metric} is taken to be better")
    if not results.by:
        return found
    ended = [setting for setting in results.settings if setting.complete or setting.diverged]
    found.cells = cells_of(ended)
    if question.baseline or results.study:
        _compare(found, _matching_variants(ended, question.baseline) if question.baseline else [BASELINE])
    found.rows, found.caveats = _rows_of_best_settings(found, results), list(found.notes)
    starts = (start for cell in found.cells for run in setting_of(cell).runs for start in run.summary.get("starts", ()))
    if any(one.savings for one in found.comparisons) and any(start.get("shared_device") for start in starts):
        found.notes.append("jobs that shared a device give no saving in seconds")
    if waiting := len(results.settings) - len(ended):
        found.warnings.append(f"{waiting} setting(s) are left out, since not all their seeds have a final loss")
    return found


def _matching_variants(settings: list[Setting], wanted: dict[str, str]) -> list[str]:
    """The variants that have the values of --baseline, with the best first."""

    def values_of(setting: Setting) -> list[Any]:
        return [({"variant": setting.variant} | setting.runs[0].values).get(key) for key in wanted]

    def matches(setting: Setting) -> bool:
        pairs = zip(wanted.values(), values_of(setting), strict=True)
        return all(text.lower() == spell(value).lower() or guess(text) == value for text, value in pairs)

    found = list(dict.fromkeys(setting.variant for setting in settings if matches(setting)))
    if not found:
        known = ", ".join(dict.fromkeys(" ".join(map(spell, values_of(setting))) for setting in settings))
        asked = describe_values(wanted)
        raise UserError(f"no setting with {asked} has all its seeds finished; those that have: {known or 'none'}")
    return [BASELINE] if BASELINE in found else found


def _compare(found: Findings, baselines: list[str]) -> None:
    found.baseline = baselines[0]
    if len(baselines) > 1:
        found.notes.append(f"the baseline is {baselines[0]}, the best that fits; --baseline takes several keys")
    found.comparisons = compare_cells(found.cells, found.baseline)
    found.trends = trends_of(found.comparisons)
    for variant in dict.fromkeys(cell.variant for cell in found.cells):
        if variant != found.baseline and variant not in found.trends:
            missing = "no baseline has its size, its budget, its validation tokens and its kind of loss"
            found.warnings.append(f"{variant} is not compared: {missing}")
    for variant in dict.fromkeys(one.variant for one in found.comparisons if one.is_lopsided):
        found.warnings.append(f"only one of {variant} and the baseline was tuned, which may explain their gap")

    unpriced = [one for one in found.comparisons if one.measured and not one.savings]
    if unpriced and any(cell.trial.repeats_data for cell in found.cells):
        found.notes.append("runs that repeat their training data give no saving, since repeated tokens are worth less")
    elif unpriced and not any(one.savings for one in found.comparisons):
        found.notes.append("a saving needs finished runs of a second budget, in which the loss falls with tokens")


def _warn_of_edges(found: Findings) -> None:
    for cell in found.cells:
        for key in cell.best.edges if cell.best else []:
            where = ", ".join(filter(None, [cell.variant, wording.size_of(cell)]))
            found.warnings.append(f"the best {key} is at the grid's edge ({where}): try values beyond it")


def _edges_with_advice(part: Results) -> Iterable[str]:
    """A warning for each best setting of a sweep that lies at the edge of its grid."""
    # The worst come first, so that the best stays.
    bests = {repr((setting.variant, part.sizes(setting))): setting for setting in reversed(part.ranked)}
    for best in sorted(bests.values(), key=lambda setting: (setting.n_params, setting.tokens, setting.loss)):
        for axis in (axis for axis in part.free_axes if axis not in (*SIZES, *part.by) and best.values[axis]):
            others = [name for name in part.free_axes if name != axis]
            line = [one.values[axis] for one in part.settings if all(one.values[k] == best.values[k] for k in others)]
            line = sorted(set(line)) if all(type(value) in (int, float) for value in line) else []
            if len(line) > 1 and best.values[axis] in (line[0], line[-1]):
                side = "lowest" if best.values[axis] == line[0] else "highest"
                edge, inner = (line[0], line[1]) if side == "lowest" else (line[-1], line[-2])
                text = f"the best {axis} is the {side} tried, at the grid's edge ({describe_values(best.values)})"
                if axis.endswith("lr") and inner:
                    text += ": add " + " and ".join(f"{edge * (edge / inner) ** power:.3g}" for power in (1, 2))
                yield text


# The full table


def _row(results: Results, setting: Setting, seeds: Iterable[Any] | None = None) -> dict[str, Any]:
    """With `seeds`, the means are over only those."""
    seeds = list(setting.losses if seeds is None else seeds) if setting.complete else []
    losses = [results.sign * setting.losses[seed] for seed in seeds]
    row = setting.values | {results.metric: _mean(losses), "std": statistics.stdev(losses) if len(losses) > 1 else None}
    for name in results.score_names:
        row[name] = _mean([value for seed, value in setting.scores.get(name, {}).items() if seed in seeds])
    if not setting.runs[0].summary:  # It comes from a CSV file.
        return row | {name: size for name in ("n_params", "tokens") if (size := getattr(setting, name))}
    row["status"] = ", ".join(f"{count} {status}" for status, count in setting.statuses.items())
    return row | {"params": setting.n_params, "tokens": setting.tokens, "runs": setting.names}


def _mean(values: list[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _rows_of_best_settings(found: Findings, results: Results) -> list[dict[str, Any]]:
    """Each has its rank among the variants, and its comparison with the baseline."""
    bests = {cell: cell.best for cell in found.cells if cell.best}
    compared, variants = {one.idea: one for one in found.comparisons}, {cell.variant for cell in bests}
    parts = [part.settings[0].values.get(SCORED_ON) for part in results.parts]

    def order(cell: Cell) -> tuple[Any, ...]:
        return parts.index(setting_of(cell).values.get(SCORED_ON)), cell.budget, cell.shape, bests[cell].loss

    rows = []
    for cell in sorted(bests, key=order):
        peers = (matching_cell(cell, found.cells, variant) for variant in variants)
        loss, others = bests[cell].loss, [bests[peer].loss for peer in peers if peer in bests]
        row = {"rank": 1 + sum(other < loss for other in others)} | _row(results, setting_of(cell), bests[cell].losses)
        row.pop("status", None)
        row |= {"seeds": len(bests[cell].losses), "behind": loss - min(others)}
        if found.baseline:
            row |= _comparison_columns(compared.get(cell), cell.variant == found.baseline, results.score_names)
        if "runs" in row:
            row["runs"] = row.pop("runs")  # It is long, so it goes last.
        rows.append(row)
    return rows


def _comparison_columns(one: Comparison | None, is_baseline: bool, scores: list[str]) -> dict[str, Any]:
    unknown: Estimate = None, None, None
    estimates = {"gap": one.gap_in_metric if one else unknown}
    estimates |= {f"{cost} saving": one.saving(cost) if one else unknown for cost in COSTS}
    estimates |= {f"{name} gap": one.scores.get(name, unknown) if one else unknown for name in scores}
    columns: dict[str, Any] = {"verdict": one.verdict if one else None}
    for name, (value, low, high) in estimates.items():
        columns |= {name: value, f"{name} low": low, f"{name} high": high}
    if is_baseline:
        return columns | {f"{cost} saving": 1.0 for cost in COSTS} | {"saving from": "the baseline"}
    if one:
        return columns | {"saving from": one.saving_from or "no second budget without repeated data"}
    return columns | {"saving from": "no baseline was scored on these tokens at this size and budget"}


# Scaling laws


def _add_laws(found: Findings, part: Results, question: Question, in_both_sizes: bool = True) -> None:
    """Each variant gets laws of its own. Runs whose learning rate never decayed are not on the same curve."""
    settings = part.ranked[: max(len(part.ranked) - question.drop_worst, 0)] if part.sign > 0 else []
    reported = {cell.trial: cell.best.losses for cell in found.cells if cell.best}
    by_variant = defaultdict(list)
    for setting in [setting for setting in settings if setting.decayed] or settings:
        # The sizes of Pythia differ in `model`, and are one family.
        by_variant[re.sub(r"\bmodel=pythia-\S+", "model=pythia", setting.variant)].append(setting)
    for variant, own in by_variant.items():
        best = [setting for setting in own if setting in reported or not part.by]
        results = [(one.n_params or 0, one.tokens or 0, list(reported.get(one, one.losses).values())) for one in best]
        for points in power_law_points(results, variant, part.label):
            try:
                found.add_power_law(points, question)
            except UserError as error:
                if question.predict or not found.baseline:
                    found.warnings.append(f"{variant}: {error}" if variant else str(error))
        rows = _law_rows(own)
        if in_both_sizes and rows and (question.flops or (vary(rows, "n_params") and vary(rows, "tokens"))):
            found.add_laws(rows, question, ", ".join(filter(None, [variant, part.label])))


def _law_rows(settings: list[Setting]) -> list[Row]:
    """The best setting at each size, budget, learning rate and batch size. `settings` has the best first."""
    rows: dict[str, Any] = {}
    for setting in settings:
        run = setting.runs[0]
        row = {"n_params": run.n_active_params, "tokens": setting.tokens, "lr": run.lr, "batch": run.batch_tokens}
        if row["n_params"] and row["tokens"]:  # A model's experts may not have been counted.
            rows.setdefault(repr(row), row | {"loss": setting.loss})
    return list(rows.values())


def power_law_points(results: Sequence[Result], variant: str = "", part: str = "") -> list[Points]:
    """One variant's series of three or more sizes, from its settings with the best first.

    A series runs over parameters at one budget, over tokens at one size, or over both in step.
    """
    sizes = nearly_equal((n for n, _, _ in results), SAME_PARAMS)
    budgets = nearly_equal((d for _, d, _ in results), SAME_TOKENS)
    best = dict(sorted({(sizes[n], budgets[d]): (n, d, losses) for n, d, losses in reversed(results)}.items()))
    ratios = nearly_equal((d / n for n, d in best if n and d), SAME_TOKENS_PER_PARAM)
    each_size_once = len(best) == len(set(sizes.values())) == len(set(budgets.values()))
    series: dict[str, list[tuple[float, list[float]]]] = defaultdict(list)
    for (size, budget), (n, d, losses) in best.items():
        series[f"parameters, at {budget:,.0f} tokens" if budget else "parameters"].append((n, losses))
        series[f"tokens, at {size:,.0f} parameters" if size else "tokens"].append((d, losses))
        if size and budget and each_size_once and len(set(ratios.values())) > 1:
            series["parameters, each with its own budget"].append((n, losses))
        elif size and budget and len(set(budgets.values())) > 1:
            series[f"parameters, at {float(f'{ratios[budget / size]:.2g}'):g} tokens for each"].append((n, losses))
    found = []
    for unit, entries in series.items():
        if len({x for x, _ in entries}) == len(entries) >= laws.MIN_SIZES:
            pairs = [(float(x), loss) for x, losses in entries for loss in losses]
            name = ", ".join(filter(None, [unit, part]))
            found.append(Points(name, [x for x, _ in pairs], [loss for _, loss in pairs], variant))
    return found
