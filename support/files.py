"""File operations that leave either the old or the new state behind after a crash."""

import contextlib
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from support.messages import UserError, notice

LOCK = ".lock"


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


def read_json(path: Path, format_version: int) -> dict[str, Any]:
    """Read one of kilnlm's own files. Raises ValueError if it is damaged or is another program's."""
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise ValueError(f"{path.name} has no format_version")
    if content["format_version"] > format_version:
        raise UserError(
            f"{path} has format version {content['format_version']}, and this kilnlm reads up to "
            f"{format_version}. Upgrade kilnlm."
        )
    return content


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_locked(folder: Path) -> bool:
    with contextlib.suppress(OSError), (folder / LOCK).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def lock(folder: Path) -> IO[bytes]:
    """Hold the folder until the returned file is closed or this process dies, however it dies."""
    file = (folder / LOCK).open("ab")
    try:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        time.sleep(0.2)  # It may only have been is_locked, looking.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise UserError(f"{folder} is in use by another kilnlm process. Let it finish, or stop it first.") from None
    except OSError as error:  # Lustre and NFS can be mounted without locks.
        notice(f"warning: cannot lock {folder} ({error.strerror}), so take care not to start this command twice")
    return file
