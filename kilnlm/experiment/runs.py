"""`kilnlm.read_runs` and `kilnlm.Run`: finished and unfinished runs, for use in a notebook or a script."""

import functools
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kilnlm import files
from kilnlm.experiment.run_files import is_set_aside, read_metrics, runs_below
from kilnlm.experiment.status import current_status
from kilnlm.messages import UserError


@dataclass(frozen=True)
class Run:
    """A run folder, with its summary.json and the rows of its metrics.jsonl."""

    path: Path
    summary: dict[str, Any] = field(repr=False)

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
