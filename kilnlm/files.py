"""Writes that leave either the old or the new state behind after a crash, checked reads, and leases on folders."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import filelock
import pydantic
from typing_extensions import TypedDict

from kilnlm.messages import RunError, UserError, notice

# ROOT holds train.py, config/ and slurm/. They lie beside the package in a checkout, and inside it once installed.
PACKAGE = Path(__file__).resolve().parent
IN_CHECKOUT = not (PACKAGE / "train.py").exists()
ROOT = PACKAGE.parent if IN_CHECKOUT else PACKAGE
MAIN_MODULES = ("train", "engine", "models", "data", "checkpoint_utils", "torch_utils")

LEASE = ".lease"
RENEW_SECONDS, STALE_SECONDS = 2.0, 60.0


class _Versioned(TypedDict):
    format_version: int


@contextlib.contextmanager
def naming(path: Path) -> Iterator[Path]:
    """Add the path to an OSError, since a failed write doesn't name its file."""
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


def read_json(path: Path, format_version: int, schema: Any = dict) -> dict[str, Any]:
    """Read one of kilnlm's own files. Raises ValueError if it is damaged or is another program's."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{path.name} holds {constant}")

    try:
        content = json.loads(path.read_bytes(), parse_constant=refuse)
    except (json.JSONDecodeError, RecursionError):
        raise ValueError(f"{path.name} is not whole JSON") from None
    check_schema(content, _Versioned, path.name)
    if content["format_version"] > format_version:
        raise UserError(
            f"{path} has format version {content['format_version']}, and this kilnlm reads up to "
            f"{format_version}. Upgrade kilnlm."
        )
    check_schema(content, schema, path.name)
    return content


def check_schema(value: Any, schema: Any, source: str, strict: bool = True) -> Any:
    """Validate parsed JSON against a type, or raise a ValueError that names the first wrong field.

    Unknown keys are allowed. Take TypedDict from typing_extensions, since pydantic refuses the one of Python 3.11.
    """
    try:
        return validator(schema).validate_python(value, strict=strict)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        path = [source, *map(str, first["loc"])]
        if first["type"] == "missing":
            raise ValueError(f"{': '.join(path[:-1])} has no {path[-1]}") from None
        raise ValueError(f"{': '.join(path)} can't be {first['input']!r:.40}") from None


def fits_schema(value: Any, schema: Any, strict: bool = True) -> bool:
    try:
        check_schema(value, schema, "", strict)
    except ValueError:
        return False
    return True


@functools.cache
def validator(schema: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(schema)


def cache_folder() -> Path:
    """Where kilnlm keeps what it can compute again."""
    return user_path(os.environ.get("KILNLM_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kilnlm"))


def user_path(text: str | os.PathLike[str]) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise UserError(f"{text} starts with ~ and no user's name: your own home folder is ~/") from None


def remove(path: Path) -> None:
    """Remove a file, a folder or a link (not its target). A failure only wastes space, so it is just a warning."""
    try:
        if path.is_symlink() or path.is_file():
            path.unlink()
        else:
            shutil.rmtree(path)
    except OSError as error:
        notice(f"warning: cannot remove {path} ({error.strerror})")


def stamp(path: Path | str) -> tuple[int, ...]:
    """It changes whenever the file does. Tools can set the time of modification back, but not that of the inode."""
    stat = os.stat(path)
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksum(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def json_sha256(content: Any) -> str:
    """Of the values as they will be read back, since JSON turns every key into text before the keys are sorted."""
    return hashlib.sha256(json.dumps(json.loads(json.dumps(content)), sort_keys=True).encode()).hexdigest()


class Lease:
    """The right to write to a folder, which one process has at a time, on any file system.

    It is a file that its holder renews every few seconds. Another process takes it over at once if the holder has died
    on the same machine, and otherwise when it has not been renewed for a minute. So a process that was suspended for
    that long may have lost it, and must ask before it writes.
    """

    def __init__(self, folder: Path, wait: bool = False) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._lease = folder, _lease_on(folder)
        first = _renewed_at(folder)
        while not _try_to_take(self._lease):
            first = first or _renewed_at(folder)
            if not wait and _renewed_at(folder) not in (None, first):
                raise UserError(f"{folder} is in use by another kilnlm process. Let it finish, or stop it first.")
            time.sleep(0.05)
        self._identity = (folder / LEASE).stat()  # The lease keeps this file open, so no other can get its inode.

    def is_held(self) -> bool:
        """False once it has been taken over, or the folder has been moved or deleted."""
        try:
            return os.path.samestat((self.folder / LEASE).stat(), self._identity)
        except OSError:
            return False

    def require(self) -> None:
        if not self.is_held():
            raise RunError(f"{self.folder} was moved, or another process has taken it over: run the command again")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._lease.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def is_leased(folder: Path) -> bool:
    """Whether a process is writing to the folder. It doesn't wait, so another machine's lease counts by its age."""
    if time.time() - (_renewed_at(folder) or 0) > STALE_SECONDS:
        return False
    lease = _lease_on(folder)
    with contextlib.suppress(OSError):
        if _try_to_take(lease):  # Its holder has died.
            lease.release()
            return False
    return True


def contents_of(folder: Path) -> set[str]:
    """The names in a folder, without the files of leases and locks."""
    return {name for name in os.listdir(folder) if not name.startswith((LEASE, ".lock"))}


def _lease_on(folder: Path) -> filelock.SoftFileLease:
    return filelock.SoftFileLease(
        folder / LEASE, lease_duration=STALE_SECONDS, heartbeat_interval=RENEW_SECONDS, thread_local=False
    )


def _try_to_take(lease: filelock.SoftFileLease) -> bool:
    try:
        lease.acquire(timeout=0.02, poll_interval=0.005)  # Removing a dead process's lease takes an attempt of its own.
    except filelock.Timeout:
        return False
    return True


def _renewed_at(folder: Path) -> float | None:
    try:
        with (folder / LEASE).open("rb") as file:  # NFS asks the server again when a file is opened.
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return None
