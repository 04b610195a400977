"""What the user is told when something is wrong or worth knowing."""

import difflib
import importlib
import os
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import TextIO

from tqdm import tqdm


class UserError(Exception):
    """A mistake in the command, settings or data. The message names the cause and the remedy."""


class RunError(Exception):
    """A run that started and cannot go on."""


class Interrupted(Exception):
    """A long validation gave way to a request to stop. Its text is the request's reason."""


class Diverged(RunError):
    """The loss, a gradient or a weight is no longer finite. Every rank raises it at the same point."""


def is_rank_zero() -> bool:
    return os.environ.get("RANK", "0") == "0"


def notice(text: str) -> None:
    """Print one line on stderr, once for all ranks and above any progress bar."""
    if is_rank_zero():
        say(text, sys.stderr)


def say(text: str, file: TextIO) -> None:
    """A closed pipe or terminal must not end a run."""
    try:
        tqdm.write(text, file=file)
        file.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join("".join(filter(str.isprintable, line)).rstrip() for line in lines)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def did_you_mean(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0)
    return f"did you mean {nearest[0]}?"


def import_extra(module: str, purpose: str, extra: str = "hf") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs the {module.split('.')[0]} package ({error}). "
            f"Run `pip install '.[{extra}]'` in the kilnlm checkout."
        ) from None
