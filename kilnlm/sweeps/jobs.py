"""A sweep's jobs against what is on disk: the parent of each branch, and how far each has got."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kilnlm.experiment.checkpoint_folder import checkpoint_steps, pth_steps
from kilnlm.experiment.record import DataFacts, Job, Record
from kilnlm.experiment.resume import check_same_run, name_cooldown_branch
from kilnlm.experiment.run_files import read_summary, run_path
from kilnlm.experiment.status import current_status, is_running
from kilnlm.messages import UserError, notice
from kilnlm.settings.config_file import Sweep, folder_of
from kilnlm.settings.keys import Settings, spell
from kilnlm.sweeps.adoption import known_jobs
from kilnlm.sweeps.numbering import check_frozen_job, number_jobs
from kilnlm.sweeps.parents import Parents

UNFINISHED = ("pending", "stopped", "interrupted", "failed")


def choose_in_sweep(
    written: Sweep, index: int | None, cluster: str | None = None, record: bool = True
) -> tuple[Settings, Job]:
    """One job's checked settings. With `record`, the manifest holds the sweep's numbers before the job starts."""
    if index is None:
        index = _only_job(written)
    if index is None:
        return job_planner(written)(None), Job(cluster)
    numbering = number_jobs(written)
    sweep = numbering.sweep
    cfg = job_planner(sweep)(index)  # A job that is refused leaves no trace.
    if written.numbers:
        check_frozen_job(sweep.chosen(index), index)
    elif record and (final := numbering.record()) != sweep:
        sweep, cfg = final, job_planner(final)(index)
    if not written.numbers and sweep.numbers.index(index) != index and sweep.axes:
        notice(f"note: jobs keep their numbers when a sweep changes, so job {index} is {describe(sweep.swept(index))}")
    return cfg, Job(cluster, sweep.swept(index), sweep.size(index))


def _only_job(written: Sweep) -> int | None:
    """A sweep that has shrunk to one job needs no --job_idx. Any other single job is a run of its own."""
    folder = folder_of(written.chosen(0)) if written.n_jobs == 1 and not written.numbers else None
    if not folder or read_summary(folder) or not (earlier := known_jobs(folder).jobs):
        return None
    (number,) = number_jobs(written).sweep.numbers
    if number not in earlier:
        raise UserError(
            f"{folder} is not a run folder: it holds a sweep. Add these settings to it with --job_idx {number}, "
            "or choose another exp_name"
        )
    return number


def job_planner(sweep: Sweep) -> Callable[[int | None], Settings]:
    """From a number to checked settings, in which exp_name and resume_exp_name each name one run."""
    parents_in = functools.cache(Parents)
    return lambda index: name_cooldown_branch(_with_parent(sweep, index, parents_in))


def _with_parent(sweep: Sweep, index: int | None, parents_in: Callable[[Path], Parents]) -> Settings:
    cfg = sweep.job(index)
    if not cfg.resume_exp_name and cfg.scheduler != "linear_cooldown":
        return cfg
    family = cfg.resume_exp_name or (cfg.exp_name if index is None else str(Path(cfg.exp_name).parent))
    parents = parents_in(run_path(cfg, family))
    if parents.candidates:
        matches = parents.matching(cfg, sweep.chosen(index))
        if len(matches) != 1:
            several = f"{len(matches)} jobs of {family} ({', '.join(matches[:4])}) have"
            raise UserError(
                f"{several if matches else f'no job of {family} has'} the values of "
                f"{describe(sweep.swept(index)) or 'these settings'}. A branch needs one parent: "
                "give it the parent's settings, and each key that the parents sweep"
            )
        family += f"/{matches[0]}"
    if cfg.resume_exp_name:
        return dataclasses.replace(cfg, resume_exp_name=family)
    return dataclasses.replace(cfg, exp_name=family)


def describe(values: dict[str, Any]) -> str:
    return " ".join(f"{name}={spell(value)}" for name, value in values.items())


def job_status(cfg: Settings, data_weights: Callable[[Settings], dict[str, float] | DataFacts]) -> tuple[str, int]:
    """The status and the step. Raises what starting the job would raise about its folder or its parent."""
    path = run_path(cfg)
    summary = read_summary(path)
    if cfg.resume_exp_name and not checkpoint_steps(path):
        steps = checkpoint_steps(parent := run_path(cfg, cfg.resume_exp_name)) or pth_steps(parent)
        if not (cfg.resume_step in steps if cfg.resume_step else steps) and not summary:
            raise UserError(f"{parent} has no checkpoint at step {cfg.resume_step} to branch from")
    if not summary or not (summary["step"] or checkpoint_steps(path) or summary["status"] == "diverged"):
        return "running" if is_running(path) else "pending", 0
    old = Record.from_json(summary)
    cfg = dataclasses.replace(cfg, began_in_format=old.settings.began_in_format)
    try:
        found = data_weights(cfg)
    except UserError:  # The data may be on a disk that only the jobs' own nodes have.
        if cfg.trainset_path != old.settings.trainset_path:
            raise
        found = old.data
    weights, digests = (found.weights, found.digests) if isinstance(found, DataFacts) else (found, {})
    data = dataclasses.replace(old.data, weights=weights, digests=digests)
    extended = check_same_run(old, cfg, data, summary["hardware"]["processes"], path).last_shared_step is not None
    status = current_status(path, summary)
    return "stopped" if extended and status == "finished" else status, summary["step"]
