"""How the last start of a sweep's job ended, even if that was before the job had a folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from kilnlm import files
from kilnlm.locks import Lock, is_locked
from kilnlm.messages import RunError, UserError, first_line, is_rank_zero
from kilnlm.sweeps.manifest import LOCKS, job_number

CAUSE = "cause.txt"
KILLED = "killed without warning (SIGKILL, as when a node runs out of memory, or a crash)"


@contextlib.contextmanager
def attempt(run: Path) -> Iterator[None]:
    """Hold a job from its very start. The cause is written beforehand, since a killed process can't write it."""
    if not is_rank_zero() or all(job_number(path) is None for path in (run, run.parent)):
        yield
        return
    folder = _folder(run)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = Lock(folder)
    except UserError:
        raise UserError(f"{run} is in use by another kilnlm process. Let it finish, or stop it first.") from None
    with lock:
        files.write_text(folder / CAUSE, KILLED)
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
    return is_locked(run) or is_locked(_folder(run))


def recorded_cause(run: Path) -> str | None:
    try:
        return (_folder(run) / CAUSE).read_text("utf-8", errors="replace")
    except OSError:
        return None


def _folder(run: Path) -> Path:
    return run.parent / LOCKS / run.name
