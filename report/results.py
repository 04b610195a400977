"""The runs in a folder, grouped by their settings with the seeds together."""

import functools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from experiment.jobs import current_status, describe
from experiment.run_files import is_set_aside, read_evals, runs_below
from report.axes import choose_axes, tell_data_apart, values_of
from settings.config_file import SEEDS
from support.messages import UserError

SHAPE = ("d_model", "n_layers", "n_heads", "n_kv_heads")
SIZES = (*SHAPE, "steps_budget", "tokens_budget", "epochs", "resume_step")
# These often move with others. The table shows them, and plots don't take them for axes of their own.
COMPANIONS = ("n_kv_heads", "n_heads", "rest_optim")  # even where a sweep names them
DERIVED = ("lr_start", "lr_end", "warmup_steps", "cooldown_steps", *COMPANIONS, "vocab_size")
SCORES = re.compile(r"task/.*|(valid|eval)/(.*loss|accuracy)")  # those that get a column


@dataclass(frozen=True)
class Run:
    name: str
    path: Path
    status: str
    summary: dict[str, Any]
    values: dict[str, Any]

    @functools.cached_property
    def last_eval(self) -> dict[str, Any]:
        rows = (row for row in read_evals(self.path) if row["step"] == self.summary["step"])
        return next(rows, {"scores": {}, "scored": {}})

    @property
    def scores(self) -> dict[str, float]:
        """Of its last step: from training, or from `kilnlm eval --all`."""
        return self.summary.get("scores", {}) | self.last_eval["scores"]


@dataclass(frozen=True)
class Group:
    values: dict[str, Any]  # of the axes
    runs: list[Run]
    losses: list[float]  # of its finished runs
    pending: int = 0  # seeds of its sweep that have no run yet

    @property
    def complete(self) -> bool:
        """Only these are ranked: a mean over the seeds that didn't diverge would flatter."""
        return len(self.losses) == len(self.runs) and not self.pending

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses)

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.losses) if len(self.losses) > 1 else None

    def score(self, key: str) -> float | None:
        known = self.complete and all(key in run.scores for run in self.runs)
        return statistics.fmean(run.scores[key] for run in self.runs) if known else None

    @property
    def size(self) -> tuple[int, int]:
        """Parameters, and tokens when finished."""
        return self.runs[0].summary["n_params"], max(run.summary["tokens"] for run in self.runs)


@dataclass(frozen=True)
class Results:
    metric: str
    axes: list[str]
    groups: list[Group]  # the best first, and incomplete ones last
    free_axes: list[str] = field(default_factory=list)  # those that don't just follow the others
    notes: list[str] = field(default_factory=list)  # on what was left out

    @property
    def ranked(self) -> list[Group]:
        return [group for group in self.groups if group.complete]

    @functools.cached_property
    def score_keys(self) -> list[str]:
        keys = (key for group in self.ranked for run in group.runs for key in run.scores)
        return list(dict.fromkeys(key for key in keys if SCORES.fullmatch(key) and key != "valid/loss"))

    @functools.cached_property
    def _kinds(self) -> list[str]:
        """The axes that name something, such as an optimizer, and are no number to tune."""
        numbers = (int, float, type(None))
        return [axis for axis in self.free_axes if any(type(g.values[axis]) not in numbers for g in self.groups)]

    def variant(self, group: Group, by: Sequence[str] = ()) -> dict[str, Any]:
        return {axis: group.values[axis] for axis in by or self._kinds}

    def sizes(self, group: Group) -> dict[str, Any]:
        return {axis: group.values[axis] for axis in self.free_axes if axis in (*SIZES, "mup_base_width")}

    def free_values(self, group: Group) -> dict[str, Any]:
        return {axis: group.values[axis] for axis in self.free_axes}

    def best_by_size(self) -> dict[tuple[int, int], Group]:
        return dict(sorted({group.size: group for group in reversed(self.ranked)}.items()))

    def warnings(self, by: Sequence[str] = ()) -> list[str]:
        lines = list(self.notes)
        runs = [run for group in self.groups for run in group.runs]
        if self.metric == "valid/loss":
            scored = [run.summary for run in runs if run.status == "finished"]
            digests = [one["data"].get("valid_digest") for one in scored]
            differences = {
                "validset_path's tokens": set(digests) - {None},
                "validset_path": {repr(one["settings"].get("validset_path")) for one in scored if None in digests},
                "valid_tokens": {one["settings"].get("valid_tokens") for one in scored},
                "seq_len": {one["settings"].get("seq_len") for one in scored},
            }
            names = (name for name, values in differences.items() if len(values) > 1)
            lines += [f"the runs differ in {name}, so their losses may not be comparable" for name in names]
        inputs = {
            pair for run in runs for pair in (run.summary["data"].get("scored", {}) | run.last_eval["scored"]).items()
        }
        for name, count in sorted(Counter(name for name, _ in inputs).items()):
            lines += [f"the runs differ in what {name} was scored on, so it may not be comparable"] * (count > 1)
        if "data" in self.axes:
            lines.append("the runs differ in their training data")
        if self.metric == "train/loss":
            lines.append("not every run was validated, so this compares the noisy loss of the last update")
        # The worst first, so that the best stays.
        bests = {repr((self.variant(group, by), self.sizes(group))): group for group in reversed(self.ranked)}
        for best in sorted(bests.values(), key=lambda group: (group.size, group.loss)):
            lines += filter(None, (self._edge(best, axis) for axis in self.free_axes if axis not in (*SIZES, *by)))
        return lines

    def _edge(self, best: Group, axis: str) -> str | None:
        others = [name for name in self.free_axes if name != axis]
        line = [g.values[axis] for g in self.groups if all(g.values[name] == best.values[name] for name in others)]
        if not all(type(value) in (int, float) for value in line) or len(line := sorted(set(line))) < 2:
            return None
        side = {line[0]: "lowest", line[-1]: "highest"}.get(best.values[axis])
        if not side or not best.values[axis]:  # There is nothing below 0 to try.
            return None
        edge, inner = line[:2] if side == "lowest" else line[:-3:-1]
        advice = ""
        if axis.endswith("lr") and inner:
            advice = ": add " + " and ".join(f"{edge * (edge / inner) ** power:.3g}" for power in (1, 2))
        return f"the best {axis} is the {side} tried, at the grid's edge ({describe(best.values)}){advice}"


def decayed(groups: list[Group]) -> list[Group]:
    """A run that never cooled down is not on the curve of those that did."""
    return [g for g in groups if g.runs[0].summary["settings"]["scheduler"] not in (None, "warmup_constant")] or groups


def without_worst(results: Results, count: int) -> Results:
    return replace(results, groups=results.ranked[: max(len(results.ranked) - count, 0)])


def final_loss(summary: dict[str, Any], metric: str) -> float | None:
    """In format version 1, a run that was extended without validation kept its earlier loss."""
    return None if metric == "valid/loss" and summary["settings"].get("eval") is False else summary[metric]


def collect(root: Path) -> Results:
    notes: list[str] = []
    found = dict(runs_below(root, lambda path, reason: notes.append(f"left out {path}: {reason}")))
    if aside := [path for path in found if is_set_aside(path.relative_to(root))]:
        notes.append(f"left out as set aside: {', '.join(str(path.relative_to(root)) for path in aside)}")
    if not (found := {path: found[path] for path in found if path not in aside}):
        raise UserError("\n".join([f"there are no runs {'that can be compared ' * bool(notes)}in {root}", *notes]))
    swept = list({key: None for summary in found.values() for key in summary.get("swept", {})})
    pairs = [(summary, values_of(summary, swept)) for summary in found.values()]
    tell_data_apart(pairs)
    axes = choose_axes(pairs, swept)
    runs = [
        Run("/".join(path.relative_to(root).parts) or root.resolve().name, path, current_status(path, pair[0]), *pair)
        for path, pair in zip(found, pairs, strict=True)
    ]
    validated = all(final_loss(run.summary, "valid/loss") is not None for run in runs if run.status == "finished")
    metric = "valid/loss" if validated else "train/loss"

    members: dict[tuple[str, int], list[Run]] = defaultdict(list)
    copies: Counter[str] = Counter()
    for run in runs:
        # A second run of the same seed is no new seed: it differs in something unseen.
        copies[twin := _key(run, axes) + repr([run.summary["settings"].get(name) for name in SEEDS])] += 1
        members[_key(run, axes), copies[twin]].append(run)
    expected = _seeds_expected(runs, root, notes)
    groups = [
        Group(
            {axis: same[0].values[axis] for axis in axes},
            same,
            [run.summary[metric] for run in same if run.status == "finished"],
            max(max(expected[run.name] for run in same) - len(same), 0),
        )
        for same in members.values()
    ]
    groups.sort(key=lambda group: group.loss if group.complete else float("inf"))
    return Results(metric, axes, groups, _free(runs, axes, swept), notes)


def _seeds_expected(runs: list[Run], root: Path, notes: list[str]) -> dict[str, int]:
    """A job of format version 1 doesn't know its sweep's size, so there the seeds of the other jobs have to tell."""
    sweeps, expected = defaultdict(list), dict.fromkeys((run.name for run in runs), 1)
    for run in runs:  # A report on one job's folder isn't waiting for the others.
        parts = [part.startswith("job_idx_") for part in run.path.relative_to(root).parts]
        if parts[-1:] == [True]:
            sweeps[run.path.parent].append(run)
        elif any(parts):  # a sweep's cooldown, in its parent's folder
            expected[run.name] = (run.summary.get("sweep_size") or [1])[-1]
    for folder, jobs in sweeps.items():
        seen = len({repr([job.summary.get("swept", {}).get(name) for name in SEEDS]) for job in jobs})
        sizes = [job.summary.get("sweep_size") or [0, seen] for job in jobs]
        expected |= {job.name: size[-1] for job, size in zip(jobs, sizes, strict=True)}
        if (n_jobs := max(size[0] for size in sizes)) > len(jobs):
            notes.append(f"{n_jobs - len(jobs)} of the {n_jobs} jobs of {folder} have no run here yet")
    return expected


def _key(run: Run, axes: list[str]) -> str:
    return repr([run.values[axis] for axis in axes])


def _free(runs: list[Run], axes: list[str], swept: list[str]) -> list[str]:
    n_groups = len({_key(run, axes) for run in runs})
    for name in (name for name in (*DERIVED, "steps_budget") if name not in swept or name in COMPANIONS):
        fewer = [axis for axis in axes if axis != name]
        if len({_key(run, fewer) for run in runs}) == n_groups:
            axes = fewer
    return axes
