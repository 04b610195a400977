"""plainLM's data: a `datasets` folder whose `input_ids` are rows of seq_len + 1 tokens."""

import bisect
from pathlib import Path
from typing import Any

import numpy as np

from corpus.stream import Shard, TokenStream
from support.messages import UserError, import_extra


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
    shards, lengths, widths = [], [], set()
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
            rows = batch.column("input_ids")
            if not arrow.types.is_integer(getattr(rows.type, "value_type", arrow.null())) or rows.null_count:
                raise UserError(f"{path}: input_ids must be lists of integers, not {rows.type} or null")
            widths |= set(rows.value_lengths().unique().to_pylist())
            ids = rows.flatten().to_numpy(zero_copy_only=False)
            offset = ids.ctypes.data - contents.address
            if not 0 <= offset < contents.size:
                raise UserError(f"{path} is compressed or has null ids: write it again with save_to_disk")
            shards.append(Shard(path, ids.dtype, len(ids), offset))
            if "docs_lengths" in batch.schema.names:
                lengths.append(batch.column("docs_lengths"))
    if len(widths) != 1:
        found = f"from {min(widths)} to {max(widths)} tokens" if widths else "no rows"
        raise UserError(f"{name} must have input_ids of one length, seq_len + 1, but has {found}")
    return ArrowRows(name, shards, widths.pop(), lengths)
