"""What tells runs apart: their settings, their data, their parents and their first weights."""

from collections import defaultdict
from typing import Any

from experiment.differences import DATA
from experiment.record import OPEN_KEYS, Record
from settings.config_file import SEEDS
from settings.keys import ALTERNATIVES, EXECUTION

PARENT = "parent's "
Values = dict[str, Any]


def values_of(summary: dict[str, Any], swept: list[str]) -> Values:
    """A key that a run doesn't have is None."""
    record = Record.from_json(summary)
    stored = record.settings.to_dict(dotted=True)
    values = {name: stored.get(name) for name in (*swept, *(k for k in stored if record.kind_of(k) != EXECUTION))}
    values |= {"dtype": summary["hardware"]["dtype"]} | summary.get("swept", {})
    values |= {"data": record.data.fingerprint, "first weights": record.init_digest and record.init_digest[:8]}
    values["plugin files"] = " ".join(sorted(digest[:8] for digest in record.plugins.values())) or None
    for generation, ancestor in enumerate(reversed(record.ancestry or _first_start(summary, record)), 1):
        theirs = {"data" if name == DATA else name: value for name, value in ancestor.items()}
        values |= {
            PARENT * generation + name: value for name, value in theirs.items() if name not in (*SEEDS, "lr_start")
        }
    return defaultdict(lambda: None, {name: value for name, value in values.items() if name not in SEEDS})


def tell_data_apart(runs: list[tuple[dict[str, Any], Values]]) -> None:
    """By their whole contents, where every run of one fingerprint has recorded those."""
    facts = [Record.from_json(summary).data for summary, _ in runs]
    unknown = {one.fingerprint for one in facts if not one.digests}
    for one, (_, values) in zip(facts, runs, strict=True):
        values["data"] = one.fingerprint if one.fingerprint in unknown else one.digest


def choose_axes(runs: list[tuple[dict[str, Any], Values]], swept: list[str]) -> list[str]:
    """Every difference, but for those that the user didn't cause and that follow from the others."""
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
        if name in ("data", "plugin files", "first weights"):
            paths = {"data": "trainset_path", "plugin files": "plugins", "first weights": "init_from"}
            return paths[name] in axes
        group = next((group for group in ALTERNATIVES if name in group), (name,))
        written = ([_as_written(summary, key) for key in group if key not in swept] for summary, _ in runs)
        return name in OPEN_KEYS and name not in swept and not varies(written)

    axes = [name for name in names if varies(values[name] for _, values in runs)]
    count = n_groups(axes)
    for name in reversed(axes):
        if is_implied(name) and n_groups(fewer := [axis for axis in axes if axis != name]) == count:
            axes = fewer
    return axes


def _as_written(summary: dict[str, Any], key: str) -> Any:
    if "given" in summary:
        return summary["given"].get(key)
    return summary["given_warmup"] if key == "warmup_steps" else summary["settings"].get(key)


def _first_start(summary: dict[str, Any], record: Record) -> list[Values]:
    """All that a branch of format version 1 knows of its parent."""
    if not record.parent or not summary["starts"]:
        return []
    changes = summary["starts"][0]["changes"].items()
    return [{"step": record.parent.step} | {k: pair[0] for k, pair in changes if record.kind_of(k) != EXECUTION}]
