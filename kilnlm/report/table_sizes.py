"""What a law needs of a table: which of its columns are the sizes, and that they are counts."""

from pathlib import Path

from kilnlm.messages import UserError
from kilnlm.report.laws import SAME_BUDGET, Row
from kilnlm.report.table_file import SIZES, Table, is_number, read_table, role_of

MIN_COUNT = 1000  # Fewer parameters, tokens or FLOPs than this are in some other unit.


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
