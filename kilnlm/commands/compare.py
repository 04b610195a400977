"""usage: kilnlm compare --config FILE --idea 'key=value ...' [--idea ...] [--tune lr] [--sizes 3] [--seeds 3]
                      [--list | --slurm] [--json] [key=value ...] [-- SBATCH OPTIONS]

Find out whether each idea is better than the baseline, by how much, and whether that holds as the model grows.
The config is the baseline at its smallest size. The same command again continues the study, and repeats no run."""

import json

from absl import flags

from kilnlm.cli import parse_flags
from kilnlm.messages import RunError, UserError, notice
from kilnlm.sweeps.slurm import check_sbatch, split_sbatch_options

MAX_SIZES, MAX_SEEDS = 10, 100


def main(argv: list[str]) -> None:
    values = _define_flags()
    argv, sbatch_options = split_sbatch_options(argv)
    overrides = parse_flags(values, argv, __doc__)
    if not values.config or not values.idea:
        raise UserError("compare needs --config FILE for the baseline, and at least one --idea, such as 'optim=muon'")
    if values.list and values.slurm:
        raise UserError("give only one of --list and --slurm")
    if sbatch_options and not values.slurm:
        raise UserError("what follows -- goes to sbatch, so it needs --slurm")
    if values.slurm:
        check_sbatch(sbatch_options)

    # Imported only now, so that --help and mistakes in the flags don't wait for torch.
    from kilnlm.compare import printing
    from kilnlm.compare.jobs import StudyFolder
    from kilnlm.compare.local import run_study
    from kilnlm.compare.results import conclude
    from kilnlm.compare.slurm import submit_round
    from kilnlm.compare.study import read_study

    tune = [name.strip().lower() for name in values.tune if name.strip()]
    study = read_study(values.config, overrides, values.idea, tune, values.sizes, values.seeds)
    folder = StudyFolder(study)
    if values.list:
        folder.refresh()
        as_json = json.dumps({"folder": str(study.folder), "sizes": printing.size_rows(study, folder.losses)})
        print(as_json if values.json else printing.describe_plan(study, folder.losses))
        return
    if values.slurm:
        repeated = [f"--idea={idea}" for idea in values.idea]
        repeated += [f"--tune={','.join(tune)}", f"--sizes={values.sizes}", f"--seeds={values.seeds}"]
        if submit_round(folder, repeated, sbatch_options):
            return
    else:
        run_study(folder)

    result = conclude(folder)
    print(json.dumps(result.content) if values.json else result.text, flush=True)
    for warning in result.warnings:
        notice(f"warning: {warning}")
    if folder.failures:
        raise RunError("\n".join(f"{name} failed: {error}" for name, error in folder.failures.items()))


def _define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_string("config", None, "the baseline: a YAML file or a preset's name", flag_values=values)
    flags.DEFINE_multi_string(
        "idea", [], "overrides of the baseline, in quotes; once for each idea", flag_values=values
    )
    flags.DEFINE_list("tune", ["lr"], "the keys to tune for every variant (default: lr)", flag_values=values)
    flags.DEFINE_integer(
        "sizes", 3, "model sizes, each about 2.5x the last (default: 3)", 1, MAX_SIZES, flag_values=values
    )
    flags.DEFINE_integer("seeds", 3, "fresh seeds to confirm on (default: 3)", 1, MAX_SEEDS, flag_values=values)
    flags.DEFINE_bool("list", False, "show the plan and the most that it can cost, and run nothing", flag_values=values)
    flags.DEFINE_bool("slurm", False, "run on SLURM, where each round submits the next", flag_values=values)
    flags.DEFINE_bool("json", False, "print the result as one JSON object", flag_values=values)
    return values
