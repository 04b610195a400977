"""What all commands share: flag parsing, and errors as one line and an exit code."""

import atexit
import gc
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from absl import flags

from kilnlm.experiment.jobs import choose_job
from kilnlm.experiment.record import Job
from kilnlm.messages import RunError, UserError, did_you_mean, is_rank_zero, say
from kilnlm.settings.config_file import read_overrides, read_sweep
from kilnlm.settings.keys import Settings, all_keys, spell
from kilnlm.settings.plugins import passes_through_a_plugin
from kilnlm.settings.registry import known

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
        if epilogue and hasattr(Settings, error.flagname):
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
    plugins = take_plugins(argv)[0] if HELP_FLAGS & set(argv) else None
    overrides = parse_flags(values, argv, usage, f"\nSettings, with their defaults:\n{list_of_settings(plugins)}")
    if overrides and "=" not in overrides[0] and Path(overrides[0]).suffix in (".yaml", ".yml"):
        raise UserError(f"a settings file needs its flag: --config {overrides[0]}")
    return choose_job(read_sweep(values.config, overrides), values.job_idx, values.job_cluster, record)


def list_of_settings(plugins: str | None = None) -> str:
    """The list of settings in `--help` and docs/settings.md."""
    lines = []
    for name, key in all_keys(plugins).items():
        lines.append(f"  {f'{name}={spell(key.default)}':<36}{key.help}")
        if key.names and known(key.names, plugins):
            lines.append(f"  {'':<36}choices: {', '.join(filter(None, known(key.names, plugins)))}")
    return "\n".join(lines)


def take_plugins(arguments: list[str]) -> tuple[str | None, list[str]]:
    """For a command that has no other settings: load `plugins=...`, and return it and the other arguments."""
    named = [argument for argument in arguments if argument.lower().startswith("plugins=")]
    return read_overrides(named, ("plugins",)).get("plugins"), [one for one in arguments if one not in named]


def parse_model_command(values: flags.FlagValues, argv: list[str], usage: str) -> tuple[str, list[str]]:
    """Return MODEL, and the key=value arguments after it."""
    arguments = parse_flags(values, argv, usage)
    if not arguments:
        raise UserError("name a MODEL: a run folder, a checkpoint, or a Hugging Face name or folder (see --help)")
    return arguments[0], arguments[1:]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
