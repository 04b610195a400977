"""Fill the table of results from the runs in a folder."""

import contextlib
import functools
import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kilnlm.corpus.datasets import open_validation
from kilnlm.corpus.order import most_epochs
from kilnlm.identity import Record, averaged, is_execution, source_of
from kilnlm.log import is_current
from kilnlm.messages import UserError, collect_notices
from kilnlm.report.axes import EARLIER_CODE, OWN_CODE, add_swept, choose_axes, columns_of, short
from kilnlm.report.curves import read_curves
from kilnlm.report.listing import Listing, read_listing
from kilnlm.report.seeds import Needs, Sweeps, are_copies, read_sweeps, seeds_of
from kilnlm.report.statistics import FALSE_ALARMS
from kilnlm.report.table import SCORED_ON, SHAPE, SIZES, Results, Row, plain, require_known, sign_of, table_of
from kilnlm.run_folder import TOKENIZER, current_status, failure_cause, is_set_aside, read_evals, runs_below
from kilnlm.settings import describe_values
from kilnlm.tokenization import load_tokenizer, located

Labels = dict[str, str]  # Short checksums, by what they are of.

STUDY_VARIANT = "study variant"  # the axis of the baseline and the ideas, in the folder of `kilnlm compare`
# These often move with others. The table shows them, and plots don't take them for axes of their own.
COMPANIONS = ("n_kv_heads", "n_heads", "rest_optim")  # even where a sweep names them
DERIVED = ("lr_start", "lr_end", "warmup_steps", "cooldown_steps", *COMPANIONS, "vocab_size")
SCORES = re.compile(r"task/.*|(valid|eval)/.*(loss|accuracy|bpb)")  # those that get a column
# These change what a model sees of the validation text. Runs that differ in them are compared only on request.
SCORED_WITH = ("seq_len", "intra_doc_masking")


@dataclass
class Folder:
    """One run's folder, as the report reads it."""

    name: str
    path: Path
    summary: dict[str, Any]
    record: Record
    values: dict[str, Any]
    labels: Labels  # of its identity
    evals: list[dict[str, Any]]  # what `kilnlm eval --all` has kept
    mixed: frozenset[str] = frozenset()  # the tasks and named sets that the report's runs were not all scored on alike

    @functools.cached_property
    def final(self) -> dict[str, tuple[float | None, str | None]]:
        """Each score of its last step, from training or from `kilnlm eval --all`, with the label of its items."""
        logged = {key: self.summary[key] for key in ("train/loss", "valid/loss")} | self.summary.get("scores", {})
        found = {key: (value, self.labels.get(source_of(key))) for key, value in logged.items()}
        for row in (row for row in self.evals if row["step"] == self.summary["step"]):
            labels = _labels_of(row)
            found |= {self.column(key, labels): (one, labels.get(source_of(key))) for key, one in row["scores"].items()}
        return {key if " @" in key else self.column(key, self.labels): pair for key, pair in found.items()}

    def judged(self, metric: str) -> tuple[float | None, str | None]:
        """Its value of the metric, and what that was scored on. A run with ema_decay has that of its average."""
        key = averaged(metric) if self.record.settings.ema_decay and metric != "train/loss" else metric
        unfinished = None, self.labels.get(source_of(metric))
        value, label = next((pair for name, pair in reversed(self.final.items()) if plain(name) == key), unfinished)
        if metric == "train/loss":
            label = short([self.labels["train"], *(self.values[name] for name in SCORED_WITH)])
        return (None, None) if value is None and self.summary["status"] == "finished" else (value, label)

    def curves(self, metric: str) -> dict[str, np.ndarray]:
        """Its curves, without the points that were scored on other tokens, before a later start changed those."""

        def name_of(key: str, step: int) -> str | None:
            return self.column(key, self.labels) if is_current(key, step, self.summary["starts"]) else None

        later = [
            row | {"scores": {self.column(key, _labels_of(row)): value for key, value in row["scores"].items()}}
            for row in self.evals
        ]
        curves = read_curves(self.path, later, name_of, also=(metric, averaged(metric)))
        if averaged(metric) in curves:
            curves[metric] = curves.pop(averaged(metric))
        return curves

    def column(self, key: str, labels: Labels) -> str:
        return f"{key} @{labels.get(source_of(key))}" if source_of(key) in self.mixed else key


def collect(root: Path, by: Sequence[str] = (), metric: str | None = None, as_study: bool = True) -> Results:
    """Read every run below `root`. With `as_study`, the variants in a study's folder are the study's own."""
    study, warnings = read_listing(root), list[str]()
    found, sweeps = _find_runs(root, study, warnings)
    is_study = bool(study and as_study)
    by = [STUDY_VARIANT] if is_study else by
    runs = _read_runs(root, found, named=SCORED_WITH if study else [key for key in by if key in SCORED_WITH])
    axes, free_axes = _axes(runs, sweeps.axes + list(filter(is_execution, by)), study, root, warnings)
    require_known(by, axes, "the runs don't differ in")

    is_validated = any("valid" in run.labels for run in runs)
    metric = metric or (study.metric if study else "valid/loss" if is_validated else "train/loss")
    _label_what_was_scored(runs, metric, by, warnings)
    if len({run.values[SCORED_ON] for run in runs}) > 1:
        axes = [SCORED_ON, *axes]

    numbers = (int, float, type(None))  # The other axes name something, such as an optimizer.
    kinds = by or [axis for axis in free_axes if any(type(run.values[axis]) not in numbers for run in runs)]
    variants = {
        run.path: run.values[STUDY_VARIANT] if is_study else describe_values(_values(run, kinds)) for run in runs
    }
    tuned = study.tune if study and is_study else _tuned_keys(runs, variants, free_axes, by)
    shape = [axis for axis in axes if axis == SCORED_ON or (axis in SHAPE and axis in free_axes and axis not in by)]

    rows = []
    for setting, same in _by_setting(runs, axes).items():
        place = study.place(same[0].path.relative_to(root)) if study and is_study else None
        shown = {SCORED_ON: same[0].values[SCORED_ON]} if SCORED_ON in axes else {}
        shown |= {"size": place["size"]} if place else _values(same[0], shape)
        shared: Any = {"setting": setting, "variant": variants[same[0].path], "shape": describe_values(shown)}
        shared |= {"values": same[0].values, "tuned": _values(same[0], tuned)}
        rows += _rows_of_setting(same, shared, metric, study if is_study else None, root)
        rows += [Row(**shared, status=status) for status in _missing_seeds(same, sweeps).elements()]
    results = Results(table_of(rows), metric, axes, free_axes, by, [], warnings, study if is_study else None, kinds)
    warnings += _warnings(results, runs)
    if metric != "train/loss" and any(run.record.settings.ema_decay for run in runs):
        results.notes.append(f"for a run with ema_decay, {metric} is that of its averaged weights")
    return results


def _find_runs(root: Path, study: Listing | None, warnings: list[str]) -> tuple[dict[Path, dict[str, Any]], Sweeps]:
    found = dict(runs_below(root, lambda path, reason: warnings.append(f"left out {path}: {reason}")))
    if aside := [path for path in found if is_set_aside(path.relative_to(root))]:
        warnings.append(f"left out as set aside: {', '.join(_name(path, root) for path in aside)}")
    found = {path: summary for path, summary in found.items() if path not in aside}
    if study and (others := [path for path in found if not study.place(path.relative_to(root))]):
        warnings.append(f"left out {len(others)} run(s) that are no longer part of the study")
        found = {path: summary for path, summary in found.items() if path not in others}
    sweeps = read_sweeps(root, found)
    if sweeps.surplus:
        names = ", ".join(_name(path, root) for path in sweeps.surplus)
        warnings.append(f"left out, as their seeds are no longer in the sweep and not every setting has them: {names}")
        found = {path: summary for path, summary in found.items() if path not in sweeps.surplus}

    failed = defaultdict(list)
    for path, cause in (
        {path: failure_cause(path, summary) for path, summary in found.items()} | sweeps.causes
    ).items():
        failed[cause].append(_name(path, root))
    warnings += [*sweeps.notes, *(f"{', '.join(names)} failed: {cause}" for cause, names in failed.items() if cause)]
    if not found:
        raise UserError("\n".join([f"there are no runs that can be compared in {root}", *warnings]))
    return found, sweeps


def _read_runs(root: Path, found: dict[Path, dict[str, Any]], named: Sequence[str]) -> list[Folder]:
    """The settings in `named` don't keep runs apart, since the user has asked what they do."""
    runs = []
    for path, summary in found.items():
        record = Record.from_json(summary)
        checksums = record.checksums | record.data.score_checksums(record.settings.replace(**dict.fromkeys(named)))
        labels = {name: short(value) for name, value in checksums.items()}
        if summary["status"] == "finished" and summary["valid/loss"] is None:
            labels.pop("valid", None)
        runs.append(Folder(_name(path, root), path, summary, record, columns_of(record), labels, read_evals(path)))
    versions = {pair for run in runs for labels in (run.labels, *map(_labels_of, run.evals)) for pair in labels.items()}
    counts = Counter(name for name, _ in versions if name.startswith(("task/", "valid/", "eval")))
    for run in runs:
        run.mixed = frozenset(name for name, count in counts.items() if count > 1)
    return runs


def _axes(
    runs: list[Folder], swept: list[str], study: Listing | None, root: Path, warnings: list[str]
) -> tuple[list[str], list[str]]:
    """All axes, and those that don't only follow the others, as a warm-up follows the number of steps."""
    may_mix = study and any(run.record.settings.allow_changed_plugins for run in runs)
    if may_mix and len({(run.values.pop(OWN_CODE), run.values.pop(EARLIER_CODE)) for run in runs}) > 1:
        warnings.append("allow_changed_plugins=true has let this study mix runs of several versions of the code")
    pairs = [(run.summary, run.values) for run in runs]
    add_swept(pairs, swept)
    axes = choose_axes(pairs, swept)
    if study:
        axes = [STUDY_VARIANT, *axes]
        for run in runs:
            place = study.place(run.path.relative_to(root))
            run.values[STUDY_VARIANT] = place and place["variant"]

    free, n_settings = axes, len({repr(_values(run, axes)) for run in runs})
    for name in (name for name in (*DERIVED, "steps_budget") if name not in swept or name in COMPANIONS):
        fewer = [axis for axis in free if axis != name]
        if len({repr(_values(run, fewer)) for run in runs}) == n_settings:
            free = fewer
    return axes, free


def _label_what_was_scored(runs: list[Folder], metric: str, by: Sequence[str], warnings: list[str]) -> None:
    for run in runs:
        run.values[SCORED_ON] = run.judged(metric)[1]
    finished = [run for run in runs if run.summary["status"] == "finished"]
    if finished and not any(run.values[SCORED_ON] for run in finished) and metric != "valid/loss":
        logged = dict.fromkeys(plain(key) for run in finished for key, pair in run.final.items() if pair[0] is not None)
        raise UserError(f"no run has the score {metric}; they have {', '.join(logged)}")

    if len({run.labels.get("tokenizer") for run in runs} - {None}) < 2:
        return
    if not re.fullmatch("valid/(.+/)?bpb", metric):
        warnings.append("the runs have different tokenizers, which --metric valid/bpb can compare")
        return
    texts: dict[str, str | None] = {}
    for run in (run for run in runs if run.values[SCORED_ON]):
        label = run.values[SCORED_ON]
        if label not in texts:
            texts[label] = _text_checksum(run, source_of(metric))
            if not texts[label]:
                warnings.append(f"the validation data of {run.name} can't be read from here, to see which text it is")
        apart = [run.values[name] for name in SCORED_WITH if name not in by and STUDY_VARIANT not in by]
        run.values[SCORED_ON] = short([texts[label], *apart]) if texts[label] else label
    if len(set(texts.values())) > 1 and any(run.record.settings.valid_tokens for run in runs):
        warnings.append("with valid_tokens, each tokenizer covers another part of the text: set it to null")


def _text_checksum(run: Folder, source: str) -> str | None:
    """A checksum of the text that a run was scored on, whatever its tokens are. None if that can't be read any more."""
    cfg, data = run.record.settings, run.record.data
    with contextlib.suppress(UserError, OSError), collect_notices():
        if data.tokenizer:
            vocabulary = located(data.tokenizer, run.path / TOKENIZER)
            datasets = open_validation(cfg.replace(tokenizer=vocabulary.name), vocabulary)
            now, hasher = datasets.with_checksums(datasets.facts), hashlib.sha256()
            if now.valid_digest == data.valid_digest and now.scored.items() <= data.scored.items():
                stream = datasets.held_out[list(now.scored).index(source) if source in now.scored else 0]
                tokenizer = load_tokenizer(vocabulary.name)
                for ids in stream.blocks(0, min(cfg.valid_tokens or stream.n_tokens, stream.n_targets()) + 1):
                    hasher.update(b"".join(tokenizer.text_of(ids).split()))  # Some decoders drop a first space.
                return hasher.hexdigest()
    return None


def _tuned_keys(runs: list[Folder], variants: dict[Path, str], free_axes: list[str], by: Sequence[str]) -> list[str]:
    """The learning rate, and the other axes that vary within a variant and are no size."""
    tuned = []
    for axis in (axis for axis in free_axes if axis not in (*by, *SIZES)):
        pairs = {(variants[run.path], repr(run.values[axis])) for run in runs}
        if axis == "lr" or len(pairs) > len(dict(pairs)):
            tuned.append(axis)
    return tuned


def _by_setting(runs: list[Folder], axes: list[str]) -> dict[str, list[Folder]]:
    """A second run of the same seed must differ in something unrecorded, so it counts as another setting."""
    members, copies = defaultdict(list), Counter[str]()
    for run in runs:
        setting = repr(_values(run, axes))
        copies[twin := setting + repr(seeds_of(run.summary["settings"]))] += 1
        members[f"{setting} {copies[twin]}"].append(run)
    return members


def _rows_of_setting(same: list[Folder], shared: Any, metric: str, study: Listing | None, root: Path) -> list[Row]:
    rows, counted = [], list[Folder]()
    epochs = most_epochs(same[0].record) if same[0].record.settings.mode == "pretrain" else 0
    for run in same:
        summary, cfg, loss = run.summary, run.record.settings, math.nan
        status, tokens, value = current_status(run.path, summary), summary["tokens"], run.judged(metric)[0]
        if status == "diverged":  # It belongs to the budget that it was meant to reach.
            loss, tokens = math.inf, tokens + cfg.tokens_in(summary["step"], cfg.steps_budget)
        elif (
            status == "finished" and value is not None and not any(are_copies(summary, one.summary) for one in counted)
        ):
            loss = sign_of(metric) * value
            counted.append(run)
        place: Any = (study and study.place(run.path.relative_to(root))) or {}
        was_alone = not any(
            start.get("shared_device") for start in summary["starts"] if start["step"] < summary["step"]
        )
        scores = {key: pair[0] for key, pair in run.final.items() if SCORES.fullmatch(plain(key)) and pair[1]}
        row = Row(
            **shared,
            name=run.name,
            status=status,
            seed=seeds_of(summary["settings"]),
            loss=loss,
            scores={key: score for key, score in scores.items() if plain(key) != metric},
            n_params=summary["n_params"],
            n_active_params=summary.get("n_active_params", summary["n_params"]),
            tokens=tokens,
            flops=summary.get("flops"),
            seconds=summary.get("seconds") if was_alone else None,
            lr=cfg.lr,
            batch_tokens=cfg.batch_size * cfg.seq_len,
            decayed=cfg.scheduler not in (None, "warmup_constant"),
            repeats_data=epochs > 1,
            held_out=place.get("held_out"),
            false_alarms=place.get("false_alarms", FALSE_ALARMS),
            scored_with={name: getattr(cfg, name) for name in SCORED_WITH} | {"tokenizer": run.labels.get("tokenizer")},
            summary=summary,
            curves=functools.partial(run.curves, metric),
        )
        rows.append(row)
    return rows


def _missing_seeds(same: list[Folder], sweeps: Sweeps) -> Counter[str]:
    """The statuses of the seeds that a setting's sweep wants and that are not among these runs."""
    missing: Counter[str] = Counter()
    for needs in {sweeps.needs.get(run.path, Needs()) for run in same}:
        missing += Counter(needs.absent)
        missing += {"in another row": len(needs.runs - {run.path for run in same})}
        missing |= {"pending": needs.at_least - len(same)}
    return missing


def _warnings(results: Results, runs: list[Folder]) -> list[str]:
    lines = []
    if len(results.parts) > 1:
        lines.append(
            "the runs were scored on different tokens or objectives, so each set is ranked, fitted and drawn apart"
        )
        lines += map(_what_it_was_scored_on, results.parts)
    for name in sorted(runs[0].mixed):
        lines.append(f"the runs differ in what {name} was scored on, so each version has columns of its own")
    for setting in results.ranked:
        if len(setting.losses) < len(setting.runs):
            lines.append(
                f"the seeds of {setting.names} gave the same losses, so they count as {len(setting.losses)}: "
                "vary sampler_seed, or leave it null"
            )
        for name, values in setting.scores.items():
            if 0 < len(values) < len(setting.losses):
                having = " ".join(run.name for run in setting.runs if run.seed in values)
                lines.append(f"in the row of {setting.names}, {name} is that of {having} alone")
    if OWN_CODE in results.axes:
        lines.append("the runs were trained by different versions of kilnlm's code")
    if "data" in results.axes and not results.study:
        lines.append("the runs differ in their training data")
    if results.metric == "train/loss":
        lines.append("this compares the noisy training loss of the last update, and no validation")
    return lines


def _what_it_was_scored_on(part: Results) -> str:
    run = part.settings[0].runs[0]
    if run.values[SCORED_ON] is None:
        return f"  {part.label}: these runs have no {part.metric}, and are not ranked"
    keys = ["trainset_path"] if part.metric == "train/loss" else ["validset_path", "valid_tokens"]
    settings = {key: run.summary["settings"].get(key) for key in (*keys, *SCORED_WITH)}
    if run.summary["data"].get("objective"):  # Its validation loss is that objective's own, and no cross-entropy.
        settings["objective"] = run.summary["settings"]["objective"]
    return f"  {part.label}: as {run.name}, with {describe_values(settings)}"


def _values(run: Folder, keys: Sequence[str]) -> dict[str, Any]:
    return {key: run.values[key] for key in keys}


def _labels_of(evaluation: dict[str, Any]) -> Labels:
    return {name: short(checksum) for name, checksum in evaluation["scored"].items()}


def _name(path: Path, root: Path) -> str:
    return "/".join(path.relative_to(root).parts) or root.resolve().name
