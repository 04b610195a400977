"""Work out what a data path names: text, a data set on the hub, or other trainers' token files."""

import glob
import json
import os
import re
from pathlib import Path

from kilnlm.corpus.shards import UNFINISHED
from kilnlm.messages import UserError

KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
HUB_PREFIX = "hf:"
TOKEN_SUFFIXES = (".bin", ".npy", ".ds")
HELD_OUT_NAMES = "validation|valid|dev|val|test|testing|eval|evaluation"
HELD_OUT_WORD = re.compile(rf"(?<![a-z])({HELD_OUT_NAMES})(?![a-z])", re.IGNORECASE)
SPLIT_NAME = re.compile(rf"^train|{HELD_OUT_WORD.pattern}", re.IGNORECASE)


def names_token_files(path: Path) -> bool:
    """Whether the path names arrays of ids or nothing at all, as opposed to text or tables."""
    found = _candidates(path / "train" if (path / "dataset_dict.json").exists() else path)
    if _is_unfinished(path, found):
        return True
    if not found:
        # A path like tokens/train that prepare has not made yet must not be fetched from a stranger's hub account.
        return not is_hub_name(str(path)) or bool(SPLIT_NAME.search(path.name) and not str(path).startswith(HUB_PREFIX))
    return any(file.suffix.lower() in (*TOKEN_SUFFIXES, ".idx") for file in found)


def first_arrow_file(path: Path) -> Path | None:
    found = _candidates(path / "train" if (path / "dataset_dict.json").exists() else path)
    return next((file for file in found if file.suffix.lower() == ".arrow"), None)


def token_files(path: Path) -> list[Path]:
    """The token files that a path names, in reading order. They must be of one format and one split."""
    if (path / "dataset_dict.json").exists():
        raise UserError(f"{path} holds several splits: name one, such as {path / 'train'}")
    if path.is_dir() and dataset_files(path):
        return dataset_files(path)
    found = _candidates(path)
    if path.is_dir():
        found = [file for file in found if not file.name.startswith(".")]
    paths = sorted((file for file in found if file.suffix.lower() in (*TOKEN_SUFFIXES, ".arrow")), key=_natural)

    if not paths and _is_unfinished(path, found):
        raise UserError(f"{path} is not ready: `kilnlm prepare` is still running, or has to be run again")
    if not paths:
        problem = "holds no token files" if found or path.exists() else "does not exist"
        raise UserError(f"{path} {problem}: `kilnlm prepare` makes token files from text")
    if paths[0].name == "shard_000000.bin" and paths[0].parent.parent.name == UNFINISHED:
        raise UserError(f"{paths[0].parent} is unfinished: run its `kilnlm prepare` command again")
    suffixes = {file.suffix.lower() for file in paths}
    if len(suffixes) > 1:
        raise UserError(f"{path} holds {' and '.join(sorted(suffixes))} files: choose one kind with a glob")
    root = os.path.commonpath([file.absolute().parent for file in paths])
    held_out = [file for file in paths if HELD_OUT_WORD.search(os.path.relpath(file, root))]
    if 0 < len(held_out) < len(paths):
        raise UserError(
            f"{path} mixes {held_out[0].name} with training files: name a file, or a glob such as "
            f"'{paths[0].parent}/*train*{paths[0].suffix}'"
        )
    return paths


def _natural(path: Path) -> list[str | int]:
    """A sort key under which shard_9 comes before shard_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(path)))]


def _candidates(path: Path) -> list[Path]:
    """Everything that a file name, a folder or a glob stands for."""
    if path.is_dir():
        return dataset_files(path) or list(path.iterdir())
    if Path(f"{path}.idx").exists():  # Megatron names a data set without its suffix.
        return [Path(f"{path}.bin")]
    if path.exists():
        return [path]
    return [Path(name) for name in glob.glob(str(path), recursive=True)]


def _is_unfinished(path: Path, found: list[Path]) -> bool:
    """Whether `kilnlm prepare` has left unfinished work in the path or beside it."""
    return (path.parent / UNFINISHED).exists() or any(file.name == UNFINISHED for file in found)


def dataset_files(folder: Path) -> list[Path]:
    """The Arrow files of a folder that `datasets` wrote with save_to_disk, in order. Other folders have none."""
    try:
        return [folder / entry["filename"] for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return []


def is_hub_name(name: str) -> bool:
    """Whether a name has the form owner/name or owner/name:config, and does not look like a mistyped path."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", name)
    return name.startswith(HUB_PREFIX) or bool(shaped and not Path(name).parent.exists() and not text_kind(Path(name)))


def text_suffix(path: Path) -> str:
    """The suffix without any compression, such as .jsonl for a.jsonl.gz."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def text_kind(path: Path) -> str | None:
    return KINDS.get(text_suffix(path))
