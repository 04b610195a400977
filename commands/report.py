"""usage: kilnlm report (DIR | TABLE.csv) [--predict N,N,...]

Compare the runs below DIR, in the terminal and in DIR/report.csv and DIR/report.html. Where they vary in
size or tokens, fit loss = a N^b + c. Given a CSV file of sizes and losses, print that fit alone."""

import csv
import io
import math
from collections import Counter

from absl import flags

from experiment.cli import parse_flags, take_plugins
from experiment.jobs import describe
from report import scaling
from report.results import Results, collect
from settings.keys import spell
from support import files
from support.messages import UserError, notice, table

CSV, PAGE = "report.csv", "report.html"


def main(argv: list[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_list("predict", [], "sizes to predict the loss of (default: twice the largest)", flag_values=values)
    _, arguments = take_plugins(parse_flags(values, argv, __doc__))
    if len(arguments) != 1 or not (path := files.user_path(arguments[0])).exists():
        raise UserError(f"report needs one folder of runs or one CSV file that exists, not {arguments}")
    wanted = [_size(text) for text in values.predict]
    if not path.is_dir():
        points = scaling.read_csv(path)
        print(*scaling.fit(points).describe(wanted or [2 * max(points.sizes)]), sep="\n")
        return

    results = collect(path)
    notes, problems, fits = [], results.warnings(), []
    if results.ranked:
        best = results.ranked[0]
        notes.append(f"best: {describe(best.values) or best.runs[0].name}, with {results.metric} {best.loss:.4f}")
    for points in scaling.series(results):
        try:
            fits.append((scaling.fit(points), wanted or [2 * max(points.sizes)]))
            notes += fits[-1][0].describe(fits[-1][1])
        except UserError as error:
            problems.append(str(error))
    if wanted and not fits:
        problems.append(f"--predict needs a fit, from finished runs of at least {scaling.MIN_SIZES} sizes or budgets")
    print(table(rows(results, ".4f")), "", *notes, sep="\n")
    problems = [f"warning: {problem}" for problem in problems]
    for problem in problems:
        notice(problem)

    from report.page import page  # matplotlib is slow to import.

    text = io.StringIO()
    # A spreadsheet would take a cell that starts with one of these for a formula.
    csv.writer(text).writerows(
        [["'" * c.lstrip().startswith(tuple("=+-@")) + c for c in row] for row in rows(results, "")]
    )
    files.write_text(path / CSV, text.getvalue())
    files.write_text(path / PAGE, page(path.resolve().name, rows(results, ".4f"), notes + problems, results, fits))
    notice(f"wrote {path / CSV} and {path / PAGE}")


def rows(results: Results, precision: str) -> list[list[str]]:
    found = [["rank", *results.axes, results.metric, "std", "status", "params", "tokens", "runs"]]
    for rank, group in enumerate(results.groups, 1):
        figures = (group.loss, group.spread) if group.complete else (None, None)
        statuses = Counter(run.status for run in group.runs) + Counter(pending=group.pending)
        found.append(
            [
                str(rank) if group.complete else "",
                *map(spell, group.values.values()),
                *("" if figure is None else format(figure, precision) for figure in figures),
                ", ".join(f"{count} {status}" for status, count in statuses.items()),
                *map(str, group.size),
                " ".join(run.name for run in group.runs),
            ]
        )
    return found


def _size(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise UserError(f"--predict takes positive numbers such as 1e9, not {text!r}")
