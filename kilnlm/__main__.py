"""`kilnlm <command>`, `python -m kilnlm <command>`, or `python . <command>` in a checkout."""

import importlib
import sys

from kilnlm.cli import HELP_FLAGS, run_command
from kilnlm.files import IN_CHECKOUT, ROOT
from kilnlm.messages import UserError, did_you_mean

# Each is a module in kilnlm/commands, which is imported only when it runs: torch takes seconds, and most don't need it.
COMMANDS = {
    "train": "train a model, or go on with a run",
    "check": "probe a config's layers and optimizer, and estimate its memory and time",
    "prepare": "turn text into token shards",
    "eval": "score a model on validation tokens",
    "generate": "continue a prompt, or answer a file of them",
    "export": "write a model for Hugging Face transformers",
    "sweep": "list a sweep's jobs, or run the unfinished ones here or on SLURM",
    "compare": "find out whether an idea beats the baseline: tune both, confirm on fresh seeds, and grow the model",
    "report": "compare the runs in a folder, and fit a scaling law",
    "memory": "add documents to a bank, and answer questions from it",
}


def dispatch(argv: list[str]) -> None:
    if not argv or argv[0] in HELP_FLAGS:
        rows = (f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
        print("usage: kilnlm <command> [--help]", "", *rows, sep="\n")
        return
    name, *arguments = argv
    if name not in COMMANDS:
        raise UserError(f"unknown command {name}; {did_you_mean(name, COMMANDS)}")
    importlib.import_module(f"kilnlm.commands.{name}").main(arguments)


def main() -> None:
    if IN_CHECKOUT:
        sys.path.insert(0, str(ROOT))  # The checkout's data.py and models.py must be found before a user's.
    sys.exit(run_command(dispatch, sys.argv[1:]))


if __name__ == "__main__":
    main()
