"""The files of a run folder, and reading them."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from kilnlm import files
from kilnlm.experiment.record import RECORD_SHAPE, Record
from kilnlm.messages import UserError, first_line, notice
from kilnlm.settings.keys import FORMAT_VERSION, Settings
from kilnlm.shapes import list_of

SUMMARY, CONFIG, METRICS, PLOT, STOP = "summary.json", "config.yaml", "metrics.jsonl", "loss.png", "STOP"
TRACE, SUPERSEDED, PREVIOUS, PLUGINS, TOKENIZER = "trace.json", "superseded", ".previous", "plugins", "tokenizer"
EVALS, EVALS_VERSION = "evals.json", 1
EVALS_SHAPE = {
    "rows": list_of({"step": int, "tokens": int, "scores": dict[str, float | None], "scored": dict[str, str]})
}
SUMMARY_SHAPE = RECORD_SHAPE | {
    "status": str,
    "step": int,
    "tokens": int,
    "train/loss": float | None,
    "valid/loss": float | None,
    "n_params": int,
    "hardware": {"processes": int, "dtype": str},
    "starts": list_of({"step": int, "changes": dict[str, list[Any]]}),
    "swept?": dict,
    "sweep_size?": list[int],
    "wandb_id?": str,
    "n_active_params?": int | None,
    "seconds?": float,
    "flops?": float | None,
    "scores?": dict[str, float | None],
}


def run_path(cfg: Settings, exp_name: str | None = None) -> Path:
    return files.user_path(cfg.out_dir) / (exp_name or cfg.exp_name)


def read_summary(path: Path) -> dict[str, Any] | None:
    """None if the folder is not a run's, or its summary is damaged."""
    try:
        return _checked_summary(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def _checked_summary(path: Path) -> dict[str, Any]:
    summary = files.read_json(path / SUMMARY, FORMAT_VERSION, SUMMARY_SHAPE)
    Record.from_json(summary)
    if summary["status"] == "finished" and summary["train/loss"] is None:
        raise ValueError(f"{SUMMARY} says finished, but has no loss")
    return summary


def read_metrics(path: Path) -> list[dict[str, Any]]:
    with contextlib.suppress(FileNotFoundError), (path / METRICS).open("rb") as file:
        return list(filter(None, map(metrics_row, file)))
    return []


def metrics_row(line: bytes) -> dict[str, Any] | None:
    """None for part of a line, as a killed job leaves, and for whatever else kilnlm didn't write."""
    try:
        row = json.loads(line)
        counts, losses = (row["step"], row["tokens"]), (row["train/loss"], row.get("valid/loss", 0))
        numbers = all(type(n) is int for n in counts) and all(type(x) in (int, float) for x in losses)
        return row if numbers and all(math.isfinite(x) for x in row.values() if type(x) is float) else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def with_seconds(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Rows of format version 1 have no `seconds`, but their speeds tell."""
    found: list[dict[str, Any]] = [{"tokens": 0, "seconds": 0.0}]
    for row in rows:
        if type(row.get("seconds")) is not float:
            rate = row["tokens_per_s"] if type(row.get("tokens_per_s")) is float and row["tokens_per_s"] else math.inf
            row = row | {"seconds": found[-1]["seconds"] + (row["tokens"] - found[-1]["tokens"]) / rate}
        found.append(row)
    return found[1:]


def read_evals(path: Path) -> list[dict[str, Any]]:
    """What `kilnlm eval --all` has kept, by step."""
    try:
        return files.read_json(path / EVALS, EVALS_VERSION, EVALS_SHAPE)["rows"]
    except FileNotFoundError:
        return []
    except ValueError as error:
        notice(f"warning: {path / EVALS} is damaged, so its scores are left out: {error}")
        return []


def write_evals(path: Path, rows: list[dict[str, Any]]) -> None:
    files.write_json(path / EVALS, {"format_version": EVALS_VERSION, "rows": rows})


def runs_below(
    root: Path, left_out: Callable[[Path, str], None] | None = None
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Links are followed, and a run that has several paths comes once. `left_out` hears of unreadable ones."""
    tell, seen = left_out or (lambda *_: None), set()
    walk = os.walk(root, onerror=lambda error: tell(Path(error.filename), str(error.strerror)), followlinks=True)
    for folder, children, names in walk:
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        is_run = SUMMARY in names or METRICS in names or any(name.startswith("ckpt_step_") for name in children)
        children[:] = sorted(name for name in children if not name.startswith(("ckpt_step_", ".")) and name != "wandb")
        for link in (Path(folder, name) for name in names if left_out):
            if link.is_symlink() and not link.exists():
                tell(link, "the link leads nowhere")
        try:
            summary = _checked_summary(Path(folder)) if is_run else None
        except (OSError, ValueError, UserError) as error:  # A colleague's run, or a newer kilnlm's, too.
            tell(Path(folder), first_line(error))
        else:
            if summary:
                yield Path(folder), summary


def is_set_aside(path: Path) -> bool:
    return any(part == SUPERSEDED or part.endswith(PREVIOUS) for part in path.parts)
