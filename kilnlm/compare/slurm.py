"""Run a study on SLURM in rounds, with nothing left running on the login node.

A round submits the jobs that can start now, and one small job that waits for them and then repeats the command.
"""

import hashlib
import os
import shlex
import subprocess
import sys
from typing import Any

from typing_extensions import TypedDict

from kilnlm import files
from kilnlm.compare.jobs import Job, Start, StudyFolder
from kilnlm.compare.study import Study
from kilnlm.files import IN_CHECKOUT, ROOT
from kilnlm.messages import UserError, notice
from kilnlm.sweeps.launch import freeze
from kilnlm.sweeps.slurm import array_log, sbatch, split_task_limit, submit_arrays

ROUNDS, ROUNDS_VERSION, LOG = "rounds.json", 1, "compare.log"
CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class Rounds(TypedDict):
    next_round: str  # The id of the job that will submit the next round.
    starts: list[Start]


def submit_round(folder: StudyFolder, arguments: list[str], options: list[str]) -> bool:
    """Submit the next round, or return False if the study is over. `arguments` has compare's flags except --config."""
    study = folder.study
    name = f"compare-{hashlib.sha256(bytes(study.folder.resolve())).hexdigest()[:6]}"
    own_id = os.environ.get("SLURM_JOB_ID")
    with folder.lock(wait=True):
        rounds = _read_rounds(folder)
        is_later_round = own_id == rounds["next_round"]
        if is_later_round:
            folder.starts = rounds["starts"]
            _forget_own_allocation()
        queued = _queued_jobs(name) - {own_id}
        if rounds["next_round"] in queued:  # The user has given the command again, perhaps with another idea.
            subprocess.run(["scancel", rounds["next_round"]])
            queued.remove(rounds["next_round"])

        folder.refresh()
        jobs = folder.record()
        if not folder.unfinished:
            return False
        if queued or not jobs:
            notice("the study has jobs under way, and its next round follows them")
        else:
            queued = _submit_jobs(folder, jobs, [*options, f"--job-name={name}"])
        next_round = _submit_next_round(study, arguments, options, name, after=queued)
        content = {"format_version": ROUNDS_VERSION, "next_round": next_round, "starts": folder.starts}
        files.write_json(study.folder / ROUNDS, content)
    if not is_later_round:
        notice(
            f"Each round submits the next, and the last writes the result to {study.folder / LOG}.\n"
            f"To stop the study: scancel {shlex.quote(f'--name={name}')}. The same command then continues it."
        )
    return True


def _submit_jobs(folder: StudyFolder, jobs: list[Job], options: list[str]) -> set[str]:
    """Submit an array for each variant, and return their ids."""
    ids = set()
    for frozen in dict.fromkeys(job.frozen for job in jobs):
        ids.update(
            submit_arrays(sorted(job.number for job in jobs if job.frozen == frozen), frozen, options, quiet=True)
        )
    for job in jobs:
        folder.note_start(job, array_log(job.number, job.frozen))
    notice(f"submitted {len(jobs)} runs for size {folder.plan.size + 1} of {len(folder.study.sizes)}")
    return ids


def _submit_next_round(study: Study, arguments: list[str], options: list[str], name: str, after: set[str]) -> str:
    config = freeze(study.baseline.written).resolve()  # So an edit of the config doesn't reach later rounds.
    program = [sys.executable, str(ROOT)] if IN_CHECKOUT else [sys.executable, "-m", "kilnlm"]
    command = [*program, "compare", f"--config={config}", *arguments, "--slurm", "--", *options]
    log = str(study.folder.resolve() / LOG).replace("%", "%%")
    # With no job to wait for, some run is locked, perhaps by a node that has just died. Such a lock soon expires.
    when = f"--dependency=afterany:{':'.join(sorted(after))}" if after else "--begin=now+120"
    ours = [f"--job-name={name}", when, "--nodes=1", "--time=30", f"--output={log}", "--open-mode=append"]
    return sbatch([*split_task_limit(options)[0], *ours, f"--wrap={shlex.join(command)}"], quiet=True)


def _read_rounds(folder: StudyFolder) -> dict[str, Any]:
    try:
        return files.read_json(folder.study.folder / ROUNDS, ROUNDS_VERSION, Rounds)
    except (FileNotFoundError, ValueError):  # Without it, this is a first round, and no result is lost.
        return {"next_round": "", "starts": []}


def _forget_own_allocation() -> None:
    """sbatch passes its environment on, and srun would take this small job's memory and cores for its own."""
    for variable in list(os.environ):
        if variable.startswith("SLURM_") and variable not in CLUSTER_VARIABLES:
            del os.environ[variable]


def _queued_jobs(name: str) -> set[str]:
    """Return the ids of the study's jobs and arrays that are waiting or running."""
    result = subprocess.run(
        ["squeue", "--me", "--noheader", f"--name={name}", "--format=%F"], capture_output=True, text=True
    )
    if result.returncode:
        raise UserError(f"squeue failed: {result.stderr.strip()}")
    return set(result.stdout.split())
