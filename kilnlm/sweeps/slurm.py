"""Submit a sweep's jobs to SLURM as job arrays."""

import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from kilnlm.config import ranges
from kilnlm.files import ROOT
from kilnlm.messages import UserError
from kilnlm.sweeps.jobs import job_arguments

DEFAULT_MAX_ARRAY_SIZE = 1001


def split_sbatch_options(argv: list[str]) -> tuple[list[str], list[str]]:
    """Return the command's own arguments, and those after `--`."""
    split = argv.index("--") if "--" in argv else len(argv)
    return argv[:split], argv[split + 1 :]


def check_sbatch(options: list[str]) -> None:
    if not shutil.which("sbatch"):
        raise UserError("there is no sbatch here: run the jobs on this machine, or run this command on the cluster")
    if any(option.startswith(("-a", "--arr")) for option in options):
        raise UserError("the sweep sets --array itself; to run at most 8 tasks at once, pass %8 after --")


def submit_arrays(numbers: list[int], frozen: Path, options: list[str], quiet: bool = False) -> list[str]:
    """Submit these jobs of a frozen sweep file, in as few arrays as the cluster allows. Return the arrays' ids."""
    options, task_limit = split_task_limit(options)
    if any(option.startswith(("--gpus", "-G")) for option in options):
        options = ["--gres=none", *options]  # Otherwise the script's own --gres would win over these.
    logs = str(frozen.parent).replace("%", "%%")
    size, ids = max_array_size(), []
    for first, members in itertools.groupby(numbers, lambda number: number // size * size):
        tasks = ",".join(f"{low}-{high}" for low, high in ranges(number - first for number in members))
        log, script = f"{logs}/job_%a.log", [str(ROOT / "slurm" / "array.sbatch")]
        if first:
            log, script = f"{logs}/job_{first}+%a.log", [*script, f"--first_job={first}"]
        ours = [f"--array={tasks}{task_limit}", f"--job-name={frozen.parent.parent.name}", f"--output={log}"]
        ids.append(sbatch([*ours, *options, *script, *job_arguments(frozen)], quiet))
    return ids


def sbatch(arguments: list[str], quiet: bool) -> str:
    """Submit a job and return its id. Unless `quiet`, sbatch's answer is printed too."""
    env = os.environ | {"KILNLM_DIR": str(ROOT), "KILNLM_PYTHON": sys.executable}
    result = subprocess.run(["sbatch", *arguments], env=env, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        raise UserError("sbatch refused the job. Its options go after --, such as `-- --partition=gpu --gres=gpu:1`")
    if not quiet:
        print(result.stdout, end="", flush=True)
    ids = re.findall(r"^(?:Submitted batch job )?([0-9]+)", result.stdout, re.MULTILINE)  # With or without --parsable.
    return ids[-1] if ids else ""


def array_log(number: int, frozen: Path) -> Path:
    """Return the file that `submit_arrays` has a job write its output to."""
    task = number % max_array_size()
    return frozen.with_name(f"job_{number}.log" if task == number else f"job_{number - task}+{task}.log")


def split_task_limit(options: list[str]) -> tuple[list[str], str]:
    """`%8` limits how many tasks run at once. It is part of --array, since sbatch has no option for it."""
    limits = [option for option in options if re.fullmatch("%[0-9]+", option)]
    return [option for option in options if option not in limits], limits[-1] if limits else ""


def max_array_size() -> int:
    """MaxArraySize limits a task's index, and max_array_tasks limits how many tasks an array has."""
    if not shutil.which("scontrol"):
        return DEFAULT_MAX_ARRAY_SIZE
    config = subprocess.run(["scontrol", "show", "config"], capture_output=True).stdout
    limits = re.findall(rb"\b(?:MaxArraySize|max_array_tasks)\s*=\s*([1-9][0-9]*)", config, re.IGNORECASE)
    return min(map(int, limits), default=DEFAULT_MAX_ARRAY_SIZE)
