"""Token files of any format, mapped into memory and read as one long array of ids."""

import bisect
import contextlib
import functools
import hashlib
import itertools
import mmap
import resource
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from kilnlm import files
from kilnlm.corpus.cache import cached, remembered
from kilnlm.corpus.contents import Contents, Span, examine
from kilnlm.isolation import usable_cores
from kilnlm.messages import UserError, notice
from kilnlm.vocabulary import Vocabulary

MAX_MAPPED_FILES = 1 << 14
HUGE_PAGE = 1 << 21  # To serve one read, Linux may map all the cached pages in an aligned stretch of this size.
BLOCK_TOKENS = 1 << 20
NAME_WINDOWS, WINDOW_TOKENS = 64, 1024


class TokenFile:
    """A file that must keep the contents that it had when it was opened. Several threads may read it."""

    contents: Contents  # `TokenStream.examine` sets it.

    def __init__(self, path: Path) -> None:
        self.path, self._place = path, str(path.absolute())
        self.stamp = self._latest_stamp = files.stamp(path)
        self._verifying = threading.Lock()

    def read(self, offset: int, dtype: np.dtype, count: int, as_dtype: Any) -> np.ndarray:
        self.check_unchanged()  # Reading from a mapped file that has been cut short would kill the process.
        memory, end = _mappings()(self), offset + count * dtype.itemsize
        page, stretch = offset - offset % mmap.PAGESIZE, offset - offset % HUGE_PAGE
        memory.madvise(mmap.MADV_WILLNEED, page, end - page)  # One request to the disk, and not one for each page.
        ids = np.frombuffer(memory, dtype, count, offset).astype(as_dtype)  # Other threads run while NumPy waits.
        # The pages stay in the system's cache, but no longer count as this process's memory.
        memory.madvise(mmap.MADV_DONTNEED, stretch, end + -end % HUGE_PAGE - stretch)
        return ids

    def check_unchanged(self) -> None:
        try:
            now = files.stamp(self._place)
        except FileNotFoundError:  # A mapping outlives its file's name.
            return
        with self._verifying:
            if now[:3] == self._latest_stamp[:3]:  # A new link or new permissions only change the inode's time.
                return
            if not hasattr(self, "contents") or files.sha256(self.path) != self.contents.sha256:
                raise UserError(f"{self.path} has changed since the run started")
            self._latest_stamp = now
            notice(f"note: {self.path} was touched during the run, and its checksum is the same")


@functools.cache
def _mappings() -> Callable[[TokenFile], mmap.mmap]:
    """Each mapping holds its file open, so they may take half of the open files that this process is allowed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2 * MAX_MAPPED_FILES)), hard))

    @functools.lru_cache(min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, MAX_MAPPED_FILES))
    def mapping(file: TokenFile) -> mmap.mmap:
        with file.path.open("rb") as opened:
            memory = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        memory.madvise(mmap.MADV_RANDOM)  # Read-ahead would fetch many times the few kilobytes of a shuffled row.
        return memory

    return mapping


@dataclass(frozen=True)
class Shard:
    """A contiguous array of token ids inside a file."""

    file: TokenFile
    dtype: np.dtype
    n_tokens: int
    offset: int = 0  # bytes before the first token
    sha256: str = ""  # as a manifest has it
    raw: bool = False  # True if the file has no header, so that dtype comes from the token_dtype setting.


class TokenStream:
    """Shards joined end to end and cut into rows. tables.py overrides the methods for rows and labels."""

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
        self.files = {file: list(own) for file, own in itertools.groupby(self.shards, lambda shard: shard.file)}
        self.starts = [0, *itertools.accumulate(shard.n_tokens for shard in self.shards)]
        self.n_tokens = self.starts[-1]

    def without(self, left_out: Collection[TokenFile]) -> "TokenStream":
        rest = TokenStream(self.name, [shard for shard in self.shards if shard.file not in left_out], self.vocabulary)
        rest.tokenizer_name = self.tokenizer_name
        return rest

    # Rows

    def n_rows(self, seq_len: int) -> int:
        return self.n_targets() // seq_len

    def n_targets(self) -> int:
        return max(self.n_tokens - 1, 0)

    def row(self, row: int, seq_len: int) -> np.ndarray:
        """Its seq_len + 1 tokens start on the last of the previous row, so that each is a target exactly once."""
        return self.read(row * seq_len, (row + 1) * seq_len + 1)

    def labels(self, row: int, tokens: np.ndarray) -> np.ndarray:
        """The ids to predict at each of the row's positions."""
        return tokens

    def check_labels(self, vocab_size: int) -> None:
        """Refuse labels that are no ids. A plain stream has none."""

    def n_scored(self, row: int, seq_len: int) -> int:
        """How many of the row's targets count towards the loss."""
        return seq_len

    def document_starts(self, row: int, tokens: np.ndarray, separator_id: int | None) -> np.ndarray:
        """The indices in the row at which a document starts. A separator belongs to the document before it."""
        return np.flatnonzero(tokens == separator_id) + 1

    def read(self, start: int, stop: int, dtype: Any = np.int64) -> np.ndarray:
        """The ids from start to stop, or to the end if that comes first."""
        parts, stop = [], min(stop, self.n_tokens)
        while start < stop:
            index = bisect.bisect_right(self.starts, start) - 1
            shard, count = self.shards[index], min(stop, self.starts[index + 1]) - start
            offset = shard.offset + (start - self.starts[index]) * shard.dtype.itemsize
            parts.append(shard.file.read(offset, shard.dtype, count, dtype))
            start += count
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, dtype), *parts])

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        stop = self.n_tokens if stop is None else stop
        return (self.read(first, min(first + BLOCK_TOKENS, stop)) for first in range(start, stop, BLOCK_TOKENS))

    # Contents

    def examine(self, separator_id: int | None) -> None:
        """Give each file its `contents`. Only a file that no process has examined in its present state is read."""

        def examine_file(file: TokenFile) -> None:
            def fill(folder: Path) -> None:
                examine(file.path, arrays, separator_id, folder, bar.update)
                file.check_unchanged()

            arrays = [(shard.offset, shard.dtype, shard.n_tokens) for shard in self.files[file]]
            file.contents = Contents.load(cached(["contents", file.stamp, repr(arrays), separator_id], fill))

        new = [file for file in self.files if not hasattr(file, "contents")]
        options: Any = {"unit": "B", "unit_scale": True, "delay": 1, "mininterval": 0.1 if sys.stderr.isatty() else 30}
        with (
            tqdm(desc=f"reading {self.name} once", total=sum(file.stamp[1] for file in new), **options) as bar,
            ThreadPoolExecutor(usable_cores()) as pool,
        ):
            list(pool.map(examine_file, new))

    def span(self) -> Span:
        """It is equal for the same ids in any dtype and any division into files."""
        return functools.reduce(Span.followed_by, (file.contents.ids for file in self.files), Span())

    @functools.cached_property
    def key(self) -> str:
        """The name under which runs and their branches record this source. `checksum` is what proves it unchanged."""
        checksums = "".join(shard.sha256 for shard in self.shards)

        def of_some_windows() -> str:
            windows = [(0, self.n_tokens)]
            if self.n_tokens > NAME_WINDOWS * WINDOW_TOKENS:
                starts = ((self.n_tokens - WINDOW_TOKENS) * i // (NAME_WINDOWS - 1) for i in range(NAME_WINDOWS))
                windows = [(start, start + WINDOW_TOKENS) for start in starts]
            ids = b"".join(self.read(*window).tobytes() for window in windows)
            return hashlib.sha256(f"{self.n_tokens} {checksums}".encode() + ids).hexdigest()

        return self.with_labels(remembered(["key", self.span(), checksums], of_some_windows))

    def checksum(self) -> str:
        """A checksum of all ids and labels. The key already covers the checksums in a manifest."""
        return self.key if self.shards[0].sha256 else self.with_labels(files.checksum(self.span()))

    def sha256_of_ids(self) -> str:
        """By this the scores of all runs on a validation set are known to be comparable."""

        def compute() -> str:
            hasher = hashlib.sha256()
            for ids in self.blocks():
                hasher.update(ids.astype("<u4").data)
            return hasher.hexdigest()

        return remembered(["sha256", self.span()], compute)

    def with_labels(self, checksum: str) -> str:
        """Extend a checksum of the ids to cover the labels. A plain stream has none."""
        return checksum
