"""Token files that other trainers' tools wrote. Each is read in place, and checked against its own header."""

import dataclasses
import glob
import os
import re
import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np

from kilnlm.corpus.arrow_rows import has_ids, open_arrow_rows
from kilnlm.corpus.prepare.inputs import HUB_PREFIX, dataset_files, is_hub_name
from kilnlm.corpus.shards import UNFINISHED
from kilnlm.corpus.stream import Shard, TokenStream
from kilnlm.messages import UserError

LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
LLMC_HEADER_BYTES = 1024
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
HELD_OUT_NAME = re.compile(r"(?<![a-z])(val|valid|validation|dev|test|testing|eval|evaluation)(?![a-z])", re.IGNORECASE)
SPLIT_NAME = re.compile(rf"^train|{HELD_OUT_NAME.pattern}", re.IGNORECASE)


def open_foreign(path: Path, token_dtype: str | None, read_labels: bool = True, read_masks: bool = True) -> TokenStream:
    paths = _find(path)
    if paths[0].suffix.lower() == ".arrow":
        return open_arrow_rows(str(path), paths, read_labels, read_masks)
    shards = []
    for file in paths:
        try:
            shards.append(READERS[file.suffix.lower()](file, token_dtype))
        except (OSError, ValueError, EOFError, struct.error) as error:
            raise UserError(f"cannot read {file}: {error}") from None
    stream = TokenStream(str(path), shards)
    if len(names := {_datatrove_metadata(file)[0] for file in paths if file.suffix == ".ds"} - {""}) > 1:
        raise UserError(f"tokenizers differ within {path}: {', '.join(sorted(names))}")
    stream.tokenizer_name = next(iter(names), None)
    return stream


def names_text(path: Path) -> bool:
    """Whether this is for `prepare` to read, and no token files."""
    found = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))
    if path.is_dir():
        found = dataset_files(path / "train" if (path / "dataset_dict.json").exists() else path) or list(path.iterdir())
    if Path(f"{path}.idx").exists() or UNFINISHED in [file.name for file in (*found, *path.parent.glob(UNFINISHED))]:
        return False
    if arrow := next((file for file in found if file.suffix.lower() == ".arrow"), None):
        return not has_ids(arrow)
    if not found:  # tokens/train, before prepare has made it, must not be fetched from a stranger's account on the hub.
        return is_hub_name(str(path)) and (str(path).startswith(HUB_PREFIX) or not SPLIT_NAME.search(path.name))
    return not any(file.suffix.lower() in (*READERS, ".idx") for file in found)


def _find(path: Path) -> list[Path]:
    if (path / "dataset_dict.json").exists():
        raise UserError(f"{path} holds several splits: name one, such as {path / 'train'}")
    if path.is_dir() and (saved := dataset_files(path)):
        return saved
    if path.is_dir():
        found = [file for file in path.iterdir() if not file.name.startswith(".")]
    elif Path(f"{path}.idx").exists():  # Megatron names a data set without its suffix.
        found = [Path(f"{path}.bin")]
    else:
        found = [path] if path.exists() else [Path(name) for name in glob.glob(str(path), recursive=True)]
    paths = sorted((file for file in found if file.suffix.lower() in (*READERS, ".arrow")), key=_natural)

    if not paths and UNFINISHED in [file.name for file in (*found, *path.parent.glob(UNFINISHED))]:
        raise UserError(f"{path} is not ready: `kilnlm prepare` is still running, or has to be run again")
    if not paths:
        problem = "holds no token files" if found or path.exists() else "does not exist"
        raise UserError(f"{path} {problem}: `kilnlm prepare` makes them from text")
    if paths[0].name == "shard_000000.bin" and paths[0].parent.parent.name == UNFINISHED:
        raise UserError(f"{paths[0].parent} is unfinished: run its `kilnlm prepare` command again")
    if len(suffixes := {file.suffix.lower() for file in paths}) > 1:
        raise UserError(f"{path} holds {' and '.join(sorted(suffixes))} files: choose one kind with a glob")
    root = os.path.commonpath([file.absolute().parent for file in paths])
    held_out = [file for file in paths if HELD_OUT_NAME.search(os.path.relpath(file, root))]
    if 0 < len(held_out) < len(paths):
        raise UserError(
            f"{path} mixes {held_out[0].name} with training files: name a file, or a glob such as "
            f"'{paths[0].parent}/*train*{paths[0].suffix}'"
        )
    return paths


def _natural(path: Path) -> list[str | int]:
    """shard_9 comes before shard_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(path)))]


def _sized(path: Path, dtype: str | np.dtype, n_tokens: int, offset: int = 0) -> Shard:
    size, expected = path.stat().st_size, offset + n_tokens * np.dtype(dtype).itemsize
    if size != expected:
        raise UserError(f"{path} has {size:,} bytes, but {n_tokens:,} {np.dtype(dtype)} tokens need {expected:,}")
    return Shard(path, np.dtype(dtype), n_tokens, offset)


def _raw(path: Path, token_dtype: str | None) -> Shard:
    if token_dtype is None:
        raise UserError(f"{path} doesn't say how wide its tokens are: set token_dtype (nanoGPT writes uint16)")
    dtype = np.dtype(token_dtype).newbyteorder("<")
    shard = _sized(path, dtype, -(-path.stat().st_size // dtype.itemsize))
    # Read too narrowly, the upper half of each id shows as a token of its own, which is 0 or close to it.
    head = np.fromfile(path, dtype, count=1024)
    if len(head) >= 64 and head[1::2].max() <= 3 < head[::2].max():
        raise UserError(f"every other id in {path} is about 0, so its tokens are wider than token_dtype={token_dtype}")
    return dataclasses.replace(shard, raw=True)


def _bin(path: Path, token_dtype: str | None) -> Shard:
    if path.with_suffix(".idx").exists():
        return _megatron(path)
    with path.open("rb") as file:
        magic, version, n_tokens = struct.unpack("<3I", file.read(12).ljust(12, b"\0"))
    if (magic, version) in LLMC_DTYPES:
        return _sized(path, LLMC_DTYPES[magic, version], n_tokens, LLMC_HEADER_BYTES)
    if magic in dict(LLMC_DTYPES.keys()):
        raise UserError(f"{path} has an llm.c header of the unknown version {version}")
    return _raw(path, token_dtype)


def _megatron(path: Path) -> Shard:
    index = path.with_suffix(".idx")
    with index.open("rb") as file:
        magic, version, code, n_sequences, _ = MEGATRON_HEADER.unpack(file.read(MEGATRON_HEADER.size))
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in MEGATRON_DTYPES:
        raise UserError(f"{index} is not a Megatron index of version 1 with integer tokens")
    if index.stat().st_size < MEGATRON_HEADER.size + 12 * n_sequences:
        raise UserError(f"{index} is cut short")
    dtype, n_tokens = np.dtype(MEGATRON_DTYPES[code]), 0
    if n_sequences:  # They lie end to end, so the last one's offset and length give the total.
        length = np.fromfile(index, "<i4", 1, offset=MEGATRON_HEADER.size + 4 * n_sequences - 4)
        start = np.fromfile(index, "<i8", 1, offset=MEGATRON_HEADER.size + 12 * n_sequences - 8)
        n_tokens = int(start[0]) // dtype.itemsize + int(length[0])
    return _sized(path, dtype, n_tokens)


def _npy(path: Path, token_dtype: str | None) -> Shard:
    with path.open("rb") as file:
        if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:  # OLMo's files are raw ids.
            return _raw(path, token_dtype)
    array = np.lib.format.open_memmap(path, mode="r")
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UserError(f"{path} holds {array.dtype} of shape {array.shape}, not one row of integers")
    return _sized(path, array.dtype, len(array), array.offset)


def _datatrove(path: Path, token_dtype: str | None) -> Shard:
    index, width = Path(f"{path}.index"), _datatrove_metadata(path)[1]
    dtype = f"<u{width}" if width in ("2", "4") else _raw(path, token_dtype).dtype
    if index.exists() and (size := index.stat().st_size) >= 8:
        return _sized(path, dtype, int(np.fromfile(index, "<u8", 1, offset=size - 8)[0]))
    return _sized(path, dtype, -(-path.stat().st_size // np.dtype(dtype).itemsize))


def _datatrove_metadata(path: Path) -> tuple[str, str]:
    """The tokenizer's name and the bytes of a token; either may be empty."""
    metadata = Path(f"{path}.metadata")
    first_line = metadata.read_text(encoding="utf-8-sig").partition("\n")[0] if metadata.exists() else ""
    name, _, width = first_line.strip().partition("|")
    return name, width


READERS: dict[str, Callable[[Path, str | None], Shard]] = {".bin": _bin, ".npy": _npy, ".ds": _datatrove}
