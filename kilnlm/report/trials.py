"""Runs, or the rows of a CSV table, as the trials that comparisons are made from."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from kilnlm.config import guess
from kilnlm.messages import UserError, did_you_mean
from kilnlm.report.results import SCORED_ON, SHAPE, SIZES, STUDY_VARIANT, Group, Results, has_decayed
from kilnlm.report.seeds import seeds_of
from kilnlm.report.table_file import Table, plain_name
from kilnlm.report.table_sizes import with_both_sizes
from kilnlm.report.tuning import Trial
from kilnlm.settings import KEYS, describe_values, spell

RUN_COSTS = ("flops", "seconds")


def trials_of_runs(results: Results, by: Sequence[str]) -> dict[Trial, Group]:
    """A trial for each setting that has finished all its seeds or has diverged, with the best first."""
    _require_known(by, results.axes, "the runs don't differ in")
    study = results.study if STUDY_VARIANT in by else None
    tuned = study.tune if study else _tuned_keys(results, by)
    shape_keys = [key for key in results.free_axes if key in SHAPE and key not in by]
    tokens = {_length(group): group.size[1] for group in results.ranked}
    trials = {}
    for group in results.groups:
        diverged = [run for run in group.runs if run.status == "diverged"]
        if not group.complete and not diverged:
            continue
        first = group.runs[0]
        runs = {seeds_of(run.summary["settings"]): run for run in (*group.counted, *diverged)}
        shape = {"size": study.place(first.path)["size"]} if study else {key: group.values[key] for key in shape_keys}
        costs: dict[str, Any] = {}
        for cost in RUN_COSTS:
            if all(run.summary.get(cost) for run in runs.values()):
                costs[cost] = {seed: run.summary[cost] for seed, run in runs.items()}
        trial = Trial(
            variant=results.variant_name(group, by),
            values={key: first.values[key] for key in tuned},
            losses={seed: math.inf if run in diverged else run.summary[results.metric] for seed, run in runs.items()},
            shape=describe_values({key: group.values[key] for key in (SCORED_ON,) if key in results.axes} | shape),
            n_params=group.size[0],
            # A run that diverged stopped early, and belongs to the budget that it was meant to reach.
            tokens=group.size[1] if group.counted else tokens.get(_length(group), math.prod(_length(group))),
            costs=costs,
            decayed=has_decayed(group),
        )
        trials[trial] = group
    return trials


def trials_of_table(table: Table, by: Sequence[str]) -> dict[Trial, dict[str, Any]]:
    """A trial for each setting in a table, with the values that make its variant."""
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
    _require_known(by, columns, "the table has no column")
    seed_columns = [name for name in columns if plain_name(name) in ("seed", "sampler_seed") and name not in by]
    others = [name for name in columns if name not in (*by, *seed_columns)]
    shape_keys = [name for name in others if name in (*SIZES, "size")]
    settings = [name for name in others if name in KEYS or name.startswith("optim_args.") or name == names.get("batch")]
    tuned = [name for name in settings if name not in (*shape_keys, "exp_name", "out_dir", "wandb_run_name")]

    groups: dict[str, dict[Hashable, dict[str, Any]]] = defaultdict(dict)
    for number, row in enumerate(rows):
        setting = repr([row.get(name) for name in (*by, *shape_keys, *tuned, "n_params", "tokens")])
        seed = tuple(repr(row[name]) for name in seed_columns if row[name] is not None)
        earlier = groups[setting].setdefault(seed or number, row)  # Rows without a seed are independent runs.
        if earlier["loss"] != row["loss"]:
            differing = [name for name in others if name != "loss" and earlier[name] != row[name]]
            remedy = f"Add --by {differing[0]} if that tells variants apart" if differing else "Delete one"
            twice = describe_values({name: row[name] for name in (*by, *tuned, *seed_columns)})
            raise UserError(f"two rows with {twice} have different losses. {remedy}")
    trials = {}
    for runs in groups.values():
        first = next(iter(runs.values()))
        variant = {name: first[name] for name in by}
        known = [cost for cost in RUN_COSTS if all(_is_positive(row.get(cost)) for row in runs.values())]
        trial = Trial(
            variant=describe_values(variant),
            values={name: first[name] for name in tuned},
            losses={seed: row["loss"] for seed, row in runs.items()},
            shape=describe_values({name: first[name] for name in shape_keys}),
            n_params=first.get("n_params"),
            tokens=first.get("tokens"),
            costs={cost: {seed: row[cost] for seed, row in runs.items()} for cost in known},
        )
        trials[trial] = variant
    return dict(sorted(trials.items(), key=lambda pair: sum(pair[0].losses.values()) / len(pair[0].losses)))


def matching_variants(values: dict[Trial, dict[str, Any]], wanted: dict[str, str]) -> list[str]:
    """The variants that have the values of --baseline, given each trial's values."""

    def matches(own: dict[str, Any]) -> bool:
        return all(text.lower() == spell(own[key]).lower() or guess(text) == own[key] for key, text in wanted.items())

    found = list(dict.fromkeys(trial.variant for trial, own in values.items() if matches(own)))
    if not found:
        known = dict.fromkeys(" ".join(spell(own[key]) for key in wanted) for own in values.values())
        asked = " ".join(f"{key}={text}" for key, text in wanted.items())
        raise UserError(
            f"no setting with {asked} has all its seeds finished; those that have: {', '.join(known) or 'none'}"
        )
    return found


def _value(cell: str, decimal_comma: bool) -> Any:
    if decimal_comma and _is_positive(guess(cell.replace(",", "."))):
        cell = cell.replace(",", ".")
    return guess(cell) if cell else None


def _require_known(keys: Sequence[str], known: list[str], problem: str) -> None:
    for key in keys:
        if key not in known:
            hint = did_you_mean(key, known) if known else "they differ in their seeds at most"
            raise UserError(f"{problem} {key}; {hint}")


def _tuned_keys(results: Results, by: Sequence[str]) -> list[str]:
    """The learning rate, and the other axes that vary within a variant and are no size."""
    tuned = []
    for axis in results.free_axes:
        pairs = {(results.variant_name(group, by), repr(group.values[axis])) for group in results.groups}
        if axis not in (*by, *SIZES) and (axis == "lr" or len(pairs) > len(dict(pairs))):
            tuned.append(axis)
    return tuned


def _length(group: Group) -> tuple[int, ...]:
    settings = group.runs[0].summary["settings"]
    return tuple(settings.get(key) or 1 for key in ("steps_budget", "batch_size", "seq_len"))


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
