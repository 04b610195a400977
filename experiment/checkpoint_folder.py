"""A checkpoint as files on disk: its name, its JSON, and whether it is whole."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiment.record import Progress, Record
from support import files

FORMAT_VERSION = 2
META = "checkpoint.json"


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
        "files": contents,
        **checkpoint.record.to_json(),
    }
    files.write_json(partial / META, meta)
    files.rename(partial, checkpoint.path)


def open_checkpoint(path: Path) -> Checkpoint:
    """Read and verify. Raises Damaged; an error in reading, which may pass, stays an OSError."""
    try:
        meta = files.read_json(path / META, FORMAT_VERSION)
        progress = Progress(meta["step"], meta["rows_seen"], meta["tokens_seen"])
        for name, expected in meta["files"].items():
            if (size := (path / name).stat().st_size) != expected["bytes"]:
                raise Damaged(f"{path} is damaged: {name} has {size:,} of its {expected['bytes']:,} bytes")
            if files.sha256(path / name) != expected["sha256"]:
                raise Damaged(f"{path} is damaged: {name} doesn't match its checksum")
        return Checkpoint(path, Record.from_json(meta), progress, meta["next_lr"], meta["has_optimizer"], meta["files"])
    except FileNotFoundError as error:
        raise Damaged(f"{path} is damaged: {Path(error.filename).name} is missing") from None
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is damaged: cannot read {META} ({error})") from None
