"""What the rows of a CSV file mean: runs of several variants, or the points of a scaling law."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kilnlm.config import guess
from kilnlm.messages import UserError
from kilnlm.report import table as results
from kilnlm.report.laws import SAME_BUDGET, Points, Row
from kilnlm.report.table_file import SIZES, Column, Table, is_number, plain_name, read_table, role_of
from kilnlm.settings import KEYS, describe_values

MIN_COUNT = 1000  # Fewer parameters, tokens or FLOPs than this are in some other unit.


def results_of(table: Table, by: Sequence[str]) -> results.Results:
    """The columns in `by` tell the variants apart, and those that are named like settings are what was tuned."""
    names = {role: column.name.lower() for role, column in table.columns.items()}
    for name in next(iter(table.others), {}):  # `Weight decay` is the setting weight_decay.
        names[name] = plain_name(name) if plain_name(name) in KEYS and name.lower() not in by else name.lower()
    spellings: dict[str, str] = {}  # AdamW and adamw are one variant, spelled as it first appears.
    rows = []
    for numbers, cells in zip(with_both_sizes(table.rows), table.others, strict=True):
        row = {
            names[name]: _value(spellings.setdefault(cell.casefold(), cell), table.decimal_comma)
            for name, cell in cells.items()
        }
        for role, number in numbers.items():
            # A batch size goes by its column's name, which the user may have given to --by.
            name = names[role] if names.get(role) in by or role == "batch" else role
            row[name] = int(number) if number.is_integer() and role != "loss" else number
        rows.append(row)
    if not rows:
        raise UserError("the table has no rows with a loss")
    columns = list(rows[0])
    results.require_known(by, columns, "the table has no column")
    seed_columns = [name for name in columns if plain_name(name) in ("seed", "sampler_seed") and name not in by]
    others = [name for name in columns if name not in (*by, *seed_columns)]
    shape_keys = [name for name in others if name in (*results.SIZES, "size")]
    settings = [name for name in others if name in KEYS or name.startswith("optim_args.") or name == names.get("batch")]
    tuned = [name for name in settings if name not in (*shape_keys, "exp_name", "out_dir", "wandb_run_name")]

    runs: dict[Any, results.Row] = {}
    for number, row in enumerate(rows):
        setting = repr([row.get(name) for name in (*by, *shape_keys, *tuned, "n_params", "tokens")])
        seed = tuple(repr(row[name]) for name in seed_columns if row[name] is not None)
        run = results.Row(
            setting,
            row,
            variant=describe_values({name: row[name] for name in by}),
            tuned={name: row[name] for name in tuned},
            shape=describe_values({name: row[name] for name in shape_keys}),
            name=f"row {number + 1}",
            seed=seed or number,  # Rows without a seed are independent runs.
            loss=row["loss"],
            n_active_params=row.get("n_params"),
            **{name: row[name] for name in ("n_params", "tokens", "flops", "seconds") if _is_positive(row.get(name))},
        )
        earlier = runs.setdefault((setting, run.seed), run).values
        if earlier["loss"] != row["loss"]:
            differing = [name for name in others if name != "loss" and earlier[name] != row[name]]
            remedy = f"Add --by {differing[0]} if that tells variants apart" if differing else "Delete one"
            twice = describe_values({name: row[name] for name in (*by, *tuned, *seed_columns)})
            raise UserError(f"two rows with {twice} have different losses. {remedy}")
    # The reader lists as unused the columns that it has no role for, though they may be variants, seeds or settings.
    used = [f"variants: {', '.join(by)}", f"settings: {', '.join(tuned) or 'none'}"]
    notes = ["; ".join([table.notes[0].partition("; not used: ")[0], *used]), *table.notes[1:]]
    return results.Results(results.table_of(runs.values()), "loss", [*by, *tuned], [*by, *tuned], by, notes)


def _value(cell: str, decimal_comma: bool) -> Any:
    if decimal_comma and _is_positive(guess(cell.replace(",", "."))):
        cell = cell.replace(",", ".")
    return guess(cell) if cell else None


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def read_with_sizes(path: Path, named: dict[str, str]) -> Table:
    """Refuses a table in which a column of another name might be the size."""
    table = read_table(path, named)
    unused = [name for name in next(iter(table.others), {}) if name.lower() != "seed" and not role_of(name)]
    numeric = [name for name in unused if any(is_number(row[name]) for row in table.others)]
    varying = [name for name in numeric if len({row[name] for row in table.others}) > 1]
    roles = [role for role in (*SIZES, "size") if role in table.columns]
    if not roles and len(unused) == 1 and numeric:
        return read_table(path, named | {"size": unused[0]})
    if not roles:
        raise UserError(
            f"{path} has no column named n_params, tokens or flops. Name one, as in --column n_params=NAME, or "
            f"--column size=NAME for a law in any other quantity. Its {table.notes[0]}"
        )
    if "size" not in roles:
        varying += [name for name in next(iter(table.others), {}) if role_of(name) == "size"]
    if varying and roles in (["tokens"], ["flops"]) and roles[0] not in named:
        raise UserError(
            f"{path}: no column is named n_params, and the rows differ in {', '.join(map(repr, varying))}. "
            f"If that counts parameters, add --column 'n_params={varying[0]}'; if it is a width, add a column of "
            f"parameters. For one law in {roles[0]} through all rows, add "
            f"--column '{roles[0]}={table.columns[roles[0]].name}'"
        )
    return table


def with_both_sizes(rows: list[Row]) -> list[Row]:
    """FLOPs are 6 N D, so they give the one of parameters and tokens that is missing."""
    for known, missing in (("n_params", "tokens"), ("tokens", "n_params")):
        if rows and {known, "flops"} <= set(rows[0]) and missing not in rows[0]:
            values = [row["flops"] / 6 / row[known] for row in rows]
            if max(values) > SAME_BUDGET * min(values):  # Less is the rounding of one and the same value.
                return [row | {missing: value} for row, value in zip(rows, values, strict=True)]
    return rows


def refuse_other_units(table: Table) -> None:
    """The best size for a budget is only right if N and D are counts."""
    for role in (role for role in SIZES if role in table.columns):
        lowest, name = min(row[role] for row in table.rows), table.columns[role].name
        if lowest < MIN_COUNT:
            raise UserError(
                f"the column {name!r} goes down to {lowest:g}, which is no count of {role}. Write the numbers out, "
                f"or end the column's name with their unit, as in '{role} (M)' or '{role} (B)'"
            )


def points_of(columns: dict[str, Column], rows: list[Row]) -> Points:
    """The losses along the size that varies, in its column's unit, at the best learning rate and batch size."""
    roles = ["size"] if "size" in columns else [role for role in SIZES if role in columns]
    size = max(roles, key=lambda role: len({row[role] for row in rows}))
    if vary(rows, "lr") or vary(rows, "batch"):
        rows = list({row[size]: row for row in sorted(rows, key=lambda row: -row["loss"])}.values())
    return Points(columns[size].name, [row[size] / columns[size].unit for row in rows], [row["loss"] for row in rows])


def vary(rows: list[Row], key: str) -> bool:
    return len({row.get(key) for row in rows}) > 1
