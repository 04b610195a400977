"""`kilnlm <command>`, or `python . <command>` in a checkout."""

import sys
from pathlib import Path

# A command's module is imported only when it runs: torch takes seconds, and most don't need it.
COMMANDS = {
    "train": ("train", "train a model, or go on with a run"),
    "check": ("commands.check", "probe a config's layers and optimizer, and write no run"),
    "prepare": ("commands.prepare", "turn text into token shards"),
    "eval": ("commands.eval", "score a model on validation tokens"),
    "generate": ("commands.generate", "continue a prompt, or answer a file of them"),
    "export": ("commands.export", "write a model for Hugging Face transformers"),
    "sweep": ("commands.sweep", "list a sweep's jobs, or run the unfinished ones here or on SLURM"),
    "report": ("commands.report", "compare the runs in a folder, and fit a scaling law"),
    "memory": ("commands.memory", "add documents to a bank, and answer questions from it"),
}


def dispatch(argv: list[str]) -> None:
    from experiment.cli import HELP_FLAGS, parse_train_command
    from support.messages import UserError, did_you_mean
    from support.moved import own_module

    if not argv or argv[0] in HELP_FLAGS:
        rows = (f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())
        print("usage: kilnlm <command> [--help]", "", *rows, sep="\n")
        return
    name, *arguments = argv
    if name not in COMMANDS:
        raise UserError(f"unknown command {name}; {did_you_mean(name, COMMANDS)}")
    if name == "train" and HELP_FLAGS & set(arguments):
        parse_train_command(arguments)
    own_module(COMMANDS[name][0]).main(arguments)


def main() -> None:
    if ((root := Path(__file__).resolve().parent) / "kilnlm.py").exists():
        sys.path.insert(0, str(root))  # A checkout's imports are flat, and must find its data.py before the user's.
    from experiment.cli import run_command

    sys.exit(run_command(dispatch, sys.argv[1:]))


if __name__ == "__main__":
    main()
