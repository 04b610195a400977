"""Decide what a training command does with its run folder, before anything in that folder changes.

`plan_start` starts a new run, continues the run that is there, starts a branch of another run, finds that the run is
finished, or refuses the command.

One folder holds one run. When that run continues, its identity must stay the same, except that its budget may grow and
it may be scored on other data. Any other change needs a branch, which takes over its parent's weights, optimizer state,
step and place in the data, in a folder of its own. A cooldown is a branch whose learning rate falls from its parent's.
"""

import contextlib
import dataclasses
import os
from dataclasses import dataclass, field
from pathlib import Path

from kilnlm import identity
from kilnlm.corpus.order import continuing, stretch_at, stretches
from kilnlm.identity import (
    CHECKSUM,
    CODE,
    KILNLM,
    Changes,
    DataFacts,
    Parent,
    Record,
    describe_changes,
    difference,
    is_execution,
    is_score,
    other_layers,
)
from kilnlm.messages import UserError, notice
from kilnlm.plugins import find, known
from kilnlm.resolve import Resolved, global_batch, resolve
from kilnlm.run_folder import (
    Checkpoint,
    Damaged,
    Job,
    Progress,
    RunFolder,
    UpdateStats,
    checkpoint_path,
    checkpoint_steps,
    open_checkpoint,
    open_own_checkpoint,
    read_metrics,
    read_summary,
    run_path,
)
from kilnlm.settings import BUDGETS, Settings, Values, optimizers_to_try, spell


@dataclass(frozen=True)
class Command:
    """What a command asks for, and what it has found in the data and on the machine."""

    given: Settings
    data: DataFacts
    world_size: int
    dtype: str = identity.UNRECORDED

    def record(self, cfg: Resolved) -> Record:
        return Record.new(self.given, cfg, self.data, self.dtype)


@dataclass(frozen=True)
class Start:
    """What `plan_start` decided."""

    record: Record  # The settings and the data to train with.
    checkpoint: Checkpoint | None = None  # What to load: the run's own or its parent's. None means step 0.
    progress: Progress = field(default_factory=Progress)
    changes: Changes = field(default_factory=dict)  # Since the last start, or from the parent.
    afresh: bool = False  # over_write is to move the folder's run aside.
    finished: bool = False  # There is nothing left to train.
    pending_log_row: UpdateStats | None = None  # The checkpoint's update, if it was saved but never logged.


def name_cooldown_branch(given: Settings) -> Settings:
    """A cooldown that names only its parent, as `exp_name`, gets a subfolder of that parent for itself."""
    if not given.is_cooldown or given.resume_exp_name:
        return given
    length = f"ratio_{given.cooldown_ratio}" if given.cooldown_ratio else f"for_{given.cooldown_steps}"
    name = f"{given.exp_name}/cooldown_from_{given.resume_step}_{length}"
    return given.replace(exp_name=name, resume_exp_name=given.exp_name)


def plan_start(command: Command, folder: RunFolder, job: Job) -> Start:
    """Take the folder, and choose the settings to train with and the checkpoint to load."""
    given = command.given
    folder.inspect()
    if folder.holds_run:
        if not given.over_write or given.resume or _is_restarted_job(folder, job):
            return _continue_run(command, folder)
        folder.check_replaceable()
    elif given.resume_exp_name:
        return _start_branch(command, Parent(given.resume_exp_name, given.resume_step or 0))
    elif given.resume and (given.resume_step or not folder.summary):
        raise UserError(f"resume=true, but there is no run in {folder.path}: check exp_name, or set resume=false")
    cfg = resolve(given, command.data.vocab_size, command.data.n_rows, command.world_size)
    return Start(command.record(cfg), afresh=folder.holds_run)


def _is_restarted_job(folder: RunFolder, job: Job) -> bool:
    """SLURM and torchrun repeat the whole command, and its over_write must not discard what the job has trained."""
    if job.cluster is not None and job.cluster == (folder.summary or {}).get("job_cluster"):
        return True
    counters = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
    return any(os.environ.get(name, "0") not in ("", "0") for name in counters)


def _resolve_like(old: Record, command: Command, inherited: list[int] | None, **kept: object) -> Resolved:
    """Resolve the settings, except that one which is written as it was for `old` keeps the value that it had there.

    Otherwise another number of processes would change the global batch, and a longer budget the warm-up.
    """
    given, before = command.given, old.settings
    accumulation, batch_size = given.grad_accumulation_steps or 1, global_batch(given, command.world_size)
    keeps = {
        "batch_size": not given.batch_size and accumulation == (old.given.get("grad_accumulation_steps") or 1),
        "micro_batch_size": given.micro_batch_size == old.given.get("micro_batch_size"),
        "warmup_steps": given.warmup_steps == old.given.get("warmup_steps") and not before.is_cooldown,
        "batch_ramp_steps": given.batch_ramp_steps == old.given.get("batch_ramp_steps"),
        "stages": all(getattr(given, name) == old.given.get(name) for name in ("stages", *BUDGETS)),
        # The default became 0 when the run found that its optimizer doesn't decouple the decay.
        "weight_decay": "weight_decay" not in given.model_fields_set
        and not before.weight_decay
        and optimizers_to_try(given),
    }
    if keeps["batch_size"] and batch_size != before.batch_size:
        notice(f"note: keeping the run's global batch of {before.batch_size} rows")
    given = given.replace(**{name: getattr(before, name) for name in keeps if keeps[name]}, **kept)
    return resolve(given, command.data.vocab_size, command.data.n_rows, command.world_size, inherited)


def _going_on_from(checkpoint: Checkpoint, record: Record, *where: str) -> Record:
    """Weights that two versions of the code or two precisions have trained belong to neither. The identity says so."""
    saved = checkpoint.record
    if saved.last_dtype == record.dtype:
        record = record.replace(dtype=saved.dtype)
    elif identity.UNRECORDED not in (saved.dtype, record.dtype):
        record = record.replace(dtype=f"{saved.dtype} until step {checkpoint.progress.step}, then {record.dtype}")
    is_other_code = saved.version != record.version and not checkpoint.is_plainlms
    if is_other_code and saved.kilnlm != record.kilnlm:
        notice(f"note: kilnlm's code has changed since {checkpoint.path} was saved, and the run records that")
    return record.replace(earlier_code=saved.earlier_code + ([saved.version, *where] if is_other_code else []))


# Continuing a run


def continued_record(old: Record, command: Command, run: Path) -> tuple[Record, Changes]:
    """The record under which a command continues the run `old`, and what has changed. Any other run is refused."""
    given, before = command.given, old.settings
    kept: Values = {}
    if before.is_cooldown and given.is_cooldown:  # It got these from its parent.
        kept["lr_start"] = before.lr_start
        if given.cooldown_ratio and given.cooldown_ratio == old.given.get("cooldown_ratio"):
            kept |= {"cooldown_ratio": None, "cooldown_steps": before.cooldown_steps}
    cfg = _resolve_like(old, command, old.inherited, **kept)
    now = command.record(cfg)
    record = old.replace(
        settings=cfg, data=now.data, given=now.given, dtype=now.dtype, kilnlm=now.kilnlm, code=now.code,
        own_kinds=now.own_kinds,
    )  # fmt: skip
    if cfg.resume_exp_name:
        record = record.replace(parent=_same_parent(old, cfg, run))

    changes, accepted = record.changes_since(old), [CODE, KILNLM]
    if cfg.steps_budget > before.steps_budget and find("schedule", cfg.scheduler).extends:
        accepted += ["steps_budget", "cooldown_steps"]
    refused = [name for name in changes if not (name in accepted or is_execution(name) or is_score(name))]
    for name in refused:
        if name in vars(before) and name not in vars(cfg):
            raise UserError(f"{run} has the setting {name}, which nothing here declares: {old.plugins_hint}")
    if refused:
        extendable = ", ".join(spell(name) for name, part in known("schedule").items() if part.extends)
        raise UserError(
            f"{run} holds a run with other settings: {describe_changes(changes, refused)}.\n"
            "Choose another exp_name (with resume=true and resume_exp_name, to branch), or over_write=true."
            + (f" Only these schedulers extend: {extendable}." if "steps_budget" in refused else "")
        )
    old.check_code(cfg, run, may_add=False)
    return record, {name: pair for name, pair in changes.items() if pair[1] is not None or not is_score(name)}


def _same_parent(branch: Record, cfg: Resolved, run: Path) -> Parent:
    """Under its old name the parent may be gone by now. Under a new name it must have the same checkpoint."""
    parent, name = branch.parent, str(cfg.resume_exp_name)
    if parent and cfg.resume_step in (None, parent.step):
        if name == parent.exp_name:
            return parent
        with contextlib.suppress(Damaged, OSError):
            found = open_checkpoint(checkpoint_path(run_path(cfg, name), parent.step), verify=False)
            if not difference({CHECKSUM: branch.parent_digest}, {CHECKSUM: found.checksum}):
                return Parent(name, parent.step)
    origin = f"{parent.exp_name} at step {parent.step}" if parent else "scratch"
    raise UserError(f"{run} holds a run from {origin}, not from this resume_exp_name and resume_step")


def _continue_run(command: Command, folder: RunFolder) -> Start:
    run, summary = folder.path, folder.summary
    # Checkpoints that were copied here without their summary.json hold the same record.
    old = Record.from_json(summary) if summary else _resumable_checkpoint(run).record
    record, changes = continued_record(old, command, run)
    cfg, is_finished = record.settings, summary and summary["status"] == "finished"
    # If the budget has grown, the two schedules agree up to this step.
    last_step = min(cfg.decay_start, old.settings.decay_start) if "steps_budget" in changes else None

    # The user may name other data to score. Files that have changed under their old names are refused.
    rescored = [name.removesuffix(CHECKSUM) for name in changes if is_score(name) and changes[name][0]]
    for name in rescored:
        keys = ["eval_tasks"] if name.startswith("task/") else ["validset_path", "valid_tokens"]
        was_logged = any(key.rpartition("/")[0] == name for row in read_metrics(run) for key in row)
        if was_logged and changes.keys().isdisjoint(keys):
            raise UserError(
                f"what {keys[0]} names has changed since {run} logged {name} on it: put that back, "
                "or give the new one another path, or choose another exp_name"
            )

    # Only a new resume_step goes back. Repeating that command continues from wherever it has got to.
    if cfg.resume_step and not cfg.resume_exp_name and ("resume_step" in changes or not summary):
        if last_step is not None and cfg.resume_step > last_step:
            raise UserError(f"the longer schedule differs from step {last_step} on: lower resume_step to that")
        checkpoint = _resumable_checkpoint(run, at=cfg.resume_step)
    elif is_finished and last_step is None and _last_checkpoint_is_intact(run):
        if rescored:
            raise UserError(
                f"{run} is finished, and was scored on other data for {', '.join(rescored)}: "
                "`kilnlm eval` scores it on this, and another exp_name starts a new run"
            )
        is_scored = not any(is_score(name) and pair[0] is None for name, pair in changes.items())
        if is_scored or cfg.steps_budget not in checkpoint_steps(run):
            return Start(record, finished=True)
        checkpoint = open_own_checkpoint(run, cfg.steps_budget)  # Its last weights get the scores that it lacks.
        record = record.replace(kilnlm=old.kilnlm, code=old.code, dtype=old.dtype)  # Nothing else has trained them.
        return Start(record, checkpoint, checkpoint.progress, changes, pending_log_row=checkpoint.stats)
    elif is_finished or checkpoint_steps(run):
        checkpoint = _resumable_checkpoint(run, last_step=last_step, budget=cfg.steps_budget)
    elif record.parent:
        return _start_branch(command, record.parent, record.parent_digest)
    else:
        notice(f"{run} has no checkpoint, so it starts again from step 0")
        return Start(command.record(cfg), changes=changes)
    # A run whose code changes on its way is like no other, so the place of the change goes into its identity.
    record = _going_on_from(checkpoint, record, checkpoint.checksum[:16])
    progress = checkpoint.progress
    if not all(map(is_execution, changes)):  # The model's cost may have changed too.
        progress = dataclasses.replace(progress, measure_flops_at=0)
    return Start(record, checkpoint, progress, changes, pending_log_row=_pending_log_row(checkpoint, cfg))


def _resumable_checkpoint(
    run: Path, at: int | None = None, last_step: int | None = None, budget: int = 0
) -> Checkpoint:
    """The checkpoint at a step, or else the newest one up to `last_step` that training can go on from."""
    steps = [step for step in _steps_with(run, at) if last_step is None or step <= last_step]
    for step in [at] if at else reversed(steps):
        try:
            checkpoint = open_own_checkpoint(run, step)
            if checkpoint.has_optimizer or step == budget:  # After the last update, only its validation is left.
                return checkpoint
            reason = "some state could not be saved" if checkpoint.record.settings.save_optim else "of save_optim=false"
            raise Damaged(f"{checkpoint.path} holds only weights, because {reason}, so training can't go on from it")
        except Damaged as error:
            if at:
                raise UserError(f"{error}. Choose another resume_step.") from None
            notice(f"warning: {error}")
    where = "" if last_step is None else f" at or before step {last_step}, where the longer schedule starts to differ"
    raise UserError(f"{run} has no checkpoint to go on from{where}. Choose another exp_name, or over_write=true.")


def _steps_with(run: Path, step: int | None, suffix: str = "") -> list[int]:
    steps = checkpoint_steps(run, suffix)
    if step and step not in steps:
        raise UserError(f"{run} has no checkpoint at step {step}; it has {', '.join(map(str, steps[-20:])) or 'none'}")
    return steps


def _last_checkpoint_is_intact(run: Path) -> bool:
    """A finished run whose last checkpoint is damaged trains its last steps again."""
    try:
        for step in checkpoint_steps(run)[-1:]:
            open_own_checkpoint(run, step)
    except Damaged:
        return False
    return True


def _pending_log_row(checkpoint: Checkpoint, cfg: Resolved) -> UpdateStats | None:
    """A step is saved before it is validated and logged, so the last start may have ended in between."""
    step = checkpoint.progress.step
    keys = [key for row in read_metrics(checkpoint.path.parent) if row["step"] == step for key in row]
    if (cfg.eval or cfg.eval_tasks) and cfg.is_due(step, cfg.eval_every_steps):
        is_missing = not any(map(is_score, keys))
    else:
        is_missing = not keys and cfg.is_due(step, cfg.log_every_steps)
    return checkpoint.stats if is_missing else None


# Branches


def _start_branch(command: Command, wanted: Parent, digest: str | None = None) -> Start:
    """A step of 0 stands for the parent's newest checkpoint. A branch that starts again knows that one's `digest`."""
    data, parent_run = command.data, run_path(command.given, wanted.exp_name)
    checkpoint = _parent_checkpoint(parent_run, wanted.step, data)
    if digest and difference({CHECKSUM: digest}, {CHECKSUM: checkpoint.checksum}):
        raise UserError(
            f"{parent_run} is no longer the run that this one branched from: point resume_exp_name at that, "
            "or choose another exp_name"
        )
    parent, progress = checkpoint.record, dataclasses.replace(checkpoint.progress, measure_flops_at=0)
    step = progress.step

    # A budget counts what the ancestors have read: in tokens all of it, and in epochs what came from these sources.
    data_read = stretch_at(stretches(parent), progress.rows_seen).history(progress.rows_seen)
    own_rows = [n * mix[key] / sum(mix.values()) for mix, n in data_read for key in mix if key in data.keys]
    inherited = [step, sum(rows for _, rows in data_read), round(sum(own_rows)), progress.tokens_seen]
    cfg = _resolve_like(parent, command, inherited).replace(resume_step=step)
    if cfg.is_cooldown:  # It starts from the learning rate that the parent's next update would have had.
        cfg = cfg.replace(lr_start=checkpoint.next_lr)
    record = command.record(cfg).replace(
        init_digest=parent.init_digest, frozen=parent.frozen, plainlm_shuffle=parent.plainlm_shuffle
    )

    changes = record.replace(parent_digest=parent.parent_digest, earlier_code=parent.earlier_code).changes_since(parent)
    trained = [name for name in changes if not (is_execution(name) or is_score(name) or name in (CODE, KILNLM))]
    fixed = ["lr"] if cfg.is_cooldown else []  # A cooldown would ignore another lr.
    if own_rows:
        fixed += ["sampler", "sampler_seed"]  # Another order of the same rows would repeat some of them.
    both = record.replace(own_kinds=parent.own_kinds | record.own_kinds)
    swapped = other_layers(command.given, trained)  # Loading the weights shows whether they still fit.
    if refused := [name for name in trained if name in fixed or (both.shapes_the_model(name) and name not in swapped)]:
        raise UserError(f"a branch of {parent_run} can't change {describe_changes(changes, refused)}")
    if cfg.last_step <= step:
        raise UserError(f"the branch starts at step {step}, so its budget or stop_at_step is already spent")
    if cfg.is_cooldown and cfg.lr and cfg.lr_end >= cfg.lr_start:
        raise UserError(
            f"the parent's learning rate at step {step} is {cfg.lr_start} and lr_end is {cfg.lr_end}, "
            "so there is nothing to decay"
        )
    parent.check_code(cfg, parent_run, may_drop=bool(swapped))

    data_read, position = continuing(data_read, data.weights_of(cfg.stage_at(step).trainset_path))
    progress = dataclasses.replace(progress, rows_seen=position)
    record = _going_on_from(checkpoint, record).replace(
        parent=Parent(wanted.exp_name, step),
        parent_digest=checkpoint.checksum,
        inherited=inherited,
        ancestry=[*parent.ancestry, {"step": step} | {name: changes[name][0] for name in trained}],
        earlier_data=data_read,
    )
    # plainLM doesn't record how it was executed.
    return Start(
        record, checkpoint, progress, {name: changes[name] for name in trained} if checkpoint.is_plainlms else changes
    )


def _parent_checkpoint(run: Path, step: int, data: DataFacts) -> Checkpoint:
    if checkpoint_steps(run, ".pth"):
        from kilnlm import plainlm

        newest = _steps_with(run, step, ".pth")[-1]
        return plainlm.open_checkpoint(checkpoint_path(run, step or newest, ".pth"), data)
    if not read_summary(run) and not checkpoint_steps(run):
        hint = "name one of its jobs" if any(run.glob("job_idx_*")) else "check resume_exp_name"
        raise UserError(f"there is no run in {run} to branch from: {hint}")
    return _resumable_checkpoint(run, at=step)
