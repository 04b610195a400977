"""From a job's number to its checked settings."""

import functools
from collections.abc import Callable
from pathlib import Path

from kilnlm.config import Sweep
from kilnlm.jobs.manifest import known_jobs
from kilnlm.jobs.numbering import check_frozen_job, folder_of, number_jobs
from kilnlm.jobs.parents import Parents
from kilnlm.messages import UserError, notice
from kilnlm.resume import name_cooldown_branch
from kilnlm.run_folder import Job, read_summary, run_path
from kilnlm.settings import Settings, describe_values


def choose_in_sweep(written: Sweep, number: int | None, cluster: str | None, record: bool) -> tuple[Settings, Job]:
    """Do the work of `choose_job` for a sweep's job or a branch."""
    if number is None:
        number = _only_job(written)
    if number is None:
        return settings_by_number(written)(None), Job(cluster)

    numbering = number_jobs(written)
    sweep = numbering.sweep
    cfg = settings_by_number(sweep)(number)  # This comes before any writing, so a refused job leaves no trace.
    is_frozen = bool(written.numbers)
    if is_frozen:
        check_frozen_job(sweep.chosen(number), number)
    elif record:
        sweep = numbering.record()
        if sweep != numbering.sweep:  # Another process has just taken some of the numbers.
            cfg = settings_by_number(sweep)(number)
    swept = sweep.swept(number)
    if not is_frozen and swept and sweep.numbers.index(number) != number:
        notice(f"note: jobs keep their numbers when a sweep changes, so job {number} is {describe_values(swept)}")
    return cfg, Job(cluster, swept, sweep.size(number))


def _only_job(written: Sweep) -> int | None:
    """A sweep that has shrunk to one job needs no --job_idx. Return None if the settings are a run of their own."""
    folder = folder_of(written.chosen(None))
    if folder is None or written.numbers or read_summary(folder):
        return None
    earlier = known_jobs(folder).jobs
    if not earlier:
        return None
    (number,) = number_jobs(written).sweep.numbers
    if number not in earlier:
        raise UserError(
            f"{folder} is not a run folder: it holds a sweep. Add these settings to it with --job_idx {number}, "
            "or choose another exp_name"
        )
    return number


def settings_by_number(sweep: Sweep) -> Callable[[int | None], Settings]:
    """Return a function that gives a job's settings, in which exp_name and resume_exp_name each name one run."""
    parents_in = functools.cache(Parents)  # Each folder of parents is read once for all jobs.
    return lambda number: name_cooldown_branch(_with_parent(sweep, number, parents_in))


def _with_parent(sweep: Sweep, number: int | None, parents_in: Callable[[Path], Parents]) -> Settings:
    """If a branch names a whole sweep as its parent, name the one job of it that has the branch's values."""
    cfg = sweep.job(number)
    if cfg.resume_exp_name:
        key, parent = "resume_exp_name", cfg.resume_exp_name
    elif cfg.is_cooldown:
        key, parent = "exp_name", cfg.exp_name if number is None else str(Path(cfg.exp_name).parent)
    else:
        return cfg

    parents = parents_in(run_path(cfg, parent))
    if parents.candidates:
        matches = parents.matching(cfg, sweep.chosen(number))
        if len(matches) != 1:
            several = f"{len(matches)} jobs of {parent} ({', '.join(matches[:4])}) have"
            raise UserError(
                f"{several if matches else f'no job of {parent} has'} the values of "
                f"{describe_values(sweep.swept(number)) or 'these settings'}. A branch needs one parent: "
                "give it the parent's settings, and each key that the parents sweep"
            )
        parent = f"{parent}/{matches[0]}"
    return cfg.replace(**{key: parent})
