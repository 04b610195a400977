"""Decide what a command means for its folder: start, continue, branch, nothing to do, or refuse.

One folder holds one trajectory. In it, only keys that say how a run is executed may change, and
the budget may grow. Any other change needs a branch, which has a folder of its own.
"""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiment.checkpoint_folder import Checkpoint, Damaged, checkpoint_path, checkpoint_steps, open_checkpoint
from experiment.record import DataFacts, Job, Parent, Progress, Record
from experiment.run_folder import PLUGINS, RunFolder, read_summary, run_path
from settings.keys import EXECUTION, MODEL, Settings, all_keys, keys_of_kind, spell
from settings.registry import SHARED, find
from settings.resolve import Resolved, resolve
from support.messages import UserError, notice

EXTENDABLE = tuple(name for name in SHARED["schedule"] if find("schedule", name, None).extends)
CONFIG = "the model's "


@dataclass(frozen=True)
class Start:
    record: Record
    checkpoint: Checkpoint | None = None
    changes: dict[str, list[Any]] = dataclasses.field(default_factory=dict)  # key: [old, new]
    afresh: bool = False  # over_write sets the folder's run aside
    finished: bool = False  # there is nothing to do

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


def plan_start(given: Settings, data: DataFacts, world_size: int, folder: RunFolder, job: Job) -> Start:
    folder.inspect()
    if folder.summary and folder.holds_run:
        check_same_job(folder.summary, job, folder.path)
    afresh = folder.holds_run and given.over_write and not given.resume and not _requeued(folder, job.cluster)
    if afresh:
        folder.check_replaceable()
    elif folder.holds_run:
        return _continue(given, data, world_size, folder)
    elif given.resume_exp_name:
        return _branch(given, data, world_size)
    elif given.resume and (given.resume_step or not folder.summary):
        raise UserError(f"resume=true, but there is no run in {folder.path}: check exp_name, or set resume=false")
    return Start(Record.new(given, resolve(given, data.vocab_size, data.n_rows, world_size), data), afresh=afresh)


def check_same_job(summary: dict[str, Any], job: Job, path: Path) -> None:
    """An edited list renumbers a sweep's jobs. Neither over_write nor a longer budget may hide that."""
    pairs = {name: [old, job.swept.get(name, old)] for name, old in summary.get("swept", {}).items()}
    if moved := [name for name, (old, new) in pairs.items() if old != new]:
        raise UserError(
            f"{path} holds another job: its index has come to mean {_describe(pairs, moved)}. "
            "Put the lists back in their order (only the first axis can grow), or choose another exp_name."
        )


def _requeued(folder: RunFolder, job_cluster: str | None) -> bool:
    restarts = (os.environ.get(name, "0") for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    same_job = job_cluster is not None and job_cluster == (folder.summary or {}).get("job_cluster")
    return same_job or any(count not in ("", "0") for count in restarts)


def _continue(given: Settings, data: DataFacts, world_size: int, folder: RunFolder) -> Start:
    # Checkpoints that were copied here without their summary.json speak for themselves.
    old = Record.from_json(folder.summary) if folder.summary else _newest(folder.path, None).record
    cfg, changes, last_shared = compare(old, given, data, world_size, folder.path)
    record = dataclasses.replace(old, settings=cfg, data=data).with_plugins()
    changes |= _edited_plugins(old, record)

    steps = checkpoint_steps(folder.path)
    finished = bool(folder.summary and folder.summary["status"] == "finished" and last_shared is None)
    # Repeating the command that went back to a step continues from where that has got to.
    if cfg.resume_step and not cfg.resume_exp_name and ("resume_step" in changes or not folder.summary):
        if last_shared is not None and cfg.resume_step > last_shared:
            raise UserError(f"the longer schedule differs from step {last_shared} on: lower resume_step to that")
        checkpoint = _at_step(folder.path, cfg.resume_step)
    elif finished and not (steps and _is_damaged(checkpoint_path(folder.path, steps[-1]))):
        return Start(record, finished=True)
    elif steps or (last_shared is not None and folder.summary and folder.summary["status"] == "finished"):
        checkpoint = _newest(folder.path, last_shared)
    elif old.parent:
        checkpoint = _at_step(run_path(cfg, old.parent.exp_name), old.parent.step)
    else:
        notice(f"{folder.path} has no checkpoint, so it starts again from step 0")
        return Start(record, changes=changes)

    return Start(record, checkpoint, changes)


def compare(
    old: Record, given: Settings, data: DataFacts, world_size: int, path: Path
) -> tuple[Resolved, dict[str, list[Any]], int | None]:
    """The settings to go on with, what has changed, and for a longer budget the last step that both
    schedules reach alike. Settings of another run are refused."""
    before, cfg = old.settings, _resolve_after(old, given, data, world_size)
    if cfg.scheduler == "linear_cooldown":
        cfg = dataclasses.replace(cfg, lr_start=before.lr_start)
    changes = _changes(old, cfg, data)
    refused = [name for name in changes if old.kind_of(name) != EXECUTION]
    longer = cfg.steps_budget > before.steps_budget and find("schedule", cfg.scheduler, cfg.plugins).extends
    if longer:
        refused = [name for name in refused if name not in ("steps_budget", "cooldown_steps")]
    if cfg.resume_exp_name:
        parent = Parent(cfg.resume_exp_name, cfg.resume_step or (old.parent.step if old.parent else 0))
        if parent != old.parent:
            origin = f"{old.parent.exp_name} at step {old.parent.step}" if old.parent else "scratch"
            raise UserError(f"{path} holds a run from {origin}, not from this resume_exp_name and resume_step")
    if lacking := [name for name in refused if name in before.own and name not in cfg.own]:
        raise UserError(f"{path} has the setting {lacking[0]}, which nothing here declares: {old.plugins_hint}")
    if refused:
        hint = f" Only these schedulers extend: {', '.join(map(spell, EXTENDABLE))}." * ("steps_budget" in refused)
        raise UserError(
            f"{path} holds a run with other settings: {_describe(changes, refused)}.\n"
            f"Choose another exp_name (with resume=true and resume_exp_name, to branch), or over_write=true.{hint}"
        )
    return cfg, changes, int(min(c.steps_budget - c.cooldown_steps for c in (before, cfg))) if longer else None


def _branch(given: Settings, data: DataFacts, world_size: int) -> Start:
    assert given.resume_exp_name
    path = run_path(given, given.resume_exp_name)
    if not read_summary(path) and not checkpoint_steps(path):
        jobs = sorted(path.glob("job_idx_*"))
        hint = f"name one job, such as {given.resume_exp_name}/{jobs[0].name}" if jobs else "check resume_exp_name"
        raise UserError(f"there is no run in {path} to branch from: {hint}")
    checkpoint = _at_step(path, given.resume_step) if given.resume_step else _newest(path, None)
    old, step = checkpoint.record, checkpoint.progress.step
    cfg = dataclasses.replace(_resolve_after(old, given, data, world_size), resume_step=step)

    record = Record.new(given, cfg, data)
    fixed = [*keys_of_kind(MODEL), "the data's tokenizer"]
    fixed += [name for one in (old, record) for name in one.settings.own if one.kind_of(name) == MODEL]
    if any(set(weights) & set(data.weights) for weights in (old.data.weights, *(w for w, _ in old.earlier_data))):
        fixed += ["sampler", "sampler_seed"]  # Another order of the same rows would replay some of them.
    if cfg.scheduler == "linear_cooldown":
        fixed.append("lr")  # It starts from the parent's rate, so another lr would be ignored.
        cfg = dataclasses.replace(cfg, lr_start=checkpoint.next_lr)
        if cfg.lr_end > cfg.lr_start:
            raise UserError(f"lr_end ({cfg.lr_end}) is above the parent's rate at step {step} ({cfg.lr_start})")
    changes = _changes(old, cfg, data)
    if refused := [name for name in changes if name in fixed or name.startswith(CONFIG)]:
        raise UserError(f"a branch of {path} can't change {_describe(changes, refused)}")
    if cfg.steps_budget <= step:
        raise UserError(f"the branch starts at step {step}, so its budget of {cfg.steps_budget} steps is already spent")
    if cfg.stop_at_step and cfg.stop_at_step <= step:
        raise UserError(
            f"the branch starts at step {step}, past stop_at_step={cfg.stop_at_step}: raise it, or set null"
        )
    record = Record.new(given, cfg, data, Parent(given.resume_exp_name, step))
    ended = [(old.data.weights, checkpoint.progress.rows_seen)] if data.fingerprint != old.data.fingerprint else []
    changes |= _edited_plugins(old, record)
    return Start(dataclasses.replace(record, earlier_data=old.earlier_data + ended), checkpoint, changes)


def _edited_plugins(old: Record, new: Record) -> dict[str, list[Any]]:
    """Files are known by their contents, so one that was only moved is no news."""
    gone = [digest[:8] for digest in old.plugins.values() if digest not in new.plugins.values()]
    edited = {name: digest[:8] for name, digest in new.plugins.items() if digest not in old.plugins.values()}
    if not gone or not edited:
        return {}
    notice(f"warning: the plugin {', '.join(edited)} has changed since the last start, whose copy is in {PLUGINS}/")
    return {"the plugins' contents": [",".join(gone), ",".join(edited.values())]}


def _resolve_after(old: Record, given: Settings, data: DataFacts, world_size: int) -> Resolved:
    kept: dict[str, Any] = {}
    if given.batch_size is None and (given.grad_accumulation_steps or 1) == (old.given_accumulation or 1):
        kept["batch_size"] = old.settings.batch_size
        if given.micro_batch_size * (given.grad_accumulation_steps or 1) * world_size != old.settings.batch_size:
            notice(f"note: keeping the run's batch of {old.settings.batch_size} rows an update")
    if given.warmup_steps == old.given_warmup and old.settings.scheduler != "linear_cooldown":
        kept["warmup_steps"] = old.settings.warmup_steps
    return resolve(dataclasses.replace(given, **kept), data.vocab_size, data.n_rows, world_size)


def _changes(old: Record, cfg: Resolved, data: DataFacts) -> dict[str, list[Any]]:
    # A key that a plugin has gained since had its default then.
    defaults = {name: key.default for name, key in all_keys(cfg.plugins).items() if name in cfg.own}
    was, now = defaults | old.settings.to_dict(dotted=True), cfg.to_dict(dotted=True)
    pairs = {name: [was.get(name), now.get(name)] for name in was | now}
    pairs["the fingerprint of trainset_path"] = [old.data.fingerprint, data.fingerprint]
    if old.data.tokenizer and data.tokenizer:
        pairs["the data's tokenizer"] = [t["digest"] or t["name"] for t in (old.data.tokenizer, data.tokenizer)]
    before, now = old.data.hf_config or {}, data.hf_config or {}
    pairs |= {f"{CONFIG}{key}": [before[key], now[key]] for key in before if key in now and not key.startswith("_")}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _describe(changes: dict[str, list[Any]], names: list[str]) -> str:
    return ", ".join(f"{name} (was {spell(changes[name][0])}, now {spell(changes[name][1])})" for name in names)


def _at_step(run: Path, step: int) -> Checkpoint:
    if step not in (steps := checkpoint_steps(run)):
        raise UserError(f"{run} has no checkpoint at step {step}; it has {', '.join(map(str, steps[-20:])) or 'none'}")
    try:
        checkpoint = open_checkpoint(checkpoint_path(run, step))
    except Damaged as error:
        raise UserError(f"{error}. Choose another resume_step.") from None
    if not checkpoint.has_optimizer:
        raise UserError(f"{checkpoint.path} was saved with save_optim=false, so training can't go on from it")
    return checkpoint


def _newest(run: Path, limit: int | None) -> Checkpoint:
    for step in reversed([step for step in checkpoint_steps(run) if limit is None or step <= limit]):
        try:
            checkpoint = open_checkpoint(checkpoint_path(run, step))
        except Damaged as error:
            notice(f"warning: {error}")
            continue
        if checkpoint.has_optimizer:
            return checkpoint
        notice(f"warning: {checkpoint.path} was saved with save_optim=false, so training can't go on from it")
    where = "" if limit is None else f" at or before step {limit}, where the longer schedule starts to differ"
    raise UserError(f"{run} has no checkpoint to go on from{where}. Choose another exp_name, or over_write=true.")


def _is_damaged(path: Path) -> bool:
    try:
        open_checkpoint(path)
    except Damaged:
        return True
    return False
