"""Readers for other trainers' token files. Each file is read in place and checked against its own header."""

import dataclasses
import math
import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np

from kilnlm.corpus.paths import token_files
from kilnlm.corpus.stream import Shard, TokenFile, TokenStream
from kilnlm.messages import UserError

LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
LLMC_HEADER_BYTES = 1024
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def open_foreign(path: Path, token_dtype: str | None) -> TokenStream:
    paths = token_files(path)
    shards = []
    for file in paths:
        try:
            shards.append(READERS[file.suffix.lower()](file, token_dtype))
        except (OSError, ValueError, EOFError, struct.error) as error:
            raise UserError(f"cannot read {file}: {error}") from None
    stream = TokenStream(str(path), shards)
    names = {_datatrove_metadata(file)[0] for file in paths if file.suffix == ".ds"} - {""}
    if len(names) > 1:
        raise UserError(f"tokenizers differ within {path}: {', '.join(sorted(names))}")
    stream.tokenizer_name = next(iter(names), None)
    return stream


def _checked_shard(path: Path, dtype: str | np.dtype, n_tokens: int, offset: int = 0) -> Shard:
    """Describe a file as a shard, after checking that its size matches the number of tokens."""
    size, expected = path.stat().st_size, offset + n_tokens * np.dtype(dtype).itemsize
    if size != expected:
        raise UserError(f"{path} has {size:,} bytes, but {n_tokens:,} {np.dtype(dtype)} tokens need {expected:,}")
    return Shard(TokenFile(path), np.dtype(dtype), n_tokens, offset)


def _raw(path: Path, token_dtype: str | None) -> Shard:
    """Read a file without a header, as nanoGPT and OLMo write them."""
    if token_dtype is None:
        raise UserError(f"{path} doesn't say how wide its tokens are: set token_dtype (nanoGPT writes uint16)")
    dtype = np.dtype(token_dtype).newbyteorder("<")
    shard = _checked_shard(path, dtype, math.ceil(path.stat().st_size / dtype.itemsize))
    # If the dtype is too narrow, the upper half of each id appears as a separate token that is close to 0.
    head = np.fromfile(path, dtype, count=1024)
    if len(head) >= 64 and head[1::2].max() <= 3 < head[::2].max():
        raise UserError(f"every other id in {path} is about 0, so its tokens are wider than token_dtype={token_dtype}")
    return dataclasses.replace(shard, raw=True)


def _bin(path: Path, token_dtype: str | None) -> Shard:
    """Read a .bin file from Megatron, llm.c or nanoGPT."""
    if path.with_suffix(".idx").exists():
        return _megatron(path)
    with path.open("rb") as file:
        magic, version, n_tokens = struct.unpack("<3I", file.read(12).ljust(12, b"\0"))
    if (magic, version) in LLMC_DTYPES:
        return _checked_shard(path, LLMC_DTYPES[magic, version], n_tokens, LLMC_HEADER_BYTES)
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
    if n_sequences:  # Sequences are contiguous, so the last one's offset and length give the total.
        length = np.fromfile(index, "<i4", 1, offset=MEGATRON_HEADER.size + 4 * n_sequences - 4)
        start = np.fromfile(index, "<i8", 1, offset=MEGATRON_HEADER.size + 12 * n_sequences - 8)
        n_tokens = int(start[0]) // dtype.itemsize + int(length[0])
    return _checked_shard(path, dtype, n_tokens)


def _npy(path: Path, token_dtype: str | None) -> Shard:
    with path.open("rb") as file:
        if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:  # OLMo's files are raw ids.
            return _raw(path, token_dtype)
    array = np.lib.format.open_memmap(path, mode="r")
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UserError(f"{path} holds {array.dtype} of shape {array.shape}, not one row of integers")
    return _checked_shard(path, array.dtype, len(array), array.offset)


def _datatrove(path: Path, token_dtype: str | None) -> Shard:
    index, width = Path(f"{path}.index"), _datatrove_metadata(path)[1]
    dtype = f"<u{width}" if width in ("2", "4") else _raw(path, token_dtype).dtype
    if index.exists() and index.stat().st_size >= 8:  # Its last entry is where the last document ends.
        return _checked_shard(path, dtype, int(np.fromfile(index, "<u8", 1, offset=index.stat().st_size - 8)[0]))
    return _checked_shard(path, dtype, math.ceil(path.stat().st_size / np.dtype(dtype).itemsize))


def _datatrove_metadata(path: Path) -> tuple[str, str]:
    """Return the tokenizer's name and the bytes per token. Either may be empty."""
    metadata = Path(f"{path}.metadata")
    first_line = metadata.read_text(encoding="utf-8-sig").partition("\n")[0] if metadata.exists() else ""
    name, _, width = first_line.strip().partition("|")
    return name, width


READERS: dict[str, Callable[[Path, str | None], Shard]] = {".bin": _bin, ".npy": _npy, ".ds": _datatrove}
