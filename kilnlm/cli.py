"""What all commands share: flag parsing, and errors as one line and an exit code."""

import atexit
import gc
import sys
import time
from collections.abc import Callable
from pathlib import Path

from absl import flags

from kilnlm.config import Sweep, read_arguments, read_sweep, single_values
from kilnlm.messages import RunError, UserError, did_you_mean, is_rank_zero, say
from kilnlm.plugins import code_labels, known, load_plugins, passes_through_a_plugin
from kilnlm.run_folder import MANIFEST, Job, job_folders, read_summary, run_path
from kilnlm.settings import KEYS, PART_KEYS, Settings, all_keys, spell
from kilnlm.settings_checks import note_unselected

HELP_FLAGS = {"-h", "--help"}
TRAIN_USAGE = """usage: kilnlm train [--config FILE] [--job_idx K] [--job_cluster ID] [key=value ...]

Start a run, or continue it from its newest checkpoint."""


def parse_flags(values: flags.FlagValues, argv: list[str], usage: str, epilogue: str = "") -> list[str]:
    """Fill `values` from argv and return the arguments that are not flags."""
    if HELP_FLAGS & set(argv):
        rows = (f"  --{name:<18}{values[name].help}" for name in values)
        print(usage, "", *rows, epilogue, sep="\n")
        raise SystemExit(0)
    try:
        return values(["kilnlm", *argv])[1:]
    except flags.UnrecognizedFlagError as error:
        if epilogue and error.flagname in KEYS:
            raise UserError(f"settings take no dashes: write {error.flagname}=VALUE") from None
        raise UserError(f"unknown flag --{error.flagname}; {did_you_mean(error.flagname, values)}") from None
    except flags.Error as error:
        raise UserError(f"{error} (see --help)") from None


def parse_train_command(argv: list[str], usage: str = TRAIN_USAGE, record: bool = True) -> tuple[Settings, Job]:
    """The job's checked settings. Without `record`, a sweep's manifest is left as it is."""
    values = flags.FlagValues()
    flags.DEFINE_string("config", "demo", "a YAML file or a preset's name (default: demo)", flag_values=values)
    flags.DEFINE_integer(
        "job_idx", None, "which job of a sweep to run, as `kilnlm sweep --list` numbers them", flag_values=values
    )
    flags.DEFINE_string("job_cluster", None, "the scheduler's job id, kept with the run", flag_values=values)
    if HELP_FLAGS & set(argv):
        take_plugins(argv)  # Their settings are listed too.
    overrides = parse_flags(values, argv, usage, f"\nSettings, with their defaults:\n{list_of_settings()}")
    if overrides and "=" not in overrides[0] and Path(overrides[0]).suffix in (".yaml", ".yml"):
        raise UserError(f"a settings file needs its flag: --config {overrides[0]}")
    return choose_job(read_sweep(values.config, overrides), values.job_idx, values.job_cluster, record)


def choose_job(
    sweep: Sweep, index: int | None, cluster: str | None = None, record: bool = True
) -> tuple[Settings, Job]:
    """Load one job's plugins, and return its checked settings. With `record`, a sweep's manifest is updated."""
    # Unless the jobs are numbered already, it takes the settings of all of them to tell which has this number.
    load_plugins(sweep.code_labels(index) if sweep.numbers else sweep.only_code() or ())
    if not sweep.numbers:  # With numbers, `sweep` or `compare` wrote the file, and has done this.
        sweep.refuse_unknown_keys()
    if index is None and _is_plain_run(cfg := sweep.job()):
        job = Job(cluster)
    else:
        from kilnlm.jobs.choosing import choose_in_sweep

        cfg, job = choose_in_sweep(sweep, index, cluster, record)
    load_plugins(code_labels(vars(cfg)))
    if cfg.plugins and not sweep.numbers:
        note_unselected(map(Settings.from_dict, map(sweep.chosen, sweep.places)))
    return cfg, job


def _is_plain_run(cfg: Settings) -> bool:
    """A branch may have to find its parent among the jobs of a sweep, and a sweep may have shrunk to one job."""
    folder = run_path(cfg)
    is_sweep = (folder / MANIFEST).exists() or job_folders(folder)
    return not (cfg.is_cooldown or cfg.resume_exp_name or (is_sweep and not read_summary(folder)))


def list_of_settings() -> str:
    """The list of settings in `--help` and docs/settings.md."""
    lines = []
    for name, key in all_keys().items():
        lines.append(f"  {f'{name}={spell(key.default)}':<36}{key.description}")
        if choices := known(PART_KEYS.get(name, "")):
            lines.append(f"  {'':<36}choices: {', '.join(filter(None, choices))}")
    return "\n".join(lines)


def take_plugins(arguments: list[str]) -> list[str]:
    """For a command that has no other settings: load `plugins=...`, and return the other arguments."""
    named = [argument for argument in arguments if argument.lower().startswith("plugins=")]
    single_values(read_arguments(named), ["plugins"])
    return [one for one in arguments if one not in named]


def parse_model_command(values: flags.FlagValues, argv: list[str], usage: str) -> tuple[str, list[str]]:
    """Return MODEL, and the key=value arguments after it."""
    arguments = parse_flags(values, argv, usage)
    if not arguments:
        raise UserError("name a MODEL: a run folder, a checkpoint, or a Hugging Face name or folder (see --help)")
    return arguments[0], arguments[1:]


def run_command(command: Callable[[list[str]], None], argv: list[str]) -> int:
    """Run a command and return its exit code: 2 for a mistake of the user, and 1 for a run that failed."""
    # Importing torch creates a million long-lived objects, and searching them for garbage would take seconds.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        command(argv)
    except KeyboardInterrupt:
        say("interrupted", sys.stderr)
        return 130
    except (UserError, RunError, OSError) as error:
        if isinstance(error, OSError) and passes_through_a_plugin(error):
            raise
        if not is_rank_zero():
            # Most errors strike every rank. Rank 0 reports those, and torchrun then ends this
            # process; one that is still here afterwards has an error of its own.
            time.sleep(3)
        say(f"error: {error}", sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    return 0
