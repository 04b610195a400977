"""Checkpoints as files on disk: finding them, verifying them, and choosing one to resume from.

A checkpoint is a folder ckpt_step_<N> with tensor files and checkpoint.json, which describes the run and holds a
checksum of each file. The tensors themselves are the concern of checkpoint_utils.py, so this file needs no torch.
"""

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
from kilnlm.experiment.record import Progress, Record, UpdateStats
from kilnlm.experiment.run_files import read_metrics, read_summary
from kilnlm.experiment.stored import StoredCheckpoint
from kilnlm.experiment.upgrade import upgrade
from kilnlm.messages import UserError, notice
from kilnlm.settings.fields import EXECUTION
from kilnlm.settings.keys import FORMAT_VERSION
from kilnlm.settings.registry import known as known_parts

META = "checkpoint.json"


class Damaged(Exception):
    """A checkpoint is incomplete, has been altered, belongs to another run, or lacks what resuming needs."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: Record
    progress: Progress
    next_lr: float  # The learning rate of the run's next update. A cooldown starts from it.
    has_optimizer: bool
    files: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    stats: UpdateStats | None = None  # Of its last update, which may not have been logged yet.
    reader: Callable[["Checkpoint"], dict[str, Any]] | None = None  # Only plainLM's checkpoints have one.
    temporary: bool = False  # Only save_every_minutes asked for it, so the next such checkpoint replaces it.

    @property
    def checksum(self) -> str:
        """The checksums of its files, joined. Branches and memory banks know a checkpoint by this."""
        return _joined_checksums(self.files)


def checkpoint_path(run: Path, step: int) -> Path:
    return run / f"ckpt_step_{step}"


def checkpoint_steps(run: Path) -> list[int]:
    return _steps(run, suffix="")


def pth_path(run: Path, step: int) -> Path:
    """Where plainLM keeps a checkpoint."""
    return run / f"ckpt_step_{step}.pth"


def pth_steps(run: Path) -> list[int]:
    return _steps(run, suffix=r"\.pth")


def _steps(run: Path, suffix: str) -> list[int]:
    matches = (re.fullmatch(f"ckpt_step_([1-9][0-9]*){suffix}", path.name) for path in run.glob("ckpt_step_*"))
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
    """Read a checkpoint's description and verify its files.

    Raises Damaged. A failure to read stays an OSError, since it may pass and the checkpoint may be fine.
    """
    try:
        meta = _read_meta(path)
        _verify(path, meta)
        meta = upgrade(meta, functools.partial(read_metrics, path.parent))
        counters = {field.name: meta[field.name] for field in dataclasses.fields(Progress) if field.name in meta}
        return Checkpoint(
            path,
            Record.from_json(meta),
            Progress(**counters),
            next_lr=meta["next_lr"],
            has_optimizer=meta["has_optimizer"],
            files=meta["files"],
            stats=UpdateStats(**meta["stats"]) if meta.get("stats") else None,
        )
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Damaged(f"{path} is damaged: {Path(error.filename).name} is missing") from None
    except ValueError as error:
        raise Damaged(f"{path} is damaged: {error}") from None


def open_own_checkpoint(run: Path, step: int) -> Checkpoint:
    """Like `open_checkpoint`, and also refuse one that was copied in from another run or another step."""
    checkpoint, summary = open_checkpoint(checkpoint_path(run, step)), read_summary(run)
    if checkpoint.progress.step != step:
        raise Damaged(f"{checkpoint.path} holds step {checkpoint.progress.step}")
    difference = summary and _first_difference(checkpoint.record, Record.from_json(summary), step)
    if difference:
        raise Damaged(f"{checkpoint.path} is another run's: it differs from {run} in {difference}")
    return checkpoint


def _open_resumable(run: Path, step: int) -> Checkpoint:
    checkpoint = open_own_checkpoint(run, step)
    if not checkpoint.has_optimizer:
        raise Damaged(f"{checkpoint.path} was saved with save_optim=false, so training can't go on from it")
    return checkpoint


def require_step(run: Path, step: int, steps: list[int]) -> None:
    if step not in steps:
        raise UserError(f"{run} has no checkpoint at step {step}; it has {', '.join(map(str, steps[-20:])) or 'none'}")


def resumable_checkpoint_at(run: Path, step: int) -> Checkpoint:
    """The checkpoint that resume_step names. It is refused if training can't go on from it."""
    require_step(run, step, checkpoint_steps(run))
    try:
        return _open_resumable(run, step)
    except Damaged as error:
        raise UserError(f"{error}. Choose another resume_step.") from None


def newest_resumable_checkpoint(run: Path, last_step: int | None = None) -> Checkpoint:
    """The newest checkpoint up to `last_step` that training can go on from. Newer ones are skipped with a warning."""
    for step in reversed(checkpoint_steps(run)):
        if last_step is None or step <= last_step:
            try:
                return _open_resumable(run, step)
            except Damaged as error:
                notice(f"warning: {error}")
    where = "" if last_step is None else f" at or before step {last_step}, where the longer schedule starts to differ"
    raise UserError(f"{run} has no checkpoint to go on from{where}. Choose another exp_name, or over_write=true.")


def stored_checksum(run: Path, step: int) -> str | None:
    """`Checkpoint.checksum` as checkpoint.json states it, without verifying the tensors. None if it can't be read."""
    with contextlib.suppress(OSError, ValueError, UserError):
        if pth_path(run, step).exists():
            return files.sha256(pth_path(run, step))
        return _joined_checksums(_read_meta(checkpoint_path(run, step))["files"])
    return None


def is_temporary(run: Path, step: int) -> bool:
    with contextlib.suppress(OSError, ValueError, UserError):
        return _read_meta(checkpoint_path(run, step)).get("temporary", False)
    return False


def steps_branched_from(run: Path, others: Iterable[tuple[Path, dict[str, Any]]], out_dir: Path) -> set[int]:
    """The steps of this run's checkpoints that one of `others`, each a folder and its summary, has branched from."""
    steps, checksum_at = checkpoint_steps(run), functools.cache(functools.partial(stored_checksum, run))
    found = set()
    for path, summary in others:
        parent = summary["parent"]
        if not parent or parent["step"] not in steps:
            continue
        if summary.get("parent_digest"):
            is_ours = summary["parent_digest"] == checksum_at(parent["step"])
        else:  # A branch of format 1 knows only its parent's name, or lies inside its parent's folder.
            is_ours = os.path.realpath(run) in map(os.path.realpath, (out_dir / parent["exp_name"], path.parent))
        if is_ours:
            found.add(parent["step"])
    return found


def _read_meta(path: Path) -> dict[str, Any]:
    return files.read_json(path / META, FORMAT_VERSION, StoredCheckpoint)


def _verify(path: Path, meta: dict[str, Any]) -> None:
    """Raises ValueError unless checkpoint.json and every file that it names match their checksums."""
    if "checksum" in meta or meta["format_version"] > 1:  # Format 1 had no checksum of checkpoint.json itself.
        contents = {key: value for key, value in meta.items() if key != "checksum"}
        if meta.get("checksum") != _checksum(contents):
            raise ValueError(f"{META} doesn't match its checksum")
    if not meta["files"]:
        raise ValueError("it names no files")
    for name, expected in meta["files"].items():
        size = (path / name).stat().st_size
        if size != expected["bytes"]:
            raise ValueError(f"{name} has {size:,} of its {expected['bytes']:,} bytes")
        if files.sha256(path / name) != expected["sha256"]:
            raise ValueError(f"{name} doesn't match its checksum")


def _first_difference(saved: Record, run: Record, step: int) -> str | None:
    """The first thing that shows that the checkpoint `saved` was not trained by `run`, if there is any."""
    if None not in (saved.code, run.code) and saved.code_checksum not in (*run.earlier_code, run.code_checksum):
        return "its plugins"
    theirs, ours = _training_facts(saved), _training_facts(run)
    # A run whose budget was extended keeps its checkpoints from before the learning rate began to decay.
    last_shared_step = min(one.settings.steps_budget - one.settings.cooldown_steps for one in (saved, run))
    schedule = known_parts("schedule", None).get(run.settings.scheduler)
    if step <= last_shared_step and getattr(schedule, "extends", True):
        del theirs["steps_budget"], theirs["cooldown_steps"]
    return next((name for name in theirs if name in ours and theirs[name] != ours[name]), None)


def _training_facts(record: Record) -> dict[str, Any]:
    """What decides a run's weights, under the names that a message gives them."""
    facts = {name: value for name, value in record.settings.to_dict().items() if record.kind_of(name) != EXECUTION}
    facts["its data"] = record.data.mixture_checksum
    if record.parent_digest:
        facts["its parent"] = record.parent_digest
    if record.init_digest:
        facts["its first weights"] = record.init_digest
    if record.frozen:
        facts["its frozen models"] = record.identity["frozen"]
    return facts


def _joined_checksums(contents: dict[str, dict[str, Any]]) -> str:
    return "".join(file["sha256"] for file in contents.values())


def _checksum(meta: dict[str, Any]) -> str:
    """Of the values as they will be read back, since JSON turns every key into text before the keys are sorted."""
    return hashlib.sha256(json.dumps(json.loads(json.dumps(meta)), sort_keys=True).encode()).hexdigest()
