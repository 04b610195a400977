"""File operations that leave either the old or the new state behind after a crash."""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import shutil
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from support.messages import UserError, notice
from support.shapes import check_shape

LOCK = ".lock"
OFD = hasattr(fcntl, "F_OFD_SETLK") and sys.platform == "linux"
FLOCK = "hhqqi4x"  # Linux's struct flock
WHOLE_FILE = struct.pack(FLOCK, fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[Path]:
    """A failed write doesn't say by itself which file it was."""
    try:
        yield path
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def sync(path: Path) -> None:
    """Force a file's contents, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    sync(source)
    source.replace(target)
    sync(target.parent)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with naming(path):
        partial.write_bytes(content)
        rename(partial, path)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_json(path: Path, format_version: int, shape: Any = dict) -> dict[str, Any]:
    """Read one of kilnlm's own files. Raises ValueError if it is damaged or is another program's."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{path.name} holds {constant}")

    try:
        content = json.loads(path.read_bytes(), parse_constant=refuse)
    except (json.JSONDecodeError, RecursionError):
        raise ValueError(f"{path.name} is not whole JSON") from None
    check_shape(content, {"format_version": int}, path.name)
    if content["format_version"] > format_version:
        raise UserError(
            f"{path} has format version {content['format_version']}, and this kilnlm reads up to "
            f"{format_version}. Upgrade kilnlm."
        )
    check_shape(content, shape, path.name)
    return content


def user_path(text: str | os.PathLike[str]) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise UserError(f"{text} starts with ~ and no user's name: your own home folder is ~/") from None


def remove(path: Path) -> None:
    """Of a link, only the link. What can't be removed costs only space."""
    try:
        path.unlink() if path.is_symlink() or path.is_file() else shutil.rmtree(path)
    except OSError as error:
        notice(f"warning: cannot remove {path} ({error.strerror})")


def is_at(file: IO[bytes], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except (FileNotFoundError, NotADirectoryError):
        return False


def current_path(file: IO[bytes]) -> Path | None:
    """Where an open file has been moved to; None if it was deleted."""
    with contextlib.suppress(OSError):
        if hasattr(fcntl, "F_GETPATH"):
            path = Path(os.fsdecode(fcntl.fcntl(file, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")))
        else:
            path = Path(os.readlink(f"/proc/self/fd/{file.fileno()}"))
        return path if is_at(file, path) else None
    return None


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_locked(folder: Path) -> bool:
    with contextlib.suppress(OSError), (folder / LOCK).open("rb") as file:
        if OFD and struct.unpack(FLOCK, fcntl.fcntl(file, fcntl.F_OFD_GETLK, WHOLE_FILE))[0] != fcntl.F_UNLCK:
            return True
        return _has_flock(file)
    return False


def lock(folder: Path, wait: bool = False) -> IO[bytes]:
    """Hold the folder until the returned file is closed or this process dies, however it dies."""
    file = (folder / LOCK).open("a+b")
    try:
        # A first failure may only have been is_locked, looking.
        for _ in itertools.count() if wait else range(2):
            if _take(file):
                return file
            time.sleep(0.2)
    except OSError as error:  # Lustre and NFS can be mounted without locks.
        notice(f"warning: cannot lock {folder} ({error.strerror}), so take care not to start this command twice")
        return file
    file.close()
    raise UserError(f"{folder} is in use by another kilnlm process. Let it finish, or stop it first.")


def _take(file: IO[bytes]) -> bool:
    """On GPFS flock holds on one node only, while fcntl's locks hold on all. Unlike lockf's, an OFD lock
    outlives the closing of other handles on its file."""
    try:
        if not OFD:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        elif _has_flock(file):
            return False
        else:
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, WHOLE_FILE)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _has_flock(file: IO[bytes]) -> bool:
    """As a run on macOS has, or one that an earlier kilnlm started."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_UN)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
