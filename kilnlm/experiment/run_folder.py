"""The folder of the run that is being trained: locking it, preparing it for a start, and writing its summary."""

import itertools
import os
import shutil
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kilnlm import files
from kilnlm.experiment.checkpoint_folder import checkpoint_path, checkpoint_steps, pth_steps
from kilnlm.experiment.run_files import (
    CONFIG,
    EVALS,
    METRICS,
    PLUGINS,
    PREVIOUS,
    STOP,
    SUMMARY,
    SUPERSEDED,
    read_evals,
    read_metrics,
    read_summary,
    runs_below,
    write_evals,
)
from kilnlm.locks import Lock, without_locks
from kilnlm.messages import UserError, notice
from kilnlm.settings.keys import FORMAT_VERSION
from kilnlm.settings.plugins import Plugin

LEFTOVERS = {STOP, f".{SUMMARY}.partial"}  # A start that is killed at once may leave these behind.


class RunFolder:
    """Only rank 0 uses this. Except for the lock, nothing on disk changes before `set_aside` or `claim`."""

    def __init__(self, path: Path) -> None:
        self._path = self.first_path = path
        self.summary: dict[str, Any] | None = None
        self._lock: Lock | None = None
        self._following = threading.Lock()

    @property
    def path(self) -> Path:
        """Where it is now. It may be renamed or deleted while the run trains, and the run must still be saved."""
        with self._following:
            if self._lock:
                self._path = self._lock.folder() or self._recreate()
            return self._path

    def _recreate(self) -> Path:
        """The folder was deleted, so the run gets a new one beside it."""
        self._path = _first_free(self._path.with_name(f"{self.first_path.name}.rescued{n}") for n in itertools.count(1))
        self.close()
        self._acquire()
        return self._path

    def inspect(self) -> None:
        """Lock and read the run that is here. A folder that holds anything else is refused."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file: choose another exp_name")
        if read_summary(self.path) or checkpoint_steps(self.path):
            self._acquire()
            self.summary = read_summary(self.path)
        elif self.path.exists() and (others := without_locks(os.listdir(self.path)) - LEFTOVERS):
            message = f"{self.path} is not a run folder, and holds {min(others)}: choose another exp_name"
            if pth_steps(self.path):
                message += ", and branch from plainLM's run with resume=true and resume_exp_name"
            raise UserError(message)

    @property
    def holds_run(self) -> bool:
        """Whether anything has been logged or saved here. A start that failed before that doesn't count."""
        logged = (self.path / METRICS).exists() and (self.path / METRICS).stat().st_size > 0
        return logged or any(checkpoint_steps(self.path)) or (self.path / SUPERSEDED).exists()

    def check_replaceable(self) -> None:
        """Refuse over_write if it would also move an unrelated run, or a branch that is still training."""
        if not self.summary:
            raise UserError(f"{self.path} has checkpoints but no {SUMMARY}, so over_write won't touch it")
        for path, summary in runs_below(self.path):
            if path != self.path and not summary["parent"] and SUPERSEDED not in path.relative_to(self.path).parts:
                raise UserError(f"over_write would take the run {path} with it: move that, or choose another exp_name")
            if path != self.path:
                Lock(path).close()

    def set_aside(self) -> None:
        """For over_write, which never deletes a run: it takes the first free name of NAME.previous, NAME.2.previous."""
        run = self.path
        names = itertools.chain([run.name], (f"{run.name}.{number}" for number in itertools.count(2)))
        place = _first_free(run.with_name(name + PREVIOUS) for name in names)
        files.rename(run, place)
        self.close()
        self.summary = None
        notice(f"over_write: the old run is now {place}")

    def claim(self, step: int) -> list[dict[str, Any]]:
        """Prepare the folder for training from `step`, and return the metrics up to that step.

        Later checkpoints are moved, with a copy of the run's files as they were, to superseded/<n>. So are the metrics
        of a run that has to start again from step 0.
        """
        if self._lock is None:
            self._acquire()
            if read_summary(self.path):
                raise UserError(f"another kilnlm process has just started {self.path}")
        for partial in self.path.glob(".ckpt_step_*"):
            if partial.suffix == ".partial":
                notice(f"warning: removing {partial}, an unfinished save")
            files.remove(partial)
        later = [checkpoint_path(self.path, n) for n in checkpoint_steps(self.path) if n > step]
        if later or (step == 0 and read_metrics(self.path)):
            self._supersede(later)
        evals = read_evals(self.path)
        if evals:
            write_evals(self.path, [row for row in evals if row["step"] <= step])
        return [row for row in read_metrics(self.path) if row["step"] <= step]

    def _supersede(self, checkpoints: list[Path]) -> None:
        aside = _first_free(self.path / SUPERSEDED / str(n) for n in itertools.count(1))
        aside.mkdir(parents=True)
        for name in (SUMMARY, CONFIG, METRICS, EVALS):
            if (self.path / name).exists():
                shutil.copy(self.path / name, aside)
        for path in reversed(checkpoints):
            path.replace(aside / path.name)
        for folder in (aside, self.path):
            files.sync(folder)
        notice(f"moved {', '.join(path.name for path in checkpoints) or 'the earlier metrics'} to {aside}")

    def write_summary(self, **changes: Any) -> None:
        self.summary = (self.summary or {}) | {"format_version": FORMAT_VERSION} | changes
        files.write_json(self.path / SUMMARY, self.summary)

    def keep_code(self, plugins: Iterable[Plugin]) -> None:
        """Copy the plugins' source into the folder. Each version gets its own name, which can't be imported."""
        for file in (file for plugin in plugins for file in plugin.files):
            (self.path / PLUGINS).mkdir(exist_ok=True)
            files.write_bytes(self.path / PLUGINS / f"{file.path.stem}.{file.sha256[:8]}.py", file.source)

    def close(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None

    def _acquire(self) -> None:
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            self._lock = Lock(self._path)
        except OSError as error:
            raise UserError(f"cannot write to {self._path} ({error.strerror}): choose another out_dir") from None


def _first_free(paths: Iterable[Path]) -> Path:
    return next(path for path in paths if not os.path.lexists(path))
