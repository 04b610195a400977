"""The names of the files in a run folder, and the functions that read them. run_folder.py does the writing."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kilnlm import files
from kilnlm.experiment.record import Record
from kilnlm.experiment.stored import StoredEvals, StoredSummary
from kilnlm.experiment.upgrade import upgrade
from kilnlm.messages import UserError, first_line, notice
from kilnlm.settings.keys import FORMAT_VERSION, Settings

SUMMARY, CONFIG, METRICS, PLOT, STOP = "summary.json", "config.yaml", "metrics.jsonl", "loss.png", "STOP"
TRACE, SUPERSEDED, PREVIOUS, PLUGINS, TOKENIZER = "trace.json", "superseded", ".previous", "plugins", "tokenizer"
EVALS, EVALS_VERSION = "evals.json", 1


def run_path(cfg: Settings, exp_name: str | None = None) -> Path:
    return files.user_path(cfg.out_dir) / (exp_name or cfg.exp_name)


def earlier_runs(cfg: Settings) -> list[Path]:
    """The folders of the runs that a command may go on from: its own, unless it starts afresh, and its parent's."""
    names = (None if cfg.over_write and not cfg.resume else cfg.exp_name, cfg.resume_exp_name)
    return [run_path(cfg, name) for name in names if name]


def read_summary(path: Path) -> dict[str, Any] | None:
    """None if the folder is not a run's, or its summary is damaged."""
    try:
        return _checked_summary(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def _checked_summary(path: Path) -> dict[str, Any]:
    stored = files.read_json(path / SUMMARY, FORMAT_VERSION, StoredSummary)
    summary = upgrade(stored, functools.partial(read_metrics, path))
    Record.from_json(summary)  # This raises ValueError if the record in it is malformed.
    if summary["status"] == "finished" and summary["train/loss"] is None:
        raise ValueError(f"{SUMMARY} says finished, but has no loss")
    return summary


def read_metrics(path: Path) -> list[dict[str, Any]]:
    with contextlib.suppress(FileNotFoundError), (path / METRICS).open("rb") as file:
        return list(filter(None, map(metrics_row, file)))
    return []


def metrics_row(line: bytes) -> dict[str, Any] | None:
    """Parse one line of metrics.jsonl. None for the partial line that a killed job leaves, or any foreign line."""
    try:
        row = json.loads(line)
        counts, losses = (row["step"], row["tokens"]), (row["train/loss"], row.get("valid/loss", 0))
        numbers = all(type(n) is int for n in counts) and all(type(x) in (int, float) for x in losses)
        return row if numbers and all(math.isfinite(x) for x in row.values() if type(x) is float) else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def read_evals(path: Path) -> list[dict[str, Any]]:
    """What `kilnlm eval --all` has kept, by step."""
    try:
        return files.read_json(path / EVALS, EVALS_VERSION, StoredEvals)["rows"]
    except FileNotFoundError:
        return []
    except ValueError as error:
        notice(f"warning: {path / EVALS} is damaged, so its scores are left out: {error}")
        return []


def write_evals(path: Path, rows: list[dict[str, Any]]) -> None:
    files.write_json(path / EVALS, {"format_version": EVALS_VERSION, "rows": rows})


def runs_below(
    root: Path, left_out: Callable[[Path, str], None] = lambda path, reason: None
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The folder and the summary of each run in and below `root`.

    Links are followed, and a run that has several paths comes once. `left_out` is called with each path that can't be
    read, and the reason.
    """
    seen = set()
    walk = os.walk(root, onerror=lambda error: left_out(Path(error.filename), str(error.strerror)), followlinks=True)
    for folder, children, names in walk:
        real_folder = os.path.realpath(folder)
        if real_folder in seen:
            children.clear()
            continue
        seen.add(real_folder)
        is_run = SUMMARY in names or METRICS in names or any(name.startswith("ckpt_step_") for name in children)
        children[:] = sorted(name for name in children if not name.startswith(("ckpt_step_", ".")) and name != "wandb")
        for path in (Path(folder, name) for name in names):
            if os.path.islink(path) and not os.path.exists(path):
                left_out(path, "the link leads nowhere")
        if not is_run:
            continue
        try:
            summary = _checked_summary(Path(folder))
        except (OSError, ValueError, UserError) as error:  # It may be damaged, private, or from a newer kilnlm.
            left_out(Path(folder), first_line(error))
        else:
            yield Path(folder), summary


def is_set_aside(path: Path) -> bool:
    """Whether it lies in a run that over_write replaced, or among the steps that resume_step went back on."""
    return any(part == SUPERSEDED or part.endswith(PREVIOUS) for part in path.parts)
