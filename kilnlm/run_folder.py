"""A run on disk: its files, its checkpoints as folders, and the one process that may write them.

A checkpoint is a folder ckpt_step_<N> with tensor files and checkpoint.json, which describes the run and holds a
checksum of each file. The tensors themselves are the concern of checkpoint_utils.py, so this file needs no torch.
"""

import contextlib
import functools
import itertools
import json
import math
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from kilnlm import files, migrate
from kilnlm.identity import CODE, KILNLM, Record, describe_changes, is_execution, is_score
from kilnlm.messages import RunError, UserError, first_line, is_rank_zero, notice
from kilnlm.plugins import REGISTRY
from kilnlm.settings import Settings

FORMAT_VERSION, EVALS_VERSION = 4, 1  # The first is that of checkpoints and run folders.
SUMMARY, CONFIG, METRICS, PLOT, STOP = "summary.json", "config.yaml", "metrics.jsonl", "loss.png", "STOP"
TRACE, SUPERSEDED, PREVIOUS, PLUGINS, TOKENIZER = "trace.json", "superseded", ".previous", "plugins", "tokenizer"
EVALS, META = "evals.json", "checkpoint.json"
JOB_PREFIX, MANIFEST = "job_idx_", "sweep.json"
LOCKS = ".locks"  # A lease on a sweep's folder itself would look like that of a single run in the same place.
BRANCH_POINTS = ".branch_points"  # In out_dir. It has an empty file for each checkpoint that a branch started from.
KILLED = "killed without warning (SIGKILL, as when a node runs out of memory, or a crash)"
Summary = dict[str, Any]


@dataclass(frozen=True)
class Progress:
    """With the weights and the optimizer's moments, the first three integers are a run's whole state."""

    step: int = 0
    rows_seen: int = 0
    tokens_seen: int = 0
    seconds: float = field(default=0.0, compare=False)  # Of training so far. It is only reported.
    compile_seconds: float = field(default=0.0, compare=False)  # `seconds` leaves these out.
    data_seconds: float = field(default=0.0, compare=False)  # The part of `seconds` that was spent waiting for data.
    flops: int = field(default=0, compare=False)  # Of training so far. FlopMeter sets the next two.
    flops_per_token: int | None = field(default=None, compare=False)
    measure_flops_at: int = field(default=0, compare=False)


@dataclass(frozen=True)
class UpdateStats:
    """The same on every rank."""

    loss: float
    tokens: int
    lr: float
    grad_norm: float | None  # Before clipping. None where the float16 scaler skipped the update.
    stop: bool
    numbers: dict[str, float | None] = field(default_factory=dict)  # The layers' own.
    seconds: float = 0.0  # On this rank, without compiling.
    compile_seconds: float = 0.0
    data_seconds: float = 0.0
    save: bool = False  # Whether save_every_minutes have passed on any rank.
    replays: int = 0  # How often the optimizer called its closure.


@dataclass(frozen=True)
class Job:
    """A run's place in a sweep and in a scheduler."""

    cluster: str | None = None
    swept: dict[str, Any] = field(default_factory=dict)  # This job's values of the swept settings.
    sweep_size: tuple[int, int] = (1, 1)  # The number of jobs, and of those that differ from this only in seeds.


# The fields that kilnlm relies on, besides the Record. A file that doesn't fit them counts as damaged.
StoredLosses = TypedDict("StoredLosses", {"train/loss": float | None, "valid/loss": float | None})


class StoredHardware(TypedDict):
    processes: int
    dtype: str


class StoredStart(TypedDict):
    step: int
    changes: dict[str, list[Any]]


class StoredSummary(StoredLosses):
    status: str
    step: int
    tokens: int
    n_params: int
    hardware: StoredHardware
    starts: list[StoredStart]
    swept: dict[str, Any]
    sweep_size: NotRequired[list[int]]
    n_active_params: NotRequired[int | None]
    seconds: NotRequired[float]
    flops: NotRequired[float | None]
    scores: NotRequired[dict[str, float | None]]


class StoredScores(TypedDict):
    step: int
    tokens: int
    scores: dict[str, float | None]
    scored: dict[str, str]


class StoredEvals(TypedDict):
    rows: list[StoredScores]


class StoredFile(TypedDict):
    bytes: int
    sha256: str


# Finding and reading runs


def run_path(cfg: Settings, exp_name: str | None = None) -> Path:
    return files.user_path(cfg.out_dir) / (exp_name or cfg.exp_name)


def earlier_runs(cfg: Settings) -> list[Path]:
    """The folders of the runs that a command may go on from: its own, unless it starts afresh, and its parent's."""
    names = (None if cfg.over_write and not cfg.resume else cfg.exp_name, cfg.resume_exp_name)
    return [run_path(cfg, name) for name in names if name]


def job_number(path: Path) -> int | None:
    """N for a folder named job_idx_N, and None for any other."""
    match = re.fullmatch(f"{JOB_PREFIX}([0-9]+)", path.name)
    return int(match[1]) if match else None


def job_folders(sweep: Path) -> dict[int, Path]:
    numbered = ((job_number(path), path) for path in sweep.glob(f"{JOB_PREFIX}*"))
    return dict(sorted((number, path) for number, path in numbered if number is not None))


def read_summary(run: Path) -> Summary | None:
    """None if the folder is not a run's, or its summary is damaged."""
    try:
        return _checked_summary(run)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def _checked_summary(run: Path) -> Summary:
    summary = migrate.run_file(files.read_json(run / SUMMARY, FORMAT_VERSION), run, read_metrics)
    files.check_schema(summary, StoredSummary, SUMMARY)
    Record.from_json(summary)
    if summary["status"] == "finished" and summary["train/loss"] is None:
        raise ValueError(f"{SUMMARY} says finished, but has no loss")
    return summary


def read_metrics(run: Path) -> list[dict[str, Any]]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), (run / METRICS).open("rb") as file:
        return list(metrics_rows(file))
    return []


def metrics_rows(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    return migrate.metrics_rows(filter(None, map(_metrics_row, lines)))


def _metrics_row(line: bytes) -> dict[str, Any] | None:
    """None for the partial line that a killed job leaves, or any foreign line."""
    try:
        row = json.loads(line)
        counts, losses = (row["step"], row["tokens"]), (row["train/loss"], row.get("valid/loss", 0))
        numbers = all(type(n) is int for n in counts) and all(type(x) in (int, float) for x in losses)
        return row if numbers and all(math.isfinite(x) for x in row.values() if type(x) is float) else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def read_evals(run: Path) -> list[dict[str, Any]]:
    """What `kilnlm eval --all` has kept, by step."""
    try:
        return files.read_json(run / EVALS, EVALS_VERSION, StoredEvals)["rows"]
    except FileNotFoundError:
        return []
    except ValueError as error:
        notice(f"warning: {run / EVALS} is damaged, so its scores are left out: {error}")
        return []


def write_evals(run: Path, rows: list[dict[str, Any]]) -> None:
    files.write_json(run / EVALS, {"format_version": EVALS_VERSION, "rows": rows})


def runs_below(
    root: Path, left_out: Callable[[Path, str], None] = lambda path, reason: None
) -> Iterator[tuple[Path, Summary]]:
    """The folder and the summary of each run in and below `root`.

    Links are followed, and a run that has several paths comes once. `left_out` is called with each path that can't be
    read, and the reason.
    """
    seen = set()
    walk = os.walk(root, onerror=lambda error: left_out(Path(error.filename), str(error.strerror)), followlinks=True)
    for folder, children, names in walk:
        if os.path.realpath(folder) in seen:
            children.clear()
            continue
        seen.add(os.path.realpath(folder))
        is_run = SUMMARY in names or METRICS in names or any(name.startswith("ckpt_step_") for name in children)
        children[:] = sorted(name for name in children if not name.startswith(("ckpt_step_", ".")) and name != "wandb")
        for path in (Path(folder, name) for name in names):
            if os.path.islink(path) and not os.path.exists(path):
                left_out(path, "the link leads nowhere")
        try:
            if is_run:
                yield Path(folder), _checked_summary(Path(folder))
        except (OSError, ValueError, UserError) as error:  # It may be damaged, private, or from a newer kilnlm.
            left_out(Path(folder), first_line(error))


def is_set_aside(path: Path) -> bool:
    """Whether it lies in a run that over_write replaced, or among the steps that resume_step went back on."""
    return any(part == SUPERSEDED or part.endswith(PREVIOUS) for part in path.parts)


@dataclass(frozen=True)
class Run:
    """A run folder, with its summary.json and the rows of its metrics.jsonl."""

    path: Path
    summary: Summary = field(repr=False)

    @property
    def settings(self) -> dict[str, Any]:
        return self.summary["settings"]

    @functools.cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.path)


def read_runs(folder: str | os.PathLike[str]) -> list[Run]:
    """The runs in and below a folder, except those that were set aside. It imports no plugin, and no torch."""
    root = files.user_path(folder)
    if not root.is_dir():
        raise UserError(f"{folder} is not a folder")
    found = ((path, summary) for path, summary in runs_below(root) if not is_set_aside(path.relative_to(root)))
    return [Run(path, summary | {"status": current_status(path, summary)}) for path, summary in found]


# Whether a run is going on, and why its last start failed


@contextlib.contextmanager
def attempt(run: Path) -> Iterator[None]:
    """Take a sweep's job from its very start, and record why it fails, even if that is before it has a folder."""
    is_job = job_number(run) is not None or job_number(run.parent) is not None  # A cooldown lies inside its job.
    if not (is_job and is_rank_zero()):
        yield
        return
    cause = _cause_file(run)
    with files.Lease(cause.parent):
        files.write_text(cause, KILLED)  # Written in advance, since a killed process can't write it.
        try:
            yield
        except Exception as error:
            kind = "" if isinstance(error, UserError | RunError) else f"{type(error).__name__}: "
            with contextlib.suppress(OSError):  # On a full disk, the first error is the one to report.
                files.write_text(cause, kind + first_line(error))
            raise
        finally:
            if recorded_cause(run) == KILLED:
                cause.unlink()


def _cause_file(run: Path) -> Path:
    """It lies beside the run's folder, because a start that is refused must leave no run folder behind."""
    return run.parent / LOCKS / run.name / "cause.txt"


def recorded_cause(run: Path) -> str | None:
    try:
        return _cause_file(run).read_text("utf-8", errors="replace")
    except OSError:
        return None


def is_running(run: Path) -> bool:
    return files.is_leased(run) or files.is_leased(_cause_file(run).parent) or migrate.has_earlier_writer(run)


def current_status(run: Path, summary: Summary) -> str:
    """The summary's status, corrected for a run that was killed before it could update its summary."""
    if is_running(run):
        return "running"
    return "interrupted" if summary["status"] == "running" else summary["status"]


def failure_cause(run: Path, summary: Summary | None) -> str | None:
    """Why a run's last start failed, in one line. None if it didn't fail, or is still going."""
    status = summary and summary["status"]
    if status == "finished" or is_running(run):
        return None
    error = str((summary or {}).get("error") or "").strip().partition("\n")[0]
    return recorded_cause(run) or error or (KILLED if status == "running" else None)


# Checkpoints


class Damaged(Exception):
    """A checkpoint is incomplete, has been altered, belongs to another run, or lacks what resuming needs."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: Record
    progress: Progress
    next_lr: float  # The learning rate of the run's next update. A cooldown starts from it.
    has_optimizer: bool
    files: dict[str, StoredFile] = field(default_factory=dict)
    stats: UpdateStats | None = None  # Of its last update, which may not have been logged yet.
    # For pruning: `keep_checkpoints` counts the regular ones, two timed ones are kept, and all permanent ones.
    kind: Literal["regular", "timed", "permanent"] = "regular"

    @property
    def checksum(self) -> str:
        """The checksums of its files, joined. Branches and memory banks know a checkpoint by this."""
        return "".join(file["sha256"] for file in self.files.values())

    @property
    def is_plainlms(self) -> bool:
        return self.path.suffix == ".pth"


def checkpoint_path(run: Path, step: int, suffix: str = "") -> Path:
    return run / f"ckpt_step_{step}{suffix}"


def checkpoint_steps(run: Path, suffix: str = "") -> list[int]:
    """With the suffix .pth, those of a run of plainLM."""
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
        **vars(checkpoint.progress),
        "next_lr": checkpoint.next_lr,
        "has_optimizer": checkpoint.has_optimizer,
        "kind": checkpoint.kind,
        "files": contents,
        "stats": checkpoint.stats and vars(checkpoint.stats),
        **checkpoint.record.to_json(),
    }
    files.write_json(partial / META, meta | {"checksum": files.json_sha256(meta)})
    files.rename(partial, checkpoint.path)


def open_checkpoint(path: Path, verify: bool = True) -> Checkpoint:
    """Read a checkpoint's description, and verify its files against their checksums.

    Raises Damaged. A failure to read stays an OSError, since it may pass and the checkpoint may be fine.
    """
    try:
        meta = migrate.with_checksum(files.read_json(path / META, FORMAT_VERSION))
        if meta.pop("checksum", None) != files.json_sha256(meta):
            raise ValueError(f"{META} doesn't match its checksum")
        meta = migrate.run_file(meta, path.parent, read_metrics)
        checkpoint = files.check_schema(
            meta | {"path": path, "record": meta, "progress": meta}, Checkpoint, META, False
        )
        if not checkpoint.files:
            raise ValueError("it names no files")
        for name, expected in checkpoint.files.items() if verify else ():
            if files.sha256(path / name) != expected["sha256"]:
                raise ValueError(f"{name} doesn't match its checksum")
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Damaged(f"{path} is damaged: {Path(error.filename).name} is missing") from None
    except ValueError as error:
        raise Damaged(f"{path} is damaged: {error}") from None
    return checkpoint


def open_own_checkpoint(run: Path, step: int) -> Checkpoint:
    """Like `open_checkpoint`, and also refuse one that was copied in from another run or another step."""
    checkpoint, summary = open_checkpoint(checkpoint_path(run, step)), read_summary(run)
    if checkpoint.progress.step != step:
        raise Damaged(f"{checkpoint.path} holds step {checkpoint.progress.step}")
    saved = checkpoint.record
    record = Record.from_json(summary) if summary else saved
    accepted = ["earlier code checksum"]
    if saved.version in record.earlier_code:  # The run has gone on under other code since.
        accepted += [CODE, KILNLM, *(saved.own_kinds.keys() ^ record.own_kinds.keys())]
    schedule = REGISTRY.get(("schedule", record.settings.scheduler))  # A plugin's may not be loaded.
    if step <= min(saved.settings.decay_start, record.settings.decay_start) and (not schedule or schedule.extends):
        accepted += ["steps_budget", "cooldown_steps"]
    changes = record.changes_since(saved)
    if others := [name for name in changes if not (name in accepted or is_execution(name) or is_score(name))]:
        raise Damaged(f"{checkpoint.path} is another run's: {run} has {describe_changes(changes, others)}")
    return checkpoint


def prune_checkpoints(run: Path, cfg: Settings) -> None:
    """Delete the checkpoints that newer ones of their kind have replaced, unless a branch started from them."""
    limits = {"timed": 2, "regular": cfg.keep_checkpoints or math.inf, "permanent": math.inf}
    for step in reversed(checkpoint_steps(run)):
        with contextlib.suppress(Damaged, OSError, UserError):  # It is not for a run to delete what it can't read.
            checkpoint = open_checkpoint(checkpoint_path(run, step), verify=False)
            limits[checkpoint.kind] -= 1
            if limits[checkpoint.kind] < 0 and not _branch_point(cfg, checkpoint.checksum).exists():
                # It is renamed first, so that a crash leaves no half-deleted checkpoint.
                files.remove(checkpoint.path.rename(run / f".ckpt_step_{step}.deleting"))


def mark_branch_point(record: Record) -> None:
    if record.parent_digest:
        path = _branch_point(record.settings, record.parent_digest)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"")


def _branch_point(cfg: Settings, checkpoint_checksum: str) -> Path:
    return run_path(cfg, BRANCH_POINTS) / files.checksum(checkpoint_checksum)


# The folder of the run that is being trained


class RunFolder:
    """Only rank 0 uses this. Except for the lease, nothing on disk changes before `set_aside` or `claim`."""

    def __init__(self, path: Path) -> None:
        self.first_path = path
        self.summary: Summary | None = None
        self._lease: files.Lease | None = None
        self._rescuing = threading.Lock()  # The thread that writes checkpoints asks for `path` too.

    @property
    def path(self) -> Path:
        """Where to write. If the folder has been moved, deleted or taken over, the run gets a new one beside it."""
        with self._rescuing:
            if self._lease and not self._lease.is_held():
                self.close()
                self._acquire(_first_free(Path(f"{self.first_path}.rescued{n}") for n in itertools.count(1)))
            return self._lease.folder if self._lease else self.first_path

    def is_lost(self) -> bool:
        return self.path != self.first_path

    def inspect(self) -> None:
        """Take and read the run that is here. A folder that holds anything else is refused."""
        path = self.first_path
        if path.exists() and not path.is_dir():
            raise UserError(f"{path} is a file: choose another exp_name")
        if read_summary(path) or checkpoint_steps(path):
            self._acquire(path)
            self.summary = read_summary(path)
        # A start that is killed at once may leave those two behind.
        elif path.exists() and (others := files.contents_of(path) - {STOP, f".{SUMMARY}.partial"}):
            hint = ", and branch from plainLM's run with resume=true and resume_exp_name"
            raise UserError(
                f"{path} is not a run folder, and holds {min(others)}: choose another exp_name"
                + (hint if checkpoint_steps(path, ".pth") else "")
            )

    @property
    def holds_run(self) -> bool:
        """Whether anything has been logged or saved here. A start that failed before that doesn't count."""
        return bool(checkpoint_steps(self.path) or read_metrics(self.path) or (self.path / SUPERSEDED).exists())

    def check_replaceable(self) -> None:
        """Refuse over_write if it would also move an unrelated run, or a branch that is still training."""
        if not self.summary:
            raise UserError(f"{self.path} has checkpoints but no {SUMMARY}, so over_write won't touch it")
        for path, summary in runs_below(self.path):
            is_own = summary["parent"] or SUPERSEDED in path.relative_to(self.path).parts
            if path != self.path and (not is_own or is_running(path)):
                raise UserError(f"over_write would take the run {path} with it: move that, or choose another exp_name")

    def set_aside(self) -> None:
        """For over_write, which never deletes a run."""
        place = set_aside(self.first_path)
        self.close()
        (place / files.LEASE).unlink(missing_ok=True)
        self.summary = None
        notice(f"over_write: the old run is now {place}")

    def claim(self, step: int) -> None:
        """Prepare the folder for training from `step`.

        Later checkpoints are moved, with a copy of the run's files as they were, to superseded/<n>. So are the metrics
        of a run that has to start again from step 0.
        """
        run = self.first_path
        if self._lease is None:
            self._acquire(run)
            if read_summary(run):
                raise UserError(f"another kilnlm process has just started {run}")
        assert self._lease
        self._lease.require()
        for partial in run.glob(".ckpt_step_*"):
            if partial.suffix == ".partial":
                notice(f"warning: removing {partial}, an unfinished save")
            files.remove(partial)
        later = [checkpoint_path(run, n) for n in checkpoint_steps(run) if n > step]
        if later or (step == 0 and read_metrics(run)):
            aside = _first_free(run / SUPERSEDED / str(n) for n in itertools.count(1))
            aside.mkdir(parents=True)
            for name in files.contents_of(run) & {SUMMARY, CONFIG, METRICS, EVALS}:
                shutil.copy(run / name, aside)
            for path in reversed(later):
                files.rename(path, aside / path.name)
            notice(f"moved {', '.join(path.name for path in later) or 'the earlier metrics'} to {aside}")
        if evals := read_evals(run):
            write_evals(run, [row for row in evals if row["step"] <= step])

    def write_summary(self, changes: Summary) -> None:
        self.summary = (self.summary or {}) | {"format_version": FORMAT_VERSION} | changes
        files.write_json(self.path / SUMMARY, self.summary)

    def close(self) -> None:
        if self._lease:
            self._lease.close()
        self._lease = None

    def _acquire(self, path: Path) -> None:
        if migrate.has_earlier_writer(path):
            raise UserError(f"{path} is in use by another kilnlm process, or was until a minute ago")
        try:
            self._lease = files.Lease(path)
        except OSError as error:
            raise UserError(f"cannot write to {path} ({error.strerror}): choose another out_dir") from None


def set_aside(run: Path) -> Path:
    """Give a run the first free name of NAME.previous, NAME.2.previous and so on."""
    place = _first_free(Path(f"{run}{f'.{n}' if n > 1 else ''}{PREVIOUS}") for n in itertools.count(1))
    files.rename(run, place)
    return place


def _first_free(paths: Iterable[Path]) -> Path:
    return next(path for path in paths if not os.path.lexists(path))
