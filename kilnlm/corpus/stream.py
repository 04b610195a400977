"""Token files of any format, read as one long array of ids."""

import bisect
import functools
import hashlib
import itertools
import math
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kilnlm import files
from kilnlm.messages import UserError, notice
from kilnlm.vocabulary import Vocabulary

MAX_OPEN_SHARDS = 128
SAMPLE_WINDOWS, WINDOW_TOKENS = 64, 1024
BLOCK_TOKENS = 1 << 20  # how many tokens a pass over a stream reads at a time
MAX_CHECKSUM_BYTES = 1 << 31  # The checksum of a larger stream covers evenly spaced blocks of this total size.
VERIFY_BYTES = 1 << 28  # Files up to this total size are hashed whole at every start.


@dataclass(frozen=True, eq=False)
class Shard:
    """A contiguous array of token ids inside a file."""

    path: Path
    dtype: np.dtype
    n_tokens: int
    offset: int = 0  # bytes before the first token
    sha256: str = ""
    max_id: int | None = None
    content: bytes = b""  # The demo has no file, and keeps its tokens here.
    raw: bool = False  # True if the file has no header, so that dtype comes from the token_dtype setting.


class TokenStream:
    """Shards joined end to end and cut into rows. arrow_rows.py overrides the methods for rows and labels."""

    tokenizer_name: str | None = None  # for files that name their tokenizer without describing it
    marks_documents = False  # True if the files record where documents end, so that no separator is needed.
    is_labelled = False  # True if the targets are not simply the next tokens.
    left_out: Sequence[str] = ()  # files that were dropped because they are validation data
    unused_columns: Sequence[str] = ()
    made_from: object = None  # what prepare recorded of its inputs, equal for the train and valid parts of a corpus

    def __init__(
        self, name: str, shards: list[Shard], vocabulary: Vocabulary | None = None, n_bytes: int | None = None
    ) -> None:
        self.name, self.vocabulary, self.n_bytes = name, vocabulary, n_bytes
        self.shards = [shard for shard in shards if shard.n_tokens]
        self.starts = [0, *itertools.accumulate(shard.n_tokens for shard in self.shards)]
        self.n_tokens = self.starts[-1]
        self.size_on_disk = sum(shard.n_tokens * shard.dtype.itemsize for shard in self.shards)
        self._sample_checksum = ""
        self._stamps = {shard.path: _stamp(shard.path) for shard in self.shards if not shard.content}
        self._checksums = {shard.path: shard.sha256 for shard in self.shards if shard.sha256}
        self._checking = threading.Lock()

    def by_file(self) -> dict[Path, "TokenStream"]:
        groups = itertools.groupby(self.shards, lambda shard: shard.path)
        return {path: TokenStream(str(path), list(shards)) for path, shards in groups}

    def without(self, paths: Sequence[Path]) -> "TokenStream":
        """The same stream without these files."""
        rest = TokenStream(self.name, [shard for shard in self.shards if shard.path not in paths], self.vocabulary)
        rest.tokenizer_name = self.tokenizer_name
        return rest

    def remember_contents(self) -> None:
        """Hash small files now, to tell later whether one has changed or was only touched."""
        if self.size_on_disk <= VERIFY_BYTES:
            for path in self._stamps.keys() - self._checksums.keys():
                self._checksums[path] = files.sha256(path)

    def n_rows(self, seq_len: int) -> int:
        return self.n_targets() // seq_len

    def n_targets(self) -> int:
        return max(self.n_tokens - 1, 0)

    def first_token(self, row: int, seq_len: int) -> int:
        """A row starts on the last token of the previous row, so that each token is a target exactly once."""
        return row * seq_len

    def row(self, row: int, seq_len: int, vocab_size: int) -> np.ndarray:
        """Read the seq_len + 1 tokens of a row. The last row may be shorter."""
        start = self.first_token(row, seq_len)
        return self.read(start, start + seq_len + 1, vocab_size)

    def labels(self, row: int, tokens: np.ndarray, vocab_size: int) -> np.ndarray:
        """The ids to predict at each of the row's positions."""
        return tokens

    def n_scored(self, row: int, seq_len: int) -> int:
        """How many of the row's targets count towards the loss."""
        return seq_len

    def document_starts(self, row: int, tokens: np.ndarray, separator_id: int | None) -> np.ndarray:
        """The indices in the row at which a document starts. A separator belongs to the document before it."""
        return np.flatnonzero(tokens == separator_id) + 1

    def read(self, start: int, stop: int, vocab_size: int | None = None) -> np.ndarray:
        """Read the ids from start to stop. If vocab_size is given, an id outside the vocabulary is an error."""
        parts, stop = [np.empty(0, np.int64)], min(stop, self.n_tokens)
        while start < stop:
            index = bisect.bisect_right(self.starts, start) - 1
            shard, first = self.shards[index], self.starts[index]
            part = np.frombuffer(self._read_bytes(shard, start - first, stop - first), shard.dtype).astype(np.int64)
            if vocab_size is not None and (part.min() < 0 or part.max() >= vocab_size):
                at = int(np.argmax((part < 0) | (part >= vocab_size)))
                raise UserError(
                    f"{shard.path} has the id {part[at]} (token {start - first + at}), but vocab_size is {vocab_size}"
                )
            parts.append(part)
            start += len(part)
        return np.concatenate(parts)

    def sample(self, vocab_size: int | None = None) -> np.ndarray:
        """Read evenly spaced windows of the stream, or all of a short stream."""
        if self.n_tokens <= SAMPLE_WINDOWS * WINDOW_TOKENS:
            return self.read(0, self.n_tokens, vocab_size)
        starts = [(self.n_tokens - WINDOW_TOKENS) * i // (SAMPLE_WINDOWS - 1) for i in range(SAMPLE_WINDOWS)]
        return np.concatenate([self.read(start, start + WINDOW_TOKENS, vocab_size) for start in starts])

    def sample_checksum(self) -> str:
        """The key under which a run records this source: a checksum of its length, a sample and its manifest."""
        if not self._sample_checksum:
            checksums = "".join(shard.sha256 for shard in self.shards)
            summary = f"{self.n_tokens} {checksums}".encode() + self.sample().tobytes()
            self._sample_checksum = self.with_labels(hashlib.sha256(summary).hexdigest())
        return self._sample_checksum

    def checksum(self) -> str:
        """A checksum of the contents. It costs no further reading if a manifest has each shard's checksum."""
        if all(shard.sha256 for shard in self.shards):
            return self.sample_checksum()
        return self.with_labels(self.checksum_of_ids())

    def checksum_of_ids(self) -> str:
        """A checksum that is equal for the same ids in any dtype and any division into files."""
        hasher = hashlib.sha256()
        stride = BLOCK_TOKENS * math.ceil(self.size_on_disk / MAX_CHECKSUM_BYTES)
        for start in range(0, self.n_tokens, stride):
            hasher.update(self.read(start, start + BLOCK_TOKENS).astype("<u4").data)
        return hasher.hexdigest()

    def with_labels(self, checksum: str) -> str:
        """Extend a checksum of the ids to cover the labels. A plain stream has none."""
        return checksum

    def _read_bytes(self, shard: Shard, start: int, stop: int) -> bytes:
        """Use pread and not mmap, because a mapped file that is truncated kills the process."""
        width = shard.dtype.itemsize
        offset, size = shard.offset + start * width, (min(stop, shard.n_tokens) - start) * width
        if shard.content:
            return shard.content[offset : offset + size]
        file = _open(shard)
        content = os.pread(file.descriptor, size, offset)
        if len(content) < size:
            raise UserError(f"{shard.path} has been cut short since the run started")
        self._check_unchanged(shard.path, file.descriptor)
        return content

    def _check_unchanged(self, path: Path, descriptor: int) -> None:
        """Raise if the file has been modified since the stream was opened."""
        with self._checking:
            stamp = _stamp(descriptor)
            if stamp == self._stamps[path]:
                return
            if path not in self._checksums:
                raise UserError(f"{path} was written to or touched during the run: if it is the same, run this again")
            if files.sha256(path) != self._checksums[path]:
                raise UserError(f"{path} has changed since the run started")
            self._stamps[path] = stamp
            notice(f"note: {path} was touched during the run, and its checksum is the same")


def _stamp(file: Path | int) -> tuple[int, int] | None:
    """A file's inode and modification time."""
    try:
        stat = os.stat(file)
    except FileNotFoundError:
        return None
    return stat.st_ino, stat.st_mtime_ns


class _File:
    """An open file that several threads can read."""

    def __init__(self, shard: Shard) -> None:
        self.descriptor = os.open(shard.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)  # It closes once no thread is reading it any more.
        if hasattr(os, "posix_fadvise"):  # Read-ahead would fetch many times the few kilobytes of a shuffled row.
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)


_open = functools.lru_cache(MAX_OPEN_SHARDS)(_File)
