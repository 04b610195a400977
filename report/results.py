"""The runs in a folder, grouped by their settings with the seeds together."""

import dataclasses
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiment.jobs import current_status, describe
from experiment.record import Record
from experiment.run_folder import is_set_aside, runs_below
from settings.keys import EXECUTION
from support.messages import UserError

SEEDS = ("seed", "sampler_seed")
SIZES = ("d_model", "n_layers", "n_heads", "n_kv_heads", "steps_budget", "tokens_budget", "epochs", "resume_step")
# These often follow from others, and then are no axis. The first to go comes first.
DERIVED = ("lr_start", "lr_end", "warmup_steps", "cooldown_steps", "n_kv_heads", "n_heads", "vocab_size")


@dataclass(frozen=True)
class Run:
    name: str
    path: Path
    status: str
    summary: dict[str, Any]
    values: dict[str, Any]


@dataclass(frozen=True)
class Group:
    values: dict[str, Any]  # of the axes
    runs: list[Run]
    losses: list[float]  # of its finished runs

    @property
    def complete(self) -> bool:
        """Only these are ranked: a mean over the seeds that didn't diverge would flatter."""
        return len(self.losses) == len(self.runs)

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses)

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.losses) if len(self.losses) > 1 else None

    @property
    def size(self) -> tuple[int, int]:
        """Parameters, and tokens when finished."""
        return self.runs[0].summary["n_params"], max(run.summary["tokens"] for run in self.runs)


@dataclass(frozen=True)
class Results:
    metric: str
    axes: list[str]
    groups: list[Group]  # the best first, and incomplete ones last

    @property
    def ranked(self) -> list[Group]:
        return [group for group in self.groups if group.complete]

    def best_by_size(self) -> dict[tuple[int, int], Group]:
        return dict(sorted({group.size: group for group in reversed(self.ranked)}.items()))

    def warnings(self) -> list[str]:
        lines = []
        runs = [run for group in self.groups for run in group.runs]
        for key in ("validset_path", "valid_tokens") if self.metric == "valid/loss" else ():
            if len({run.summary["settings"][key] for run in runs}) > 1:
                lines.append(f"the runs differ in {key}, so their losses may not be comparable")
        if self.metric == "train/loss":
            lines.append("not every run was validated, so this compares the noisy loss of the last update")
        for best in self.best_by_size().values():
            lines += filter(None, (self._edge(best, axis) for axis in self.axes if axis not in SIZES))
        return lines

    def _edge(self, best: Group, axis: str) -> str | None:
        line = [g.values[axis] for g in self.groups if g.values | {axis: None} == best.values | {axis: None}]
        if len(line) < 2 or not all(type(value) in (int, float) for value in line):
            return None
        side = {min(line): "lowest", max(line): "highest"}.get(best.values[axis])
        if not side or not best.values[axis]:  # There is nothing below 0 to try.
            return None
        return f"the best {axis} is the {side} tried, at the grid's edge ({describe(best.values)})"


def collect(root: Path) -> Results:
    runs = []
    for path, summary in runs_below(root):
        parts = path.relative_to(root).parts
        if not is_set_aside(path.relative_to(root)):
            name = "/".join(parts) or root.resolve().name
            runs.append(Run(name, path, current_status(path, summary), summary, {}))
    if not runs:
        raise UserError(f"there are no runs in {root}")
    swept = {key: None for run in runs for key in run.summary.get("swept", {})}
    runs = [dataclasses.replace(run, values=_values(run, list(swept))) for run in runs]
    axes = _axes(runs, list(swept))
    finished = [run for run in runs if run.status == "finished"]
    metric = "valid/loss" if all(run.summary["valid/loss"] is not None for run in finished) else "train/loss"

    members: dict[tuple[str, int], list[Run]] = defaultdict(list)
    copies: Counter[str] = Counter()
    for run in runs:
        # A second run of the same seed is no new seed: it differs in something unseen, such as its parent.
        copies[twin := _key(run, axes) + repr([run.summary["settings"][name] for name in SEEDS])] += 1
        members[_key(run, axes), copies[twin]].append(run)
    groups = [
        Group({a: same[0].values[a] for a in axes}, same, [r.summary[metric] for r in same if r.status == "finished"])
        for same in members.values()
    ]
    return Results(metric, axes, sorted(groups, key=lambda group: group.loss if group.complete else float("inf")))


def _values(run: Run, swept: list[str]) -> dict[str, Any]:
    record = Record.from_json(run.summary)
    stored = record.settings.to_dict(dotted=True)
    names = [*swept, *(name for name in stored if record.kind_of(name) != EXECUTION)]
    values = defaultdict(lambda: None, {name: stored.get(name) for name in names if name not in SEEDS})
    values["plugin files"] = " ".join(sorted(digest[:8] for digest in record.plugins.values())) or None
    values["data"] = record.data.fingerprint
    return values | {name: value for name, value in run.summary.get("swept", {}).items() if name not in SEEDS}


def _key(run: Run, axes: list[str]) -> str:
    return repr([run.values[axis] for axis in axes])


def _axes(runs: list[Run], swept: list[str]) -> list[str]:
    axes = [
        name
        for name in {name: None for run in runs for name in run.values}
        if len({repr(run.values[name]) for run in runs}) > 1
    ]
    n_groups = len({_key(run, axes) for run in runs})
    for name in (
        name for name in (*DERIVED, "steps_budget", "data", "plugin files") if name not in swept or "heads" in name
    ):
        fewer = [axis for axis in axes if axis != name]
        if len({_key(run, fewer) for run in runs}) == n_groups:
            axes = fewer
    return axes
