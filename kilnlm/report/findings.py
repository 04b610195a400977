"""What a report says about a folder of runs or a CSV table: its rows, scaling laws, notes and warnings."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kilnlm.messages import UserError
from kilnlm.report import compare, laws
from kilnlm.report.laws import Laws, Points, PowerLaw, Row
from kilnlm.report.results import SCORED_ON, Group, Results, collect, decayed
from kilnlm.report.table_file import SIZES, Column
from kilnlm.report.table_sizes import read_with_sizes, refuse_other_units, with_both_sizes
from kilnlm.settings.keys import spell
from kilnlm.sweeps.jobs import describe


@dataclass(frozen=True)
class Question:
    """What the user asked of the report."""

    by: Sequence[str] = ()  # the keys whose values are the variants
    baseline: tuple[str, str] | None = None  # a key and its value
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
    shown: list[tuple[str, Group]] = field(default_factory=list)  # whose curves to draw, if not those of all settings

    def add_power_law(self, points: Points, question: Question) -> None:
        law, sizes = laws.fit_power_law(points), list(question.predict) or [2 * max(points.sizes)]
        self.power_laws.append((law, sizes))
        self.notes += laws.describe_power_law(law, sizes)

    def add_laws(self, rows: list[Row], question: Question, label: str = "") -> None:
        found = laws.fit_laws(rows, question.flops, label)
        self.laws.append(found)
        self.notes += laws.describe_laws(found)
        self.warnings += found.refusals

    def cells(self, rounded: bool) -> list[list[str]]:
        """The rows as text, below a header."""

        def cell(key: str, value: Any) -> str:
            if self.results and key in self.results.axes:
                return spell(value)
            if isinstance(value, float) and rounded:
                return f"{value:.2f}x" if key.endswith(" saving") else f"{value:.4f}"
            return "" if value is None else str(value)

        return [list(self.rows[0]), *([cell(*pair) for pair in row.items()] for row in self.rows)]

    def to_json(self) -> str:
        by_variant = {one.label: one.found for one in self.laws}
        content = {
            "rows": self.rows,
            "laws": next(iter(by_variant.values()), {}),
            "laws_by_variant": by_variant,
            "power_laws": [{"unit": law.points.unit, "a": law.a, "b": law.b, "c": law.c} for law, _ in self.power_laws],
            "notes": self.notes,
            "warnings": self.warnings,
        }
        return json.dumps(content, allow_nan=False)


def report_on_runs(folder: Path, question: Question) -> Findings:
    results, by = collect(folder), list(question.by)
    entries = compare.best_of_each(results, by) if by else []
    found = Findings(_rows_of_all_settings(results), warnings=results.warnings(by), results=results)
    if by:
        if question.baseline:
            compare.add_savings(entries, results, *question.baseline)
        if entries:
            found.rows = [_row_of_best_setting(results, entry) for entry in entries]
        if waiting := len(results.groups) - len(results.ranked):
            found.warnings.append(f"{waiting} setting(s) are left out, since not all their seeds have a final loss")
        largest = {(entry.variant, entry.shape): entry.group for entry in entries}
        found.shown = [(" ".join(filter(None, label)), group) for label, group in sorted(largest.items())]
    for part in results.parts:
        if part.ranked:
            best = part.ranked[0]
            setting = describe({key: value for key, value in best.values.items() if key != SCORED_ON})
            among = f"best of those {part.label}" if part.label else "best"
            found.notes.append(f"{among}: {setting or best.runs[0].name}, with {results.metric} {best.loss:.4f}")
        _add_laws_of_runs(found, part, question)
    if question.predict and not found.power_laws:
        found.warnings.append(
            f"--predict needs a fit, from finished runs of at least {laws.MIN_SIZES} sizes or budgets"
        )
    return found


def report_on_table(path: Path, named_columns: dict[str, str], question: Question) -> Findings:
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


def _row_of_best_setting(results: Results, entry: compare.Entry) -> dict[str, Any]:
    row = _row(results, entry.group)
    names, _ = row.pop("runs"), row.pop("status")
    return {"rank": entry.cells["rank"]} | row | {"seeds": len(entry.group.counted)} | entry.cells | {"runs": names}


def _add_laws_of_runs(found: Findings, part: Results, question: Question) -> None:
    groups = decayed(part.ranked[: max(len(part.ranked) - question.drop_worst, 0)])
    for points in power_law_points(groups, part.label):
        try:
            found.add_power_law(points, question)
        except UserError as error:
            found.warnings.append(str(error))
    by_variant = defaultdict(list)
    for group in groups:
        by_variant[", ".join(filter(None, [describe(part.variant(group, question.by)), part.label]))].append(group)
    for label, own in by_variant.items():
        rows = _law_rows(own)
        if rows and (question.flops or (_vary(rows, "n_params") and _vary(rows, "tokens"))):
            found.add_laws(rows, question, label)


def power_law_points(groups: list[Group], label: str = "") -> list[Points]:
    """The best setting at each size: over parameters at one budget, over tokens at one size, or over both in step."""
    best = dict(sorted({group.size: group for group in reversed(groups)}.items()))
    lines: dict[tuple[int, str], list[tuple[int, int]]] = {}
    for n_params, tokens in best:
        lines.setdefault((0, f"parameters, at {tokens:,} tokens"), []).append((n_params, tokens))
        lines.setdefault((1, f"tokens, at {n_params:,} parameters"), []).append((n_params, tokens))
    if len(lines) == 2 * len(best):
        lines = {(0, "parameters, each with its own budget"): list(best)}
    found = []
    for (index, unit), sizes in lines.items():
        if len(sizes) >= laws.MIN_SIZES:
            pairs = [(size[index], loss) for size in sizes for loss in best[size].losses]
            name = ", ".join(filter(None, [unit, label]))
            found.append(Points(name, [float(size) for size, _ in pairs], [loss for _, loss in pairs]))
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
