"""The run folder: who may use it, what it says about its run, and how things in it are set aside."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from experiment.checkpoint_folder import checkpoint_path, checkpoint_steps
from experiment.record import Record
from settings.keys import Settings
from settings.plugins import LOADED
from support import files
from support.messages import UserError, notice

FORMAT_VERSION = 2
SUMMARY, CONFIG, METRICS, PLOT, STOP = "summary.json", "config.yaml", "metrics.jsonl", "loss.png", "STOP"
TRACE, SUPERSEDED, PREVIOUS, PLUGINS = "trace.json", "superseded", ".previous", "plugins"
LEFTOVERS = {files.LOCK, STOP, f".{SUMMARY}.partial"}  # of a start that was killed at once


def run_path(cfg: Settings, exp_name: str | None = None) -> Path:
    return Path(cfg.out_dir).expanduser() / (exp_name or cfg.exp_name)


def read_summary(path: Path) -> dict[str, Any] | None:
    """None if the folder is not a run's."""
    try:
        summary = files.read_json(path / SUMMARY, FORMAT_VERSION)
        Record.from_json(summary)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
    return summary


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Whole lines only: a running or killed job may have written part of one."""
    rows = []
    with contextlib.suppress(FileNotFoundError), (path / METRICS).open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
    return rows


def runs_below(root: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for folder, children, names in os.walk(root):
        children[:] = sorted(name for name in children if not name.startswith(("ckpt_step_", ".")) and name != "wandb")
        with contextlib.suppress(PermissionError, UserError):  # A colleague's run, or a newer kilnlm's.
            if SUMMARY in names and (summary := read_summary(Path(folder))):
                yield Path(folder), summary


def is_set_aside(path: Path) -> bool:
    return any(part == SUPERSEDED or part.endswith(PREVIOUS) for part in path.parts)


class RunFolder:
    """Rank 0 alone uses this. Nothing on disk changes before `claim`, but for the lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary: dict[str, Any] | None = None
        self._lock: IO[bytes] | None = None

    def inspect(self) -> None:
        """Lock and read the run that is here. A folder that holds anything else is refused."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file: choose another exp_name")
        if read_summary(self.path) or checkpoint_steps(self.path):
            self._acquire()
            self.summary = read_summary(self.path)
        elif self.path.exists() and (others := sorted(set(os.listdir(self.path)) - LEFTOVERS)):
            raise UserError(f"{self.path} is not a run folder, and holds {others[0]}: choose another exp_name")

    @property
    def holds_run(self) -> bool:
        """A start that failed before it had anything to show doesn't count: it must not displace a real run."""
        logged = (self.path / METRICS).exists() and (self.path / METRICS).stat().st_size > 0
        return logged or any(checkpoint_steps(self.path)) or (self.path / SUPERSEDED).exists()

    def check_replaceable(self) -> None:
        previous = self._previous()
        if not self.summary:
            raise UserError(f"{self.path} has checkpoints but no {SUMMARY}, so over_write won't touch it")
        if previous.exists() and not read_summary(previous):
            raise UserError(f"over_write keeps the old run as {previous}, but that is taken and is not a run: move it")
        for path, summary in itertools.chain(runs_below(self.path), runs_below(previous)):
            if path not in (self.path, previous) and not summary["parent"]:
                raise UserError(f"over_write would take the run {path} with it: move that, or choose another exp_name")
            if path != self.path:
                files.lock(path).close()

    def set_aside(self) -> None:
        previous = self._previous()
        doomed = previous.with_name(f".{previous.name}.deleting")
        shutil.rmtree(doomed, ignore_errors=True)
        if previous.exists():
            previous.rename(doomed)  # A half-deleted folder must not keep a name that says it is a run.
        files.rename(self.path, previous)
        self.close()
        self.summary = None
        shutil.rmtree(doomed, ignore_errors=True)
        notice(f"over_write: the old run is now {previous}")

    def claim(self, step: int) -> list[dict[str, Any]]:
        """Make the folder that of a run at `step`, and return its metrics up to there.

        Later checkpoints are moved, with a copy of the run's files as they were, to superseded/<n>.
        """
        if self._lock is None:
            self._acquire()
            if read_summary(self.path):
                raise UserError(f"another kilnlm process has just started {self.path}")
        for partial in self.path.glob(".ckpt_step_*"):
            if partial.suffix == ".partial":
                notice(f"warning: removing {partial}, an unfinished save")
            shutil.rmtree(partial)
        if later := [checkpoint_path(self.path, n) for n in checkpoint_steps(self.path) if n > step]:
            aside = next(path for n in itertools.count(1) if not (path := self.path / SUPERSEDED / str(n)).exists())
            aside.mkdir(parents=True)
            for name in (SUMMARY, CONFIG, METRICS):
                if (self.path / name).exists():
                    shutil.copy(self.path / name, aside)
            for path in reversed(later):
                files.rename(path, aside / path.name)
            files.sync(self.path)
            notice(f"moved {', '.join(path.name for path in later)} to {aside}")
        return [row for row in read_metrics(self.path) if row["step"] <= step]

    def write_summary(self, **changes: Any) -> None:
        self.summary = (self.summary or {}) | {"format_version": FORMAT_VERSION} | changes
        files.write_json(self.path / SUMMARY, self.summary)

    def keep_plugins(self, names: Iterable[str]) -> None:
        """Copies to read. Each version has its own name, which no import statement can spell."""
        for plugin in (LOADED[name] for name in names):
            (self.path / PLUGINS).mkdir(exist_ok=True)
            files.write_bytes(self.path / PLUGINS / f"{plugin.path.stem}.{plugin.sha256[:8]}.py", plugin.source)

    def close(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None

    def _previous(self) -> Path:
        return self.path.with_name(self.path.name + PREVIOUS)

    def _acquire(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = files.lock(self.path)
        except OSError as error:
            raise UserError(f"cannot write to {self.path} ({error.strerror}): choose another out_dir") from None
