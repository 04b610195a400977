"""Tables of tokens, like plainLM's: rows of seq_len + 1 `input_ids`, with optional labels and masks.

In an Arrow file a column's values are contiguous within each record batch, so each column is read in place, as a
stream with a shard for each batch. A table in any other container is first copied into Arrow files in the cache.
"""

import bisect
import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kilnlm.corpus.cache import cached
from kilnlm.corpus.prepare.inputs import Input
from kilnlm.corpus.prepare.readers import MASKS, arrow_batches, read_table
from kilnlm.corpus.stream import BLOCK_TOKENS, Shard, TokenFile, TokenStream
from kilnlm.messages import UserError, import_extra, notice

NO_LOSS = -100
# Tokenizers also write these columns for each token, but they do not affect what is scored.
IGNORED_COLUMNS = ("position_ids", "token_type_ids", "special_tokens_mask", "word_ids")
OFFSETS = "the offsets of docs_lengths"
Columns = dict[str, list[Shard]]


class NotInPlace(UserError):
    """A column's values are compressed, or packed into bits."""


class Table(TokenStream):
    """Its rows were shuffled when they were made, so they do not overlap and cannot be recut.

    `labels[i]` is predicted in place of `input_ids[i]`, from the ids before it, as in transformers.
    """

    def __init__(self, name: str, columns: Columns, width: int, unused_columns: list[str]) -> None:
        super().__init__(name, columns["input_ids"])
        self.width, self.unused_columns = width, unused_columns
        self._columns = {column: TokenStream(name, shards) for column, shards in columns.items()}
        self.marks_documents = "docs_lengths" in columns
        self._rows: Any = range(self.n_tokens // width)
        if columns.keys() & {"labels", *MASKS}:
            self._take_labels()

    def without(self, left_out: Collection[TokenFile]) -> "Table":
        columns = {column: stream.without(left_out).shards for column, stream in self._columns.items()}
        return Table(self.name, columns, self.width, list(self.unused_columns))

    def n_rows(self, seq_len: int) -> int:
        if seq_len + 1 != self.width:
            raise UserError(f"{self.name} has rows of {self.width} tokens: set seq_len={self.width - 1}")
        return len(self._rows)

    def n_targets(self) -> int:
        return len(self._rows) * (self.width - 1)

    def row(self, row: int, seq_len: int) -> np.ndarray:
        start = int(self._rows[row]) * self.width
        return self.read(start, start + self.width)

    def labels(self, row: int, tokens: np.ndarray) -> np.ndarray:
        start = int(self._rows[row]) * self.width
        return self._read_labels(start, start + self.width) if self.is_labelled else tokens

    def n_scored(self, row: int, seq_len: int) -> int:
        return int(self._n_scored[row]) if self.is_labelled else seq_len

    def document_starts(self, row: int, tokens: np.ndarray, separator_id: int | None) -> np.ndarray:
        if not self.marks_documents:
            return super().document_starts(row, tokens, separator_id)
        row, values = int(self._rows[row]), self._columns["docs_lengths"]
        batch = bisect.bisect_right(self.starts, row * self.width) - 1  # Each has one more offset than rows.
        lengths = values.read(*values.starts[batch] + self._columns[OFFSETS].read(row + batch, row + batch + 2))
        if lengths.sum() != self.width or lengths.min() < 0:
            raise UserError(f"{self.name}: docs_lengths of row {row} don't add up to {self.width}")
        return np.cumsum(lengths)

    def check_labels(self, vocab_size: int) -> None:
        for label, row in self._extreme_labels if self.is_labelled else ():
            if not 0 <= label < vocab_size:
                raise UserError(
                    f"{self.name} has the label {label} in row {row}: "
                    f"a label is an id below vocab_size ({vocab_size}), or {NO_LOSS} for no loss"
                )

    def with_labels(self, checksum: str) -> str:
        return hashlib.sha256((checksum + self._labels_checksum).encode()).hexdigest() if self.is_labelled else checksum

    def _read_labels(self, start: int, stop: int) -> np.ndarray:
        """The labels of whole rows, with NO_LOSS wherever a mask is 0."""
        labels = self._columns.get("labels", self).read(start, stop)
        for column in self._columns.keys() & MASKS:
            mask = self._columns[column].read(start, stop, float)
            if not ((mask == 0) | (mask == 1)).all():
                raise UserError(f"{self.name}: {column} may hold only 0 and 1, since a token is either scored or not")
            if column == "attention_mask" and (np.diff(mask.reshape(-1, self.width)) > 0).any():
                raise UserError(
                    f"{self.name}: attention_mask has padding before tokens, which would attend to it: pad on the right"
                )
            labels[mask == 0] = NO_LOSS
        return labels

    def _take_labels(self) -> None:
        """Rows with nothing to score are dropped, so that no update is empty."""
        folder = cached(["labels", [file.stamp for file in self.files]], self._examine_labels)
        self.is_labelled, self._labels_checksum, self._extreme_labels = json.loads((folder / "labels.json").read_text())
        if not self.is_labelled:
            return
        counts = np.fromfile(folder / "n_scored.bin", "<i4")
        self._rows, self._n_scored = np.flatnonzero(counts), counts[counts > 0]
        if not len(self._rows):
            raise UserError(
                f"{self.name} has nothing to score: after each row's first, every label is {NO_LOSS} or masked"
            )
        if empty := len(counts) - len(self._rows):
            notice(f"note: {empty:,} of the {len(counts):,} rows of {self.name} have no scored token, and are left out")

    def _examine_labels(self, folder: Path) -> None:
        differ, hasher, extremes = False, hashlib.sha256(), [(0, 0)]
        size = max(BLOCK_TOKENS // self.width, 1) * self.width
        with (folder / "n_scored.bin").open("wb") as counts:
            for start in range(0, self.n_tokens, size):
                labels = self._read_labels(start, start + size)
                differ = differ or not np.array_equal(labels, self.read(start, start + size))
                hasher.update(labels.astype("<i4").data)
                counts.write((labels.reshape(-1, self.width)[:, 1:] != NO_LOSS).sum(1, dtype="<i4").tobytes())
                labels[labels == NO_LOSS] = 0
                extremes += [
                    (int(labels[at]), int(start + at) // self.width) for at in (labels.argmin(), labels.argmax())
                ]
        (folder / "labels.json").write_text(json.dumps([differ, hasher.hexdigest(), [min(extremes), max(extremes)]]))


def open_table(name: str, inputs: list[Input]) -> Table:
    arrow = import_extra("pyarrow", "reading a table of tokens")
    columns: Columns = defaultdict(list)
    widths: set[int] = set()
    names: set[str] = set()
    for source in inputs:
        try:
            if source.kind != "arrow" or source.compression:
                raise NotInPlace
            batches = list(_locate_columns(Path(source.name), source.name, arrow))
        except NotInPlace:
            batches = [one for path in _as_arrow(source, arrow) for one in _locate_columns(path, source.name, arrow)]
        for shards, own_widths, own_names in batches:
            widths, names = widths | own_widths, names | own_names
            for column, shard in shards.items():
                columns[column].append(shard)

    if len(widths) != 1 or 0 in widths:
        found = f"from {min(widths)} to {max(widths)} tokens" if widths else "no rows"
        raise UserError(
            f"{name} must have {'input_ids and labels' if 'labels' in columns else 'input_ids'} of one length, "
            f"seq_len + 1, but has {found}. To train on a column of text instead, use `kilnlm prepare`"
        )
    for column in [column for column, shards in columns.items() if len(shards) < len(columns["input_ids"])]:
        if column not in ("docs_lengths", OFFSETS):  # Without those, documents end at the separator.
            raise UserError(f"{name} has {column} in only some of its files")
        del columns[column]
    return Table(name, dict(columns), widths.pop(), sorted(names - columns.keys()))


def _locate_columns(path: Path, name: str, arrow: Any) -> Iterator[tuple[dict[str, Shard], set[int], set[str]]]:
    """For each record batch: where the columns that are read lie, the lengths of their rows, and all columns' names."""

    def locate(column: str, values: Any) -> Shard:
        if values.null_count or not len(values):
            raise UserError(f"{name}: {column} is empty or has nulls")
        array = values.to_numpy(zero_copy_only=False)
        if not 0 <= array.ctypes.data - buffer.address < buffer.size:
            raise NotInPlace(f"{name}: cannot read {column}, which holds {values.type}")
        return Shard(file, array.dtype, len(array), array.ctypes.data - buffer.address)

    try:
        file = TokenFile(path)
        with arrow.memory_map(str(path)) as mapped:
            buffer = mapped.read_buffer()
        for batch in filter(len, arrow_batches(arrow.BufferReader(buffer))):
            used = _columns_to_read(batch, name, arrow)
            lengths = used.pop("docs_lengths", None)
            shards = {column: locate(column, rows.flatten()) for column, rows in used.items()}
            if lengths is not None:
                if not hasattr(lengths, "offsets"):
                    raise NotInPlace(f"{name}: docs_lengths must be lists")
                shards |= {"docs_lengths": locate("docs_lengths", lengths.values), OFFSETS: locate("", lengths.offsets)}
            widths = {width for rows in used.values() for width in rows.value_lengths().unique().to_pylist()}
            yield shards, widths, set(batch.schema.names)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {name}: {error}") from None


def _columns_to_read(batch: Any, name: str, arrow: Any) -> dict[str, Any]:
    """An unknown column with a number for each token might be a mask, so it is refused."""
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    if "input_ids" not in columns:
        raise UserError(f"{name} has no input_ids, only {', '.join(columns)}: name tables of tokens and of text apart")
    # A label that is not a list is a class label from some other task.
    ids = ["input_ids", *(["labels"] if "labels" in columns and hasattr(columns["labels"], "value_lengths") else [])]
    for column, rows in ((column, columns[column]) for column in ids):
        if not arrow.types.is_integer(getattr(rows.type, "value_type", arrow.null())) or rows.null_count:
            raise UserError(f"{name}: {column} must be lists of integers, not {rows.type} or null")
    widths = columns["input_ids"].value_lengths().to_numpy()
    for column in [column for column in columns if column not in (*ids, "docs_lengths", *IGNORED_COLUMNS)]:
        rows = columns[column]
        is_per_token = _has_numbers(rows, arrow) and np.array_equal(rows.value_lengths().to_numpy(False), widths)
        if column in MASKS and not is_per_token:
            raise UserError(f"{name}: {column} must have a 0 or a 1 for each of input_ids")
        if is_per_token and column not in MASKS:
            raise UserError(
                f"{name} has the column {column}, with a number for each token. If that says what to score, rename it "
                "to labels (ids, or -100) or loss_mask (1 or 0). If not, remove it."
            )
    return {column: rows for column, rows in columns.items() if column in (*ids, "docs_lengths", *MASKS)}


def _has_numbers(rows: Any, arrow: Any) -> bool:
    return hasattr(rows, "value_lengths") and arrow.types.is_primitive(rows.type.value_type)


def _as_arrow(source: Input, arrow: Any) -> list[Path]:
    """Copy a table's lists of numbers into the cache. Of its other columns only the names are kept."""

    def plain(rows: Any) -> Any:
        if not _has_numbers(rows, arrow):
            return arrow.nulls(len(rows))
        return rows.cast(arrow.list_(arrow.int8() if rows.type.value_type == arrow.bool_() else rows.type.value_type))

    def fill(folder: Path) -> None:
        notice(f"copying the tokens of {source.name} into {folder.parent}, once")
        batches = (arrow.record_batch([*map(plain, one.columns)], one.schema.names) for one in read_table(source))
        # An Arrow file has one schema, and the records of a JSONL file needn't.
        for index, (schema, alike) in enumerate(itertools.groupby(batches, lambda batch: batch.schema)):
            with arrow.ipc.new_stream(str(folder / f"{Path(source.name).name}.{index:06d}.arrow"), schema) as writer:
                for batch in alike:
                    writer.write_batch(batch)
        if source.stamp() != stamp:
            raise UserError(f"{source.name} changed while it was read: run this again when it is written")

    stamp = source.stamp()
    return sorted(cached(["table", stamp], fill).glob("*.arrow"))
