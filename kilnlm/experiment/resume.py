"""Decide what a command means for its folder: start, continue, branch, nothing to do, or refuse.

One folder holds one trajectory. In it, only keys that say how a run is executed may change, and
the budget may grow. Any other change needs a branch, which has a folder of its own.
"""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnlm.experiment.checkpoint_folder import (
    Checkpoint,
    Damaged,
    checkpoint_steps,
    open_own_checkpoint,
    stored_digest,
)
from kilnlm.experiment.differences import CONFIG, DATA, TOKENIZER, describe, differences
from kilnlm.experiment.identity import changed_scores, check_code
from kilnlm.experiment.plainlm_folder import pth_path, pth_steps
from kilnlm.experiment.record import DataFacts, Job, Parent, Progress, Record, UpdateStats
from kilnlm.experiment.run_files import read_metrics, read_summary, run_path
from kilnlm.experiment.run_folder import RunFolder
from kilnlm.messages import UserError, notice
from kilnlm.settings.decay import decay_is_undecided
from kilnlm.settings.keys import EXECUTION, FORMAT_VERSION, MODEL, Settings, keys_of_kind, spell
from kilnlm.settings.registry import SHARED, find
from kilnlm.settings.resolve import Resolved, resolve

OpenPth = Callable[[Path, DataFacts], Checkpoint]  # plainLM's checkpoints need torch, which this file does without
CODE = "code"
EXTENDABLE = tuple(name for name in SHARED["schedule"] if find("schedule", name, None).extends)


@dataclass(frozen=True)
class Start:
    record: Record
    checkpoint: Checkpoint | None = None
    changes: dict[str, list[Any]] = dataclasses.field(default_factory=dict)  # key: [old, new]
    afresh: bool = False  # over_write sets the folder's run aside
    finished: bool = False  # there is nothing to do
    pending_log_row: UpdateStats | None = (
        None  # the checkpoint's update, if the last start ended before it had logged that
    )

    @property
    def progress(self) -> Progress:
        if self.checkpoint is None:
            return Progress()
        if self.checkpoint.record.data.fingerprint != self.record.data.fingerprint:
            return dataclasses.replace(self.checkpoint.progress, rows_seen=0)  # The rest is in earlier_data.
        return self.checkpoint.progress


def name_branch(given: Settings) -> Settings:
    """A cooldown without a name of its own goes into a subfolder of its parent."""
    if given.scheduler != "linear_cooldown" or given.resume_exp_name:
        return given
    length = f"ratio_{given.cooldown_ratio}" if given.cooldown_ratio else f"for_{given.cooldown_steps}"
    name = f"{given.exp_name}/cooldown_from_{given.resume_step}_{length}"
    return dataclasses.replace(given, exp_name=name, resume_exp_name=given.exp_name)


def with_format_of_earlier_run(given: Settings) -> Settings:
    """Which data a path stands for can depend on the release that a run began under, so that is looked up first."""
    afresh = given.over_write and not given.resume
    for name in filter(None, (None if afresh else given.exp_name, given.resume_exp_name)):
        summary = read_summary(run_path(given, name))
        if summary and _has_begun(run_path(given, name), summary):
            return dataclasses.replace(given, began_in_format=Record.from_json(summary).settings.began_in_format)
    return given


def _has_begun(run: Path, summary: dict[str, Any] | None) -> bool:
    """One that has to start again from step 0 has nothing of its release to keep."""
    return bool(checkpoint_steps(run)) or (summary or {}).get("status") == "finished"


def plan_start(
    given: Settings, data: DataFacts, world_size: int, folder: RunFolder, job: Job, open_pth: OpenPth | None = None
) -> Start:
    folder.inspect()
    afresh = folder.holds_run and given.over_write and not given.resume and not _requeued(folder, job.cluster)
    if afresh:
        folder.check_replaceable()
    elif folder.holds_run:
        return _continue(given, data, world_size, folder, open_pth)
    elif given.resume_exp_name:
        return _branch(given, data, world_size, open_pth)
    elif given.resume and (given.resume_step or not folder.summary):
        raise UserError(f"resume=true, but there is no run in {folder.path}: check exp_name, or set resume=false")
    return Start(Record.new(given, resolve(given, data.vocab_size, data.n_rows, world_size), data), afresh=afresh)


def _requeued(folder: RunFolder, job_cluster: str | None) -> bool:
    restarts = (os.environ.get(name, "0") for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    same_job = job_cluster is not None and job_cluster == (folder.summary or {}).get("job_cluster")
    return same_job or any(count not in ("", "0") for count in restarts)


def _continue(given: Settings, data: DataFacts, world_size: int, folder: RunFolder, open_pth: OpenPth | None) -> Start:
    # Checkpoints that were copied here without their summary.json speak for themselves.
    old = Record.from_json(folder.summary) if folder.summary else _newest(folder.path, None).record
    cfg, changes, last_shared = compare(old, given, data, world_size, folder.path)
    parent = Parent(cfg.resume_exp_name, old.parent.step) if cfg.resume_exp_name and old.parent else old.parent
    record = dataclasses.replace(old, settings=cfg, data=data, parent=parent).started_with(given)
    if CODE in changes:
        record = _after_other_code(old, record)
    rescored = _rescored(old, record, folder.path)
    changes |= rescored

    steps, extended = checkpoint_steps(folder.path), last_shared is not None
    was_finished = (folder.summary or {}).get("status") == "finished"
    # Repeating the command that went back to a step continues from where that has got to.
    if cfg.resume_step and not cfg.resume_exp_name and ("resume_step" in changes or not folder.summary):
        if last_shared is not None and cfg.resume_step > last_shared:
            raise UserError(f"the longer schedule differs from step {last_shared} on: lower resume_step to that")
        checkpoint = _at_step(folder.path, cfg.resume_step)
    elif was_finished and not extended and not (steps and _is_damaged(folder.path, steps[-1])):
        if other := [name for name, (was, _) in rescored.items() if was]:
            raise UserError(
                f"{folder.path} is finished, and was scored on other data for {', '.join(other)}: "
                "`kilnlm eval` scores it on this, and another exp_name starts a new run"
            )
        return Start(record, finished=True)
    elif steps or was_finished:
        checkpoint = _newest(folder.path, last_shared)
    else:
        if not record.parent:
            record = dataclasses.replace(record, earlier_code=[])
        return Start(record, _origin(record, folder, open_pth), changes)
    return Start(record, checkpoint, changes, pending_log_row=_unlogged(checkpoint, cfg))


def _after_other_code(old: Record, record: Record) -> Record:
    """Weights that two versions have trained belong to neither."""
    return dataclasses.replace(record, earlier_code=[*old.earlier_code, old.code_checksum])


def _rescored(old: Record, record: Record, run: Path) -> dict[str, list[Any]]:
    """The user may name other data to score. Files that have changed under their old names are refused."""
    before, cfg = old.settings, record.settings
    changes, logged = changed_scores(old, record.data, cfg), set()
    if changes:
        logged = {key.rpartition("/")[0] for row in read_metrics(run) for key in row}
    for name in sorted(changes.keys() & logged):
        keys = ("eval_tasks",) if name.startswith("task/") else ("validset_path", "valid_tokens")
        if all(getattr(before, key) == getattr(cfg, key) for key in keys):
            raise UserError(
                f"what {keys[0]} names has changed since {run} logged {name} on it: put that back, "
                "or give the new one another path, or choose another exp_name"
            )
    if old.code is not None:  # Then a set that it has no checksum of is one that its last start didn't score.
        new = (name for name in record.identity if name.startswith(("valid", "task/")) and name not in old.identity)
        changes |= {name: [None, record.identity[name]] for name in new}
    return changes


def _origin(record: Record, folder: RunFolder, open_pth: OpenPth | None) -> Checkpoint | None:
    """Where a run without a checkpoint of its own starts again."""
    if not record.parent:
        notice(f"{folder.path} has no checkpoint, so it starts again from step 0")
        return None
    parent = run_path(record.settings, record.parent.exp_name)
    checkpoint = _parent_checkpoint(parent, record.parent.step, record.data, open_pth)
    if record.parent_digest:
        same = checkpoint.digest == record.parent_digest
    else:  # Format version 1 knows only how the parent's settings differed.
        now = differences(checkpoint.record, record.settings, record.data)
        then: dict[str, list[Any]] = next((start["changes"] for start in (folder.summary or {})["starts"]), {})
        same = all(then.get(key, [0])[0] == was for key, (was, _) in now.items() if record.kind_of(key) != EXECUTION)
    if not same:
        raise UserError(
            f"{parent} is no longer the run that {folder.path} branched from: point resume_exp_name at that, "
            "or choose another exp_name"
        )
    return checkpoint


def _unlogged(checkpoint: Checkpoint, cfg: Resolved) -> UpdateStats | None:
    step = checkpoint.progress.step
    row = next((row for row in reversed(read_metrics(checkpoint.path.parent)) if row["step"] == step), None)
    if (cfg.eval or cfg.eval_tasks) and cfg.is_due(step, cfg.eval_every_steps):
        return None if any(key.startswith(("valid/", "task/")) for key in row or {}) else checkpoint.stats
    return checkpoint.stats if not row and cfg.is_due(step, cfg.log_every_steps) else None


def compare(
    old: Record, given: Settings, data: DataFacts, world_size: int, path: Path
) -> tuple[Resolved, dict[str, list[Any]], int | None]:
    """The settings to go on with, what has changed, and for a longer budget the last step that both
    schedules reach alike. Settings of another run are refused."""
    before = old.settings
    same_ratio = given.cooldown_ratio and given.cooldown_ratio == old.given.get("cooldown_ratio")
    if same_ratio and before.scheduler == given.scheduler == "linear_cooldown":  # Releases differ in its length.
        given = dataclasses.replace(given, cooldown_ratio=None, cooldown_steps=before.cooldown_steps)
    starts_again = not old.parent and not _has_begun(path, read_summary(path))
    began_in_format = FORMAT_VERSION if starts_again else before.began_in_format
    cfg = _resolve_after(old, given, data, world_size, old.inherited, began_in_format)
    if cfg.scheduler == "linear_cooldown":
        cfg = dataclasses.replace(cfg, lr_start=before.lr_start)
    changes = differences(old, cfg, data)
    refused = [name for name in changes if old.kind_of(name) != EXECUTION]
    if began_in_format != before.began_in_format:  # Today's release may read other files from the same path.
        refused = [name for name in refused if name != DATA or cfg.trainset_path != before.trainset_path]
    longer = cfg.steps_budget > before.steps_budget and find("schedule", cfg.scheduler, cfg.plugins).extends
    if longer:
        refused = [name for name in refused if name not in ("steps_budget", "cooldown_steps")]
    if cfg.resume_exp_name and not _is_parent(old, cfg):
        origin = f"{old.parent.exp_name} at step {old.parent.step}" if old.parent else "scratch"
        raise UserError(f"{path} holds a run from {origin}, not from this resume_exp_name and resume_step")
    if lacking := [name for name in refused if name in before.own and name not in cfg.own]:
        raise UserError(f"{path} has the setting {lacking[0]}, which nothing here declares: {old.plugins_hint}")
    if refused:
        extendable = f" Only these schedulers extend: {', '.join(map(spell, EXTENDABLE))}."
        hint = extendable if "steps_budget" in refused else ""
        raise UserError(
            f"{path} holds a run with other settings: {describe(changes, refused)}.\n"
            f"Choose another exp_name (with resume=true and resume_exp_name, to branch), or over_write=true.{hint}"
        )
    if check_code(old, path, cfg):
        changes[CODE] = [old.code_checksum, Record.new(given, cfg, data).code_checksum]
    return cfg, changes, int(min(c.steps_budget - c.cooldown_steps for c in (before, cfg))) if longer else None


def _is_parent(old: Record, cfg: Resolved) -> bool:
    """Under a new name it must have the same checkpoint. Under the old one it may be gone, and no longer needed."""
    if not old.parent or cfg.resume_step not in (None, old.parent.step):
        return False
    if cfg.resume_exp_name == old.parent.exp_name:
        return True
    digest = stored_digest(run_path(cfg, cfg.resume_exp_name), old.parent.step)
    if old.parent_digest:
        return digest == old.parent_digest
    return bool(digest) and not run_path(cfg, old.parent.exp_name).exists()


def _branch(given: Settings, data: DataFacts, world_size: int, open_pth: OpenPth | None) -> Start:
    assert given.resume_exp_name
    path = run_path(given, given.resume_exp_name)
    if not read_summary(path) and not checkpoint_steps(path) and not pth_steps(path):
        jobs = sorted(path.glob("job_idx_*"))
        hint = f"name one job, such as {given.resume_exp_name}/{jobs[0].name}" if jobs else "check resume_exp_name"
        raise UserError(f"there is no run in {path} to branch from: {hint}")
    checkpoint = _parent_checkpoint(path, given.resume_step, data, open_pth)
    old, step = checkpoint.record, checkpoint.progress.step
    read = [*old.earlier_data, (old.data.weights, checkpoint.progress.rows_seen)]
    own = sum(
        rows * weights.get(source, 0) / sum(weights.values()) for weights, rows in read for source in data.weights
    )
    inherited = [step, sum(rows for _, rows in read), round(own)]
    cfg = _resolve_after(old, given, data, world_size, inherited, old.settings.began_in_format)
    cfg = dataclasses.replace(cfg, resume_step=step)

    record = Record.new(given, cfg, data)
    fixed = [*keys_of_kind(MODEL), TOKENIZER]
    fixed += [name for one in (old, record) for name in one.settings.own if one.kind_of(name) == MODEL]
    if any(set(weights) & set(data.weights) for weights in (old.data.weights, *(w for w, _ in old.earlier_data))):
        fixed += ["sampler", "sampler_seed"]  # Another order of the same rows would replay some of them.
    if cfg.scheduler == "linear_cooldown":
        fixed.append("lr")  # It starts from the parent's rate, so another lr would be ignored.
        cfg = dataclasses.replace(cfg, lr_start=checkpoint.next_lr)
        if cfg.lr_end > cfg.lr_start:
            raise UserError(f"lr_end ({cfg.lr_end}) is above the parent's rate at step {step} ({cfg.lr_start})")
        if cfg.lr and cfg.lr_start == cfg.lr_end:
            raise UserError(f"the parent's rate at step {step} is {cfg.lr_start} already, so there is nothing to decay")
    changes = differences(old, cfg, data)
    if checkpoint.reader:  # How another trainer was executed is not known.
        changes = {name: pair for name, pair in changes.items() if old.kind_of(name) != EXECUTION}
    if refused := [name for name in changes if name in fixed or name.startswith(CONFIG)]:
        raise UserError(f"a branch of {path} can't change {describe(changes, refused)}")
    if cfg.steps_budget <= step:
        raise UserError(f"the branch starts at step {step}, so its budget of {cfg.steps_budget} steps is already spent")
    if cfg.stop_at_step and cfg.stop_at_step <= step:
        raise UserError(
            f"the branch starts at step {step}, past stop_at_step={cfg.stop_at_step}: raise it, or set null"
        )
    ended = [(old.data.weights, checkpoint.progress.rows_seen)] if data.fingerprint != old.data.fingerprint else []
    theirs = {name: was for name, (was, _) in changes.items() if old.kind_of(name) != EXECUTION}
    record = dataclasses.replace(
        Record.new(given, cfg, data, Parent(given.resume_exp_name, step)),
        earlier_data=old.earlier_data + ended,
        parent_digest=checkpoint.digest,
        inherited=inherited,
        ancestry=[*old.ancestry, {"step": step} | theirs],
        **{name: getattr(old, name) for name in ("init_digest", "plainlm_shuffle", "earlier_code")},
    )
    if not checkpoint.reader and check_code(old, path, cfg, new_run=True):
        changes[CODE] = [old.code_checksum, record.code_checksum]
        record = _after_other_code(old, record)
    return Start(record, checkpoint, changes)


def _resolve_after(
    old: Record, given: Settings, data: DataFacts, world_size: int, inherited: list[int] | None, began_in_format: int
) -> Resolved:
    given = dataclasses.replace(given, began_in_format=began_in_format)
    kept: dict[str, Any] = {}
    if old.settings.weight_decay == 0 and decay_is_undecided(given):  # Its start found that it can't be decoupled.
        kept["weight_decay"] = 0.0
    if given.batch_size is None and (given.grad_accumulation_steps or 1) == (old.given_accumulation or 1):
        kept["batch_size"] = old.settings.batch_size
        if given.micro_batch_size * (given.grad_accumulation_steps or 1) * world_size != old.settings.batch_size:
            notice(f"note: keeping the run's batch of {old.settings.batch_size} rows an update")
    if given.warmup_steps == old.given_warmup and old.settings.scheduler != "linear_cooldown":
        kept["warmup_steps"] = old.settings.warmup_steps
    if given.batch_ramp_steps == old.given.get("batch_ramp_steps"):
        kept["batch_ramp_steps"] = old.settings.batch_ramp_steps
    return resolve(dataclasses.replace(given, **kept), data.vocab_size, data.n_rows, world_size, inherited)


def _parent_checkpoint(run: Path, step: int | None, data: DataFacts, open_pth: OpenPth | None) -> Checkpoint:
    if not open_pth or not (steps := pth_steps(run)):
        return _at_step(run, step) if step else _newest(run, None)
    _require_step(run, step or steps[-1], steps)
    return open_pth(pth_path(run, step or steps[-1]), data)


def _require_step(run: Path, step: int, steps: list[int]) -> None:
    if step not in steps:
        raise UserError(f"{run} has no checkpoint at step {step}; it has {', '.join(map(str, steps[-20:])) or 'none'}")


def _at_step(run: Path, step: int) -> Checkpoint:
    _require_step(run, step, checkpoint_steps(run))
    try:
        checkpoint = open_own_checkpoint(run, step)
    except Damaged as error:
        raise UserError(f"{error}. Choose another resume_step.") from None
    if not checkpoint.has_optimizer:
        raise UserError(f"{checkpoint.path} was saved with save_optim=false, so training can't go on from it")
    return checkpoint


def _newest(run: Path, limit: int | None) -> Checkpoint:
    for step in reversed([step for step in checkpoint_steps(run) if limit is None or step <= limit]):
        try:
            checkpoint = open_own_checkpoint(run, step)
        except Damaged as error:
            notice(f"warning: {error}")
            continue
        if checkpoint.has_optimizer:
            return checkpoint
        notice(f"warning: {checkpoint.path} was saved with save_optim=false, so training can't go on from it")
    where = "" if limit is None else f" at or before step {limit}, where the longer schedule starts to differ"
    raise UserError(f"{run} has no checkpoint to go on from{where}. Choose another exp_name, or over_write=true.")


def _is_damaged(run: Path, step: int) -> bool:
    try:
        open_own_checkpoint(run, step)
    except Damaged:
        return True
    return False
