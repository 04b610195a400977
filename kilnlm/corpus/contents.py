"""The one pass over a token file. It gives the file's checksum, the range of its ids, and a hash of each document.

The hash of the ids x[0], x[1], ... is the sum of x[i] * BASE^i, modulo 2^64. NumPy computes it for many documents at
once, and the hashes of two parts give that of the whole. So it depends neither on the dtype nor on where files end.
"""

import functools
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

BASE, MODULUS = 0x9E3779B97F4A7C15, 1 << 64
BLOCK = 1 << 17  # This many ids, or documents, are handled at a time, so that they stay in the CPU's cache.
SUMMARY, DOCUMENTS = "contents.json", "documents.bin"


class Span(NamedTuple):
    """Stands for some consecutive ids. An array of spans has these two as its columns."""

    hash: int = 0
    length: int = 0

    def followed_by(self, other: "Span") -> "Span":
        return Span((self.hash + other.hash * pow(BASE, self.length, MODULUS)) % MODULUS, self.length + other.length)


@dataclass(frozen=True)
class Contents:
    sha256: str  # of the whole file
    min_id: int
    max_id: int
    ids: Span
    folder: Path

    @classmethod
    def load(cls, folder: Path) -> "Contents":
        sha256, min_id, max_id, ids = json.loads((folder / SUMMARY).read_bytes())
        return cls(sha256, min_id, max_id, Span(*ids), folder)

    def spans(self) -> Iterator[np.ndarray]:
        """Its documents and the ids after the last of them, in the form that `documents` takes."""
        with (self.folder / DOCUMENTS).open("rb") as file:
            while block := file.read(16 * BLOCK):
                # An empty span at the end says that the last document of this block is complete.
                yield np.frombuffer(block + bytes(16) if file.peek(1) else block, "<u8").reshape(-1, 2)


def examine(
    path: Path,
    arrays: list[tuple[int, np.dtype, int]],
    separator_id: int | None,
    folder: Path,
    progress: Callable[[int], object],
) -> None:
    """Write a file's Contents into a folder. `arrays` has the offset, dtype and length of each of its arrays of ids."""
    sha256, min_id, max_id, whole = hashlib.sha256(), math.inf, -math.inf, Span()

    def read(n_bytes: int, at_a_time: int) -> Iterator[bytes]:
        for start in range(0, n_bytes, at_a_time):
            block = file.read(min(at_a_time, n_bytes - start))
            sha256.update(block)
            progress(len(block))
            yield block

    def read_up_to(offset: int) -> None:
        for _ in read(offset - file.tell(), BLOCK):
            pass

    def spans_of_blocks() -> Iterator[np.ndarray]:
        nonlocal min_id, max_id, whole
        for offset, dtype, length in arrays:
            read_up_to(offset)
            for block in read(length * dtype.itemsize, BLOCK * dtype.itemsize):
                ids = np.frombuffer(block, dtype)
                spans, all_ids = _spans(ids, separator_id)
                min_id, max_id = min(min_id, int(ids.min())), max(max_id, int(ids.max()))
                whole = whole.followed_by(all_ids)
                yield spans
        read_up_to(path.stat().st_size)

    with path.open("rb") as file, (folder / DOCUMENTS).open("wb") as table:
        for spans in _joined(spans_of_blocks()):
            table.write(spans.tobytes())
    (folder / SUMMARY).write_text(json.dumps([sha256.hexdigest(), min_id, max_id, whole]))


def documents(files: Iterable[Contents]) -> Iterator[np.ndarray]:
    """Arrays with the span of each document of these files, also of those that go on in the next file."""
    for spans in _joined(spans for contents in files for spans in contents.spans()):
        yield spans[spans[:, 1] > 1]  # A separator alone is no document.


def _joined(parts: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The last span of each part has no separator yet, so it is joined to the first span of the next."""
    unfinished = Span()
    for part in map(np.copy, parts):
        part[0] = np.array(unfinished.followed_by(Span(*part[0].tolist())), "<u8")
        unfinished = Span(*part[-1].tolist())
        yield part[:-1]
    yield np.array([unfinished], "<u8")


def _spans(ids: np.ndarray, separator_id: int | None) -> tuple[np.ndarray, Span]:
    """The spans up to each separator and the one after the last, and the span of all the ids."""
    starts = np.append(0, np.flatnonzero(ids == separator_id) + 1 if separator_id is not None else []).astype(int)
    terms = np.empty(len(ids) + 1, np.uint64)
    terms[:-1], terms[-1] = ids, 0  # The last span may be empty.
    terms *= _powers(BASE)[: len(terms)]
    sums = np.add.reduceat(terms, starts)
    hashes = sums * _powers(pow(BASE, -1, MODULUS))[starts]
    lengths = np.diff(starts, append=len(ids)).astype(np.uint64)
    return np.stack([hashes, lengths], axis=1, dtype="<u8"), Span(int(sums.sum()), len(ids))


@functools.cache
def _powers(base: int) -> np.ndarray:
    return np.append(np.uint64(1), np.full(BLOCK, base, np.uint64).cumprod())
