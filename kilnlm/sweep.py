"""Start the jobs of a sweep: on this machine, or as SLURM job arrays.

A job reads a frozen copy of its settings and runs a copy of kilnlm's source, so that later edits don't reach it.
"""

import contextlib
import hashlib
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, Self

from absl import flags

from kilnlm import files
from kilnlm.config import MAX_FILE_BYTES, Sweep, ranges
from kilnlm.files import IN_CHECKOUT, ROOT, Lease
from kilnlm.isolation import usable_cores
from kilnlm.jobs.numbering import number_jobs
from kilnlm.jobs.states import check_jobs
from kilnlm.log import COMMIT, SHARES_DEVICE, git_commit
from kilnlm.messages import RunError, UserError, notice
from kilnlm.run_folder import failure_cause, is_running, read_metrics, read_summary, recorded_cause, run_path
from kilnlm.settings import BUDGETS, SEEDS, Settings

FROZEN = "sweep.yaml"
REFUSED = 2  # The exit code of a job that raised a UserError.

# What a job needs on a GPU besides its tensors: room for fragmentation, and CUDA's own memory.
MEMORY_FACTOR, CONTEXT_BYTES = 1.5, 1 << 30
# Jobs are added to a GPU until together they would reach this MFU. A card that we don't know gets this peak speed.
BUSY_MFU, USUAL_PEAK_FLOPS, MAX_JOBS_PER_GPU = 0.3, 1e14, 8
# These settings, and those that are real numbers, don't change what a job needs.
SAME_NEEDS = (*SEEDS, *BUDGETS, "exp_name", "resume_exp_name", "warmup_steps", "cooldown_steps", "eval_every_steps")

CORES_PER_GPU, MEMORY_PER_GPU = 8, "32G"
DEFAULT_MAX_ARRAY_SIZE = 1001
CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


@dataclass(frozen=True)
class Launch:
    """A job that is ready to start."""

    cfg: Settings
    number: int
    frozen: Path  # The file that it reads its settings from.

    @property
    def path(self) -> Path:
        return run_path(self.cfg)

    @property
    def log(self) -> Path:
        return self.frozen.with_name(f"job_{self.number}.log")

    @property
    def arguments(self) -> list[str]:
        """Those of train.py."""
        return [f"--job_idx={self.number}", "--config", str(self.frozen), "over_write=false"]


def start_unfinished(written: Sweep, sbatch_options: list[str] | None = None, jobs_per_gpu: int | None = None) -> None:
    """Run the jobs on this machine or, if `sbatch_options` is a list, submit them to SLURM."""
    numbering = number_jobs(written)
    states = check_jobs(numbering.sweep)
    if sbatch_options is not None:
        check_sbatch(sbatch_options)
    sweep = numbering.record()
    if sweep != numbering.sweep:  # Another process has just taken some of the numbers.
        states = check_jobs(sweep)
    if any(state.cfg.over_write for state in states.values()):
        notice("note: a sweep continues its jobs, so over_write has no effect")
    if not any(state.has_work_left for state in states.values()):
        notice(f"nothing to start: all {len(states)} job(s) are finished, diverged or running")
        return

    frozen = freeze(sweep)
    notice(f"the frozen settings and the logs are in {frozen.parent}")
    jobs = [Launch(state.cfg, number, frozen) for number, state in states.items() if state.has_work_left]
    if sbatch_options is None:
        run_locally(jobs, jobs_per_gpu)
    else:
        arguments = [f"--job-name={frozen.parent.parent.name}", *sbatch_options]
        tasks = [job.number for job in jobs]
        submit_arrays(tasks, jobs[0].arguments[1:], frozen.parent, arguments, copy_source(jobs[0].cfg))


def freeze(sweep: Sweep) -> Path:
    """Write the copy of the settings that jobs read. Its folder is named after its checksum, so it never changes."""
    content = sweep.to_yaml().encode()
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"written out, {sweep.name} is over 1 MB, which its jobs would refuse: start it in parts")
    cfg = Settings.from_dict(sweep.chosen(min(sweep.places)))
    folder = run_path(cfg, "sweeps") / cfg.exp_name / hashlib.sha256(content).hexdigest()[:12]
    with Lease(folder, wait=True):
        files.write_bytes(folder / FROZEN, content)
    return (folder / FROZEN).resolve()


def copy_source(cfg: Settings) -> Path:
    """Return the folder with the train.py that jobs are to run. Only a checkout is copied, since it gets edited."""
    if not IN_CHECKOUT:
        return ROOT
    patterns = ("[!.]*.py", "kilnlm/**/[!.]*.py", "slurm/*.*")
    sources, commit = sorted(path for pattern in patterns for path in ROOT.glob(pattern)), git_commit() or ""
    copy = run_path(cfg, "sweeps").resolve() / ".source" / files.checksum(commit, *map(files.sha256, sources))
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
            partial = Path(scratch, "source")
            for path in (*sources, *ROOT.glob("__pycache__/*.pyc"), *ROOT.glob("kilnlm/**/*.pyc")):
                (partial / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, partial / path.relative_to(ROOT))
            (partial / COMMIT).write_text(commit)
            with contextlib.suppress(OSError):  # Another process has just made the same copy.
                partial.rename(copy)
    return copy


def _with_checkout(environment: dict[str, str]) -> dict[str, str]:
    """A package of the user's that lies in the checkout is not copied, and must still be found."""
    paths = [*environment.get("PYTHONPATH", "").split(os.pathsep), str(ROOT) if IN_CHECKOUT else ""]
    return environment | {"PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths)))}


# On this machine


def define_jobs_per_gpu(values: flags.FlagValues) -> None:
    help = "jobs that share a GPU of this machine (default: as many as fit and pay)"
    flags.DEFINE_integer("jobs_per_gpu", None, help, 1, 256, flag_values=values)


def run_locally(jobs: list[Launch], jobs_per_gpu: int | None = None) -> None:
    """A job that fails doesn't stop the others."""
    waiting, failed = {job.path: job for job in jobs}, []
    with JobPool([job.cfg for job in jobs], jobs_per_gpu) as pool:
        while waiting or pool.running:
            for job in list(waiting.values()):
                if not pool.has_room:
                    break
                if _is_taken(job.path):
                    notice(f"job {waiting.pop(job.path).number} is skipped: another process has taken it")
                elif pool.start(job):
                    del waiting[job.path]
            if not pool.running:
                continue
            job, code = pool.wait()
            if code is None:
                waiting = {job.path: job} | waiting
            elif code == 0:
                notice(f"job {job.number} {(read_summary(job.path) or {}).get('status')}")
            elif _lost_race(job.path, code):
                notice(f"job {job.number} is skipped: another process has taken it")
            else:
                failed.append(job.number)
                notice(f"job {job.number} failed with exit code {code}: {_error_of(job)}")
    if failed:
        raise RunError(f"{len(failed)} of {len(jobs)} job(s) failed: {', '.join(map(str, sorted(failed)))}")


class Running(NamedTuple):
    job: Launch
    device: int
    share: Fraction  # Of that device.


class JobPool:
    """Runs jobs through jobs/worker.py: one on each core, or on each GPU as many as fit and pay.

    The first job of a kind has a GPU to itself, and shows how much of it such a job needs. On leaving the `with` block,
    the jobs that are running save and stop.
    """

    def __init__(self, most_at_once: list[Settings], jobs_per_gpu: int | None = None) -> None:
        self._most_at_once, self._jobs_per_gpu = most_at_once, jobs_per_gpu
        self._worker: subprocess.Popen[bytes] | None = None  # It is started only when a job needs it.
        self._gpus: list[tuple[str, int]] = []  # The name and the memory of each.
        self._loads = [Fraction(0)]  # How much of each GPU, or else of each core, is taken.
        self._running: dict[int, Running] = {}  # By process id.
        self._limits: dict[str, int] = {}  # How many jobs of each kind may share a GPU.
        self._alone: set[Path] = set()

    def __enter__(self) -> Self:
        self._previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self._previous_handler)
        if self._worker:
            self._worker.terminate()
            self._worker.communicate()

    @property
    def running(self) -> list[Path]:
        return [one.job.path for one in self._running.values()]

    @property
    def has_room(self) -> bool:
        return min(self._loads) < 1

    def start(self, job: Launch) -> bool:
        """Start a job, unless no device has room for it."""
        if self._worker is None:
            self._start_worker()
        limit = self._limits.get(_kind(job.cfg), self._jobs_per_gpu or 1)
        limit = limit if self._gpus and job.path not in self._alone else 1
        device = self._loads.index(min(self._loads))
        if self._loads[device] + Fraction(1, limit) > 1:
            return False
        environment = {"OMP_NUM_THREADS": str(max(usable_cores() // (len(self._loads) * limit), 1))}
        if self._gpus:
            environment["CUDA_VISIBLE_DEVICES"] = self._gpus[device][0]
        if limit > 1 or (not self._gpus and len(self._loads) > 1):
            environment[SHARES_DEVICE] = "1"
        pid = self._ask({"arguments": job.arguments, "log": str(job.log), "environment": environment})
        self._running[pid] = Running(job, device, Fraction(1, limit))
        self._loads[device] += Fraction(1, limit)
        return True

    def wait(self) -> tuple[Launch, int | None]:
        """Wait until a job ends, and return it with its exit code. None means that it is to be started again."""
        pid, code = self._ask(None)
        job, device, share = self._running.pop(pid)
        self._loads[device] -= share
        # A shared GPU can fail a job in many ways: its memory or the host's runs out, or it admits only one process.
        if share < 1 and code not in (0, REFUSED) and not _is_taken(job.path):
            notice(f"{job.path} failed beside other jobs, and is repeated alone: {_error_of(job)}")
            self._alone.add(job.path)
            self._limits[_kind(job.cfg)] = share.denominator // 2
            return job, None
        if self._gpus and not self._jobs_per_gpu and code == 0 and _kind(job.cfg) not in self._limits:
            cores = usable_cores() // len(self._gpus)  # A small job is limited by its core, and needs one to itself.
            self._limits[_kind(job.cfg)] = max(min(jobs_that_fit_and_pay(job, self._gpus[device][1]), cores), 1)
        return job, code

    def _start_worker(self) -> None:
        source = copy_source(self._most_at_once[0])
        worker = (source / "kilnlm" if IN_CHECKOUT else source) / "jobs" / "worker.py"
        command = [sys.executable, str(worker), str(source / "train.py")]
        # A pool of threads would not survive a fork.
        environment = _with_checkout(os.environ | {"OMP_NUM_THREADS": "1"})
        self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        memories = self._read_answer()
        if any(cfg.device in ("auto", "cuda") for cfg in self._most_at_once):
            names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(memories))))).split(",")
            self._gpus = list(zip(names, memories, strict=False))[: len(self._most_at_once)]
        if self._jobs_per_gpu and not self._gpus:
            notice("note: --jobs_per_gpu has no effect without a GPU: each core gets one job")
        self._loads = [Fraction(0)] * (len(self._gpus) or min(usable_cores(), len(self._most_at_once)))

    def _ask(self, request: object) -> Any:
        assert self._worker and self._worker.stdin
        with contextlib.suppress(BrokenPipeError):  # If the worker has ended, reading its answer says so.
            self._worker.stdin.write(json.dumps(request).encode() + b"\n")
            self._worker.stdin.flush()
        return self._read_answer()

    def _read_answer(self) -> Any:
        assert self._worker and self._worker.stdout
        answer = self._worker.stdout.readline()
        if not answer:
            raise RunError(f"the process that starts jobs ended with exit code {self._worker.wait()}")
        return json.loads(answer)


def _kind(cfg: Settings) -> str:
    return repr(
        {name: value for name, value in vars(cfg).items() if type(value) is not float and name not in SAME_NEEDS}
    )


def jobs_that_fit_and_pay(finished: Launch, gpu_memory: int) -> int:
    """How many jobs like this one, which ran alone, should share a GPU."""
    summary, rows = read_summary(finished.path) or {}, read_metrics(finished.path)
    # A micro-batch that is chosen by the free memory would depend on the other jobs.
    if finished.cfg.micro_batch_size == "auto" or not (rows and summary.get("flops") and summary.get("seconds")):
        return 1
    mfu = rows[-1].get("mfu") or summary["flops"] / summary["seconds"] / USUAL_PEAK_FLOPS
    fitting = gpu_memory / (MEMORY_FACTOR * summary["peak_memory"] + CONTEXT_BYTES)
    return int(min(fitting, BUSY_MFU / mfu, MAX_JOBS_PER_GPU))


def _is_taken(run: Path) -> bool:
    """Whether another sweep has taken a job since this one was planned.

    A finished job doesn't count, because it may be due for a longer budget. Starting it again does no harm.
    """
    return is_running(run) or (read_summary(run) or {}).get("status") == "diverged"


def _lost_race(run: Path, code: int) -> bool:
    """Whether a job was refused only because another process started it at the same moment."""
    has_ended_well = (read_summary(run) or {}).get("status") in ("finished", "stopped") and not recorded_cause(run)
    return code == REFUSED and (has_ended_well or _is_taken(run))


def _error_of(job: Launch) -> str:
    """Say in one line why a job failed. One that was refused before it could record a cause has only its log."""
    lines = job.log.read_text(errors="replace").strip().splitlines()
    errors = [line for line in lines[-2:] if line.startswith("error: ")]
    return "".join(errors) or failure_cause(job.path, read_summary(job.path)) or "".join(lines[-1:])


# On SLURM


def split_sbatch_options(argv: list[str]) -> tuple[list[str], list[str]]:
    """Return the command's own arguments, and those after `--`. There, `--gres gpu:2` becomes `--gres=gpu:2`."""
    split = argv.index("--") if "--" in argv else len(argv)
    options: list[str] = []
    for word in argv[split + 1 :]:
        if options and not word.startswith(("-", "%")) and re.fullmatch(r"--[\w-]+|-\w", options[-1]):
            options[-1] += f"={word}" if options[-1].startswith("--") else word
        else:
            options.append(word)
    return argv[:split], options


def check_sbatch(options: list[str]) -> None:
    if not shutil.which("sbatch"):
        raise UserError("there is no sbatch here: run the jobs on this machine, or run this command on the cluster")
    if any(option.startswith(("-a", "--arr")) for option in options):
        raise UserError("the sweep sets --array itself; to run at most 8 tasks at once, pass %8 after --")


def submit_arrays(
    tasks: list[int], arguments: list[str], logs: Path, options: list[str], source: Path, quiet: bool = False
) -> list[str]:
    """Submit slurm/array.sbatch for these tasks, in as few arrays as the cluster allows. Return the arrays' ids."""
    # `%8` limits how many tasks run at once. It is part of --array, since sbatch has no option for it.
    task_limit = "".join([option for option in options if option.startswith("%")][-1:])
    options = with_resources([option for option in options if not option.startswith("%")])
    folder, size, ids = str(logs).replace("%", "%%"), max_array_size(), []
    for first, members in itertools.groupby(tasks, lambda task: task // size * size):
        array = ",".join(f"{low}-{high}" for low, high in ranges(task - first for task in members))
        log, script = f"{folder}/job_%a.log", [str(source / "slurm" / "array.sbatch")]
        if first:
            log, script = f"{folder}/job_{first}+%a.log", [*script, f"--first_job={first}"]
        ours = [f"--array={array}{task_limit}", f"--output={log}"]
        ids.append(sbatch([*ours, *options, *script, *arguments], source, quiet))
    return ids


def with_resources(options: list[str]) -> list[str]:
    """Ask for cores and memory in proportion to the GPUs, unless the user has."""
    gpus, asks_with_gpus = 1, any(option.startswith(("--gpus", "-G")) for option in options)
    for option in options:
        if option.startswith(("--gpus", "-G") if asks_with_gpus else "--gres"):
            # --gres may list other resources too, as in gpu:a100:2,scratch:100.
            count = re.search(r"[:=G]([0-9]+)$" if asks_with_gpus else r"\bgpu(?::[^:,]+)?:([0-9]+)(?:,|$)", option)
            gpus = int(count[1]) if count else int("gpu" in option)
    ours = ["--gres=none"] if asks_with_gpus else []  # Otherwise the script's own --gres would win over those.
    if gpus and not any(option.startswith(("-c", "--cpus")) for option in options):
        ours.append(f"--cpus-per-task={CORES_PER_GPU * gpus}")
    if gpus and not any(option.startswith("--mem") for option in options):
        ours.append(f"--mem-per-gpu={MEMORY_PER_GPU}")
    return [*ours, *options]


def without_gpus(options: list[str]) -> list[str]:
    """The options for a small job that trains nothing. It keeps the account, the partition and the like."""
    resources = re.compile(r"%|-[GNcn]|--(gres|gpu|cpus|ntasks|nodes|exclusive|mem-per-gpu|tres-per-task)")
    return [*itertools.filterfalse(resources.match, options), "--gres=none"]


def sbatch(arguments: list[str], source: Path, quiet: bool) -> str:
    """Submit a job and return its id. Unless `quiet`, sbatch's answer is printed too."""
    environment = _with_checkout(os.environ | {"KILNLM_DIR": str(source), "KILNLM_PYTHON": sys.executable})
    if "SLURM_JOB_ID" in environment:  # sbatch passes it on, and srun would take this allocation for the new job's.
        for name in list(environment):
            if name.startswith(("SLURM_", "SRUN_", "CUDA_VISIBLE_DEVICES")) and name not in CLUSTER_VARIABLES:
                del environment[name]
    result = subprocess.run(["sbatch", *arguments], env=environment, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        raise UserError(
            "sbatch refused the job. Its options go after --, such as "
            "`-- --partition=gpu --gres=gpu:1 --cpus-per-task=4 --mem=16G`"
        )
    if not quiet:
        print(result.stdout, end="", flush=True)
    ids = re.findall(r"^(?:Submitted batch job )?([0-9]+)", result.stdout, re.MULTILINE)  # With or without --parsable.
    return ids[-1] if ids else ""


def max_array_size() -> int:
    """MaxArraySize limits a task's index, and max_array_tasks limits how many tasks an array has."""
    if not shutil.which("scontrol"):
        return DEFAULT_MAX_ARRAY_SIZE
    config = subprocess.run(["scontrol", "show", "config"], capture_output=True).stdout
    limits = re.findall(rb"\b(?:MaxArraySize|max_array_tasks)\s*=\s*([1-9][0-9]*)", config, re.IGNORECASE)
    return min(map(int, limits), default=DEFAULT_MAX_ARRAY_SIZE)
