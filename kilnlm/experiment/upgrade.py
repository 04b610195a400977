"""Bring what earlier releases stored up to today's format, as it is read. Nothing on disk is changed.

Two facts can't be filled in, because they were never recorded. A branch of format 1 has no `parent_digest`, and a run
of format 1 or 2 has no `code`. Both stay None, and branches.py and identity.py say what they rely on instead.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

from kilnlm.experiment.record import OPEN_KEYS
from kilnlm.settings.fields import EXECUTION
from kilnlm.settings.keys import KEYS

Json = dict[str, Any]


def upgrade(stored: Json, read_metrics: Callable[[], list[Json]]) -> Json:
    """The contents of a summary.json or a checkpoint.json, with the fields that later releases added."""
    new = dict(stored)
    for field in ("settings", "own_kinds", "swept"):
        if stored.get(field):
            new[field] = _without_name_clashes(stored[field], stored)
    if stored.get("ancestry"):
        new["ancestry"] = [_without_name_clashes(ancestor, stored) for ancestor in stored["ancestry"]]
    if "began_in_format" not in stored:
        new["began_in_format"] = 2 if stored.get("roles_by_use") else 1
    if "given" not in stored:
        new["given"] = _settings_as_written(stored)
    if "seconds" not in stored:
        rows = with_seconds(row for row in read_metrics() if row["step"] <= stored["step"])
        if rows:
            new["seconds"] = rows[-1]["seconds"]

    is_summary = "starts" in stored
    if is_summary:
        new.setdefault("swept", {})
        if stored["parent"] and stored["starts"] and not stored.get("ancestry"):
            new["ancestry"] = [_parent_from_first_start(stored)]
        settings = stored["settings"]
        if stored["format_version"] == 1 and (settings.get("eval") is False or not settings.get("validset_path")):
            new["valid/loss"] = None  # A run that was extended without validation kept its earlier loss.
    return new


def with_seconds(rows: Iterable[Json]) -> list[Json]:
    """Rows of metrics.jsonl, each with `seconds`. Format 1 didn't log that, so it is worked out from the speeds."""
    upgraded = []
    tokens, seconds = 0, 0.0
    for row in rows:
        if type(row.get("seconds")) is not float:
            speed = row.get("tokens_per_s")
            if type(speed) is not float or not speed:
                speed = math.inf
            row = row | {"seconds": seconds + (row["tokens"] - tokens) / speed}
        upgraded.append(row)
        tokens, seconds = row["tokens"], row["seconds"]
    return upgraded


def _without_name_clashes(values: Json, stored: Json) -> Json:
    """If a plugin declared a setting whose name kilnlm has taken since, its value is kept as `plugin_<name>`."""
    taken = KEYS.keys() & stored.get("own_kinds", {})
    return {f"plugin_{name}" if name in taken else name: value for name, value in values.items()}


def _settings_as_written(stored: Json) -> Json:
    """Format 1 kept the written value of only the warm-up and the swept keys. The others are taken as resolved."""
    values = {key: stored["settings"].get(key) for key in OPEN_KEYS} | {"warmup_steps": stored["given_warmup"]}
    return values | {key: value for key, value in stored.get("swept", {}).items() if key in OPEN_KEYS}


def _parent_from_first_start(summary: Json) -> Json:
    """A branch of format 1 recorded its parent's settings only as the changes that its first start made."""
    parent = {"step": summary["parent"]["step"]}
    for name, (old_value, _) in summary["starts"][0]["changes"].items():
        key = KEYS.get(name.partition(".")[0])
        if not key or key.kind != EXECUTION:
            parent[name] = old_value
    return parent
