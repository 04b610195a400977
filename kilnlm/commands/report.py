"""usage: kilnlm report (DIR | TABLE.csv) [--by KEY] [--baseline KEY=VALUE] [--column ROLE=NAME] [--json]

Compare the runs below DIR: in the terminal, in DIR/report.html, as a table in DIR/report.csv, .md and .tex, and as
PDFs in DIR/report_figures. Where they vary in size or tokens, fit laws. Given a CSV file, print its laws alone."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from absl import flags

from kilnlm import files
from kilnlm.cli import parse_flags, take_plugins
from kilnlm.messages import UserError, notice, table
from kilnlm.report import compare, formats, scaling
from kilnlm.report.laws import Laws, describe_laws, fit_laws
from kilnlm.report.results import SCORED_ON, Group, Results, collect, without_worst
from kilnlm.report.table_file import ROLES, SIZES, role_of
from kilnlm.report.table_sizes import read_with_sizes, refuse_other_units, with_both_sizes
from kilnlm.settings.keys import spell
from kilnlm.sweeps.jobs import describe

CSV, PAGE, MARKDOWN, LATEX, FIGURES = "report.csv", "report.html", "report.md", "report.tex", "report_figures"
Record = dict[str, Any]


@dataclass
class Findings:
    records: list[Record]
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    fits: list[tuple[scaling.Fit, list[float]]] = field(default_factory=list)
    laws: list[Laws] = field(default_factory=list)  # for each variant, the best one's first

    def add_fit(self, points: scaling.Points, wanted: list[float]) -> None:
        self.fits.append((scaling.fit(points), wanted or [2 * max(points.sizes)]))
        self.notes += self.fits[-1][0].describe(self.fits[-1][1])

    def add_laws(self, laws: Laws) -> None:
        self.laws.append(laws)
        self.notes += describe_laws(laws)
        self.problems += laws.refusals

    def to_json(self) -> str:
        laws = {one.label: one.found for one in self.laws}
        content: dict[str, Any] = {"rows": self.records, "laws": next(iter(laws.values()), {}), "laws_by_variant": laws}
        content["power_laws"] = [{"unit": f.points.unit, "a": f.a, "b": f.b, "c": f.c} for f, _ in self.fits]
        return json.dumps(content | {"notes": self.notes, "warnings": self.problems}, allow_nan=False)


def main(argv: list[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_list("by", [], "give each value of these keys at its own best settings", flag_values=values)
    flags.DEFINE_string("baseline", None, "KEY=VALUE: what the others save to reach its loss", flag_values=values)
    flags.DEFINE_multi_string(
        "column", [], f"ROLE=NAME: which column of a table is its {', '.join(ROLES)}", flag_values=values
    )
    flags.DEFINE_bool("json", False, "print the table and the laws as one JSON object", flag_values=values)
    flags.DEFINE_list("predict", [], "sizes to predict the loss of (default: twice the largest)", flag_values=values)
    flags.DEFINE_list(
        "flops", [], "budgets to give the best size for (default: 10 times the largest)", flag_values=values
    )
    flags.DEFINE_integer("drop_worst", 0, "leave so many of the highest losses out of laws", 0, flag_values=values)
    _, arguments = take_plugins(parse_flags(values, argv, __doc__))
    if len(arguments) != 1 or not (path := files.user_path(arguments[0])).exists():
        raise UserError(f"report needs one folder of runs or one CSV file that exists, not {arguments}")
    wanted, budgets = ([_size(text, name) for text in getattr(values, name)] for name in ("predict", "flops"))
    if path.is_dir() and values.column:
        raise UserError("--column needs a CSV file, not a folder of runs")
    if path.is_dir():
        _report_on_runs(path, values, wanted, budgets)
    elif values.by or values.baseline:
        raise UserError("--by and --baseline need a folder of runs")
    else:
        _show(_fit_table(path, _named_columns(values.column), values.drop_worst, wanted, budgets), values.json, [])


def _show(found: Findings, as_json: bool, first: list[str]) -> None:
    print(found.to_json() if as_json else "\n".join([*first, *found.notes]))
    for problem in found.problems:
        notice(f"warning: {problem}")


def _named_columns(arguments: list[str]) -> dict[str, str]:
    """One flag may hold several, with commas between."""
    named: dict[str, str] = {}
    for pair in (pair for argument in arguments for pair in re.split(r",\s*(?=\w+=)", argument)):
        role, _, name = (part.strip() for part in pair.partition("="))
        role = role_of(role) or role
        if role not in ROLES or not name or role in named:
            raise UserError(f"--column takes ROLE=NAME, once for each of {', '.join(ROLES)}; not {pair!r}")
        named[role] = name
    return named


def _fit_table(path: Path, named: dict[str, str], drop: int, wanted: list[float], budgets: list[float]) -> Findings:
    content = read_with_sizes(path, named)
    records = [others | row for row, others in zip(content.rows, content.others, strict=True)]
    found = Findings(records, list(content.notes))
    rows = with_both_sizes(content.rows)
    if drop:
        rows = sorted(rows, key=lambda row: row["loss"])[: max(len(rows) - drop, 0)]
    try:
        if "size" not in content.columns and all(len({row.get(key) for row in rows}) > 1 for key in SIZES[:2]):
            refuse_other_units(content)
            found.add_laws(fit_laws(rows, budgets))
            if not found.laws[0].found:
                raise UserError("\n".join(found.problems))
            if wanted:
                found.problems.append("--predict is for a law in one variable; --flops asks this one")
        else:
            found.add_fit(scaling.points_of(content.columns, rows), wanted)
            if budgets:
                found.problems.append("--flops is for a law in both parameters and tokens; --predict asks this one")
    except UserError as error:
        raise UserError("\n".join([str(error), *content.notes])) from None
    return found


def _report_on_runs(path: Path, values: Any, wanted: list[float], budgets: list[float]) -> None:
    key, equals, value = (values.baseline or "").partition("=")
    if values.baseline is not None and not equals:
        raise UserError(f"--baseline takes KEY=VALUE, such as optim=adamw, not {values.baseline!r}")
    by = list(dict.fromkeys(name.strip().lower() for name in [*values.by, key] if name))
    results, shown = collect(path), None
    entries = compare.best_of_each(results, by) if by else []
    found = Findings(_records(results), problems=results.warnings(by))
    if by:
        if values.baseline:
            compare.add_savings(entries, results, key.strip().lower(), value.strip())
        if entries:
            found.records = [_best_record(results, entry) for entry in entries]
        if waiting := len(results.groups) - len(results.ranked):
            found.problems.append(f"{waiting} setting(s) are left out, since not all their seeds have a final loss")
        largest = {(entry.variant, entry.shape): entry.group for entry in entries}
        shown = [(" ".join(filter(None, label)), group) for label, group in sorted(largest.items())]
    for part in results.parts:
        if part.ranked:
            best = part.ranked[0]
            setting = describe({key: value for key, value in best.values.items() if key != SCORED_ON})
            among = f"best of those {part.label}" if part.label else "best"
            found.notes.append(f"{among}: {setting or best.runs[0].name}, with {results.metric} {best.loss:.4f}")
        _fit_runs(found, without_worst(part, values.drop_worst), by, wanted, budgets)
    if wanted and not found.fits:
        found.problems.append(
            f"--predict needs a fit, from finished runs of at least {scaling.MIN_SIZES} sizes or budgets"
        )
    rounded = _cells(found.records, results, ".4f")
    _show(found, values.json, [table(rounded), ""])

    from kilnlm.report.figures import figures  # matplotlib is slow to import.
    from kilnlm.report.page import page

    for_paper = [row[:-1] for row in rounded]  # without the runs' names
    files.write_text(path / CSV, formats.as_csv(_cells(found.records, results, "")))
    files.write_text(path / MARKDOWN, formats.as_markdown(for_paper))
    files.write_text(path / LATEX, formats.as_latex(for_paper))
    notes = found.notes + [f"warning: {problem}" for problem in found.problems]
    pictures = figures(results, found.fits, shown, found.laws)
    files.write_text(path / PAGE, page(path.resolve().name, rounded, notes, pictures, path / FIGURES))
    notice(f"wrote {path / PAGE}, {CSV}, {MARKDOWN}, {LATEX} and {FIGURES}/")


def _fit_runs(found: Findings, results: Results, by: list[str], wanted: list[float], budgets: list[float]) -> None:
    for points in scaling.series(results):
        try:
            found.add_fit(points, wanted)
        except UserError as error:
            found.problems.append(str(error))
    for label, points_in_both in scaling.rows_of_each_variant(results, by).items():
        if budgets or all(len({row[key] for row in points_in_both}) > 1 for key in ("n_params", "tokens")):
            found.add_laws(fit_laws(points_in_both, budgets, label))


def _records(results: Results) -> list[Record]:
    return [
        {"rank": rank if group.complete else None} | _record(results, group)
        for part in results.parts
        for rank, group in enumerate(part.groups, 1)
    ]


def _record(results: Results, group: Group) -> Record:
    statuses = Counter(run.status for run in group.runs) + group.missing
    return {
        **group.values,
        results.metric: group.loss if group.complete else None,
        "std": group.spread if group.complete else None,
        **{key: group.score(key) for key in results.score_keys},
        "status": ", ".join(f"{count} {status}" for status, count in statuses.items()),
        **dict(zip(("params", "tokens"), group.size, strict=True)),
        "runs": " ".join(run.name for run in group.runs),
    }


def _best_record(results: Results, entry: compare.Entry) -> Record:
    record = _record(results, entry.group)
    names, _ = record.pop("runs"), record.pop("status")
    return {"rank": entry.cells["rank"]} | record | {"seeds": len(entry.group.counted)} | entry.cells | {"runs": names}


def _cells(records: list[Record], results: Results, precision: str) -> list[list[str]]:
    def cell(key: str, value: Any) -> str:
        if key in results.axes:
            return spell(value)
        if isinstance(value, float) and precision:
            return f"{value:.2f}x" if key.endswith(" saving") else format(value, precision)
        return "" if value is None else str(value)

    return [list(records[0]), *([cell(*pair) for pair in record.items()] for record in records)]


def _size(text: str, flag: str) -> float:
    try:
        if 1e-30 < float(text) < 1e60:
            return float(text)
    except ValueError:
        pass
    raise UserError(f"--{flag} takes positive numbers such as 1e9, not {text!r}")
