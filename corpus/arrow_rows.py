"""plainLM's data: a `datasets` folder whose `input_ids` are rows of seq_len + 1 tokens, perhaps with `labels`."""

import bisect
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from corpus.stream import Shard, TokenStream
from support.messages import UserError, import_extra, notice

NO_LOSS, BLOCK_TOKENS = -100, 1 << 22


class ArrowRows(TokenStream):
    """The rows were shuffled when they were made, so they share no ends and are never cut anew."""

    def __init__(self, name: str, shards: list[Shard], width: int, lengths: list[Any]) -> None:
        super().__init__(name, shards)
        self.width, self._lengths = width, lengths
        self.marks_documents = len(lengths) == len(shards)

    def n_rows(self, seq_len: int) -> int:
        if seq_len + 1 != self.width:
            raise UserError(f"{self.name} has rows of {self.width} tokens: set seq_len={self.width - 1}")
        return self.n_tokens // self.width

    def n_targets(self) -> int:
        return self.n_tokens - self.n_tokens // self.width

    def first_token(self, row: int, seq_len: int) -> int:
        return row * self.width

    def document_starts(self, row: int, tokens: np.ndarray, separator_id: int | None) -> np.ndarray:
        if not self.marks_documents:
            return super().document_starts(row, tokens, separator_id)
        shard = bisect.bisect_right(self.starts, row * self.width) - 1
        lengths = self._lengths[shard][row - self.starts[shard] // self.width].as_py() or []
        if sum(lengths) != self.width or min(lengths) < 0:
            raise UserError(f"{self.shards[shard].path}: docs_lengths of row {row} don't add up to {self.width}")
        return np.cumsum(lengths)


class LabelledRows(ArrowRows):
    """`labels[i]` is predicted in place of `input_ids[i]`, from the ids before it, as in transformers."""

    def __init__(self, name: str, shards: list[Shard], width: int, lengths: list[Any], labels: list[Shard]) -> None:
        super().__init__(name, shards, width, lengths)
        self._labels, self._rows = TokenStream(name, labels), range(self.n_tokens // width)
        self._counts: Any = None
        # Many data sets have labels that only repeat the ids, and are too large to be read through at each start.
        self.is_labelled = not np.array_equal(self._labels.probe(), self.probe())
        if self.is_labelled:
            self._count_scored()

    def n_rows(self, seq_len: int) -> int:
        return min(super().n_rows(seq_len), len(self._rows))

    def n_targets(self) -> int:
        return len(self._rows) * (self.width - 1)

    def first_token(self, row: int, seq_len: int) -> int:
        return int(self._rows[row]) * self.width

    def document_starts(self, row: int, tokens: np.ndarray, separator_id: int | None) -> np.ndarray:
        return super().document_starts(int(self._rows[row]), tokens, separator_id)

    def labels(self, row: int, tokens: np.ndarray, vocab_size: int) -> np.ndarray:
        start = self.first_token(row, self.width - 1)
        labels = self._labels.read(start, start + self.width)
        if len(bad := labels[(labels != NO_LOSS) & ((labels < 0) | (labels >= vocab_size))]):
            raise UserError(
                f"{self.name} has the label {bad[0]} in row {self._rows[row]}: "
                f"a label is an id below vocab_size ({vocab_size}), or {NO_LOSS} for no loss"
            )
        return labels

    def n_scored(self, row: int, seq_len: int) -> int:
        return int(self._counts[row]) if self.is_labelled else seq_len

    def digest(self, of_ids: bool = False) -> str:
        return self._with_labels(super().digest(of_ids))

    def _sample_hash(self) -> str:
        return self._with_labels(super()._sample_hash())

    def _with_labels(self, digest: str) -> str:
        return hashlib.sha256((digest + self._digest).encode()).hexdigest() if self.is_labelled else digest

    def _count_scored(self) -> None:
        """Rows with nothing to score are left out, so that no update is empty."""
        counts, digest, size = [], hashlib.sha256(), max(BLOCK_TOKENS // self.width, 1) * self.width
        for start in range(0, self.n_tokens, size):
            labels = self._labels.read(start, start + size)
            digest.update(labels.astype("<i4").data)
            counts.append((labels.reshape(-1, self.width)[:, 1:] != NO_LOSS).sum(1, dtype=np.int32))
        self._digest, scored = digest.hexdigest(), np.concatenate(counts)
        self._rows, self._counts = np.flatnonzero(scored), scored[scored > 0]  # type: ignore[assignment]
        if not len(self._rows):
            raise UserError(f"{self.name} has nothing to score: after each row's first, every label is {NO_LOSS}")
        if empty := len(scored) - len(self._rows):
            notice(f"note: {empty:,} of the {len(scored):,} rows of {self.name} have no scored token, and are left out")


def has_ids(path: Path) -> bool:
    arrow = import_extra("pyarrow", "reading Arrow")
    try:
        with arrow.memory_map(str(path)) as file:
            reader = arrow.ipc.open_file if file.read_at(6, 0) == b"ARROW1" else arrow.ipc.open_stream
            file.seek(0)
            return "input_ids" in reader(file).schema.names
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def open_arrow_rows(name: str, paths: list[Path]) -> ArrowRows:
    """Within a record batch the ids lie end to end in the file, so each batch is a shard like any other."""
    arrow = import_extra("pyarrow", "reading Arrow rows")
    shards: list[Shard] = []
    labels: list[Shard] = []
    lengths, widths = [], set()
    for path in paths:
        try:
            with arrow.memory_map(str(path)) as file:
                contents = file.read_buffer()
            batches = [batch for batch in arrow.ipc.open_stream(contents) if len(batch)]
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read {path}: {error}") from None
        for batch in batches:
            if "input_ids" not in batch.schema.names:
                columns = ", ".join(batch.schema.names)
                raise UserError(f"{path} has no input_ids, only {columns}: `kilnlm prepare` makes tokens from text")
            for column, found in (("input_ids", shards), ("labels", labels)):
                if column in batch.schema.names:
                    rows = batch.column(column)
                    if column == "labels" and not hasattr(rows.type, "value_type"):
                        continue  # a class for each row, from some other task
                    found.append(_in_place(rows, column, path, contents, arrow))
                    widths |= set(rows.value_lengths().unique().to_pylist())
            if "docs_lengths" in batch.schema.names:
                lengths.append(batch.column("docs_lengths"))
    if len(widths) != 1:
        found_lengths = f"from {min(widths)} to {max(widths)} tokens" if widths else "no rows"
        columns = "input_ids and labels" if labels else "input_ids"
        raise UserError(f"{name} must have {columns} of one length, seq_len + 1, but has {found_lengths}")
    if labels and len(labels) != len(shards):
        raise UserError(f"{name} has labels in only some of its files")
    if labels:
        return LabelledRows(name, shards, widths.pop(), lengths, labels)
    return ArrowRows(name, shards, widths.pop(), lengths)


def _in_place(rows: Any, column: str, path: Path, contents: Any, arrow: Any) -> Shard:
    if not arrow.types.is_integer(getattr(rows.type, "value_type", arrow.null())) or rows.null_count:
        raise UserError(f"{path}: {column} must be lists of integers, not {rows.type} or null")
    ids = rows.flatten().to_numpy(zero_copy_only=False)
    offset = ids.ctypes.data - contents.address
    if not 0 <= offset < contents.size:
        raise UserError(f"{path} is compressed or has null {column}: write it again with save_to_disk")
    return Shard(path, ids.dtype, len(ids), offset)
