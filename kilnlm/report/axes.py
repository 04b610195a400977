"""What tells runs apart: their settings, their data, their parents and their initial weights.

An axis is one such difference. It becomes a column of the report's table.
"""

import re
from collections import defaultdict
from typing import Any

from kilnlm.files import checksum
from kilnlm.identity import CHECKSUM, CONFIG, TRAIN, Record, difference, fingerprint
from kilnlm.resolve import OPEN_KEYS
from kilnlm.settings import ALTERNATIVES, SEEDS, Values, default_of, flat

PARENT = "parent's "
OWN_CODE, EARLIER_CODE, MODEL_CONFIG = "kilnlm code", "earlier code", "model config"
# For each checksum of a run's identity: its column, and another column that replaces it if both divide the runs alike.
CONTENTS = {
    "train": ("data", "trainset_path"),
    "tokenizer": ("vocabulary", "data"),
    "init": ("first weights", "init_from"),
    "frozen": ("frozen models", "objective"),
    "code": ("plugin code", "plugins"),
    "kilnlm": (OWN_CODE, ""),
    "earlier code": (EARLIER_CODE, ""),
}


def short(value: Any) -> str:
    """Eight digits: the start of a checksum, or of the checksum of any other value."""
    return (value if isinstance(value, str) and value.isalnum() else checksum(value))[:8]


def columns_of(record: Record) -> Values:
    """A run's identity under the names of columns, without its seeds and what it was scored on.

    Its parent is described by the settings in which it differed, so that the branches of several seeds can be averaged.
    """
    identity = record.identity
    values = {name: value for name, value in identity.items() if not name.endswith(CHECKSUM) and name not in SEEDS}
    config = {name: values.pop(name) for name in list(values) if name.startswith(CONFIG)}
    config.pop(f"{CONFIG}transformers_version", None)
    values[MODEL_CONFIG] = short(fingerprint(config)) if config else None
    for name, (column, _) in CONTENTS.items():
        values[column] = short(identity[name + CHECKSUM]) if name + CHECKSUM in identity else None
    for generation, ancestor in enumerate(reversed(record.ancestry), 1):
        theirs = {"data" if name == TRAIN else name: value for name, value in ancestor.items()}
        prefix = PARENT * generation  # A grandparent's is "parent's parent's ".
        values |= {prefix + name: value for name, value in theirs.items() if name not in (*SEEDS, "lr_start")}
    return defaultdict(lambda: None, values)


def add_swept(runs: list[tuple[dict[str, Any], Values]], swept: list[str]) -> None:
    """Give each run its own value of every swept key, as it was written, whether or not that run's sweep varied it."""
    same_training = defaultdict(list)
    for summary, values in runs:
        same_training[fingerprint(values)].append((summary, values))
    for name in (name for name in swept if name not in SEEDS and name != "dtype"):
        for same in same_training.values():
            spellings = {repr(_swept(one, name)): _swept(one, name) for one, _ in same if name in one["swept"]}
            for summary, values in same:
                values[name] = _swept(summary, name)
                # One sweep may have written 3 warm-up steps of 6, and a later one 0.5. They are one setting.
                if name in (*OPEN_KEYS, "grad_accumulation_steps") and len(spellings) == 1:
                    (values[name],) = spellings.values()


def _swept(summary: dict[str, Any], name: str) -> Any:
    """A run's value of a swept key: as the user wrote it if that is known, and otherwise as it was resolved."""
    used = flat(summary["settings"]).get(name, default_of(name))
    if name in ("exp_name", "resume_exp_name") and used:
        return re.sub(r"/job_idx_\d+", "", str(used))
    if name not in (*OPEN_KEYS, "grad_accumulation_steps") or name == "steps_budget":
        return used
    written = summary["given"].get(name)
    return used if written is None else written


def choose_axes(runs: list[tuple[dict[str, Any], Values]], swept: list[str]) -> list[str]:
    """Every difference between the runs, except those that the user didn't write and that follow from the others."""
    names = list({name: None for _, values in runs for name in values})
    branches = [values for summary, values in runs if summary["parent"]]
    for name in sorted((name for name in names if name.startswith(PARENT)), key=len):
        for values in branches:  # Where a branch changed nothing, its parent had the same.
            values.setdefault(name, values[name.removeprefix(PARENT)])

    def varies(values: Any) -> bool:
        return len(set(map(repr, values))) > 1

    def n_groups(axes: list[str]) -> int:
        return len({repr([values[axis] for axis in axes]) for _, values in runs})

    def is_implied(name: str) -> bool:
        if name.startswith(PARENT):
            own = name.removeprefix(PARENT)
            copied = all(values[name] == values[own] for values in branches)
            return copied or own in ("step", *OPEN_KEYS) or not varies(values[name] for values in branches)
        implied_by = dict(CONTENTS.values())
        if name in implied_by:
            return implied_by[name] in axes
        if name == MODEL_CONFIG:
            return True
        group = next((group for group in ALTERNATIVES if name in group), (name,))
        written = ([summary["given"].get(key) for key in group if key not in swept] for summary, _ in runs)
        return name in OPEN_KEYS and name not in swept and not varies(written)

    differing = {name for _, values in runs for name in difference(runs[0][1], values)}
    axes = [name for name in names if name in differing]
    count = n_groups(axes)
    for name in reversed(axes):
        fewer = [axis for axis in axes if axis != name]
        if is_implied(name) and n_groups(fewer) == count:
            axes = fewer
    return axes
