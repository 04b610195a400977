"""usage: kilnlm report (DIR | TABLE.csv) [--by KEY] [--baseline KEY=VALUE] [--metric NAME] [--json]
                     [--column ROLE=NAME]

Compare the runs below DIR: in the terminal, in DIR/report.html, as a table in DIR/report.csv, .md and .tex, and as
PDFs in DIR/report_figures. With --baseline, say whether each other variant is better. Where the runs vary in size or
tokens, fit scaling laws. A CSV table may stand in for the runs, and its report is only printed."""

import re

from absl import flags

from kilnlm import files
from kilnlm.cli import parse_flags, take_plugins
from kilnlm.messages import UserError, notice, table
from kilnlm.report.findings import Findings, Question, report_on_runs, report_on_table
from kilnlm.report.paper_table import as_text
from kilnlm.report.table_file import ROLES, role_of

BETWEEN_PAIRS = r",\s*(?=[\w.]+=)"  # a comma before KEY=, since a value may hold commas too


def main(argv: list[str]) -> None:
    values = _define_flags()
    arguments = take_plugins(parse_flags(values, argv, __doc__))
    if len(arguments) != 1 or not files.user_path(arguments[0]).exists():
        raise UserError(f"report needs one folder of runs or one CSV file that exists, not {arguments}")
    path, question = files.user_path(arguments[0]), _question(values)
    if path.is_dir():
        if values.column:
            raise UserError("--column needs a CSV file, not a folder of runs")
        found = report_on_runs(path, question)
    elif values.metric:
        raise UserError("--metric is for a folder of runs: in a CSV file, choose the column with --column loss=NAME")
    else:
        found = report_on_table(path, _named_columns(values.column), question)
    print(found.to_json() if values.json else _as_text(found, path.is_dir()))
    for warning in found.warnings:
        notice(f"warning: {warning}")
    if path.is_dir():
        from kilnlm.report.page import write_report  # matplotlib is slow to import.

        write_report(found, path)


def _as_text(found: Findings, is_folder: bool) -> str:
    parts = []
    if found.results and (is_folder or not found.comparisons) and found.rows:
        parts.append(table(found.text_rows(rounded=True)))
    parts += ["\n".join(found.notes), as_text(found)]
    return "\n\n".join(filter(None, parts))


def _define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_list("by", [], "give each value of these keys at its own best settings", flag_values=values)
    flags.DEFINE_string("baseline", None, "KEY=VALUE: the variant to compare the others with", flag_values=values)
    flags.DEFINE_multi_string(
        "column", [], f"ROLE=NAME: which column of a table is its {', '.join(ROLES)}", flag_values=values
    )
    flags.DEFINE_string(
        "metric", None, "the score to judge, such as valid/bpb (default: valid/loss)", flag_values=values
    )
    flags.DEFINE_bool("json", False, "print the report as one JSON object", flag_values=values)
    flags.DEFINE_list("predict", [], "sizes to predict the loss of (default: twice the largest)", flag_values=values)
    flags.DEFINE_list(
        "flops", [], "budgets to give the best size for (default: 10 times the largest)", flag_values=values
    )
    flags.DEFINE_integer("drop_worst", 0, "leave this many of the highest losses out of laws", 0, flag_values=values)
    return values


def _question(values: flags.FlagValues) -> Question:
    baseline = {}
    if values.baseline is not None:
        for pair in re.split(BETWEEN_PAIRS, values.baseline):
            key, equals, value = pair.partition("=")
            if not equals or not key.strip():
                raise UserError(f"--baseline takes KEY=VALUE, such as optim=adamw, not {values.baseline!r}")
            baseline[key.strip().lower()] = value.strip()
    by = [*(key.strip().lower() for key in values.by), *baseline]
    return Question(
        by=list(dict.fromkeys(filter(None, by))),
        baseline=baseline,
        predict=[_positive_number(text, "predict") for text in values.predict],
        flops=[_positive_number(text, "flops") for text in values.flops],
        drop_worst=values.drop_worst,
        metric=values.metric,
    )


def _named_columns(arguments: list[str]) -> dict[str, str]:
    """The column's name for each role. One flag may hold several pairs, with commas between them."""
    named: dict[str, str] = {}
    for argument in arguments:
        for pair in re.split(BETWEEN_PAIRS, argument):
            role, _, name = (part.strip() for part in pair.partition("="))
            role = role_of(role) or role
            if role not in ROLES or not name or role in named:
                raise UserError(f"--column takes ROLE=NAME, once for each of {', '.join(ROLES)}; not {pair!r}")
            named[role] = name
    return named


def _positive_number(text: str, flag: str) -> float:
    try:
        if 1e-30 < float(text) < 1e60:
            return float(text)
    except ValueError:
        pass
    raise UserError(f"--{flag} takes positive numbers such as 1e9, not {text!r}")
