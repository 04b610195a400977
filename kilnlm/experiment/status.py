"""Whether a run is going on, and why its last start failed, even if that was before the run had a folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kilnlm import files
from kilnlm.experiment.jobs import LOCKS, job_number
from kilnlm.locks import Lock, is_locked
from kilnlm.messages import RunError, UserError, first_line, is_rank_zero

CAUSE = "cause.txt"
KILLED = "killed without warning (SIGKILL, as when a node runs out of memory, or a crash)"


@contextlib.contextmanager
def attempt(run: Path) -> Iterator[None]:
    """Lock a sweep's job from its very start, and record why it fails. Any other run needs neither."""
    is_job = job_number(run) is not None or job_number(run.parent) is not None  # A cooldown lies inside its job.
    if not (is_job and is_rank_zero()):
        yield
        return
    folder = _attempt_folder(run)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = Lock(folder)
    except UserError:
        raise UserError(f"{run} is in use by another kilnlm process. Let it finish, or stop it first.") from None
    with lock:
        files.write_text(folder / CAUSE, KILLED)  # Written in advance, since a killed process can't write it.
        try:
            yield
        except Exception as error:
            kind = "" if isinstance(error, UserError | RunError) else f"{type(error).__name__}: "
            with contextlib.suppress(OSError):  # On a full disk, the first error is the one to report.
                files.write_text(folder / CAUSE, kind + first_line(error))
            raise
        except (KeyboardInterrupt, SystemExit):
            (folder / CAUSE).unlink(missing_ok=True)
            raise
        (folder / CAUSE).unlink(missing_ok=True)


def is_running(run: Path) -> bool:
    return is_locked(run) or is_locked(_attempt_folder(run))


def current_status(run: Path, summary: dict[str, Any]) -> str:
    """The summary's status, corrected for a run that was killed before it could update its summary."""
    if is_running(run):
        return "running"
    return "interrupted" if summary["status"] == "running" else summary["status"]


def failure_cause(run: Path, summary: dict[str, Any] | None) -> str | None:
    """Why a run's last start failed, in one line. None if it didn't fail, or is still going."""
    status = summary["status"] if summary else None
    if status == "finished" or is_running(run):
        return None
    recorded = recorded_cause(run)
    error = str((summary or {}).get("error") or "").strip().partition("\n")[0]
    if status == "diverged":
        return error or recorded
    return recorded or error or (KILLED if status == "running" else None)


def recorded_cause(run: Path) -> str | None:
    try:
        return (_attempt_folder(run) / CAUSE).read_text("utf-8", errors="replace")
    except OSError:
        return None


def _attempt_folder(run: Path) -> Path:
    """It lies beside the run's folder, because a start that is refused must leave no run folder behind."""
    return run.parent / LOCKS / run.name
