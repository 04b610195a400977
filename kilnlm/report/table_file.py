"""A CSV file that stands in for runs. A column is known by its whole name, or the user says what it is."""

import csv
import io
import itertools
import math
import re
import statistics
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from kilnlm.messages import UserError

MAX_CSV_BYTES = 1 << 24
MAX_TITLE_ROWS = 50
# Each role's names, in lower case and with _ between words. `size` is any other quantity, such as a width.
ROLES = {
    "loss": r"((final|best|mean|smooth|smoothed|train|training|val|valid|validation|eval|test)_)*loss",
    "n_params": r"n|model_size|((n|num|number_of|total|model|active)_)*(params?|parameters?)(_count)?",
    "tokens": r"d|((n|num|number_of|total|train|training)_)*tokens?(_(count|seen|budget))?",
    "flops": r"c|((total|train|training)_)*(flops?|compute|compute_flops?)",
    "lr": r"((peak|max)_)?(lr|learning_rate)",
    "batch": r"bs|(global_)?batch(_size)?(_tokens)?",
    "size": r"size",
}
SIZES = ("n_params", "tokens", "flops")
FRACTIONAL = ("loss", "lr")  # These are never written with a unit or with groups of digits.
DIVERGED = ("nan", "inf", "infinity", "diverged")  # in place of a loss
UNITS = {"k": 1e3, "thousand": 1e3, "m": 1e6, "million": 1e6, "b": 1e9, "bn": 1e9, "billion": 1e9}
UNITS |= {"t": 1e12, "trillion": 1e12}
UNIT_IN_NAME = re.compile(rf"(.+?)_(?:in_)?({'|'.join(UNITS)})s?")
SUMMARY_LABEL = re.compile(r"(grand_|sub_?)?(totals?|sum|averages?|avg|mean|median)(_.*)?")


@dataclass(frozen=True)
class Column:
    name: str
    index: int
    unit: float = 1.0


@dataclass(frozen=True)
class Table:
    columns: dict[str, Column]  # by role
    rows: list[dict[str, float]]  # by role, and multiplied by the column's unit
    others: list[dict[str, str]]  # each row's other cells, by their column's name
    notes: list[str]  # how it was read
    decimal_comma: bool


def read_table(path: Path, named: dict[str, str] | None = None, keep_diverged: bool = False) -> Table:
    """`named` has the columns whose roles the user chose. With `keep_diverged`, a loss such as NaN becomes infinite."""
    named = named or {}
    header, lines = _read_cells(path, named)
    columns = _columns(header, named, path)
    lines, left_out = _lines_of_runs(lines, header, columns["loss"], path, keep_diverged)
    taken = {column.index for column in columns.values()}
    unused = {index: name for index, name in enumerate(header) if name and index not in taken}
    fractions = (columns[role].index for role in FRACTIONAL if role in columns)
    decimal_comma = any("," in cells[index] for index in fractions for cells in lines.values())

    rows = {}
    for line, cells in lines.items():
        rows[line] = {role: _value(cells[one.index], role, one.unit, decimal_comma) for role, one in columns.items()}
        for role, column in columns.items():
            if role == "loss" and cells[column.index].lower() in DIVERGED:
                rows[line][role] = math.inf
            elif not 0 < rows[line][role] < math.inf:
                example = "1234,5" if decimal_comma else "1234.5"
                raise UserError(
                    f"{path}, line {line}: {column.name} is {cells[column.index]!r}, "
                    f"not a positive number like {example}"
                )
    _refuse_a_row_of_totals(rows, path)

    notes = ["columns: " + ", ".join(_describe(role, column) for role, column in columns.items())]
    if decimal_comma:
        notes[0] += "; with decimal commas"
    if unused:
        notes[0] += f"; not used: {', '.join(map(repr, unused.values()))}"
    others = [{name: cells[index] for index, name in unused.items()} for cells in lines.values()]
    return Table(columns, list(rows.values()), others, notes + left_out, decimal_comma)


def role_of(name: str) -> str | None:
    plain, without_unit = plain_name(name), _split_unit(name)[0]
    for role, pattern in ROLES.items():
        if re.fullmatch(pattern, plain if role in FRACTIONAL else without_unit):
            return role
    return None


def is_number(cell: str) -> bool:
    return any(math.isfinite(_value(cell, "size", 1.0, decimal_comma)) for decimal_comma in (False, True))


def plain_name(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", name.lower()))


def _split_unit(name: str) -> tuple[str, float]:
    """`Params (M)` and `params_millions` give params and 1e6."""
    match = UNIT_IN_NAME.fullmatch(plain_name(name))
    return (match[1], UNITS[match[2]]) if match else (plain_name(name), 1.0)


def _read_cells(path: Path, named: dict[str, str]) -> tuple[list[str], dict[int, list[str]]]:
    """The header, and the cells of each line below it. The header is the early line that names the most columns."""
    if path.stat().st_size > MAX_CSV_BYTES:
        raise UserError(f"{path} is over 16 MB, which is too large for a table of sizes and losses")
    chosen = set(map(plain_name, named.values()))
    try:
        text = path.read_text(encoding="utf-8-sig")
        candidates = [((0, 0), 0, ",")]
        for delimiter, (start, line) in itertools.product(",;\t", enumerate(text.split("\n")[:MAX_TITLE_ROWS])):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell for cell in cells if plain_name(cell) and not is_number(cell.strip())]
            known = [name for name in names if role_of(name) or plain_name(name) in chosen]
            if len(names) > 1:
                candidates.append(((len(known), len(names)), start, delimiter))
        _, start, delimiter = max(candidates, key=lambda candidate: candidate[0])
        below_title = io.StringIO(text.split("\n", start)[-1])
        reader = csv.reader(below_title, delimiter=delimiter, skipinitialspace=True, strict=True)
        header = [cell.strip() for cell in next(reader, [])]
        lines = {}
        for cells in reader:
            lines[start + reader.line_num] = [cell.strip() for cell in cells]
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"{path} is not a CSV file in UTF-8 ({error}): save it as one") from None
    return header, {line: cells + [""] * (len(header) - len(cells)) for line, cells in lines.items() if any(cells)}


def _columns(header: list[str], named: dict[str, str], path: Path) -> dict[str, Column]:
    listing = f"Its columns are {', '.join(map(repr, filter(None, header))) or 'none'}"
    places: dict[str, list[int]] = {}
    for role, name in named.items():
        exact = [index for index, cell in enumerate(header) if cell == name]
        places[role] = exact or [
            index for index, cell in enumerate(header) if cell and plain_name(cell) == plain_name(name)
        ]
        if not places[role]:
            raise UserError(f"{path} has no column {name!r} for --column {role}=. {listing}")
    taken = [index for indices in places.values() for index in indices]
    if len(set(taken)) < len(taken):
        raise UserError("--column gives one column two roles: name another column for one of them")
    for index, name in enumerate(header):
        found = role_of(name)
        if found and found not in named and index not in taken:
            places.setdefault(found, []).append(index)
    if "size" not in named and any(role in places for role in SIZES):
        places.pop("size", None)

    for role, indices in places.items():
        names = [header[index] for index in indices]
        if len(set(names)) < len(names):
            raise UserError(f"{path} has several columns named {Counter(names).most_common(1)[0][0]!r}: rename one")
        if len(names) > 1:
            raise UserError(
                f"{path}: {' and '.join(map(repr, names))} could each be the {role}. "
                f"Choose one, as in --column '{role}={names[-1]}'"
            )
    if "loss" not in places:
        raise UserError(f"{path} needs one column named loss, or --column loss=NAME. {listing}")
    return {
        role: Column(header[index], index, 1.0 if role in FRACTIONAL else _split_unit(header[index])[1])
        for role, (index,) in places.items()
    }


def _lines_of_runs(
    lines: dict[int, list[str]], header: list[str], loss: Column, path: Path, keep_diverged: bool
) -> tuple[dict[int, list[str]], list[str]]:
    """The lines that are runs with a loss, and notes on the lines that were left out."""
    labels = {line: next(filter(None, cells)) for line, cells in lines.items()}
    uses = Counter(labels.values())
    runs, no_loss, notes = {}, [], []
    for line, cells in lines.items():
        if any(cells[len(header) :]):
            raise UserError(f"{path}, line {line}: more cells than the header has; is there a comma in a number?")
        if cells[: len(header)] == header:
            continue
        label, cell = labels[line], cells[loss.index]
        # Several rows that begin with `mean` are a variant of that name.
        if SUMMARY_LABEL.fullmatch(plain_name(label)) and (uses[label] == 1 or "total" in label.lower()):
            notes.append(f"left out line {line}, {label!r}, which is no run")
        elif re.search(r"\d", cell) or (cell and cell in header) or (keep_diverged and cell.lower() in DIVERGED):
            runs[line] = cells
        else:
            no_loss.append(str(line))
    if no_loss:
        shown = no_loss if len(no_loss) <= 10 else [*no_loss[:10], "..."]
        notes.append(f"left out {len(no_loss)} row(s) with no loss: line {', '.join(shown)}")
    return runs, notes


def _value(cell: str, role: str, unit: float, decimal_comma: bool) -> float:
    """A cell's number, or NaN. Of the point and the comma, one is the decimal mark and the other may group digits."""
    if role not in FRACTIONAL:
        if unit == 1 and (suffixed := re.fullmatch(rf"(.*\d)\s?({'|'.join(UNITS)})", cell.lower())):
            cell, unit = suffixed[1], UNITS[suffixed[2]]
        mark = r"[.\s'\u2019]" if decimal_comma else r"[,\s'\u2019]"
        if re.fullmatch(rf"[1-9]\d{{0,2}}({mark}\d{{2,3}})*{mark}\d{{3}}((?!{mark})[.,]\d+)?", cell):
            cell = re.sub(mark, "", cell)
    try:
        return float(cell.replace(",", ".") if decimal_comma else cell) * unit
    except ValueError:
        return math.nan


def _refuse_a_row_of_totals(rows: dict[int, dict[str, float]], path: Path) -> None:
    """Such a row may have no label, or one in any language, so its numbers have to tell."""
    if len(rows) < 4:
        return
    *above, last = rows.values()

    def sums_up(role: str) -> bool:
        values = [row[role] for row in above]
        return any(math.isclose(last[role], total, rel_tol=0.005) for total in (sum(values), statistics.fmean(values)))

    is_new_size = any(all(row[role] != last[role] for row in above) for role in last if role not in FRACTIONAL)
    if is_new_size and all(map(sums_up, last)):
        raise UserError(
            f"{path}, line {max(rows)} holds the sums or means of the rows above it: "
            "delete it, or move it up if it is a run"
        )


def _describe(role: str, column: Column) -> str:
    unit = "" if column.unit == 1 else f" times {column.unit:,.0f}"
    return f"{role} is {column.name!r}{unit}"
