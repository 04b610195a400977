"""The runs in a folder, grouped by their settings with the seeds together."""

import functools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from kilnlm.identity import Record
from kilnlm.log import is_current
from kilnlm.messages import UserError
from kilnlm.report.axes import EARLIER_CODE, OWN_CODE, add_swept, choose_axes, columns_of, short
from kilnlm.report.curves import read_curves
from kilnlm.report.seeds import Needs, Sweeps, are_copies, read_sweeps, seeds_of
from kilnlm.report.study import Study, read_study
from kilnlm.run_folder import current_status, failure_cause, is_set_aside, read_evals, runs_below
from kilnlm.settings import describe_values

Labels = dict[str, str]  # Short checksums, by what they are of.

SCORED_ON = "scored on"  # the axis of what the ranked loss was measured on
STUDY_VARIANT = "study variant"  # the axis of the baseline and the ideas, in the folder of `kilnlm compare`
SHAPE = ("d_model", "n_layers", "n_heads", "n_kv_heads")
SIZES = (*SHAPE, "steps_budget", "tokens_budget", "tokens_per_param", "epochs", "resume_step")
# These often move with others. The table shows them, and plots don't take them for axes of their own.
COMPANIONS = ("n_kv_heads", "n_heads", "rest_optim")  # even where a sweep names them
DERIVED = ("lr_start", "lr_end", "warmup_steps", "cooldown_steps", *COMPANIONS, "vocab_size")
SCORES = re.compile(r"task/.*|(valid|eval)/(.*loss|accuracy)")  # those that get a column


@dataclass(frozen=True)
class ReportedRun:
    """One run's folder, as the report reads it."""

    name: str
    path: Path
    status: str
    summary: dict[str, Any]
    values: dict[str, Any]
    labels: Labels  # of its identity
    evals: list[dict[str, Any]]  # what `kilnlm eval --all` has kept
    mixed: frozenset[str]  # the tasks and named sets that the report's runs were not all scored on alike

    @functools.cached_property
    def scores(self) -> dict[str, float | None]:
        """The scores of its last step, from training, or from `kilnlm eval --all`."""
        scores = {self._column(key, self.labels): value for key, value in self.summary.get("scores", {}).items()}
        for row in self._later():
            if row["step"] == self.summary["step"]:
                scores |= row["scores"]
        return scores

    def curves(self) -> dict[str, np.ndarray]:
        """Its curves, without the points that were scored on other tokens, before a later start changed those."""

        def name_of(key: str, step: int) -> str | None:
            return self._column(key, self.labels) if is_current(key, step, self.summary["starts"]) else None

        return read_curves(self.path, self._later(), name_of)

    def _later(self) -> list[dict[str, Any]]:
        return [
            row | {"scores": {self._column(key, _labels_of(row)): value for key, value in row["scores"].items()}}
            for row in self.evals
        ]

    def _column(self, key: str, labels: Labels) -> str:
        return f"{key} @{labels.get(source_of(key))}" if source_of(key) in self.mixed else key


@dataclass(frozen=True)
class Group:
    """One setting: the runs that differ only in their seeds."""

    values: dict[str, Any]  # of the axes
    runs: list[ReportedRun]
    counted: list[ReportedRun]  # the finished runs with a loss; runs that came out the same count once
    losses: list[float]  # of the counted runs
    missing: Counter[str] = field(default_factory=Counter)  # the statuses of the seeds that it lacks

    @property
    def complete(self) -> bool:
        """Whether it can be ranked. A mean over just the seeds that didn't diverge would be too good."""
        return bool(self.losses) and not self.missing and all(run.status == "finished" for run in self.runs)

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses)

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.losses) if len(self.losses) > 1 else None

    def score(self, key: str) -> float | None:
        """A score's mean over the seeds. If they were scored on different items, only those of `key` count."""
        values = [run.scores[key] for run in self.counted if key in run.scores]
        everywhere = all(_plain(key) in map(_plain, run.scores) for run in self.counted)
        if not self.complete or not everywhere or not values or None in values:
            return None
        return statistics.fmean(value for value in values if value is not None)

    @property
    def size(self) -> tuple[int, int]:
        """Parameters, and tokens when finished."""
        return self.runs[0].summary["n_params"], max(run.summary["tokens"] for run in self.runs)


@dataclass(frozen=True)
class Results:
    """All settings below a folder. `metric` is the loss that ranks them, and `axes` are what they differ in."""

    metric: str
    axes: list[str]
    groups: list[Group]  # by what they were scored on, and there the best first and incomplete ones last
    free_axes: list[str] = field(default_factory=list)  # those that don't just follow the others
    notes: list[str] = field(default_factory=list)  # on what was left out, and on jobs that failed
    study: Study | None = None
    label: str = ""  # of a part, where there are several

    @functools.cached_property
    def parts(self) -> list["Results"]:
        """The results, divided by what they were scored on. Each part is ranked, fitted and drawn separately."""
        if SCORED_ON not in self.axes:
            return [self]
        alike = defaultdict(list)
        for group in self.groups:
            alike[group.values[SCORED_ON]].append(group)
        parts = []
        for label, groups in alike.items():
            free = [axis for axis in self.free_axes if len({repr(group.values[axis]) for group in groups}) > 1]
            parts.append(replace(self, groups=groups, free_axes=free, label=f"{SCORED_ON} {label or 'nothing'}"))
        return parts

    @property
    def ranked(self) -> list[Group]:
        return [group for group in self.groups if group.complete]

    @functools.cached_property
    def score_keys(self) -> list[str]:
        keys = (key for group in self.ranked for run in group.runs for key in run.scores)
        return list(dict.fromkeys(key for key in keys if SCORES.fullmatch(_plain(key)) and key != "valid/loss"))

    @functools.cached_property
    def _kinds(self) -> list[str]:
        """The axes that name something, such as an optimizer, and are no number to tune."""
        numbers = (int, float, type(None))
        return [axis for axis in self.free_axes if any(type(g.values[axis]) not in numbers for g in self.groups)]

    def variant(self, group: Group, by: Sequence[str] = ()) -> dict[str, Any]:
        return {axis: group.values[axis] for axis in by or self._kinds}

    def variant_name(self, group: Group, by: Sequence[str] = ()) -> str:
        return group.values[STUDY_VARIANT] if STUDY_VARIANT in by else describe_values(self.variant(group, by))

    def sizes(self, group: Group) -> dict[str, Any]:
        return {axis: group.values[axis] for axis in self.free_axes if axis in (*SIZES, "mup_base_width")}

    def free_values(self, group: Group) -> dict[str, Any]:
        return {axis: group.values[axis] for axis in self.free_axes}

    def warnings(self) -> list[str]:
        lines = list(self.notes)
        if len(self.parts) > 1:
            lines.append(
                "the runs were scored on different tokens or objectives, so each set is ranked, fitted and drawn apart"
            )
            lines += [part._what_it_was_scored_on() for part in self.parts]
        for name in sorted(self.groups[0].runs[0].mixed):
            lines.append(f"the runs differ in what {name} was scored on, so each version has columns of its own")
        for group in self.ranked:
            names = " ".join(run.name for run in group.runs)
            if len(group.counted) < len(group.runs):
                lines.append(
                    f"the seeds of {names} gave the same losses, so they count as {len(group.counted)}: "
                    "vary sampler_seed, or leave it null"
                )
            for key in (key for key in self.score_keys if group.score(key) is not None):
                having = [run.name for run in group.counted if key in run.scores]
                if len(having) < len(group.counted):
                    lines.append(f"in the row of {names}, {key} is that of {' '.join(having)} alone")
        if OWN_CODE in self.axes:
            lines.append("the runs were trained by different versions of kilnlm's code")
        if "data" in self.axes:
            lines.append("the runs differ in their training data")
        if self.metric == "train/loss":
            lines.append("no run was validated, so this compares the noisy loss of the last update")
        return lines

    def _what_it_was_scored_on(self) -> str:
        run = self.groups[0].runs[0]
        if run.values[SCORED_ON] is None:
            return f"  {self.label}: these runs had no validation, and are not ranked"
        keys = ["trainset_path"] if self.metric == "train/loss" else ["validset_path", "valid_tokens"]
        settings = {key: run.summary["settings"].get(key) for key in (*keys, "seq_len", "intra_doc_masking")}
        if run.summary["data"].get("objective"):  # Its validation loss is that objective's own, and no cross-entropy.
            settings["objective"] = run.summary["settings"]["objective"]
        return f"  {self.label}: as {run.name}, with {describe_values(settings)}"

    def edge_warnings(self, by: Sequence[str]) -> list[str]:
        """A warning for each best setting that lies at the edge of its grid."""
        lines: list[str] = []
        # The worst first, so that the best stays.
        bests = {repr((self.variant(group, by), self.sizes(group))): group for group in reversed(self.ranked)}
        for best in sorted(bests.values(), key=lambda group: (group.size, group.loss)):
            lines += filter(None, (self._edge(best, axis) for axis in self.free_axes if axis not in (*SIZES, *by)))
        return lines

    def _edge(self, best: Group, axis: str) -> str | None:
        others = [name for name in self.free_axes if name != axis]
        line = [g.values[axis] for g in self.groups if all(g.values[name] == best.values[name] for name in others)]
        if not all(type(value) in (int, float) for value in line) or len(set(line)) < 2:
            return None
        line = sorted(set(line))
        side = {line[0]: "lowest", line[-1]: "highest"}.get(best.values[axis])
        if not side or not best.values[axis]:  # There is nothing below 0 to try.
            return None
        edge, inner = (line[0], line[1]) if side == "lowest" else (line[-1], line[-2])
        advice = ""
        if axis.endswith("lr") and inner:
            advice = ": add " + " and ".join(f"{edge * (edge / inner) ** power:.3g}" for power in (1, 2))
        return f"the best {axis} is the {side} tried, at the grid's edge ({describe_values(best.values)}){advice}"


def decayed(groups: list[Group]) -> list[Group]:
    """The groups whose learning rate decayed, if there are any. The others are not on the same scaling curve."""
    return [group for group in groups if has_decayed(group)] or groups


def has_decayed(group: Group) -> bool:
    return group.runs[0].summary["settings"]["scheduler"] not in (None, "warmup_constant")


def source_of(key: str) -> str:
    """The task or validation set that a score is of."""
    return key.rpartition("/")[0]


def collect(root: Path) -> Results:
    """Read every run below `root`, and group the runs by their settings."""
    notes: list[str] = []
    found = dict(runs_below(root, lambda path, reason: notes.append(f"left out {path}: {reason}")))
    if aside := [path for path in found if is_set_aside(path.relative_to(root))]:
        notes.append(f"left out as set aside: {', '.join(_name(path, root) for path in aside)}")
    found = {path: summary for path, summary in found.items() if path not in aside}
    study = read_study(root)
    if study and (others := [path for path in found if not study.place(path)]):
        notes.append(f"left out {len(others)} run(s) that are no longer part of the study")
        found = {path: summary for path, summary in found.items() if path not in others}
    sweeps = read_sweeps(root, found)
    if sweeps.surplus:
        names = ", ".join(_name(path, root) for path in sweeps.surplus)
        notes.append(f"left out, as their seeds are no longer in the sweep and not every setting has them: {names}")
        for path in sweeps.surplus:
            del found[path]
    notes += [*sweeps.notes, *_failures(root, found, sweeps)]
    if not found:
        raise UserError("\n".join([f"there are no runs that can be compared in {root}", *notes]))

    runs = _read_runs(root, found)
    pairs = [(run.summary, run.values) for run in runs]
    may_mix = study and any(run.summary["settings"].get("allow_changed_plugins") for run in runs)
    if may_mix and len({(run.values.pop(OWN_CODE), run.values.pop(EARLIER_CODE)) for run in runs}) > 1:
        notes.append("allow_changed_plugins=true has let this study mix runs of several versions of the code")
    add_swept(pairs, sweeps.axes)
    axes = choose_axes(pairs, sweeps.axes)
    if study:
        axes = [STUDY_VARIANT, *axes]
        for run in runs:
            run.values[STUDY_VARIANT] = study.place(run.path)["variant"]
    free_axes = _free(runs, axes, sweeps.axes)
    metric = "valid/loss" if any("valid" in run.labels for run in runs) else "train/loss"
    for run in runs:
        trained_on = short([run.labels["train"], run.values["seq_len"], run.values["intra_doc_masking"]])
        run.values[SCORED_ON] = run.labels.get("valid") if metric == "valid/loss" else trained_on
    sizes = Counter(run.values[SCORED_ON] for run in runs)
    if len(sizes) > 1:
        axes = [SCORED_ON, *axes]

    members: dict[tuple[str, int], list[ReportedRun]] = defaultdict(list)
    copies: Counter[str] = Counter()
    for run in runs:
        # A second run of the same seed must differ in something unrecorded, so it gets a row of its own.
        twin = _key(run, axes) + repr(seeds_of(run.summary["settings"]))
        copies[twin] += 1
        members[_key(run, axes), copies[twin]].append(run)
    groups = [_group(same, axes, metric, sweeps) for same in members.values()]
    order = sorted(sizes, key=lambda label: (label is None, -sizes[label]))
    groups.sort(key=lambda g: (order.index(g.runs[0].values[SCORED_ON]), g.loss if g.complete else float("inf")))
    return Results(metric, axes, groups, free_axes, notes, study)


def _read_runs(root: Path, found: dict[Path, dict[str, Any]]) -> list[ReportedRun]:
    records, evals = list(map(Record.from_json, found.values())), [read_evals(path) for path in found]
    labels = [{name: short(value) for name, value in record.checksums.items()} for record in records]
    for own, summary in zip(labels, found.values(), strict=True):
        if summary["status"] == "finished" and summary["valid/loss"] is None:
            own.pop("valid", None)
    versions = {pair for own in (*labels, *(_labels_of(row) for rows in evals for row in rows)) for pair in own.items()}
    counts = Counter(name for name, _ in versions if name.startswith(("task/", "valid/", "eval")))
    mixed = frozenset(name for name, count in counts.items() if count > 1)
    return [
        ReportedRun(
            _name(path, root), path, current_status(path, summary), summary, columns_of(record), own, rows, mixed
        )
        for (path, summary), record, own, rows in zip(found.items(), records, labels, evals, strict=True)
    ]


def _group(runs: list[ReportedRun], axes: list[str], metric: str, sweeps: Sweeps) -> Group:
    counted: list[ReportedRun] = []
    for run in runs:
        has_loss = run.status == "finished" and run.values[SCORED_ON] is not None
        if has_loss and not any(are_copies(run.summary, other.summary) for other in counted):
            counted.append(run)
    missing: Counter[str] = Counter()
    for needs in {sweeps.needs.get(run.path, Needs()) for run in runs}:
        missing += Counter(needs.absent)
        missing += {"in another row": len(needs.runs - {run.path for run in runs})}
        missing |= {"pending": needs.at_least - len(runs)}
    losses = [run.summary[metric] for run in counted]
    return Group({axis: runs[0].values[axis] for axis in axes}, runs, counted, losses, missing)


def _failures(root: Path, found: dict[Path, dict[str, Any]], sweeps: Sweeps) -> list[str]:
    causes = {path: failure_cause(path, summary) for path, summary in found.items()} | sweeps.causes
    names = defaultdict(list)
    for path, cause in causes.items():
        if cause:
            names[cause].append(_name(path, root))
    return [f"{', '.join(same)} failed: {cause}" for cause, same in names.items()]


def _labels_of(evaluation: dict[str, Any]) -> Labels:
    return {name: short(checksum) for name, checksum in evaluation["scored"].items()}


def _plain(column: str) -> str:
    return column.partition(" @")[0]


def _name(path: Path, root: Path) -> str:
    return "/".join(path.relative_to(root).parts) or root.resolve().name


def _key(run: ReportedRun, axes: list[str]) -> str:
    return repr([run.values[axis] for axis in axes])


def _free(runs: list[ReportedRun], axes: list[str], swept: list[str]) -> list[str]:
    """The axes without those that only follow the others, as a warm-up follows the number of steps."""
    n_groups = len({_key(run, axes) for run in runs})
    for name in (name for name in (*DERIVED, "steps_budget") if name not in swept or name in COMPANIONS):
        fewer = [axis for axis in axes if axis != name]
        if len({_key(run, fewer) for run in runs}) == n_groups:
            axes = fewer
    return axes
