"""A CSV file that stands in for runs: its columns of sizes, rates and losses."""

import csv
import math
from pathlib import Path

from support.messages import UserError

MAX_CSV_BYTES = 1 << 24
# A column is the first of these whose letter it is, or one of whose words it holds.
KINDS = {
    "loss": ("", "loss"),
    "batch": ("bs", "batch"),
    "lr": ("lr", "_lr", "lr_", " lr", "learning"),
    "flops": ("c", "flop", "compute"),
    "tokens": ("d", "token"),
    "n_params": ("n", "param", "size"),
}
SIZES = ("n_params", "tokens", "flops")


def read_table(path: Path) -> tuple[dict[str, str], list[dict[str, float]]]:
    """The header of each kind of column that it has, and the rows by kind."""
    if path.stat().st_size > MAX_CSV_BYTES:
        raise UserError(f"{path} is over 16 MB, which is too large for a table of sizes and losses")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        first = next((index for index, line in enumerate(lines) if "loss" in line.lower()), 0)
        delimiter = max(",;\t", key="".join(lines[first : first + 1]).count)
        rows = list(enumerate(csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True), first + 1))
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"{path} is not a CSV file in UTF-8 ({error})") from None
    header = [cell.strip().lower() for cell in rows[0][1]] if rows else []
    columns, found = _columns(header, path), []
    for line, row in (entry for entry in rows[1:] if any(map(str.strip, entry[1]))):
        if any(map(str.strip, row[len(header) :])):
            raise UserError(f"{path}, line {line}: more cells than the header has; is there a comma in a number?")
        cells = {kind: "".join(row[column : column + 1]) for kind, column in columns.items()}
        found.append({kind: _number(cell) for kind, cell in cells.items()})
        if kind := next((kind for kind, value in found[-1].items() if not 0 < value < math.inf), None):
            raise UserError(
                f"{path}, line {line}: {header[columns[kind]]} is {cells[kind]!r}, not a positive number like 1234.5"
            )
    return {kind: header[column] for kind, column in columns.items()}, found


def _columns(header: list[str], path: Path) -> dict[str, int]:
    kinds = [
        next(
            (kind for kind, (letter, *words) in KINDS.items() if name == letter or any(w in name for w in words)), None
        )
        if name
        else None
        for name in header
    ]
    others = [index for index, name in enumerate(header) if name and kinds[index] != "loss"]
    if len(others) == 1:  # Whatever it is called, it is the size.
        kinds[others[0]] = "n_params"
    named = [kind for kind in kinds if kind]
    if "loss" not in named or not set(named) & set(SIZES) or len(set(named)) < len(named):
        raise UserError(
            f"{path} needs one column named like loss, and one like params, tokens or flops; beside those it may "
            f"have one lr and one batch. It has {header}"
        )
    return {kind: index for index, kind in enumerate(kinds) if kind}


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan
