"""Tokenized `datasets` folders, like plainLM's: rows of seq_len + 1 `input_ids`, with optional labels and masks."""

import bisect
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from kilnlm.corpus.stream import Shard, TokenStream
from kilnlm.messages import UserError, import_extra, notice

NO_LOSS, BLOCK_TOKENS = -100, 1 << 22
FULL_SCAN_TOKENS = 1 << 26
MASKS = ("attention_mask", "completion_mask", "assistant_masks", "loss_mask")  # A 0 in any of them means no loss.
# Tokenizers also write these columns for each token, but they do not affect what is scored.
IGNORED_COLUMNS = ("position_ids", "token_type_ids", "special_tokens_mask", "word_ids")


class ArrowRows(TokenStream):
    """Rows of a fixed width. They were shuffled when they were made, so they do not overlap and cannot be recut."""

    def __init__(self, name: str, shards: list[Shard], width: int, lengths: list[Any]) -> None:
        super().__init__(name, shards)
        self.width, self._lengths = width, lengths
        self.marks_documents = len(lengths) == len(shards)

    def without(self, paths: Sequence[Path]) -> "ArrowRows":
        return open_arrow_rows(self.name, [path for path in self.by_file() if path not in paths])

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


class Labels(TokenStream):
    """A stream of labels that gives NO_LOSS wherever a mask is 0. `masks` has each shard's mask columns, if any."""

    def __init__(self, name: str, shards: list[Shard], width: int, masks: list[dict[str, Any]]) -> None:
        super().__init__(name, shards)
        self.width, self.masks = width, masks

    def read(self, start: int, stop: int, vocab_size: int | None = None) -> np.ndarray:
        labels = super().read(start, stop, vocab_size)
        stop = start + len(labels)
        for index in range(bisect.bisect_right(self.starts, start) - 1, bisect.bisect_left(self.starts, stop)):
            first, end = max(start, self.starts[index]), min(stop, self.starts[index + 1])
            for column, values in self.masks[index].items():
                mask = values.slice(first - self.starts[index], end - first).to_numpy(zero_copy_only=False)
                self._check(column, mask, first)
                labels[first - start : end - start][mask == 0] = NO_LOSS
        return labels

    def _check(self, column: str, mask: np.ndarray, first: int) -> None:
        if not ((mask == 0) | (mask == 1)).all():
            raise UserError(f"{self.name}: {column} may hold only 0 and 1, since a token is either scored or not")
        after_padding = first + 1 + np.flatnonzero(mask[1:] > mask[:-1])
        if column == "attention_mask" and (after_padding % self.width).any():
            raise UserError(
                f"{self.name}: attention_mask has padding before tokens, which would attend to it: pad on the right"
            )


class LabelledRows(ArrowRows):
    """`labels[i]` is predicted in place of `input_ids[i]`, from the ids before it, as in transformers."""

    def __init__(self, name: str, shards: list[Shard], width: int, lengths: list[Any], labels: Labels) -> None:
        super().__init__(name, shards, width, lengths)
        self._labels, self._rows = labels, range(self.n_tokens // width)
        labels._checksums = self._checksums  # The labels are in the same files as the ids.
        self._counts: Any = None
        # Many data sets have labels that only repeat the ids, and are too large to scan at every start.
        self.is_labelled = not np.array_equal(self._labels.sample(), self.sample())
        if any(labels.masks) and self.n_tokens <= FULL_SCAN_TOKENS:  # A sample can miss rare padding.
            starts = range(0, self.n_tokens, BLOCK_TOKENS)
            self.is_labelled |= any(NO_LOSS in labels.read(start, start + BLOCK_TOKENS) for start in starts)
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
        bad = labels[(labels != NO_LOSS) & ((labels < 0) | (labels >= vocab_size))]
        if len(bad):
            raise UserError(
                f"{self.name} has the label {bad[0]} in row {self._rows[row]}: "
                f"a label is an id below vocab_size ({vocab_size}), or {NO_LOSS} for no loss"
            )
        return labels

    def n_scored(self, row: int, seq_len: int) -> int:
        return int(self._counts[row]) if self.is_labelled else seq_len

    def with_labels(self, checksum: str) -> str:
        if not self.is_labelled:
            return checksum
        return hashlib.sha256((checksum + self._labels_checksum).encode()).hexdigest()

    def _count_scored(self) -> None:
        """Count the scored tokens of each row, and drop rows with none so that no update is empty."""
        counts, hasher, size = [], hashlib.sha256(), max(BLOCK_TOKENS // self.width, 1) * self.width
        for start in range(0, self.n_tokens, size):
            labels = self._labels.read(start, start + size)
            hasher.update(labels.astype("<i4").data)
            counts.append((labels.reshape(-1, self.width)[:, 1:] != NO_LOSS).sum(1, dtype=np.int32))
        self._labels_checksum, scored = hasher.hexdigest(), np.concatenate(counts)
        self._rows, self._counts = np.flatnonzero(scored), scored[scored > 0]  # type: ignore[assignment]
        if not len(self._rows):
            raise UserError(
                f"{self.name} has nothing to score: after each row's first, every label is {NO_LOSS} or masked"
            )
        empty = len(scored) - len(self._rows)
        if empty:
            notice(f"note: {empty:,} of the {len(scored):,} rows of {self.name} have no scored token, and are left out")


def read_arrow(file: IO[bytes]) -> tuple[list[str], Iterable[Any]]:
    """The column names and the record batches of an Arrow file, in either of its two formats."""
    ipc = import_extra("pyarrow.ipc", "reading Arrow")
    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    reader = ipc.open_file(file) if has_footer else ipc.open_stream(file)
    return reader.schema.names, map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader


def has_ids(path: Path) -> bool:
    """Whether an Arrow file holds token ids, as opposed to text."""
    try:
        with path.open("rb") as file:
            return "input_ids" in read_arrow(file)[0]
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def open_arrow_rows(name: str, paths: list[Path]) -> ArrowRows:
    """Open Arrow files as a stream. The ids of a record batch are contiguous, so each batch becomes a shard."""
    arrow = import_extra("pyarrow", "reading Arrow rows")
    shards: list[Shard] = []
    labels: list[Shard] = []
    masks: list[dict[str, Any]] = []
    lengths, widths, unused = [], set(), set()
    for path in paths:
        contents, batches = _map_batches(path, arrow)
        for batch in batches:
            if "input_ids" not in batch.schema.names:
                columns = ", ".join(batch.schema.names)
                raise UserError(f"{path} has no input_ids, only {columns}: `kilnlm prepare` makes tokens from text")
            shards.append(_column_as_shard(batch, "input_ids", path, contents, arrow))
            widths.update(batch.column("input_ids").value_lengths().unique().to_pylist())
            # A label that is not a list is a class label from some other task.
            if "labels" in batch.schema.names and hasattr(batch.column("labels").type, "value_type"):
                labels.append(_column_as_shard(batch, "labels", path, contents, arrow))
                widths.update(batch.column("labels").value_lengths().unique().to_pylist())
            if "docs_lengths" in batch.schema.names:
                lengths.append(batch.column("docs_lengths"))
            masks.append(_masks(batch, path, arrow))
            unused |= set(batch.schema.names) - {"input_ids", "docs_lengths", *masks[-1]}
    if len(widths) != 1:
        found_lengths = f"from {min(widths)} to {max(widths)} tokens" if widths else "no rows"
        columns = "input_ids and labels" if labels else "input_ids"
        raise UserError(f"{name} must have {columns} of one length, seq_len + 1, but has {found_lengths}")
    if labels and len(labels) != len(shards):
        raise UserError(f"{name} has labels in only some of its files")
    width = widths.pop()
    if labels or any(masks):
        stream: ArrowRows = LabelledRows(name, shards, width, lengths, Labels(name, labels or shards, width, masks))
    else:
        stream = ArrowRows(name, shards, width, lengths)
    stream.unused_columns = sorted(unused - {"labels"} if labels else unused)
    return stream


def _map_batches(path: Path, arrow: Any) -> tuple[Any, list[Any]]:
    """Map a file into memory, and return its buffer and its record batches that have rows."""
    try:
        with arrow.memory_map(str(path)) as file:
            contents = file.read_buffer()
        return contents, [batch for batch in arrow.ipc.open_stream(contents) if len(batch)]
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _masks(batch: Any, path: Path, arrow: Any) -> dict[str, Any]:
    """Return the flattened mask columns. An unknown column with a number per token might be a mask, and is refused."""
    masks, widths = {}, batch.column("input_ids").value_lengths().to_numpy()
    for column in batch.schema.names:
        if column in ("input_ids", "labels", "docs_lengths", *IGNORED_COLUMNS):
            continue
        rows = batch.column(column)
        is_list = hasattr(rows, "value_lengths")
        has_numbers = is_list and arrow.types.is_primitive(rows.type.value_type)
        is_per_token = has_numbers and np.array_equal(rows.value_lengths().to_numpy(zero_copy_only=False), widths)
        if column in MASKS:
            if not is_per_token or rows.flatten().null_count:
                raise UserError(f"{path}: {column} must have a 0 or a 1 for each of input_ids")
            masks[column] = rows.flatten()
        elif is_per_token:
            raise UserError(
                f"{path} has the column {column}, with a number for each token. If that says what to score, rename it "
                "to labels (ids, or -100) or loss_mask (1 or 0). If not, remove it."
            )
    return masks


def _column_as_shard(batch: Any, column: str, path: Path, contents: Any, arrow: Any) -> Shard:
    """Find where a column's values are in the file, so that they can be read without Arrow."""
    rows = batch.column(column)
    if not arrow.types.is_integer(getattr(rows.type, "value_type", arrow.null())) or rows.null_count:
        raise UserError(f"{path}: {column} must be lists of integers, not {rows.type} or null")
    ids = rows.flatten().to_numpy(zero_copy_only=False)
    offset = ids.ctypes.data - contents.address
    if not 0 <= offset < contents.size:
        raise UserError(f"{path} is compressed or has null {column}: write it again with save_to_disk")
    return Shard(path, ids.dtype, len(ids), offset)
