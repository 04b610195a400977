"""usage: kilnlm compare --config FILE --idea '[NAME:] key=value ...' [--idea ...] [--tune lr] [--sizes 3] [--seeds 3]
                      [--max_seeds 6] [--metric valid/loss] [--list | --slurm | --jobs_per_gpu N] [--json]
                      [key=value ...] [-- SBATCH OPTIONS]

Find out whether each idea is better than the baseline, by how much, and whether that holds as the model grows.
The config is the baseline at its smallest size. The same command again continues the study, and repeats no run."""

import json
from typing import TYPE_CHECKING

from absl import flags

from kilnlm.cli import parse_flags
from kilnlm.messages import RunError, UserError, collect_notices, notice
from kilnlm.sweep import check_sbatch, define_jobs_per_gpu, split_sbatch_options

if TYPE_CHECKING:
    from kilnlm.study.folder import StudyFolder

MAX_SIZES, MAX_SEEDS = 10, 100


def main(argv: list[str]) -> None:
    values = _define_flags()
    argv, sbatch_options = split_sbatch_options(argv)
    overrides = parse_flags(values, argv, __doc__)
    if not values.config or not values.idea:
        raise UserError("compare needs --config FILE for the baseline, and at least one --idea, such as 'optim=muon'")
    if values.slurm and (values.list or values.jobs_per_gpu):
        raise UserError("--list and --jobs_per_gpu are for this machine, so they don't go with --slurm")
    if sbatch_options and not values.slurm:
        raise UserError("what follows -- goes to sbatch, so it needs --slurm")
    if (values.max_seeds or values.seeds) < values.seeds:
        raise UserError(f"--max_seeds ({values.max_seeds}) is below --seeds ({values.seeds})")
    if values.slurm:
        check_sbatch(sbatch_options)

    # Imported only now, so that --help and mistakes in the flags don't wait for torch.
    from kilnlm.study import cost, running
    from kilnlm.study.folder import StudyFolder
    from kilnlm.study.variants import read_study

    tune = [name.strip().lower() for name in values.tune if name.strip()]
    counts = values.sizes, values.seeds, values.max_seeds
    study = read_study(values.config, overrides, values.idea, tune, *counts, metric=values.metric.strip())
    folder = StudyFolder(study)
    if values.list:
        folder.refresh()
        rows = cost.size_rows(study, folder.losses)
        print(
            json.dumps({"folder": str(study.folder), "sizes": rows}) if values.json else cost.describe_plan(study, rows)
        )
    elif not values.slurm:
        running.run_here(folder, values.jobs_per_gpu)
        _conclude(folder, values.json)
    elif not running.submit_round(folder, sbatch_options):
        _conclude(folder, values.json)


def _conclude(folder: "StudyFolder", as_json: bool) -> None:
    """Write and print the report. It is that of `kilnlm report` on the same folder."""
    from kilnlm.report.findings import Findings, Question, report_on_runs
    from kilnlm.report.listing import BASELINE, Listing, read_listing
    from kilnlm.report.page import write_report
    from kilnlm.report.paper_table import as_text

    path, plan = folder.study.folder, folder.plan
    if BASELINE in plan.stopped and not folder.failures and not plan.size:
        raise RunError(f"the baseline diverged at every setting that was tried: its runs are in {path}")
    lines = []
    if (BASELINE, 0) in plan.winners:
        found = report_on_runs(path, Question())
        with collect_notices():  # The last line below says where the files are.
            write_report(found, path)
        lines = list(found.caveats)
        if any(one.seeds_needed for one in found.comparisons):
            lines.append("The same command with a higher --seeds or --max_seeds adds only the missing runs.")
        lines.append(f"The figures, the method and a LaTeX table are in {path / 'report.html'} and beside it.")
    else:
        found = Findings([], study=read_listing(path) or Listing())
    print(found.to_json() if as_json else "\n\n".join(filter(None, [as_text(found), "\n".join(lines)])), flush=True)
    for warning in found.warnings:
        notice(f"warning: {warning}")
    if folder.failures:
        raise RunError("\n".join(f"{name} failed: {error}" for name, error in folder.failures.items()))


def _define_flags() -> flags.FlagValues:
    values = flags.FlagValues()

    def count(name: str, default: int | None, help: str, most: int) -> None:
        flags.DEFINE_integer(name, default, help, 1, most, flag_values=values)

    flags.DEFINE_string("config", None, "the baseline: a YAML file or a preset's name", flag_values=values)
    flags.DEFINE_multi_string("idea", [], "overrides of the baseline, in quotes, for each idea", flag_values=values)
    flags.DEFINE_list("tune", ["lr"], "the keys to tune for every variant (default: lr)", flag_values=values)
    count("sizes", 3, "model sizes, each about 2.5x the last (default: 3)", MAX_SIZES)
    count("seeds", 3, "fresh seeds to confirm on (default: 3)", MAX_SEEDS)
    count("max_seeds", None, "add seeds up to this many while undecided (default: twice --seeds)", 2 * MAX_SEEDS)
    flags.DEFINE_string("metric", "valid/loss", "the score to tune and judge (default: valid/loss)", flag_values=values)
    flags.DEFINE_bool("list", False, "show the plan, its hours and its disk space, and run nothing", flag_values=values)
    flags.DEFINE_bool("slurm", False, "run on SLURM, where each round submits the next", flag_values=values)
    define_jobs_per_gpu(values)
    flags.DEFINE_bool("json", False, "print the result as one JSON object", flag_values=values)
    return values
