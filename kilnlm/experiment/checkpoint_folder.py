"""A checkpoint as files on disk: its name, its JSON, and whether it is whole."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnlm import files
from kilnlm.experiment.plainlm_folder import pth_path
from kilnlm.experiment.record import RECORD_SHAPE, Progress, Record, UpdateStats
from kilnlm.experiment.run_files import read_metrics, read_summary, with_seconds
from kilnlm.messages import UserError
from kilnlm.settings.keys import EXECUTION, FORMAT_VERSION
from kilnlm.settings.registry import known as known_parts
from kilnlm.shapes import dict_of

META = "checkpoint.json"
SHAPE = RECORD_SHAPE | dict.fromkeys(("step", "rows_seen", "tokens_seen"), int)
SHAPE |= {"seconds?": float, "compile_seconds?": float, "temporary?": bool}
SHAPE |= {"next_lr": float, "has_optimizer": bool, "files": dict_of({"bytes": int, "sha256": str})}


class Damaged(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: Record
    progress: Progress
    next_lr: float  # what the run's own schedule gives the next update; a cooldown starts from it
    has_optimizer: bool
    files: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    stats: UpdateStats | None = None  # of its last update, which is saved before it is validated and logged
    reader: Callable[["Checkpoint"], dict[str, Any]] | None = None  # of another trainer's tensors
    temporary: bool = False  # Only save_every_minutes asked for it, so the next such checkpoint replaces it.

    @property
    def digest(self) -> str:
        return _digest(self.files)


def checkpoint_path(run: Path, step: int) -> Path:
    return run / f"ckpt_step_{step}"


def checkpoint_steps(run: Path) -> list[int]:
    matches = (re.fullmatch(r"ckpt_step_([1-9][0-9]*)", path.name) for path in run.glob("ckpt_step_*"))
    return sorted(int(match[1]) for match in matches if match)


def seal(partial: Path, checkpoint: Checkpoint) -> None:
    """Turn a folder of tensor files into the checkpoint. It gets its name only once all of it is on disk."""
    contents = {}
    for path in sorted(partial.iterdir()):
        files.sync(path)
        contents[path.name] = {"bytes": path.stat().st_size, "sha256": files.sha256(path)}
    meta = {
        "format_version": FORMAT_VERSION,
        **dataclasses.asdict(checkpoint.progress),
        "next_lr": checkpoint.next_lr,
        "has_optimizer": checkpoint.has_optimizer,
        "temporary": checkpoint.temporary,
        "files": contents,
        "stats": checkpoint.stats and dataclasses.asdict(checkpoint.stats),
        **checkpoint.record.to_json(),
    }
    files.write_json(partial / META, meta | {"checksum": _checksum(meta)})
    files.rename(partial, checkpoint.path)


def open_checkpoint(path: Path) -> Checkpoint:
    """Read and verify. Raises Damaged; an error in reading, which may pass, stays an OSError."""
    try:
        meta = files.read_json(path / META, FORMAT_VERSION, SHAPE)
        if (meta["format_version"] > 1 or "checksum" in meta) and meta.pop("checksum", None) != _checksum(meta):
            raise Damaged(f"{path} is damaged: {META} doesn't match its checksum")
        if not meta["files"]:
            raise ValueError("it names no files")
        if "seconds" not in meta:
            rows = with_seconds(row for row in read_metrics(path.parent) if row["step"] <= meta["step"])
            meta["seconds"] = rows[-1]["seconds"] if rows else 0.0
        times = meta["seconds"], meta.get("compile_seconds", 0.0)
        progress = Progress(meta["step"], meta["rows_seen"], meta["tokens_seen"], *times)
        for name, expected in meta["files"].items():
            if (size := (path / name).stat().st_size) != expected["bytes"]:
                raise Damaged(f"{path} is damaged: {name} has {size:,} of its {expected['bytes']:,} bytes")
            if files.sha256(path / name) != expected["sha256"]:
                raise Damaged(f"{path} is damaged: {name} doesn't match its checksum")
        stats = UpdateStats(**meta["stats"]) if meta.get("stats") else None
        facts = meta["next_lr"], meta["has_optimizer"], meta["files"], stats
        return Checkpoint(path, Record.from_json(meta), progress, *facts)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Damaged(f"{path} is damaged: {Path(error.filename).name} is missing") from None
    except ValueError as error:
        raise Damaged(f"{path} is damaged: {error}") from None


def open_own_checkpoint(run: Path, step: int) -> Checkpoint:
    """The same, for one that is taken to be this run's at this step, and might have been copied in."""
    checkpoint, summary = open_checkpoint(checkpoint_path(run, step)), read_summary(run)
    if checkpoint.progress.step != step:
        raise Damaged(f"{checkpoint.path} holds step {checkpoint.progress.step}")
    if summary and (key := _first_difference(checkpoint.record, Record.from_json(summary), step)):
        raise Damaged(f"{checkpoint.path} is another run's: it differs from {run} in {key}")
    return checkpoint


def stored_digest(run: Path, step: int) -> str | None:
    """Checkpoint.digest, without reading our own tensors."""
    with contextlib.suppress(OSError, ValueError, UserError):
        if pth_path(run, step).exists():
            return _digest({"": {"sha256": files.sha256(pth_path(run, step))}})
        return _digest(files.read_json(checkpoint_path(run, step) / META, FORMAT_VERSION, SHAPE)["files"])
    return None


def is_temporary(run: Path, step: int) -> bool:
    with contextlib.suppress(OSError, ValueError, UserError):
        return files.read_json(checkpoint_path(run, step) / META, FORMAT_VERSION, SHAPE).get("temporary", False)
    return False


def steps_branched_from(run: Path, others: Iterable[tuple[Path, dict[str, Any]]], out_dir: Path) -> set[int]:
    """By the checkpoint's contents. A branch of format version 1 has only its parent's name, or lies inside it."""
    steps, digest = set(checkpoint_steps(run)), functools.cache(functools.partial(stored_digest, run))

    def is_from_here(path: Path, summary: dict[str, Any]) -> bool:
        if summary.get("parent_digest"):
            return summary["parent_digest"] == digest(summary["parent"]["step"])
        return os.path.realpath(run) in map(os.path.realpath, (out_dir / summary["parent"]["exp_name"], path.parent))

    branches = ((path, summary) for path, summary in others if summary["parent"] and summary["parent"]["step"] in steps)
    return {summary["parent"]["step"] for path, summary in branches if is_from_here(path, summary)}


def _first_difference(saved: Record, run: Record, step: int) -> str | None:
    pair = [
        {key: value for key, value in one.settings.to_dict().items() if one.kind_of(key) != EXECUTION}
        | {"its data": one.data.fingerprint}
        for one in (saved, run)
    ]
    for values, one in zip(pair, (saved, run), strict=True):
        known = {"its parent": one.parent_digest, "its first weights": one.init_digest}
        values |= {key: value for key, value in known.items() if value}
    if None not in (saved.code, run.code) and saved.code_checksum not in (*run.earlier_code, run.code_checksum):
        return "its plugins"
    # A run that was extended keeps its checkpoints from before any decay.
    shared = min(one.settings.steps_budget - one.settings.cooldown_steps for one in (saved, run))
    schedule = known_parts("schedule", None).get(run.settings.scheduler)
    grown = ("steps_budget", "cooldown_steps") if step <= shared and getattr(schedule, "extends", True) else ()
    return next((k for k, value in pair[0].items() if pair[1].get(k, value) != value and k not in grown), None)


def _digest(contents: dict[str, dict[str, Any]]) -> str:
    return "".join(file["sha256"] for file in contents.values())


def _checksum(meta: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(json.loads(json.dumps(meta)), sort_keys=True).encode()).hexdigest()
