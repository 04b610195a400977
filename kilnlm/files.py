"""File operations that leave either the old or the new state behind after a crash."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from kilnlm.messages import UserError, notice
from kilnlm.schemas import check_schema

# ROOT holds train.py, config/ and slurm/. They lie beside the package in a checkout, and inside it once installed.
PACKAGE = Path(__file__).resolve().parent
IN_CHECKOUT = not (PACKAGE / "train.py").exists()
ROOT = PACKAGE.parent if IN_CHECKOUT else PACKAGE
MAIN_MODULES = ("train", "engine", "models", "data", "checkpoint_utils", "torch_utils")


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


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
