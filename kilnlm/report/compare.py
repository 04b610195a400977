"""--by and --baseline: each variant at its own best settings, and what it saves on the way to another's loss."""

import dataclasses
import math
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from kilnlm.messages import UserError, did_you_mean
from kilnlm.report.curves import COLUMNS, COSTS, mean_curve
from kilnlm.report.results import SCORED_ON, SHAPE, Group, Results, decayed
from kilnlm.settings.keys import spell
from kilnlm.settings.values import guess
from kilnlm.sweeps.jobs import describe

SAME_TOKENS = 1.02  # Batches of other sizes round a budget differently.


@dataclass(frozen=True)
class Entry:
    group: Group
    variant: str
    shape: str  # Entries of one shape and budget, scored on the same tokens, are compared with each other.
    budget: int
    cells: dict[str, Any] = dataclasses.field(default_factory=dict)


def best_of_each(results: Results, by: list[str]) -> list[Entry]:
    if unknown := [key for key in by if key not in results.axes]:
        hint = did_you_mean(unknown[0], results.axes) if results.axes else "they differ in their seeds at most"
        raise UserError(f"the runs don't differ in {unknown[0]}; {hint}")
    budgets: dict[int, int] = {}
    for tokens in sorted({group.size[1] for group in results.ranked}):
        last = max(budgets.values(), default=0)
        budgets[tokens] = last if tokens <= SAME_TOKENS * last else tokens
    best: dict[tuple[str, str, int, int], Entry] = {}
    for group in results.ranked:
        variant = describe({key: group.values[key] for key in by})
        fixed = [key for key in group.values if key == SCORED_ON or (key in SHAPE and key not in by)]
        shape = describe({key: group.values[key] for key in fixed})
        entry = Entry(group, variant, shape, budgets[group.size[1]])
        best.setdefault((variant, shape, group.size[0], entry.budget), entry)
    parts = list(dict.fromkeys(group.values.get(SCORED_ON) for group in results.ranked))
    entries = sorted(best.values(), key=lambda entry: (entry.budget, entry.shape, entry.group.loss))
    entries.sort(key=lambda entry: parts.index(entry.group.values.get(SCORED_ON)))
    for entry in entries:
        peers = [other for other in entries if (other.shape, other.budget) == (entry.shape, entry.budget)]
        entry.cells.update(_standing(entry, peers))
    return entries


def _standing(entry: Entry, peers: list[Entry]) -> dict[str, Any]:
    """The best is held against the second, and every other against the best."""
    cells = {
        "rank": 1 + [peer is entry for peer in peers].index(True),
        "behind": entry.group.loss - peers[0].group.loss,
    }
    if not (other := next((peer for peer in peers if peer is not entry), None)):
        return cells | {"difference": None}
    if entry.group.spread is None or other.group.spread is None:
        return cells | {"difference": "one seed: spread unknown"}
    within = abs(entry.group.loss - other.group.loss) <= math.hypot(entry.group.spread, other.group.spread)
    return cells | {"difference": "within the spread" if within else "beyond the spread"}


def add_savings(entries: list[Entry], results: Results, key: str, value: str) -> None:
    """Each entry gets the baseline's cost over its own variant's, for the baseline's loss at that entry's budget."""
    baselines = [entry for entry in entries if _means(value, entry.group.values[key])]
    if not baselines:
        known = ", ".join(dict.fromkeys(spell(entry.group.values[key]) for entry in entries)) or "none"
        raise UserError(f"no setting with {key}={value} has all its seeds finished; those that have: {known}")
    for entry in entries:
        peers = (other for other in baselines if (other.shape, other.budget) == (entry.shape, entry.budget))
        costs, source = None, "no baseline at this budget"
        if all(one.group.values.get(SCORED_ON) != entry.group.values.get(SCORED_ON) for one in baselines):
            source = "no baseline was scored on these tokens"
        if baseline := next(peers, None):
            same = (entry.variant, entry.shape, entry.group.size[0])
            own = [other.group for other in entries if (other.variant, other.shape, other.group.size[0]) == same]
            costs, source = _cost_of(baseline.group.loss, decayed(own), results.metric)
            if baseline is entry:
                costs, source = final_costs(entry.group), "the baseline"
        ratios = final_costs(baseline.group) / costs if baseline and costs is not None else [math.nan] * len(COSTS)
        for cost, ratio in zip(COSTS, ratios, strict=True):
            entry.cells[f"{cost} saving"] = float(ratio) if math.isfinite(ratio) else None
        entry.cells["saving from"] = source


def _cost_of(target: float, groups: list[Group], metric: str) -> tuple[np.ndarray | None, str]:
    """`groups` are in the order of their budgets."""
    finals = np.array([[*final_costs(group), group.loss] for group in groups])
    if not (reached := finals[:, -1] <= target).any():
        return None, "never reached"
    if (first := int(reached.argmax())) > 0:
        return _between(finals[first - 1], finals[first], target), "finished runs"
    curve = mean_curve([run.curves()[metric] for run in groups[0].runs])
    points = np.vstack([curve[:, [*map(COLUMNS.index, COSTS), COLUMNS.index("loss")]], finals[:1]])
    if (first := int((points[:, -1] <= target).argmax())) == 0:
        return points[0, :-1], "at least: reached before its first validation"
    return _between(points[first - 1], points[first], target), "estimate: mid-schedule"


def _between(above: np.ndarray, below: np.ndarray, target: float) -> np.ndarray:
    """The loss is taken to be linear in the logarithm of each cost."""
    share = (above[-1] - target) / (above[-1] - below[-1])
    return above[:-1] ** (1 - share) * below[:-1] ** share


def final_costs(group: Group) -> np.ndarray:
    def cost(run: Any, name: str) -> float:
        if name == "seconds" and name not in run.summary:
            return max(run.curves()["train/loss"][:, COLUMNS.index(name)], default=0) or math.nan
        return run.summary.get(name) or math.nan

    return np.array([statistics.median(cost(run, name) for run in group.runs) for name in COSTS])


def _means(text: str, value: Any) -> bool:
    return text.lower() == spell(value).lower() or guess(text) == value
