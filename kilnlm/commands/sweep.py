"""usage: kilnlm sweep --config FILE (--list | --local [--jobs_per_gpu N] | --slurm) [key=value ...]
                    [-- SBATCH OPTIONS]

Check every job of a sweep file. Then list them, or run those that are not finished, diverged or running."""

from absl import flags

from kilnlm.cli import parse_flags
from kilnlm.config import Sweep, read_sweep
from kilnlm.jobs.numbering import number_jobs
from kilnlm.jobs.states import check_jobs
from kilnlm.messages import UserError, table
from kilnlm.settings import describe_values
from kilnlm.sweep import define_jobs_per_gpu, split_sbatch_options, start_unfinished


def main(argv: list[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_string("config", None, "a YAML file or a preset's name", flag_values=values)
    flags.DEFINE_bool("list", False, "show each job's index, values and status", flag_values=values)
    flags.DEFINE_bool("local", False, "run them on this machine's GPUs, or else its cores", flag_values=values)
    flags.DEFINE_bool("slurm", False, "submit them as one job array", flag_values=values)
    define_jobs_per_gpu(values)
    argv, sbatch_options = split_sbatch_options(argv)
    overrides = parse_flags(values, argv, __doc__)
    if not values.config or [values.list, values.local, values.slurm].count(True) != 1:
        raise UserError("sweep needs --config FILE and one of --list, --local and --slurm")
    if sbatch_options and not values.slurm:
        raise UserError("what follows -- goes to sbatch, so it needs --slurm")
    if values.jobs_per_gpu and values.slurm:
        raise UserError("--jobs_per_gpu is for jobs on this machine: under SLURM each job gets its own GPUs")

    sweep = read_sweep(values.config, overrides)
    sweep.refuse_unknown_keys()
    if values.list:
        print(listing(number_jobs(sweep).sweep))
    else:
        start_unfinished(sweep, sbatch_options if values.slurm else None, values.jobs_per_gpu)


def listing(sweep: Sweep) -> str:
    jobs = check_jobs(sweep)
    rows = [["job", "status", "step", "values", "cause" if any(job.cause for job in jobs.values()) else ""]]
    for number, job in jobs.items():
        rows.append([str(number), job.status, str(job.step), describe_values(sweep.swept(number)), job.cause or ""])
    return table(rows)
