"""usage: kilnlm sweep --config FILE (--list | --local | --slurm) [key=value ...] [-- SBATCH OPTIONS]

Check every job of a sweep file. Then list them, or run those that are not finished, diverged or running."""

import contextlib
import dataclasses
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
from pathlib import Path

from absl import flags

from corpus.datasets import open_datasets
from experiment.cli import parse_flags, usable_cores
from experiment.growth import FROZEN, frozen_folder, numbered
from experiment.jobs import UNFINISHED, describe, job_planner, job_status
from experiment.record import DataFacts, Job
from experiment.run_files import read_summary, run_path
from memory.records import fingerprint, read_documents
from settings.config_file import Sweep, read_sweep
from settings.keys import Settings
from settings.reading import MAX_JOBS
from support import files
from support.messages import RunError, UserError, notice, table

ROOT = Path(__file__).resolve().parent.parent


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

    sweep = numbered(read_sweep(values.config, overrides))
    planned, found = check_jobs(sweep)
    jobs, statuses = dict(zip(sweep.indices, planned, strict=True)), dict(zip(sweep.indices, found, strict=True))
    if values.list:
        rows = [[str(i), status, str(step), describe(sweep.swept(i))] for i, (status, step) in statuses.items()]
        print(table([["job", "status", "step", "values"], *rows]))
        return
    todo = [index for index, (status, _) in statuses.items() if status in UNFINISHED]
    if not todo:
        notice(f"nothing to start: all {len(jobs)} job(s) are finished, diverged or running")
        return
    if values.slurm and not shutil.which("sbatch"):
        raise UserError("there is no sbatch here: use --local, or run this on the cluster")
    if any(jobs[index].over_write for index in todo):
        notice("note: a sweep continues its jobs, so over_write has no effect")
    folder = freeze(sweep, Settings.from_dict(sweep.chosen(todo[0])))
    arguments = ["--config", str(folder / FROZEN), "over_write=false"]
    if values.slurm:
        submit(todo, arguments, folder, sbatch_options)
    else:
        run_locally({index: jobs[index] for index in todo}, arguments, folder)


def check_jobs(sweep: Sweep) -> tuple[list[Settings], list[tuple[str, int]]]:
    if sweep.n_jobs > MAX_JOBS:
        raise UserError(f"{sweep.name} has {sweep.n_jobs:,} jobs, and the limit is {MAX_JOBS:,}")
    jobs, statuses, plan = [], [], job_planner(sweep)
    known: dict[str, DataFacts | dict[str, float]] = {}

    def data_of(cfg: Settings) -> DataFacts | dict[str, float]:
        if (key := repr((cfg.trainset_path, cfg.token_dtype, cfg.tokenizer, cfg.init_from))) not in known:
            known[key] = data_weights(cfg) if cfg.mode == "amortize" else _training_facts(cfg)
        return known[key]

    with contextlib.redirect_stderr(io.StringIO()) as notes:
        for index in sweep.indices:
            try:
                jobs.append(plan(index))
                statuses.append(job_status(jobs[-1], Job(swept=sweep.swept(index)), data_of))
            except UserError as error:
                raise UserError(f"job {index}: {error}") from None
    for line in dict.fromkeys(notes.getvalue().splitlines()):
        notice(line)
    if len({run_path(cfg) for cfg in jobs}) < len(jobs):
        raise UserError("some of these cooldowns would share a folder: set exp_name, and the parent as resume_exp_name")
    return jobs, statuses


def data_weights(cfg: Settings) -> dict[str, float]:
    if cfg.mode == "amortize":
        return {fingerprint(read_documents(str(cfg.trainset_path))): 1.0}
    return open_datasets(cfg).facts.weights


def _training_facts(cfg: Settings) -> DataFacts:
    recorded = (read_summary(run_path(cfg)) or {})["data"]
    own = cfg.replace(eval=False, intra_doc_masking=False, vocab_size=recorded["vocab_size"])
    datasets = open_datasets(own, lambda: (recorded["tokenizer"] or {}).get("name"))
    return datasets.with_digests(datasets.facts)


def freeze(sweep: Sweep, first: Settings) -> Path:
    """Jobs read a copy of the settings that is named after its contents, so no later edit reaches them."""
    text = dataclasses.replace(sweep, numbers=sweep.numbers or tuple(sweep.indices)).to_yaml()
    folder = frozen_folder(first) / hashlib.sha256(text.encode()).hexdigest()[:8]
    folder.mkdir(parents=True, exist_ok=True)
    files.write_text(folder / FROZEN, text)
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
        offset, tasks = piece * size, enumerate(index % size for index in members)
        runs = ([task for _, task in run] for _, run in itertools.groupby(tasks, lambda pair: pair[1] - pair[0]))
        array = ",".join(f"{run[0]}-{run[-1]}" for run in runs) + "".join(limits[-1:])
        log = f"{str(folder).replace('%', '%%')}/job_{f'{offset}+' * bool(offset)}%a.log"
        ours = [f"--array={array}", f"--job-name={folder.parent.name}", f"--output={log}"]
        script = [str(ROOT / "slurm" / "array.sbatch"), *[f"--first_job={offset}"] * bool(offset)]
        env = os.environ | {"KILNLM_DIR": str(ROOT), "KILNLM_PYTHON": sys.executable}
        if subprocess.run(["sbatch", *ours, *theirs, *script, *arguments], env=env).returncode:
            raise UserError(
                "sbatch refused the array. Its options go after --, such as `-- --partition=gpu --gres=gpu:1`"
            )


def max_array_size() -> int:
    """It limits a task's index, so a longer sweep goes in as several arrays."""
    shown = shutil.which("scontrol") and subprocess.run(["scontrol", "show", "config"], capture_output=True).stdout
    found = re.search(rb"^MaxArraySize\s*=\s*([1-9][0-9]*)", shown or b"", re.MULTILINE)
    return int(found[1]) if found else 1001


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
                index, slot = waiting.pop(0), free.pop()
                command = [sys.executable, str(ROOT / "train.py"), f"--job_idx={index}", *arguments]
                with (folder / f"job_{index}.log").open("ab") as log:
                    process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | slot)
                running[process] = index, slot
            time.sleep(0.05)
            for process in [process for process in running if process.poll() is not None]:
                index, slot = running.pop(process)
                free.append(slot)
                if process.returncode:
                    failed.append(index)
                    lines = (folder / f"job_{index}.log").read_text(errors="replace").strip().splitlines()
                    errors = [line for line in lines[-2:] if line.startswith("error: ")] or lines[-1:]
                    notice(f"job {index} failed with exit code {process.returncode}: {''.join(errors)}")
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
