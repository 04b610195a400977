"""Run a study to its end, on this machine or on SLURM."""

import hashlib
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm
from typing_extensions import TypedDict

from kilnlm import files
from kilnlm.files import IN_CHECKOUT
from kilnlm.messages import UserError, notice
from kilnlm.report.table import sign_of
from kilnlm.run_folder import run_path
from kilnlm.settings import describe_values
from kilnlm.study.cost import introduction, share_done
from kilnlm.study.folder import Start, StudyFolder
from kilnlm.study.variants import Run, Study
from kilnlm.sweep import JobPool, Launch, copy_source, freeze, max_array_size, sbatch, submit_arrays, without_gpus

POLL_SECONDS = 1.0  # For jobs that another process runs, such as those that a killed study left behind.
ROUNDS, ROUNDS_VERSION, LOG = "rounds.json", 1, "compare.log"


def run_here(folder: StudyFolder, jobs_per_gpu: int | None) -> None:
    """Whenever a job ends, the plan is updated and its device gets the next job."""
    study = folder.study
    most_at_once = [variant.cfg for variant in study.variants.values()] * max(study.n_seeds, 3)
    steps: dict[Path, int] = {}  # Where each job was when it started.
    with folder.lock(), JobPool(most_at_once, jobs_per_gpu) as pool, Progress(folder) as progress:
        folder.refresh()
        folder.write_command()
        while True:
            for job in folder.record():
                if pool.has_room and pool.start(job):
                    steps[job.path] = folder.step_of(job)
            progress.show()
            if pool.running:
                job, code = pool.wait()
                if code is not None:  # Until now, an error in its folder was an older start's.
                    folder.note_start(job, steps[job.path], job.log)
            elif folder.unfinished:
                time.sleep(POLL_SECONDS)
            else:
                return
            folder.refresh(running=pool.running)


class Progress:
    """A bar with the latest result, or one line for each run where stderr is no terminal."""

    def __init__(self, folder: StudyFolder) -> None:
        self.folder = folder
        layout = "{percentage:3.0f}%|{bar:16}| {elapsed} {desc}"
        self.bar = tqdm(bar_format=layout, total=1, leave=False, disable=None, dynamic_ncols=True)
        self.told: set[Run | str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def show(self) -> None:
        folder = self.folder
        if self.told is None:
            self.told = set(folder.losses)
            if folder.unfinished:
                notice(introduction(folder.study, folder.losses))
        self.bar.n = share_done(folder.study, folder.plan, folder.losses)
        for run in (run for run in folder.losses if run not in self.told):
            show = notice if self.bar.disable else self.bar.set_description_str
            show(_describe(folder.study, run, folder.losses[run]))
        for name in folder.failures.keys() - self.told:
            notice(f"{name} failed, so it gets no more runs: {folder.failures[name]}")
        self.told |= {*folder.losses, *folder.failures}


def _describe(study: Study, run: Run, loss: float) -> str:
    purpose = f"{run.budget}x tokens" if run.budget != 1 else "tune" if run.seed in study.tuning_seeds else "confirm"
    name, score = run.variant.ljust(max(map(len, study.variants))), f"{sign_of(study.metric) * loss:.4f}"
    settings = describe_values(study.variants[run.variant].values(run.point) | {"seed": run.seed})
    score = "diverged" if "inf" in score else score
    return f"size {run.size + 1}/{len(study.sizes)}  {name}  {purpose:<11}  {score:<8}  {settings}"


# On SLURM, a round submits the jobs that can start now, and one small job that waits for them and then repeats the
# command. So nothing is left running on the login node.


class Rounds(TypedDict):
    next_round: str  # The id of the job that will submit the next round.
    starts: list[Start]


def submit_round(folder: StudyFolder, options: list[str]) -> bool:
    """Submit the next round, or return False if the study is over."""
    study = folder.study
    name = f"compare-{hashlib.sha256(bytes(study.folder.resolve())).hexdigest()[:6]}"
    own_id = os.environ.get("SLURM_JOB_ID")
    with folder.lock(wait=True):
        rounds = _read_rounds(study)
        is_later_round = own_id == rounds["next_round"]
        if is_later_round:
            folder.starts = rounds["starts"]
        queued = _queued_jobs(name) - {own_id}
        if rounds["next_round"] in queued:  # The user has given the command again, perhaps with another idea.
            subprocess.run(["scancel", rounds["next_round"]])
            queued.remove(rounds["next_round"])

        folder.refresh()
        folder.write_command()
        jobs = folder.record()
        if not folder.unfinished:
            return False
        source = copy_source(study.baseline.cfg)
        if queued or not jobs:
            notice("the study has jobs under way, and its next round follows them")
        else:
            queued = _submit_jobs(folder, jobs, [*options, f"--job-name={name}"], source)
        next_round = _submit_next_round(study, options, name, source, after=queued)
        content = {"format_version": ROUNDS_VERSION, "next_round": next_round, "starts": folder.starts}
        files.write_json(study.folder / ROUNDS, content)
    if not is_later_round:
        notice(
            f"Each round submits the next, and the last writes the result to {study.folder / LOG}.\n"
            f"To stop the study: scancel {shlex.quote(f'--name={name}')}. The same command then continues it."
        )
    return True


def _submit_jobs(folder: StudyFolder, jobs: list[Launch], options: list[str], source: Path) -> set[str]:
    """The jobs of all variants go into one array, so that a limit such as %8 counts them all."""
    study, text = folder.study, "".join(f"{job.number} {job.frozen}\n" for job in jobs)
    logs = run_path(study.baseline.cfg, f"sweeps/{study.exp_name}/round_{files.checksum(text)[:12]}").resolve()
    logs.mkdir(parents=True, exist_ok=True)
    files.write_text(logs / "jobs.txt", text)
    ids = submit_arrays(list(range(len(jobs))), [f"--jobs={logs / 'jobs.txt'}"], logs, options, source, quiet=True)
    size = max_array_size()
    for index, job in enumerate(jobs):
        log = f"job_{index}.log" if index < size else f"job_{index - index % size}+{index % size}.log"
        folder.note_start(job, folder.step_of(job), logs / log)
    notice(f"submitted {len(jobs)} runs for size {folder.plan.size + 1} of {len(study.sizes)}")
    return set(ids)


def _submit_next_round(study: Study, options: list[str], name: str, source: Path, after: set[str]) -> str:
    config = freeze(study.baseline.written)  # So an edit of the config doesn't reach later rounds.
    program = [sys.executable, str(source)] if IN_CHECKOUT else [sys.executable, "-m", "kilnlm"]
    command = [*program, "compare", f"--config={config}", *study.flags, "--slurm", "--", *options]
    log = str(study.folder.resolve() / LOG).replace("%", "%%")
    # With no job to wait for, some run is locked, perhaps by a node that has just died. Such a lock soon expires.
    when = f"--dependency=afterany:{':'.join(sorted(after))}" if after else "--begin=now+120"
    ours = [f"--job-name={name}", when, "--nodes=1", "--time=30", f"--output={log}", "--open-mode=append"]
    return sbatch([*without_gpus(options), *ours, f"--wrap={shlex.join(command)}"], source, quiet=True)


def _read_rounds(study: Study) -> dict[str, Any]:
    try:
        return files.read_json(study.folder / ROUNDS, ROUNDS_VERSION, Rounds)
    except (FileNotFoundError, ValueError):  # Without it, this is a first round, and no result is lost.
        return {"next_round": "", "starts": []}


def _queued_jobs(name: str) -> set[str]:
    """Return the ids of the study's jobs and arrays that are waiting or running."""
    command = ["squeue", "--me", "--noheader", f"--name={name}", "--format=%F"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"squeue failed: {result.stderr.strip()}")
    return set(result.stdout.split())
