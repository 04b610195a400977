"""A sweep's jobs against what is on disk: the parent of each branch, and how far each has got."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from experiment import plainlm_folder
from experiment.attempts import KILLED, is_running, recorded_cause
from experiment.checkpoint_folder import checkpoint_steps
from experiment.growth import given_values
from experiment.plainlm_folder import pth_steps
from experiment.record import DataFacts, Job, Record
from experiment.resume import check_same_job, compare, name_branch
from experiment.run_files import read_summary, run_path
from settings.config_file import Sweep
from settings.keys import MODEL, Settings, all_keys, spell
from support.messages import UserError

Runs = dict[str, dict[str, Any]]  # summaries, by folder name
OWN_KEYS = ("scheduler", "cooldown_steps", "cooldown_ratio", "cooldown_shape", "resume_step", "exp_name")
UNFINISHED = ("pending", "stopped", "interrupted")


def job_planner(sweep: Sweep) -> Callable[[int | None], Settings]:
    """From an index to checked settings, in which exp_name and resume_exp_name each name one run."""
    jobs_in = functools.cache(_jobs_in)
    return lambda index: name_branch(_with_parent(sweep, index, jobs_in))


def _jobs_in(folder: Path) -> Runs:
    paths = sorted(folder.glob("job_idx_*"))
    theirs = {path.name: plainlm_folder.read_settings(path).to_dict() for path in paths if pth_steps(path)}
    swept = [key for key in plainlm_folder.KEYS.split() if len({one[key] for one in theirs.values()}) > 1]
    runs = {name: {"settings": one, "swept": {key: one[key] for key in swept}} for name, one in theirs.items()}
    ours = {path.name: summary for path in paths if (summary := read_summary(path))}
    axes = {key for summary in ours.values() for key in summary.get("swept", {})}  # A sweep may have gained some.
    for name, summary in ours.items():
        runs[name] = summary | {"swept": {key: value for key, value in given_values(summary).items() if key in axes}}
    return runs


def _with_parent(sweep: Sweep, index: int | None, jobs_in: Callable[[Path], Runs]) -> Settings:
    cfg = sweep.job(index)
    if not cfg.resume_exp_name and cfg.scheduler != "linear_cooldown":
        return cfg
    family = cfg.resume_exp_name or (cfg.exp_name if index is None else str(Path(cfg.exp_name).parent))
    if candidates := jobs_in(run_path(cfg, family)):
        family += "/" + _match(sweep, index, cfg, family, candidates)
    return (
        dataclasses.replace(cfg, resume_exp_name=family)
        if cfg.resume_exp_name
        else dataclasses.replace(cfg, exp_name=family)
    )


def _match(sweep: Sweep, index: int | None, cfg: Settings, family: str, candidates: Runs) -> str:
    """The one job whose swept values, and whatever else a branch can't change, agree with what is given."""
    given = {name: value for name, value in sweep.chosen(index).items() if name not in OWN_KEYS}
    model_keys = [name for name, key in all_keys(cfg.plugins).items() if key.kind == MODEL]
    inherited = {name: given[name] for name in (*model_keys, "lr") if given.get(name) is not None}
    if cfg.scheduler != "linear_cooldown":
        inherited.pop("lr", None)
    matches = [
        name
        for name, summary in candidates.items()
        if all(given.get(key, value) == value for key, value in summary.get("swept", {}).items())
        and all(summary["settings"].get(key, value) == value for key, value in inherited.items())
    ]
    if len(matches) != 1:
        found = (
            f"{len(matches)} jobs of {family} ({', '.join(matches[:4])}) have" if matches else f"no job of {family} has"
        )
        raise UserError(
            f"{found} the values of {describe(sweep.swept(index)) or 'these settings'}. A branch needs one parent: "
            "give it the parent's settings, and each key that the parents sweep"
        )
    return matches[0]


def describe(values: dict[str, Any]) -> str:
    return " ".join(f"{name}={spell(value)}" for name, value in values.items())


def job_status(
    cfg: Settings, job: Job, data_weights: Callable[[Settings], dict[str, float] | DataFacts]
) -> tuple[str, int]:
    """The status and the step. Raises what starting the job would raise about its folder or its parent."""
    path = run_path(cfg)
    summary = read_summary(path)
    if cfg.resume_exp_name and not checkpoint_steps(path):
        steps = checkpoint_steps(parent := run_path(cfg, cfg.resume_exp_name)) or pth_steps(parent)
        if not (cfg.resume_step in steps if cfg.resume_step else steps) and not summary:
            raise UserError(f"{parent} has no checkpoint at step {cfg.resume_step} to branch from")
    if not summary or not (summary["step"] or checkpoint_steps(path) or summary["status"] == "diverged"):
        return "running" if is_running(path) else "pending", 0
    check_same_job(summary, job, path)
    old = Record.from_json(summary)
    try:
        found = data_weights(cfg)
    except UserError:  # The data may be on a disk that only the jobs' own nodes have.
        if cfg.trainset_path != old.settings.trainset_path:
            raise
        found = old.data
    weights, digests = (found.weights, found.digests) if isinstance(found, DataFacts) else (found, {})
    data = dataclasses.replace(old.data, weights=weights, digests=digests)
    extended = compare(old, cfg, data, summary["hardware"]["processes"], path)[2] is not None
    status = current_status(path, summary)
    return "stopped" if extended and status == "finished" else status, summary["step"]


def current_status(path: Path, summary: dict[str, Any]) -> str:
    """A run that was killed could not say so."""
    if is_running(path):
        return "running"
    return "interrupted" if summary["status"] == "running" else summary["status"]


def failure_cause(path: Path, summary: dict[str, Any] | None) -> str | None:
    """Why a run's last start died, in one line. None if it didn't, or is still going."""
    status = summary["status"] if summary else None
    if status == "finished" or is_running(path):
        return None
    recorded = recorded_cause(path)
    error = ((summary or {}).get("error") or "").strip().partition("\n")[0]
    if status == "diverged":
        return error or recorded
    return recorded or error or (KILLED if status == "running" else None)
