"""Where over_write puts the run that it displaces. It deletes only what it put there itself, and nothing better."""

import itertools
import shutil
from pathlib import Path
from typing import Any

from experiment.checkpoint_folder import checkpoint_steps, steps_branched_from
from experiment.run_files import PREVIOUS, SET_ASIDE, read_summary, runs_below
from support import files
from support.messages import notice


def set_aside(run: Path, out_dir: Path) -> None:
    names = (f"{run.name}{f'.{number}' * (number > 1)}{PREVIOUS}" for number in itertools.count(1))
    place = next(path for path in map(run.with_name, names) if _is_free_for(run, path, out_dir))
    doomed = place.with_name(f".{place.name}.deleting")
    shutil.rmtree(doomed, ignore_errors=True)
    if replacing := place.exists():
        place.rename(doomed)  # A half-deleted folder must not keep a name that says it is a run.
    (run / SET_ASIDE).touch()
    files.rename(run, place)
    shutil.rmtree(doomed, ignore_errors=True)
    notice(f"over_write: the old run is now {place}" + ", in place of an older one" * replacing)


def _is_free_for(run: Path, place: Path, out_dir: Path) -> bool:
    if not place.exists() and not place.is_symlink():
        return True
    inside = dict(runs_below(place))
    if place.is_symlink() or place not in inside or not _was_set_aside(place, inside[place]):
        return False
    if any(files.is_locked(path) or (path != place and not summary["parent"]) for path, summary in inside.items()):
        return False
    others = [(path, summary) for path, summary in runs_below(out_dir) if path not in inside]
    if any(steps_branched_from(path, others, out_dir) for path in inside):
        return False
    return _worth(place) <= _worth(run)


def _was_set_aside(place: Path, summary: dict[str, Any]) -> bool:
    """Format version 1 left no mark, so there the run's own name has to tell."""
    unmarked = summary["format_version"] == 1 and not summary["settings"]["exp_name"].endswith(PREVIOUS)
    return unmarked or (place / SET_ASIDE).exists()


def _worth(run: Path) -> tuple[bool, bool]:
    """Whether something in it has finished, and whether something in it has a checkpoint."""
    runs = dict(runs_below(run))
    finished = (read_summary(run) or {}).get("status") == "finished"
    return finished or any(one["status"] == "finished" for one in runs.values()), any(map(checkpoint_steps, runs))
