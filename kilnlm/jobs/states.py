"""Check every job of a sweep before any starts, and find how far each has got."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from kilnlm.config import Sweep
from kilnlm.corpus.datasets import open_datasets
from kilnlm.identity import DataFacts, Record
from kilnlm.isolation import with_plugins
from kilnlm.jobs.choosing import settings_by_number
from kilnlm.memory.records import documents_checksum, read_documents
from kilnlm.messages import UserError, collect_notices, notice
from kilnlm.plugins import code_labels
from kilnlm.resolve import with_budget_for
from kilnlm.resume import Command, continued_record
from kilnlm.run_folder import checkpoint_steps, current_status, failure_cause, is_running, read_summary, run_path
from kilnlm.settings import Settings, default_of
from kilnlm.settings_checks import note_unselected, note_unused, unused_settings

# These keys decide which tokens a job trains on.
DATA_KEYS = ("trainset_path", "validset_path", "eval", "token_dtype", "tokenizer", "init_from", "stages")


@dataclass(frozen=True)
class JobState:
    cfg: Settings
    status: str
    step: int
    cause: str | None  # Why its last start failed.

    @property
    def has_work_left(self) -> bool:
        return self.status in ("pending", "stopped", "interrupted", "failed")


def check_jobs(sweep: Sweep) -> dict[int, JobState]:
    """Return each job's state by its number, or raise the first error that starting a job would raise."""
    jobs, settings_of = {}, settings_by_number(sweep)
    data_cache: dict[str, DataFacts] = {}
    with collect_notices() as notes:
        for number in sweep.places:
            try:
                cfg = settings_of(number)
                jobs[number] = job_state(cfg, data_cache)
                note_unused(cfg, with_plugins(code_labels(vars(cfg)), unused_settings, cfg))
            except UserError as error:
                raise UserError(f"job {number}: {error}") from None
    for line in dict.fromkeys(notes):  # Most notes are the same for every job.
        notice(line)
    note_unselected(job.cfg for job in jobs.values())

    paths = {run_path(job.cfg) for job in jobs.values()}
    if len(paths) < len(jobs):
        raise UserError("some of these cooldowns would share a folder: set exp_name, and the parent as resume_exp_name")
    # If jobs have already begun along an axis that has no effect, it must stay possible to finish them.
    begun_axes = {name for path in paths for name in (read_summary(path) or {}).get("swept", {})}
    for name in (name.partition(".")[0] for name in sweep.axes if name not in begun_axes):
        reasons = [why_idle(job.cfg, name) for job in jobs.values() if vars(job.cfg).get(name) != default_of(name)]
        if reasons and all(reasons):
            raise UserError(
                f"{name} is swept, but has no effect {reasons[0]}, so its jobs would be the same run. "
                "Give it one value, or set what makes use of it."
            )
    return jobs


def why_idle(cfg: Settings, name: str) -> str | None:
    """Why a swept setting certainly makes no difference to a job. A branch's also choose its parent."""
    if cfg.resume or cfg.plugins:  # A plugin may read any setting.
        return None
    return with_plugins(code_labels(vars(cfg)), unused_settings, cfg).get(name)


def job_state(cfg: Settings, data_cache: dict[str, DataFacts]) -> JobState:
    """`data_cache` keeps what has been read of the data, so that jobs that share their data read it once."""
    path = run_path(cfg)
    summary = read_summary(path)
    has_checkpoint = bool(checkpoint_steps(path))
    if cfg.resume_exp_name and not summary and not has_checkpoint:
        _check_parent(cfg)

    if summary and (summary["step"] or has_checkpoint or summary["status"] == "diverged"):
        status, step = current_status(path, summary), summary["step"]
        given = with_budget_for(cfg, summary.get("n_active_params", summary["n_params"]))
        is_extended = _check_resume(
            given, path, Record.from_json(summary), summary["hardware"]["processes"], data_cache
        )
        if is_extended and status == "finished":
            status = "stopped"
    else:
        status, step = "running" if is_running(path) else "pending", 0
    cause = failure_cause(path, summary)
    return JobState(cfg, "failed" if cause and status != "diverged" else status, step, cause)


def _check_parent(cfg: Settings) -> None:
    parent = run_path(cfg, cfg.resume_exp_name)
    steps = checkpoint_steps(parent) or checkpoint_steps(parent, ".pth")
    if not steps or (cfg.resume_step and cfg.resume_step not in steps):
        raise UserError(f"{parent} has no checkpoint at step {cfg.resume_step} to branch from")


def _check_resume(cfg: Settings, path: Path, old: Record, processes: int, data_cache: dict[str, DataFacts]) -> bool:
    """Raise if these settings can't resume the run. Return whether they give it a longer budget."""
    labels = code_labels(vars(cfg))
    key = repr([getattr(cfg, name) for name in DATA_KEYS])
    try:
        if key not in data_cache:
            data_cache[key] = with_plugins(labels, _data_on_disk, cfg, old.data)
        now = data_cache[key]
        data = dataclasses.replace(old.data, weights=now.weights, stage_weights=now.stage_weights, digests=now.digests)
    except UserError:  # The data may be on a disk that only the compute nodes have.
        if cfg.trainset_path != old.settings.trainset_path:
            raise
        data = old.data
    _, changes = with_plugins(labels, continued_record, old, Command(cfg, data, processes), path)
    return "steps_budget" in changes


def _data_on_disk(cfg: Settings, recorded: DataFacts) -> DataFacts:
    """Open the data as it is now. The run's own vocabulary is used, so that no model has to be loaded."""
    if cfg.mode == "amortize":
        weights = {documents_checksum(read_documents(str(cfg.trainset_path))): 1.0}
        return dataclasses.replace(recorded, weights=weights, digests={})
    cfg = cfg.replace(intra_doc_masking=False, vocab_size=recorded.vocab_size)
    datasets = open_datasets(cfg, lambda: recorded.tokenizer.name if recorded.tokenizer else None)
    return datasets.with_checksums(datasets.facts)
