"""kilnlm's exceptions, and the notes and warnings that it prints."""

import contextlib
import difflib
import importlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import TextIO

from tqdm import tqdm


class UserError(Exception):
    """A mistake in the command, settings or data. The message names the cause and the remedy."""


class RunError(Exception):
    """A run that started and cannot go on."""


class Interrupted(Exception):
    """A long validation was cut short by a request to stop. The message is the reason for that request."""


class Diverged(RunError):
    """The loss, a gradient or a weight is no longer finite. Every rank raises it at the same point."""


def is_rank_zero() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), sys.stderr)


LOGGER = logging.getLogger("kilnlm")
LOGGER.addHandler(_StderrHandler())
LOGGER.setLevel(logging.INFO)
LOGGER.propagate = False  # Otherwise a library that configures the root logger would print each line again.


def notice(text: str) -> None:
    """Log a message, a note or a warning on rank 0. It appears on stderr."""
    if is_rank_zero():
        LOGGER.log(logging.WARNING if text.startswith("warning:") else logging.INFO, text)


@contextlib.contextmanager
def collect_notices() -> Iterator[list[str]]:
    """Put the notices of this block into a list instead of printing them."""
    lines: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        lines.append(record.getMessage())
        return False

    LOGGER.addFilter(collect)
    try:
        yield lines
    finally:
        LOGGER.removeFilter(collect)


def say(text: str, file: TextIO) -> None:
    """Print a line above any progress bar. A closed pipe or terminal is ignored, so that it can't end a run."""
    try:
        tqdm.write(text, file=file)
        file.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def table(rows: list[list[str]]) -> str:
    """Align the cells in columns. Control characters are dropped, so that a name can't steer the terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join("".join(filter(str.isprintable, line)).rstrip() for line in lines)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def did_you_mean(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0)
    return f"did you mean {nearest[0]}?"


def import_extra(module: str, purpose: str, extra: str = "hf") -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs the {module.split('.')[0]} package ({error}). "
            f"Run `pip install '.[{extra}]'` in the kilnlm checkout."
        ) from None
