"""usage: kilnlm sweep --config FILE (--list | --local | --slurm) [key=value ...] [-- SBATCH OPTIONS]

Check every job of a sweep file. Then list them, or run those that are not finished, diverged or running."""

import contextlib
import hashlib
import io
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from absl import flags

from kilnlm import files
from kilnlm.cli import parse_flags, usable_cores
from kilnlm.corpus.datasets import open_datasets
from kilnlm.experiment.record import DataFacts
from kilnlm.experiment.run_files import read_summary, run_path
from kilnlm.experiment.status import failure_cause, is_running, recorded_cause
from kilnlm.files import ROOT
from kilnlm.locks import Lock
from kilnlm.memory.records import fingerprint, read_documents
from kilnlm.messages import RunError, UserError, notice, table
from kilnlm.settings.checks import refuse_idle_axes
from kilnlm.settings.config_file import FROZEN, Sweep, frozen_folder, ranges, read_sweep
from kilnlm.settings.keys import Settings
from kilnlm.settings.reading import MAX_FILE_BYTES
from kilnlm.sweeps.jobs import UNFINISHED, describe, job_planner, job_status
from kilnlm.sweeps.numbering import number_jobs

# These decide which tokens a job trains on.
DATA_KEYS = ("trainset_path", "validset_path", "eval", "token_dtype", "tokenizer", "init_from", "began_in_format")


@dataclass(frozen=True)
class Planned:
    cfg: Settings
    status: str
    step: int
    cause: str | None  # of its last start's failure


def main(argv: list[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_string("config", None, "a YAML file or a preset's name", flag_values=values)
    flags.DEFINE_bool("list", False, "show each job's index, values and status", flag_values=values)
    flags.DEFINE_bool("local", False, "run them here, one on each GPU or else each core", flag_values=values)
    flags.DEFINE_bool("slurm", False, "submit them as one job array", flag_values=values)
    split = argv.index("--") if "--" in argv else len(argv)
    overrides, sbatch_options = parse_flags(values, argv[:split], __doc__), argv[split + 1 :]
    if not values.config or values.list + values.local + values.slurm != 1:
        raise UserError("sweep needs --config FILE and one of --list, --local and --slurm")
    if sbatch_options and not values.slurm:
        raise UserError("what follows -- goes to sbatch, so it needs --slurm")

    sweep = read_sweep(values.config, overrides)
    if values.list:
        print(listing(number_jobs(sweep).sweep))
    else:
        start_unfinished(sweep, sbatch_options if values.slurm else None)


def listing(sweep: Sweep) -> str:
    jobs = check_jobs(sweep)
    rows = [["job", "status", "step", "values", "cause" if any(job.cause for job in jobs.values()) else ""]]
    for number, job in jobs.items():
        rows.append([str(number), job.status, str(job.step), describe(sweep.swept(number)), job.cause or ""])
    return table(rows)


def start_unfinished(written: Sweep, sbatch_options: list[str] | None = None) -> tuple[int, ...]:
    """Run the jobs that have work left, here or, given `sbatch_options`, on SLURM. Returns every job's number, in
    the sweep's order. Any list of settings is a sweep, as its variants."""
    numbering = number_jobs(written)
    jobs = check_jobs(numbering.sweep)
    if sbatch_options is not None and not shutil.which("sbatch"):
        raise UserError("there is no sbatch here: use --local, or run this on the cluster")
    sweep = numbering.record()
    if sweep != numbering.sweep:
        jobs = check_jobs(sweep)
    todo = {number: job.cfg for number, job in jobs.items() if job.status in UNFINISHED}
    if any(job.cfg.over_write for job in jobs.values()):
        notice("note: a sweep continues its jobs, so over_write has no effect")
    if not todo:
        notice(f"nothing to start: all {len(jobs)} job(s) are finished, diverged or running")
        return sweep.numbers
    folder = freeze(sweep)
    arguments = ["--config", str(folder / FROZEN), "over_write=false"]
    if sbatch_options is None:
        run_locally(todo, arguments, folder)
    else:
        submit(list(todo), arguments, folder, sbatch_options)
    return sweep.numbers


def check_jobs(sweep: Sweep) -> dict[int, Planned]:
    jobs, plan = {}, job_planner(sweep)
    begun_axes: set[str] = set()
    known: dict[str, DataFacts | dict[str, float]] = {}

    def data_of(cfg: Settings) -> DataFacts | dict[str, float]:
        key = repr([getattr(cfg, name) for name in DATA_KEYS])
        if key not in known:
            known[key] = data_weights(cfg) if cfg.mode == "amortize" else _training_facts(cfg)
        return known[key]

    with contextlib.redirect_stderr(io.StringIO()) as notes:
        for index in sweep.indices:
            try:
                cfg = plan(index)
                status, step = job_status(cfg, data_of)
            except UserError as error:
                raise UserError(f"job {index}: {error}") from None
            summary = read_summary(run_path(cfg))
            begun_axes.update((summary or {}).get("swept", {}))
            cause = None if status == "finished" else failure_cause(run_path(cfg), summary)
            jobs[index] = Planned(cfg, "failed" if cause and status != "diverged" else status, step, cause)
    for line in dict.fromkeys(notes.getvalue().splitlines()):
        notice(line)
    if len({run_path(job.cfg) for job in jobs.values()}) < len(jobs):
        raise UserError("some of these cooldowns would share a folder: set exp_name, and the parent as resume_exp_name")
    # An axis along which jobs have begun may go on, so that they can be finished.
    refuse_idle_axes([name for name in sweep.axes if name not in begun_axes], [job.cfg for job in jobs.values()])
    return jobs


def data_weights(cfg: Settings) -> dict[str, float]:
    if cfg.mode == "amortize":
        return {fingerprint(read_documents(str(cfg.trainset_path))): 1.0}
    return open_datasets(cfg).facts.weights


def _training_facts(cfg: Settings) -> DataFacts:
    recorded = (read_summary(run_path(cfg)) or {})["data"]
    own = cfg.replace(intra_doc_masking=False, vocab_size=recorded["vocab_size"])
    datasets = open_datasets(own, lambda: (recorded["tokenizer"] or {}).get("name"))
    return datasets.with_digests(datasets.facts)


def freeze(sweep: Sweep) -> Path:
    """Jobs read a copy of the settings that is named after its contents, so no later edit reaches them."""
    content = sweep.to_yaml().encode()
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"written out, {sweep.name} is over 1 MB, which its jobs would refuse: start it in parts")
    folder = frozen_folder(sweep.chosen(sweep.indices[0])) / hashlib.sha256(content).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with Lock(folder, wait=True):
        files.write_bytes(folder / FROZEN, content)
    notice(f"the frozen settings and the logs are in {folder}")
    return folder.resolve()


def submit(indices: list[int], arguments: list[str], folder: Path, options: list[str]) -> None:
    # `-- %8` is the usual limit on tasks at once, for which sbatch has no option of its own.
    limits = [option for option in options if option[:1] == "%" and option[1:].isdigit()]
    if any(option.startswith(("-a", "--arr")) for option in options):
        raise UserError("the sweep sets --array itself; to run at most 8 tasks at once, pass %8 after --")
    theirs = [option for option in options if option not in limits]
    if any(option.startswith(("--gpus", "-G")) for option in theirs):
        theirs.insert(0, "--gres=none")  # Only --gres overrides the script's one GPU, which would win over these.
    size = max_array_size()
    for piece, members in itertools.groupby(indices, lambda index: index // size):
        offset = piece * size
        array = ",".join(f"{first}-{last}" for first, last in ranges(index - offset for index in members))
        log = str(folder).replace("%", "%%") + (f"/job_{offset}+%a.log" if offset else "/job_%a.log")
        ours = [f"--array={array}{''.join(limits[-1:])}", f"--job-name={folder.parent.name}", f"--output={log}"]
        script = [str(ROOT / "slurm" / "array.sbatch"), *([f"--first_job={offset}"] if offset else [])]
        env = os.environ | {"KILNLM_DIR": str(ROOT), "KILNLM_PYTHON": sys.executable}
        if subprocess.run(["sbatch", *ours, *theirs, *script, *arguments], env=env).returncode:
            raise UserError(
                "sbatch refused the array. Its options go after --, such as `-- --partition=gpu --gres=gpu:1`"
            )


def max_array_size() -> int:
    """MaxArraySize limits a task's index, and max_array_tasks their count. A longer sweep goes in as several arrays."""
    shown = shutil.which("scontrol") and subprocess.run(["scontrol", "show", "config"], capture_output=True).stdout
    limits = re.findall(rb"\b(?:MaxArraySize|max_array_tasks)\s*=\s*([1-9][0-9]*)", shown or b"", re.IGNORECASE)
    return min(map(int, limits), default=1001)


def local_slots(jobs: list[Settings]) -> list[dict[str, str]]:
    """The environment of each job that may run at once."""
    import torch

    gpus = torch.cuda.device_count() if any(cfg.device in ("auto", "cuda") for cfg in jobs) else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")[:gpus]
    count = min(gpus or usable_cores(), len(jobs))
    threads = {"OMP_NUM_THREADS": str(max(usable_cores() // count, 1))}
    return [threads | ({"CUDA_VISIBLE_DEVICES": visible[slot]} if gpus else {}) for slot in range(count)]


def run_locally(jobs: dict[int, Settings], arguments: list[str], folder: Path) -> None:
    free, waiting, failed = local_slots(list(jobs.values())), list(jobs), []
    running: dict[subprocess.Popen[bytes], tuple[int, dict[str, str]]] = {}
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while waiting or running:
            while waiting and free:
                index = waiting.pop(0)
                if _is_anothers(jobs[index]):
                    notice(f"job {index} is skipped: another process has taken it")
                    continue
                slot = free.pop()
                command = [sys.executable, str(ROOT / "train.py"), f"--job_idx={index}", *arguments]
                with (folder / f"job_{index}.log").open("ab") as log:
                    process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | slot)
                running[process] = index, slot
            time.sleep(0.05)
            for process in [process for process in running if process.poll() is not None]:
                index, slot = running.pop(process)
                free.append(slot)
                if process.returncode == 2 and _is_anothers(jobs[index], refused=True):
                    notice(f"job {index} is skipped: another process has taken it")
                elif process.returncode:
                    failed.append(index)
                    cause = _cause(jobs[index], folder / f"job_{index}.log")
                    notice(f"job {index} failed with exit code {process.returncode}: {cause}")
                else:
                    notice(f"job {index} {(read_summary(run_path(jobs[index])) or {}).get('status')}")
    finally:
        signal.signal(signal.SIGTERM, previous)
        for process in running:
            process.terminate()  # Each saves and stops.
        for process in running:
            process.wait()
    if failed:
        raise RunError(f"{len(failed)} of {len(jobs)} job(s) failed: {', '.join(map(str, sorted(failed)))}")


def _is_anothers(cfg: Settings, refused: bool = False) -> bool:
    """Another sweep may have taken a job since this one was planned. One that has finished may still be waiting to be
    extended, so it is started, and sees for itself."""
    path = run_path(cfg)
    if is_running(path):
        return True
    status = (read_summary(path) or {}).get("status")
    return status == "diverged" or (refused and not recorded_cause(path) and status in ("finished", "stopped"))


def _cause(cfg: Settings, log: Path) -> str:
    """A job that was refused before it could record why has only its log."""
    lines = log.read_text(errors="replace").strip().splitlines()
    errors = [line for line in lines[-2:] if line.startswith("error: ")]
    return "".join(errors) or failure_cause(run_path(cfg), read_summary(run_path(cfg))) or "".join(lines[-1:])
