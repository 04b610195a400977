"""Let only one process write to a folder, even on a cluster's file system.

Two mechanisms work together. The first is the operating system's lock on the file .lock, which is released however the
process dies. Some mounts have no such locks, or have locks that other nodes can't see. So the writer also leaves a
claim: an empty file named .lock.<pid>.<random>.<host>, which it touches every few seconds. A claim is ignored once its
process is known to have ended, or once nobody has touched it for a minute.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import random
import socket
import struct
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import IO

from kilnlm.messages import UserError

LOCK = ".lock"
TOUCH_SECONDS = 5.0
STALE_SECONDS = 60.0
GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)  # NFS gives ESTALE for what another client has deleted.
FLOCK = "hhqqi4x"  # Linux's struct flock
WHOLE_FILE = struct.pack(FLOCK, fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


class Lock:
    """The lock on a folder. It is held from its creation until it is closed or its process dies."""

    def __init__(self, folder: Path, wait: bool = False) -> None:
        self._folder, self._file = folder, (folder / LOCK).open("a+b")
        self._claim_name = f"{LOCK}.{os.getpid()}.{uuid.uuid4().hex[:8]}.{socket.gethostname()}"
        self._closed = threading.Event()
        # The first try can fail for nothing: is_locked may be looking, or two new writers may both have backed off.
        for _ in itertools.count() if wait else range(2):
            if _take(self._file) and self._claim():
                threading.Thread(target=self._keep_touching, daemon=True).start()
                return
            time.sleep(random.SystemRandom().uniform(0.1, 0.3))
        self._file.close()
        raise UserError(f"{folder} is in use by another kilnlm process. Let it finish, or stop it first.")

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def folder(self) -> Path | None:
        """Where the folder is now. None if it was deleted, or was taken over while this process was suspended."""
        if not self._claim_is_in(self._folder):
            moved = _current_path(self._file)
            if moved is None or not self._claim_is_in(moved.parent):
                return None
            self._folder = moved.parent
        return self._folder

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        with contextlib.suppress(OSError):
            if folder := self.folder():
                (folder / self._claim_name).unlink()
        with contextlib.suppress(OSError):
            self._file.close()

    def _claim(self) -> bool:
        """Leave a claim and then look for others. Of two processes that start together, at least one sees the other."""
        own = self._folder / self._claim_name
        own.touch()
        others = [path for path in _claims(self._folder) if path != own]
        if any(_is_alive(path, own) for path in others):
            own.unlink(missing_ok=True)
            return False
        for path in others:
            path.unlink(missing_ok=True)
        return own.exists()

    def _claim_is_in(self, folder: Path) -> bool:
        """Whether the folder holds both the file that this process has locked, and its claim."""
        try:
            same_lock = os.path.samestat(os.fstat(self._file.fileno()), (folder / LOCK).stat())
            return same_lock and bool((folder / self._claim_name).stat())
        except OSError as error:
            if error.errno in GONE:
                return False
            raise

    def _keep_touching(self) -> None:
        while not self._closed.wait(TOUCH_SECONDS):
            with contextlib.suppress(OSError, ValueError):
                if folder := self.folder():
                    os.utime(folder / self._claim_name)


def is_locked(folder: Path) -> bool:
    """Whether a writer has the folder. This neither waits nor writes, so it judges a claim by its age."""
    with contextlib.suppress(OSError), (folder / LOCK).open("rb") as file:
        if _is_taken(file):
            return True
    for claim in _claims(folder):
        touched = _touched(claim)
        if touched and time.time() - touched < STALE_SECONDS and not _has_ended_here(claim):
            return True
    return False


def without_locks(names: list[str]) -> set[str]:
    """Drop the lock and the claims from a folder's listing."""
    return {name for name in names if name != LOCK and not name.startswith(f"{LOCK}.")}


def _take(file: IO[bytes]) -> bool:
    """Try to take the operating system's lock, and return False if another process has it.

    Linux gets an open file description (OFD) lock. On GPFS, flock holds on one node only, and lockf is released as soon
    as the process closes any other handle on the file.
    """
    try:
        if sys.platform == "linux":
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, WHOLE_FILE)
        else:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # The mount has no locks, so only the claims decide.
        pass
    return True


def _is_taken(file: IO[bytes]) -> bool:
    if sys.platform == "linux":
        return struct.unpack(FLOCK, fcntl.fcntl(file, fcntl.F_OFD_GETLK, WHOLE_FILE))[0] != fcntl.F_UNLCK
    return not _take(file)  # The caller closes the file at once.


def _claims(folder: Path) -> list[Path]:
    return list(folder.glob(f"{LOCK}.[0-9]*.*.*"))


def _is_alive(claim: Path, own: Path) -> bool:
    """Watch a claim until it is touched or goes stale. Touching `own` gives the time on the file server's clock."""
    first = _touched(claim)
    deadline = time.monotonic() + STALE_SECONDS
    while first and not _has_ended_here(claim) and time.monotonic() < deadline:
        own.touch()
        latest = _touched(claim)
        if latest != first:
            return latest is not None
        if own.stat().st_mtime - first > STALE_SECONDS:
            break
        time.sleep(TOUCH_SECONDS / 50)
    return False


def _touched(claim: Path) -> float | None:
    try:
        with claim.open("rb") as file:  # NFS asks the server again when a file is opened.
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return None


def _has_ended_here(claim: Path) -> bool:
    """Whether the claim belongs to a process on this node that has ended, which needs no waiting to find out."""
    pid, _, host = claim.name.removeprefix(f"{LOCK}.").split(".", 2)
    if host != socket.gethostname() or not pid.isdecimal():
        return False
    try:
        os.kill(int(pid), 0)
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return state == "Z"  # It has died, and its parent has not collected it yet.


def _current_path(file: IO[bytes]) -> Path | None:
    """Where an open file is now, even if its folder has been moved."""
    with contextlib.suppress(OSError):
        if hasattr(fcntl, "F_GETPATH"):
            return Path(os.fsdecode(fcntl.fcntl(file, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")))
        return Path(os.readlink(f"/proc/self/fd/{file.fileno()}"))
    return None
