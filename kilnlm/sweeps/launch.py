"""Start the jobs of a sweep that have work left."""

import hashlib
from pathlib import Path

from kilnlm import files
from kilnlm.config import MAX_FILE_BYTES, Sweep
from kilnlm.files import Lease
from kilnlm.messages import UserError, notice
from kilnlm.run_folder import run_path
from kilnlm.settings import Settings
from kilnlm.sweeps.local import run_locally
from kilnlm.sweeps.numbering import number_jobs
from kilnlm.sweeps.plan import check_jobs
from kilnlm.sweeps.slurm import check_sbatch, submit_arrays

FROZEN = "sweep.yaml"


def start_unfinished(written: Sweep, sbatch_options: list[str] | None = None) -> None:
    """Run the jobs on this machine or, if `sbatch_options` is a list, submit them to SLURM."""
    numbering = number_jobs(written)
    jobs = check_jobs(numbering.sweep)
    if sbatch_options is not None:
        check_sbatch(sbatch_options)
    sweep = numbering.record()
    if sweep != numbering.sweep:  # Another process has just taken some of the numbers.
        jobs = check_jobs(sweep)
    if any(job.cfg.over_write for job in jobs.values()):
        notice("note: a sweep continues its jobs, so over_write has no effect")

    unfinished = {number: job.cfg for number, job in jobs.items() if job.has_work_left}
    if not unfinished:
        notice(f"nothing to start: all {len(jobs)} job(s) are finished, diverged or running")
        return
    frozen = freeze(sweep)
    notice(f"the frozen settings and the logs are in {frozen.parent}")
    if sbatch_options is None:
        run_locally(unfinished, frozen.resolve())
    else:
        submit_arrays(list(unfinished), frozen.resolve(), sbatch_options)


def freeze(sweep: Sweep) -> Path:
    """Write the copy of the settings that jobs read. Its folder is named after its checksum, so it never changes."""
    content = sweep.to_yaml().encode()
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"written out, {sweep.name} is over 1 MB, which its jobs would refuse: start it in parts")
    cfg = Settings.from_dict(sweep.chosen(min(sweep.places)))
    folder = run_path(cfg, "sweeps") / cfg.exp_name / hashlib.sha256(content).hexdigest()[:12]
    with Lease(folder, wait=True):
        files.write_bytes(folder / FROZEN, content)
    return folder / FROZEN
