"""Token files of any origin, read as one long array."""

import bisect
import functools
import hashlib
import itertools
import mmap
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from corpus.tokenizers import Vocabulary
from support.messages import UserError

MAX_OPEN_SHARDS = 128
PROBES, PROBE_TOKENS = 64, 1024


@dataclass(frozen=True, eq=False)
class Shard:
    path: Path
    dtype: np.dtype
    n_tokens: int
    offset: int = 0  # bytes before the first token
    sha256: str = ""
    max_id: int | None = None
    content: bytes = b""  # for the demo, which has no file


class TokenStream:
    tokenizer_name: str | None = None  # where files give a name, but not the vocabulary
    marks_documents = False  # whether it knows its documents' ends without a separator

    def __init__(
        self, name: str, shards: list[Shard], vocabulary: Vocabulary | None = None, n_bytes: int | None = None
    ) -> None:
        self.name, self.vocabulary, self.n_bytes = name, vocabulary, n_bytes
        self.shards = [shard for shard in shards if shard.n_tokens]
        self.starts = [0, *itertools.accumulate(shard.n_tokens for shard in self.shards)]
        self.n_tokens = self.starts[-1]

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

    def document_starts(self, row: int, tokens: np.ndarray, separator_id: int | None) -> np.ndarray:
        """Indices into the row's tokens. A separator belongs to the document before it."""
        return np.flatnonzero(tokens == separator_id) + 1

    def read(self, start: int, stop: int, vocab_size: int | None = None) -> np.ndarray:
        parts, stop = [np.empty(0, np.int64)], min(stop, self.n_tokens)
        while start < stop:
            index = bisect.bisect_right(self.starts, start) - 1
            shard, first = self.shards[index], self.starts[index]
            part = _map(shard)[start - first : stop - first].astype(np.int64)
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
        checksums = "".join(shard.sha256 for shard in self.shards)
        return hashlib.sha256(f"{self.n_tokens} {checksums}".encode() + self.probe().tobytes()).hexdigest()


@functools.lru_cache(MAX_OPEN_SHARDS)
def _map(shard: Shard) -> np.ndarray:
    """A map holds a file descriptor until it leaves this cache."""
    if shard.content:
        return np.frombuffer(shard.content, shard.dtype)
    with shard.path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if len(mapped) < shard.offset + shard.n_tokens * shard.dtype.itemsize:
        raise UserError(f"{shard.path} has been cut short since the run started")
    mapped.madvise(mmap.MADV_RANDOM)  # Read-ahead would fetch many times the few kilobytes of a shuffled row.
    return np.frombuffer(mapped, shard.dtype, shard.n_tokens, shard.offset)
