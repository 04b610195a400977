"""Decide what a training command does with its run folder, before anything in that folder changes.

`plan_start` is the entry point. It starts a new run, continues the run that is there, starts a branch of another run
(see branches.py), finds that the run is finished, or refuses the command.

One folder holds one run. When that run continues, only the settings that say how it is executed may change, and its
budget may grow. Any other change needs a branch, which has a folder of its own.
"""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnlm.experiment import branches
from kilnlm.experiment.checkpoint_folder import (
    Checkpoint,
    Damaged,
    checkpoint_steps,
    newest_resumable_checkpoint,
    open_own_checkpoint,
    resumable_checkpoint_at,
)
from kilnlm.experiment.differences import CODE, DATA, Changes, describe, differences, resolve_like
from kilnlm.experiment.identity import changed_scores, check_code
from kilnlm.experiment.record import DataFacts, Job, Parent, Progress, Record, UpdateStats
from kilnlm.experiment.run_files import earlier_runs, read_metrics, read_summary
from kilnlm.experiment.run_folder import RunFolder
from kilnlm.messages import UserError, notice
from kilnlm.settings.fields import EXECUTION
from kilnlm.settings.keys import FORMAT_VERSION, Settings, spell
from kilnlm.settings.registry import SHARED, find
from kilnlm.settings.resolve import Resolved, resolve


@dataclass(frozen=True)
class Start:
    """What `plan_start` decided."""

    record: Record  # The settings and the data to train with.
    checkpoint: Checkpoint | None = None  # What to load: the run's own or its parent's. None means step 0.
    changes: Changes = dataclasses.field(default_factory=dict)  # Since the last start, or from the parent.
    afresh: bool = False  # over_write is to move the folder's run aside.
    finished: bool = False  # There is nothing left to train.
    pending_log_row: UpdateStats | None = None  # The checkpoint's update, if it was saved but never logged.

    @property
    def progress(self) -> Progress:
        if self.checkpoint is None:
            return Progress()
        if self.checkpoint.record.data.mixture_checksum != self.record.data.mixture_checksum:
            # A branch with other data starts a new stream of rows. Its record's `earlier_data` has the old count.
            return dataclasses.replace(self.checkpoint.progress, rows_seen=0)
        return self.checkpoint.progress


@dataclass(frozen=True)
class Continuation:
    """How a command carries on the run that is in its folder."""

    settings: Resolved
    changes: Changes
    last_shared_step: int | None  # If the budget has grown, the last step up to which both schedules agree.


def name_cooldown_branch(given: Settings) -> Settings:
    """A cooldown that names only its parent, as `exp_name`, gets a subfolder of that parent for itself."""
    if not given.is_cooldown or given.resume_exp_name:
        return given
    length = f"ratio_{given.cooldown_ratio}" if given.cooldown_ratio else f"for_{given.cooldown_steps}"
    name = f"{given.exp_name}/cooldown_from_{given.resume_step}_{length}"
    return dataclasses.replace(given, exp_name=name, resume_exp_name=given.exp_name)


def with_format_of_existing_run(given: Settings) -> Settings:
    """A run that an earlier release began, and any branch of it, keeps that release's defaults.

    This comes before the data is opened, because the release can decide which files a path stands for.
    """
    for run in earlier_runs(given):
        summary = read_summary(run)
        if summary and _has_trained_weights(run):
            return dataclasses.replace(given, began_in_format=summary["began_in_format"])
    return given


def plan_start(given: Settings, data: DataFacts, world_size: int, folder: RunFolder, job: Job) -> Start:
    """Lock the folder, and choose the settings to train with and the checkpoint to load."""
    folder.inspect()
    if folder.holds_run:
        if not given.over_write or given.resume or _is_restarted_job(folder, job):
            return _continue_run(given, data, world_size, folder)
        folder.check_replaceable()
    elif given.resume_exp_name:
        return Start(*branches.start_branch(given, data, world_size))
    elif given.resume and (given.resume_step or not folder.summary):
        raise UserError(f"resume=true, but there is no run in {folder.path}: check exp_name, or set resume=false")
    cfg = resolve(given, data.vocab_size, data.n_rows, world_size)
    return Start(Record.new(given, cfg, data), afresh=folder.holds_run)


def _continue_run(given: Settings, data: DataFacts, world_size: int, folder: RunFolder) -> Start:
    run, summary = folder.path, folder.summary
    # Checkpoints that were copied here without their summary.json hold the same record.
    old = Record.from_json(summary) if summary else newest_resumable_checkpoint(run).record
    same_run = check_same_run(old, given, data, world_size, run)
    cfg, last_shared_step = same_run.settings, same_run.last_shared_step

    record = dataclasses.replace(old, settings=cfg, data=data).started_with(given)
    if cfg.resume_exp_name and old.parent:  # The parent may have been renamed.
        record = dataclasses.replace(record, parent=Parent(cfg.resume_exp_name, old.parent.step))
    if CODE in same_run.changes:
        record = record.after_code_of(old)
    rescored = _changed_evaluation(old, record, run)
    changes = same_run.changes | rescored

    # Only a new resume_step goes back. Repeating that command continues from wherever it has got to.
    if cfg.resume_step and not cfg.resume_exp_name and ("resume_step" in changes or not summary):
        if last_shared_step is not None and cfg.resume_step > last_shared_step:
            raise UserError(f"the longer schedule differs from step {last_shared_step} on: lower resume_step to that")
        checkpoint = resumable_checkpoint_at(run, cfg.resume_step)
    elif last_shared_step is None and _is_finished_and_intact(run, summary):
        replaced = [name for name, (was, _) in rescored.items() if was]
        if replaced:
            raise UserError(
                f"{run} is finished, and was scored on other data for {', '.join(replaced)}: "
                "`kilnlm eval` scores it on this, and another exp_name starts a new run"
            )
        return Start(record, finished=True)
    elif _has_trained_weights(run):
        checkpoint = newest_resumable_checkpoint(run, last_shared_step)
    elif record.parent:
        return Start(record, branches.reopen_parent_checkpoint(record, run), changes)
    else:
        notice(f"{run} has no checkpoint, so it starts again from step 0")
        return Start(dataclasses.replace(record, earlier_code=[]), None, changes)
    return Start(record, checkpoint, changes, pending_log_row=_pending_log_row(checkpoint, cfg))


def check_same_run(old: Record, given: Settings, data: DataFacts, world_size: int, run: Path) -> Continuation:
    """Refuse a command whose settings, data or code are not those of the run `old`, which is in the folder `run`."""
    before = old.settings
    same_ratio = given.cooldown_ratio and given.cooldown_ratio == old.given.get("cooldown_ratio")
    if same_ratio and before.is_cooldown and given.is_cooldown:
        # Releases turn the ratio into different lengths, so the run keeps the length that it has.
        given = dataclasses.replace(given, cooldown_ratio=None, cooldown_steps=before.cooldown_steps)
    # A run that has to start again from step 0 does so under today's defaults.
    began_in_format = before.began_in_format if old.parent or _has_trained_weights(run) else FORMAT_VERSION
    given = dataclasses.replace(given, began_in_format=began_in_format)
    cfg = resolve_like(old, given, data, world_size, old.inherited)
    if cfg.is_cooldown:
        cfg = dataclasses.replace(cfg, lr_start=before.lr_start)

    if cfg.resume_exp_name and not branches.names_its_parent(old, cfg):
        origin = f"{old.parent.exp_name} at step {old.parent.step}" if old.parent else "scratch"
        raise UserError(f"{run} holds a run from {origin}, not from this resume_exp_name and resume_step")

    may_change, last_shared_step = set(), None
    if began_in_format != before.began_in_format and cfg.trainset_path == before.trainset_path:
        may_change.add(DATA)  # Today's release may read other files from the same path.
    if cfg.steps_budget > before.steps_budget and find("schedule", cfg.scheduler, cfg.plugins).extends:
        may_change |= {"steps_budget", "cooldown_steps"}
        last_shared_step = int(min(one.steps_budget - one.cooldown_steps for one in (before, cfg)))
    changes = differences(old, cfg, data)
    refused = [name for name in changes if old.kind_of(name) != EXECUTION and name not in may_change]
    for name in refused:
        if name in before.own and name not in cfg.own:
            raise UserError(f"{run} has the setting {name}, which nothing here declares: {old.plugins_hint}")
    if refused:
        raise UserError(_other_settings_message(run, changes, refused))

    if check_code(old, run, cfg):
        changes[CODE] = [old.code_checksum, Record.new(given, cfg, data).code_checksum]
    return Continuation(cfg, changes, last_shared_step)


def _other_settings_message(run: Path, changes: Changes, refused: list[str]) -> str:
    message = (
        f"{run} holds a run with other settings: {describe(changes, refused)}.\n"
        "Choose another exp_name (with resume=true and resume_exp_name, to branch), or over_write=true."
    )
    if "steps_budget" in refused:
        extendable = [spell(name) for name in SHARED["schedule"] if find("schedule", name, None).extends]
        message += f" Only these schedulers extend: {', '.join(extendable)}."
    return message


def _changed_evaluation(old: Record, record: Record, run: Path) -> Changes:
    """The validation sets and tasks that are new or different, with their old and new checksums.

    The user may name other data to score. Files that have changed under their old names are refused.
    """
    before, cfg = old.settings, record.settings
    changes = changed_scores(old, record.data, cfg)
    logged = {key.rpartition("/")[0] for row in read_metrics(run) for key in row} if changes else set()
    for name in sorted(changes.keys() & logged):
        keys = ("eval_tasks",) if name.startswith("task/") else ("validset_path", "valid_tokens")
        if all(getattr(before, key) == getattr(cfg, key) for key in keys):
            raise UserError(
                f"what {keys[0]} names has changed since {run} logged {name} on it: put that back, "
                "or give the new one another path, or choose another exp_name"
            )
    if old.code is not None:  # Releases that record `code` also record a checksum of everything that they score.
        for name, checksum in record.identity.items():
            if name.startswith(("valid", "task/")) and name not in old.identity:
                changes[name] = [None, checksum]
    return changes


def _pending_log_row(checkpoint: Checkpoint, cfg: Resolved) -> UpdateStats | None:
    """A step is saved before it is validated and logged, so the last start may have ended in between."""
    step = checkpoint.progress.step
    row = {row["step"]: row for row in read_metrics(checkpoint.path.parent)}.get(step, {})
    if (cfg.eval or cfg.eval_tasks) and cfg.is_due(step, cfg.eval_every_steps):
        is_missing = not any(key.startswith(("valid/", "task/")) for key in row)
    else:
        is_missing = not row and cfg.is_due(step, cfg.log_every_steps)
    return checkpoint.stats if is_missing else None


def _is_restarted_job(folder: RunFolder, job: Job) -> bool:
    """SLURM and torchrun repeat the whole command, and its over_write must not discard what the job has trained."""
    if job.cluster is not None and job.cluster == (folder.summary or {}).get("job_cluster"):
        return True
    counters = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
    return any(os.environ.get(name, "0") not in ("", "0") for name in counters)


def _has_trained_weights(run: Path) -> bool:
    """Whether the run has a checkpoint or has finished. Any other run can only start again from its beginning."""
    return bool(checkpoint_steps(run)) or (read_summary(run) or {}).get("status") == "finished"


def _is_finished_and_intact(run: Path, summary: dict[str, Any] | None) -> bool:
    """A finished run whose last checkpoint is damaged trains its last steps again."""
    if not summary or summary["status"] != "finished":
        return False
    try:
        for step in checkpoint_steps(run)[-1:]:
            open_own_checkpoint(run, step)
    except Damaged:
        return False
    return True
