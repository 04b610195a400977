"""Token files of any origin, read as one long array."""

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
from kilnlm.corpus.tokenizers import Vocabulary
from kilnlm.messages import UserError, notice

MAX_OPEN_SHARDS = 128
PROBES, PROBE_TOKENS = 64, 1024
DIGEST_BLOCK, DIGEST_BYTES = 1 << 20, 1 << 31
VERIFY_BYTES = 1 << 28  # Up to this size, checksums cost a start too little to leave out.


@dataclass(frozen=True, eq=False)
class Shard:
    path: Path
    dtype: np.dtype
    n_tokens: int
    offset: int = 0  # bytes before the first token
    sha256: str = ""
    max_id: int | None = None
    content: bytes = b""  # for the demo, which has no file
    raw: bool = False  # whether dtype is only what token_dtype says


class TokenStream:
    tokenizer_name: str | None = None  # where files give a name, but not the vocabulary
    marks_documents = False  # whether it knows its documents' ends without a separator
    is_labelled = False  # whether its targets are not simply the next tokens
    left_out: Sequence[str] = ()  # files that its path names too, but that are validation data
    unused_columns: Sequence[str] = ()
    made_from: object = None  # what prepare recorded, which is the same for both parts of one corpus

    def __init__(
        self, name: str, shards: list[Shard], vocabulary: Vocabulary | None = None, n_bytes: int | None = None
    ) -> None:
        self.name, self.vocabulary, self.n_bytes = name, vocabulary, n_bytes
        self.shards = [shard for shard in shards if shard.n_tokens]
        self.starts = [0, *itertools.accumulate(shard.n_tokens for shard in self.shards)]
        self.n_tokens = self.starts[-1]
        self._fingerprint = ""
        self._stamps = {shard.path: _stamp(shard.path) for shard in self.shards if not shard.content}
        self._checksums = {shard.path: shard.sha256 for shard in self.shards if shard.sha256}
        self._checking = threading.Lock()

    def by_file(self) -> dict[Path, "TokenStream"]:
        groups = itertools.groupby(self.shards, lambda shard: shard.path)
        return {path: TokenStream(str(path), list(shards)) for path, shards in groups}

    def without(self, paths: Sequence[Path]) -> "TokenStream":
        rest = TokenStream(self.name, [shard for shard in self.shards if shard.path not in paths], self.vocabulary)
        rest.tokenizer_name = self.tokenizer_name
        return rest

    def remember_contents(self) -> None:
        """So that a file that is only touched during the run can be told from one that has changed."""
        if sum(shard.n_tokens * shard.dtype.itemsize for shard in self.shards) <= VERIFY_BYTES:
            for path in self._stamps.keys() - self._checksums.keys():
                self._checksums[path] = files.sha256(path)

    def n_rows(self, seq_len: int) -> int:
        return self.n_targets() // seq_len

    def n_targets(self) -> int:
        return max(self.n_tokens - 1, 0)

    def first_token(self, row: int, seq_len: int) -> int:
        """A row starts on the last token of the one before, so each token is a target once."""
        return row * seq_len

    def row(self, row: int, seq_len: int, vocab_size: int) -> np.ndarray:
        """seq_len + 1 tokens, or what is left."""
        start = self.first_token(row, seq_len)
        return self.read(start, start + seq_len + 1, vocab_size)

    def labels(self, row: int, tokens: np.ndarray, vocab_size: int) -> np.ndarray:
        """What is to be predicted in place of each of the row's tokens."""
        return tokens

    def n_scored(self, row: int, seq_len: int) -> int:
        return seq_len

    def document_starts(self, row: int, tokens: np.ndarray, separator_id: int | None) -> np.ndarray:
        """Indices into the row's tokens. A separator belongs to the document before it."""
        return np.flatnonzero(tokens == separator_id) + 1

    def read(self, start: int, stop: int, vocab_size: int | None = None) -> np.ndarray:
        parts, stop = [np.empty(0, np.int64)], min(stop, self.n_tokens)
        while start < stop:
            index = bisect.bisect_right(self.starts, start) - 1
            shard, first = self.shards[index], self.starts[index]
            part = np.frombuffer(self._bytes(shard, start - first, stop - first), shard.dtype).astype(np.int64)
            if vocab_size is not None and (bad := (part < 0) | (part >= vocab_size)).any():
                at = int(bad.argmax())
                raise UserError(
                    f"{shard.path} has the id {part[at]} (token {start - first + at}), but vocab_size is {vocab_size}"
                )
            parts.append(part)
            start += len(part)
        return np.concatenate(parts)

    def probe(self, vocab_size: int | None = None) -> np.ndarray:
        """Stretches from all over the stream, and all of a short one."""
        if self.n_tokens <= PROBES * PROBE_TOKENS:
            return self.read(0, self.n_tokens, vocab_size)
        starts = [(self.n_tokens - PROBE_TOKENS) * i // (PROBES - 1) for i in range(PROBES)]
        return np.concatenate([self.read(start, start + PROBE_TOKENS, vocab_size) for start in starts])

    def fingerprint(self) -> str:
        """Made of the contents alone, so moved data keeps it."""
        self._fingerprint = self._fingerprint or self._sample_hash()
        return self._fingerprint

    def digest(self, of_ids: bool = False) -> str:
        """Of every token, or beyond DIGEST_BYTES of that many from all over. Unless `of_ids`, checksums will do."""
        if not of_ids and all(shard.sha256 for shard in self.shards):
            return self.fingerprint()
        return self.digest_of_ids()

    def digest_of_ids(self) -> str:
        digest, total = hashlib.sha256(), sum(shard.n_tokens * shard.dtype.itemsize for shard in self.shards)
        # Blocks of the stream and not of its files, in one width, so that another layout of the same ids is equal.
        for start in range(0, self.n_tokens, DIGEST_BLOCK * math.ceil(total / DIGEST_BYTES)):
            digest.update(self.read(start, start + DIGEST_BLOCK).astype("<u4").data)
        return digest.hexdigest()

    def _sample_hash(self) -> str:
        checksums = "".join(shard.sha256 for shard in self.shards)
        return hashlib.sha256(f"{self.n_tokens} {checksums}".encode() + self.probe().tobytes()).hexdigest()

    def _bytes(self, shard: Shard, start: int, stop: int) -> bytes:
        """Read and not mapped, since a mapped file that is cut short kills the process."""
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
    try:
        stat = os.stat(file)
    except FileNotFoundError:
        return None
    return stat.st_ino, stat.st_mtime_ns


class _File:
    def __init__(self, shard: Shard) -> None:
        self.descriptor = os.open(shard.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)  # Not before every thread that reads it has let go.
        if hasattr(os, "posix_fadvise"):  # Read-ahead would fetch many times the few kilobytes of a shuffled row.
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)


_open = functools.lru_cache(MAX_OPEN_SHARDS)(_File)
