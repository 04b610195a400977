"""What a report says about a folder of runs or a CSV table: its rows, comparisons, scaling laws and warnings."""

import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kilnlm.messages import UserError
from kilnlm.report import laws, wording
from kilnlm.report.comparisons import (
    COSTS,
    SAME_PARAMS,
    SAME_TOKENS,
    Cell,
    Comparison,
    cells_of,
    compare_cells,
    matching_cell,
    nearly_equal,
    trends_of,
)
from kilnlm.report.laws import Laws, Points, PowerLaw, Row
from kilnlm.report.results import SCORED_ON, STUDY_VARIANT, Group, Results, collect, decayed
from kilnlm.report.study import BASELINE
from kilnlm.report.table_file import SIZES, Column, read_table
from kilnlm.report.table_sizes import read_with_sizes, refuse_other_units, with_both_sizes
from kilnlm.report.trials import matching_variants, trials_of_runs, trials_of_table
from kilnlm.report.tuning import Trial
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


@dataclass
class Findings:
    rows: list[dict[str, Any]]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    power_laws: list[tuple[PowerLaw, list[float]]] = field(default_factory=list)  # each with the sizes to predict
    laws: list[Laws] = field(default_factory=list)  # for each variant, the best one's first
    results: Results | None = None  # None for a CSV table
    by: Sequence[str] = ()  # The fields from here on are only filled if there are keys that tell variants apart.
    cells: list[Cell] = field(default_factory=list)
    groups: dict[Trial, Group] = field(default_factory=dict)  # the runs of each trial
    baseline: str = ""
    comparisons: list[Comparison] = field(default_factory=list)
    trends: dict[str, str] = field(default_factory=dict)

    @property
    def sentences(self) -> list[str]:
        return wording.sentences(self.comparisons, self.trends)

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
            value, ends = row[key], (row.get(f"{key} low"), row.get(f"{key} high"))
            if self.results and key in self.results.axes:
                return spell(value)
            if not rounded or not isinstance(value, float):
                return "" if value is None else str(value)
            if key.endswith(" saving"):
                return wording.saving_text(value, *ends)
            return wording.gap_text(value, *ends, ".4f") if key == "gap" else f"{value:.4f}"

        return [keys, *([text(row, key) for key in keys] for row in self.rows)]

    def to_json(self) -> str:
        by_variant = {one.label: one.found for one in self.laws}
        content = {
            "rows": self.rows,
            "comparisons": [one.to_json() for one in self.comparisons],
            "trends": self.trends,
            "sentences": self.sentences,
            "laws": next(iter(by_variant.values()), {}),
            "laws_by_variant": by_variant,
            "power_laws": [
                {"variant": law.points.variant, "unit": law.points.unit, "a": law.a, "b": law.b, "c": law.c}
                for law, _ in self.power_laws
            ],
            "notes": self.notes,
            "warnings": self.warnings,
        }
        return json.dumps(content, allow_nan=False)


def report_on_runs(folder: Path, question: Question) -> Findings:
    """In the folder of `kilnlm compare`, the variants are the study's own, unless --by names other keys."""
    results = collect(folder)
    is_study = results.study is not None and set(question.by) <= set(question.baseline)
    by = [STUDY_VARIANT] if is_study else question.by
    found = Findings(_rows_of_all_settings(results), warnings=results.warnings(), results=results, by=by)
    if by:
        found.groups = trials_of_runs(results, by)
        found.cells = cells_of(found.groups)
        values = {trial: group.runs[0].values for trial, group in found.groups.items()}
        if is_study:
            _compare(found, [_baseline_of_study(values, question.baseline)])
        elif question.baseline:
            _compare(found, matching_variants(values, question.baseline))
        found.rows = _rows_of_best_settings(found) or found.rows
        waiting = len(results.groups) - len(found.groups)
        if waiting:
            found.warnings.append(f"{waiting} setting(s) are left out, since not all their seeds have a final loss")
    for part in results.parts:
        if not is_study:
            found.warnings += part.edge_warnings(by)
        if part.ranked and not found.comparisons:
            best = part.ranked[0]
            setting = describe_values({key: value for key, value in best.values.items() if key != SCORED_ON})
            among = f"best of those {part.label}" if part.label else "best"
            found.notes.append(f"{among}: {setting or best.runs[0].name}, with {results.metric} {best.loss:.4f}")
        _add_laws_of_runs(found, part, question)
    if is_study:
        _warn_of_edges(found)
    if question.predict and not found.power_laws:
        found.warnings.append(
            f"--predict needs a fit, from finished runs of at least {laws.MIN_SIZES} sizes or budgets"
        )
    return found


def report_on_table(path: Path, named_columns: dict[str, str], question: Question) -> Findings:
    if question.by:
        return _compare_in_table(path, named_columns, question)
    table = read_with_sizes(path, named_columns)
    found = Findings([others | row for row, others in zip(table.rows, table.others, strict=True)], list(table.notes))
    rows = with_both_sizes(table.rows)
    if question.drop_worst:
        rows = sorted(rows, key=lambda row: row["loss"])[: -question.drop_worst]
    try:
        if "size" not in table.columns and _vary(rows, "n_params") and _vary(rows, "tokens"):
            refuse_other_units(table)
            found.add_laws(rows, question)
            if not found.laws[0].found:
                raise UserError("\n".join(found.warnings))
            if question.predict:
                found.warnings.append("--predict is for a law in one variable; use --flops with this one")
        else:
            found.add_power_law(_points_of_table(table.columns, rows), question)
            if question.flops:
                found.warnings.append("--flops is for a law in both parameters and tokens; use --predict with this one")
    except UserError as error:
        raise UserError("\n".join([str(error), *table.notes])) from None
    return found


def _compare_in_table(path: Path, named_columns: dict[str, str], question: Question) -> Findings:
    table = read_table(path, named_columns, keep_diverged=True)
    values = trials_of_table(table, question.by)
    found = Findings([], list(table.notes), by=question.by, cells=cells_of(values))
    # The reader lists as unused the columns that it has no role for, though they may be variants, seeds or settings.
    used = [f"variants: {', '.join(question.by)}", f"settings: {', '.join(next(iter(values)).values) or 'none'}"]
    found.notes[0] = "; ".join([table.notes[0].partition("; not used: ")[0], *used])
    if question.baseline:
        _compare(found, matching_variants(values, question.baseline))
    _warn_of_edges(found)
    for cell, standing in _standings(found).items():
        trial = cell.trial
        sizes = {"n_params": trial.n_params, "tokens": trial.tokens}
        row = {"rank": None} | values[trial] | trial.values | _loss_columns(cell, "loss")
        found.rows.append(row | {name: size for name, size in sizes.items() if size} | standing)
    for variant in dict.fromkeys(trial.variant for trial in values):
        cells = [cell for cell in found.cells if cell.variant == variant and cell.best and cell.size + cell.budget]
        cells = sorted(cells, key=lambda cell: cell.best.loss if cell.best else 0)
        cells = cells[: max(len(cells) - question.drop_worst, 0)]
        best = [
            (cell.trial.n_params or 0, cell.trial.tokens or 0, list(cell.best.losses.values()))
            for cell in cells
            if cell.best
        ]
        _add_power_laws(found, best, question, variant)
        rows = [{"n_params": n, "tokens": d, "loss": statistics.fmean(losses)} for n, d, losses in best]
        if _vary(rows, "n_params") and _vary(rows, "tokens") and (question.flops or not question.baseline):
            refuse_other_units(table)
            found.add_laws(rows, question, variant)
    return found


def _baseline_of_study(values: dict[Trial, dict[str, Any]], wanted: dict[str, str]) -> str:
    named = {trial: defaultdict(lambda: None, {"variant": trial.variant} | own) for trial, own in values.items()}
    matching = matching_variants(dict(named), wanted) if wanted else [BASELINE]
    return BASELINE if BASELINE in matching else matching[0]


def _compare(found: Findings, baselines: list[str]) -> None:
    """`baselines` are the variants that fit --baseline, with the best first."""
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
    if any(one.measured for one in found.comparisons) and not any(one.savings for one in found.comparisons):
        found.notes.append("a saving needs finished runs of a second budget, in which the loss falls with tokens")


def _warn_of_edges(found: Findings) -> None:
    for cell in found.cells:
        for key in cell.best.edges if cell.best else []:
            where = ", ".join(filter(None, [cell.variant, wording.size_of(cell)]))
            found.warnings.append(f"the best {key} is at the grid's edge ({where}): try values beyond it")


def _standings(found: Findings) -> dict[Cell, dict[str, Any]]:
    """For each best setting in the table's order, its rank among the variants and its comparison with the baseline."""
    losses = {cell: cell.best.loss for cell in found.cells if cell.best}
    variants = {cell.variant for cell in losses}
    compared = {one.idea: one for one in found.comparisons}
    standings = {}
    for cell in sorted(losses, key=lambda cell: (cell.budget, cell.shape, losses[cell])):
        peers = (matching_cell(cell, found.cells, variant) for variant in variants)
        others = [losses[peer] for peer in peers if peer in losses]
        standing: dict[str, Any] = {"rank": 1 + sum(loss < losses[cell] for loss in others)}
        standing["behind"] = losses[cell] - min(others)
        if found.baseline:
            standing |= _comparison_columns(compared.get(cell), is_baseline=cell.variant == found.baseline)
        standings[cell] = standing
    return standings


def _comparison_columns(one: Comparison | None, is_baseline: bool) -> dict[str, Any]:
    unknown = (None, None, None)
    estimates: dict[str, tuple[float | None, ...]] = {"gap": (one.gap, one.gap_low, one.gap_high) if one else unknown}
    estimates |= {f"{cost} saving": one.saving(cost) if one else unknown for cost in COSTS}
    columns: dict[str, Any] = {"verdict": one.verdict if one else None}
    for name, (value, low, high) in estimates.items():
        columns |= {name: value, f"{name} low": low, f"{name} high": high}
    if is_baseline:
        return columns | {f"{cost} saving": 1.0 for cost in COSTS} | {"saving from": "the baseline"}
    if one:
        return columns | {"saving from": one.saving_from or "no second budget"}
    return columns | {"saving from": "no baseline was scored on these tokens at this size and budget"}


def _loss_columns(cell: Cell, metric: str) -> dict[str, Any]:
    """Of the seeds that are reported, which leaves out those that only served for tuning."""
    losses = list(cell.best.losses.values()) if cell.best else []
    spread = statistics.stdev(losses) if len(losses) > 1 else None
    return {metric: statistics.fmean(losses), "std": spread, "seeds": len(losses)}


def _rows_of_all_settings(results: Results) -> list[dict[str, Any]]:
    return [
        {"rank": rank if group.complete else None} | _row(results, group)
        for part in results.parts
        for rank, group in enumerate(part.groups, 1)
    ]


def _row(results: Results, group: Group) -> dict[str, Any]:
    statuses = Counter(run.status for run in group.runs) + group.missing
    return {
        **group.values,
        results.metric: group.loss if group.complete else None,
        "std": group.spread if group.complete else None,
        **{key: group.score(key) for key in results.score_keys},
        "status": ", ".join(f"{count} {status}" for status, count in statuses.items()),
        "params": group.size[0],
        "tokens": group.size[1],
        "runs": " ".join(run.name for run in group.runs),
    }


def _rows_of_best_settings(found: Findings) -> list[dict[str, Any]]:
    assert found.results
    rows = []
    for cell, standing in _standings(found).items():
        row = _row(found.results, found.groups[cell.trial])
        names, _ = row.pop("runs"), row.pop("status")
        rows.append({"rank": None} | row | _loss_columns(cell, found.results.metric) | standing | {"runs": names})
    parts = [part.groups[0].values.get(SCORED_ON) for part in found.results.parts]
    return sorted(rows, key=lambda row: parts.index(row.get(SCORED_ON)))


def _add_laws_of_runs(found: Findings, part: Results, question: Question) -> None:
    """Each variant gets laws of its own."""
    groups = decayed(part.ranked[: max(len(part.ranked) - question.drop_worst, 0)])
    reported = {id(found.groups[cell.trial]): list(cell.best.losses.values()) for cell in found.cells if cell.best}
    by_variant = defaultdict(list)
    for group in groups:
        # The sizes of Pythia differ in `model`, and are one family.
        by_variant[re.sub(r"\bmodel=pythia-\S+", "model=pythia", part.variant_name(group, found.by))].append(group)
    for variant, own in by_variant.items():
        best = [group for group in own if id(group) in reported] if found.by else own
        results = [(*group.size, reported.get(id(group), group.losses)) for group in best]
        _add_power_laws(found, results, question, variant, part.label)
        rows = _law_rows(own)
        if rows and (question.flops or (_vary(rows, "n_params") and _vary(rows, "tokens"))):
            found.add_laws(rows, question, ", ".join(filter(None, [variant, part.label])))


def _add_power_laws(
    found: Findings, results: Sequence[Result], question: Question, variant: str, part: str = ""
) -> None:
    for points in power_law_points(results, variant, part):
        try:
            found.add_power_law(points, question)
        except UserError as error:
            if question.predict or not found.baseline:
                found.warnings.append(f"{variant}: {error}" if variant else str(error))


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


def _law_rows(groups: list[Group]) -> list[Row]:
    """The best setting at each size, budget, learning rate and batch size. `groups` has the best first."""
    rows: dict[str, Row] = {}
    for group in groups:
        summary, settings = group.runs[0].summary, group.runs[0].summary["settings"]
        row = {"n_params": summary.get("n_active_params", summary["n_params"]), "tokens": group.size[1]}
        if row["n_params"] is None:  # Its experts couldn't be counted.
            continue
        row |= {"lr": settings.get("lr"), "batch": settings["batch_size"] * settings.get("seq_len", 1)}
        rows.setdefault(repr(row), row | {"loss": group.loss})
    return list(rows.values())


def _points_of_table(columns: dict[str, Column], rows: list[Row]) -> Points:
    """The losses along the size that varies, in its column's unit, at the best learning rate and batch size."""
    roles = ["size"] if "size" in columns else [role for role in SIZES if role in columns]
    size = max(roles, key=lambda role: len({row[role] for row in rows}))
    if _vary(rows, "lr") or _vary(rows, "batch"):
        rows = list({row[size]: row for row in sorted(rows, key=lambda row: -row["loss"])}.values())
    return Points(columns[size].name, [row[size] / columns[size].unit for row in rows], [row["loss"] for row in rows])


def _vary(rows: list[Row], key: str) -> bool:
    return len({row.get(key) for row in rows}) > 1
