"""Cut each kind of input into blocks. Parsing them is left to the workers."""

import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from kilnlm.corpus.prepare.documents import (
    MAX_RECORD_CHARS,
    BadRecord,
    Block,
    JsonLines,
    Piece,
    Values,
    content_share,
    missing_field,
)
from kilnlm.corpus.prepare.inputs import Input
from kilnlm.messages import UserError, first_line, import_extra

# An unfinished prepare counts its progress in blocks, so these two belong to the format version.
BLOCK_CHARS, BLOCK_ROWS = 1 << 18, 256
CUT_WINDOW, CONTEXT_CHARS = 1 << 16, 256

# The last place where a word ends for every tokenizer that splits its text before merging it.
LAST_WORD_END = re.compile(r".*(?:\S(?= \S)|[^\W_](?=[\n.,\u3001\u3002\uff0c]))", re.DOTALL)
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # Bytes that aren't UTF-8 are decoded as those surrogates.


def read_blocks(source: Input, field: str) -> Iterator[tuple[Block, int]]:
    """Each block, with the bytes of the file that were read up to it."""
    try:
        if source.kind == "hub":
            yield from ((block, 0) for block in _hub(source, field))
            return
        with open(source.name, "rb") as file:
            yield from ((block, file.tell()) for block in READERS[source.kind](source, file, field))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        if "too much memory" in str(error):
            raise UserError(
                f"{source.name} was packed with a window of over 128 MB (zstd --long), which can't be read here. "
                "Repack it: zstd -d --long=31 -c OLD.zst | zstd -o NEW.zst"
            ) from None
        raise UserError(f"cannot read {source.name}: {first_line(error)}") from None


def _decoded(source: Input, file: IO[bytes]) -> IO[str]:
    raw: Any = file
    if source.compression == "gzip":
        raw = gzip.open(file)  # noqa: SIM115
    if source.compression == "zstd":
        raw = import_extra("pyarrow", "reading zstd").CompressedInputStream(file, "zstd")
    return io.TextIOWrapper(raw, encoding="utf-8-sig", errors="surrogateescape")


def _text(source: Input, file: IO[bytes], field: str) -> Iterator[Block]:
    """One document, in pieces that give the tokens that it would give whole."""
    stream, line, pending, context, share = _decoded(source, file), 1, "", "", None
    while text := stream.read(BLOCK_CHARS) + stream.readline(BLOCK_CHARS):
        first, line = line, line + text.count("\n")
        if _is_not_text(text):
            good = []
            for number, content in enumerate(io.StringIO(text), first):
                if found := NOT_TEXT.search(content):
                    what = "a NUL byte, as binary and UTF-16 files have" if found[0] == "\0" else "not valid UTF-8"
                    yield BadRecord(f"{source.name}, line {number}: {what}")
                else:
                    good.append(content)
            text = "".join(good)
        pending += text
        if len(pending) >= BLOCK_CHARS:
            end = LAST_WORD_END.match(pending, len(pending) - CUT_WINDOW)
            cut = end.end() if end else len(pending)
            share = content_share(pending) if share is None else share
            yield Piece(pending[:cut], share, context, last=False)
            pending, context = pending[cut:], pending[cut - CONTEXT_CHARS : cut]
    if pending or context:
        yield Piece(pending, content_share(pending) if share is None else share, context)


def _is_not_text(text: str) -> bool:
    """What NOT_TEXT finds, many times faster."""
    return "\0" in text or len(text.encode(errors="ignore")) != len(text.encode(errors="replace"))


def _jsonl(source: Input, file: IO[bytes], field: str) -> Iterator[Block]:
    stream, line = _decoded(source, file), 1
    while text := stream.read(BLOCK_CHARS) + stream.readline(MAX_RECORD_CHARS + 1):
        yield JsonLines(source.name, line, text)
        line += text.count("\n")
        if not text.endswith("\n"):  # The rest of a line that is over the limit must not pass for a line.
            while (rest := stream.readline(BLOCK_CHARS)) and not rest.endswith("\n"):
                pass
            line += 1


def _parquet(source: Input, file: IO[bytes], field: str) -> Iterator[Block]:
    parquet = import_extra("pyarrow.parquet", "reading Parquet")
    table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    _require(field, table.schema_arrow.names, source)
    return _column(source, table.iter_batches(BLOCK_ROWS, columns=[field], use_threads=False), field)


def _arrow(source: Input, file: IO[bytes], field: str) -> Iterator[Block]:
    ipc = import_extra("pyarrow.ipc", "reading Arrow")
    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    reader = ipc.open_file(file) if has_footer else ipc.open_stream(file)
    _require(field, reader.schema.names, source)
    return _column(source, map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader, field)


def _column(source: Input, batches: Iterable[Any], field: str) -> Iterator[Block]:
    row = 1
    for batch in batches:
        for start in range(0, len(batch), BLOCK_ROWS):
            values = batch.column(field).slice(start, BLOCK_ROWS)
            if "string" in str(values.type) and not values.type.num_fields:
                values = values.cast("large_binary")  # Decoded row by row, so that bad UTF-8 has a row number.
            yield Values(source.name, row, values.to_pylist())
            row += len(values)


def _hub(source: Input, field: str) -> Iterator[Block]:
    name, _, config = source.name.partition(":")
    datasets = import_extra("datasets", f"{source.name} is not a file, and reading it from the hub")
    try:
        records = iter(datasets.load_dataset(name, config or None, split="train", streaming=True))
    except Exception as error:
        raise UserError(f"{source.name} is not a file, and not a data set that loads: {first_line(error)}") from None
    row = 1
    while batch := list(itertools.islice(records, BLOCK_ROWS)):
        _require(field, list(batch[0]), source)
        yield Values(source.name, row, [record.get(field) for record in batch])
        row += len(batch)


def _require(field: str, fields: list[str], source: Input) -> None:
    if field not in fields:
        raise UserError(f"{source.name}: {missing_field(field, fields)}")


READERS = {"text": _text, "jsonl": _jsonl, "parquet": _parquet, "arrow": _arrow}
