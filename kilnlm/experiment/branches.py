"""Branches: runs that go on from another run's checkpoint, in a folder of their own.

A branch takes over its parent's weights, optimizer state, step and place in the data. A cooldown is a branch whose
learning rate falls from the parent's at that step.
"""

import dataclasses
from pathlib import Path

from kilnlm.experiment.checkpoint_folder import (
    Checkpoint,
    checkpoint_steps,
    newest_resumable_checkpoint,
    pth_path,
    pth_steps,
    require_step,
    resumable_checkpoint_at,
    stored_checksum,
)
from kilnlm.experiment.differences import CODE, CONFIG, TOKENIZER, Changes, describe, differences, resolve_like
from kilnlm.experiment.identity import check_code
from kilnlm.experiment.record import DataFacts, Parent, Record
from kilnlm.experiment.run_files import read_summary, run_path
from kilnlm.messages import UserError
from kilnlm.settings.fields import EXECUTION, MODEL
from kilnlm.settings.keys import Settings, keys_of_kind
from kilnlm.settings.resolve import Resolved


def start_branch(given: Settings, data: DataFacts, world_size: int) -> tuple[Record, Checkpoint, Changes]:
    """A new branch's record, the parent's checkpoint that it starts from, and how it differs from the parent."""
    assert given.resume_exp_name
    parent_run = run_path(given, given.resume_exp_name)
    if not read_summary(parent_run) and not checkpoint_steps(parent_run) and not pth_steps(parent_run):
        jobs = sorted(parent_run.glob("job_idx_*"))
        hint = f"name one job, such as {given.resume_exp_name}/{jobs[0].name}" if jobs else "check resume_exp_name"
        raise UserError(f"there is no run in {parent_run} to branch from: {hint}")
    checkpoint = _open_parent_checkpoint(parent_run, given.resume_step, data)
    parent, step = checkpoint.record, checkpoint.progress.step

    data_read = [*parent.earlier_data, (parent.data.weights, checkpoint.progress.rows_seen)]
    inherited = [step, sum(rows for _, rows in data_read), _rows_read_of(data, data_read)]
    given = dataclasses.replace(given, began_in_format=parent.settings.began_in_format)
    cfg = dataclasses.replace(resolve_like(parent, given, data, world_size, inherited), resume_step=step)
    if cfg.is_cooldown:
        cfg = _cool_down_from(checkpoint, cfg)
    record = Record.new(given, cfg, data, Parent(given.resume_exp_name or "", step))

    changes = differences(parent, cfg, data)
    training_changes = {name: pair for name, pair in changes.items() if parent.kind_of(name) != EXECUTION}
    if checkpoint.reader:  # plainLM doesn't record how it was executed.
        changes = dict(training_changes)
    fixed = _fixed_settings(parent, record)
    refused = [name for name in changes if name in fixed or name.startswith(CONFIG)]
    if refused:
        raise UserError(f"a branch of {parent_run} can't change {describe(changes, refused)}")
    if cfg.steps_budget <= step:
        raise UserError(f"the branch starts at step {step}, so its budget of {cfg.steps_budget} steps is already spent")
    if cfg.stop_at_step and cfg.stop_at_step <= step:
        raise UserError(
            f"the branch starts at step {step}, past stop_at_step={cfg.stop_at_step}: raise it, or set null"
        )

    record = dataclasses.replace(
        record,
        earlier_data=parent.earlier_data if data.mixture_checksum == parent.data.mixture_checksum else data_read,
        parent_digest=checkpoint.checksum,
        inherited=inherited,
        ancestry=[*parent.ancestry, {"step": step} | {name: was for name, (was, _) in training_changes.items()}],
        init_digest=parent.init_digest,
        frozen=parent.frozen,
        plainlm_shuffle=parent.plainlm_shuffle,
        earlier_code=parent.earlier_code,
    )
    if not checkpoint.reader and check_code(parent, parent_run, cfg, new_run=True):
        changes[CODE] = [parent.code_checksum, record.code_checksum]
        record = record.after_code_of(parent)
    return record, checkpoint, changes


def reopen_parent_checkpoint(branch: Record, run: Path) -> Checkpoint:
    """For a branch that ended before its first checkpoint. The parent must still be the run that it was."""
    assert branch.parent
    parent_run = run_path(branch.settings, branch.parent.exp_name)
    checkpoint = _open_parent_checkpoint(parent_run, branch.parent.step, branch.data)
    if branch.parent_digest:
        is_same = checkpoint.checksum == branch.parent_digest
    else:  # Format 1 recorded only the settings in which the parent differed.
        recorded = branch.ancestry[-1] if branch.ancestry else {}
        found = differences(checkpoint.record, branch.settings, branch.data)
        is_same = all(
            name in recorded and recorded[name] == was
            for name, (was, _) in found.items()
            if branch.kind_of(name) != EXECUTION
        )
    if not is_same:
        raise UserError(
            f"{parent_run} is no longer the run that {run} branched from: point resume_exp_name at that, "
            "or choose another exp_name"
        )
    return checkpoint


def names_its_parent(branch: Record, cfg: Resolved) -> bool:
    """Whether resume_exp_name and resume_step name the checkpoint that this branch started from.

    Under its old name the parent may be gone by now. Under a new name it must have the same checkpoint.
    """
    if not branch.parent or cfg.resume_step not in (None, branch.parent.step):
        return False
    if cfg.resume_exp_name == branch.parent.exp_name:
        return True
    checksum = stored_checksum(run_path(cfg, cfg.resume_exp_name), branch.parent.step)
    if branch.parent_digest:
        return checksum == branch.parent_digest
    # Format 1 has no checksum to compare, so a parent that has left its old place is taken to be this one.
    return bool(checksum) and not run_path(cfg, branch.parent.exp_name).exists()


def _open_parent_checkpoint(run: Path, step: int | None, data: DataFacts) -> Checkpoint:
    """The checkpoint at `step`, or else the newest one. The run may be kilnlm's or plainLM's."""
    plainlm_steps = pth_steps(run)
    if not plainlm_steps:
        return resumable_checkpoint_at(run, step) if step else newest_resumable_checkpoint(run)

    from kilnlm.experiment import plainlm_checkpoint

    step = step or plainlm_steps[-1]
    require_step(run, step, plainlm_steps)
    return plainlm_checkpoint.open_checkpoint(pth_path(run, step), data)


def _rows_read_of(data: DataFacts, data_read: list[tuple[dict[str, float], int]]) -> int:
    """How many of the rows that the ancestors read came from the branch's own sources. `epochs` counts these."""
    rows_of_sources = (
        rows * weights.get(source, 0) / sum(weights.values()) for weights, rows in data_read for source in data.weights
    )
    return round(sum(rows_of_sources))


def _cool_down_from(checkpoint: Checkpoint, cfg: Resolved) -> Resolved:
    """A cooldown starts from the learning rate that the parent's next update would have had."""
    lr, step = checkpoint.next_lr, checkpoint.progress.step
    if cfg.lr_end > lr:
        raise UserError(f"lr_end ({cfg.lr_end}) is above the parent's learning rate at step {step} ({lr})")
    if cfg.lr and lr == cfg.lr_end:
        raise UserError(f"the parent's learning rate at step {step} is {lr} already, so there is nothing to decay")
    return dataclasses.replace(cfg, lr_start=lr)


def _fixed_settings(parent: Record, branch: Record) -> set[str]:
    """The settings that a branch must share with its parent."""
    fixed = {*keys_of_kind(MODEL), TOKENIZER}
    fixed |= {name for one in (parent, branch) for name in one.settings.own if one.kind_of(name) == MODEL}
    sources_read = set(parent.data.weights).union(*(weights for weights, _ in parent.earlier_data))
    if not sources_read.isdisjoint(branch.data.weights):
        fixed |= {"sampler", "sampler_seed"}  # Another order of the same rows would repeat some of them.
    if branch.settings.is_cooldown:
        fixed.add("lr")  # It starts from the parent's learning rate, so another lr would be ignored.
    return fixed
