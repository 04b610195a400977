"""Cut each kind of input into blocks, which the workers parse."""

import contextlib
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from kilnlm.corpus.cache import remembered
from kilnlm.corpus.jsonl import MAX_RECORD_CHARS, json_object
from kilnlm.corpus.prepare.documents import BadRecord, Block, Piece, Records, content_share, missing_field, pieces
from kilnlm.corpus.prepare.inputs import Input
from kilnlm.messages import UserError, first_line, import_extra

# An unfinished prepare counts its progress in blocks, so changing these two needs a new format version.
BLOCK_CHARS, BLOCK_ROWS = 1 << 18, 256
CUT_WINDOW, CONTEXT_CHARS = 1 << 16, 256
TABLE_ROWS = 4096
END_OF_TEXT = "<|endoftext|>"
MASKS = ("attention_mask", "completion_mask", "assistant_masks", "loss_mask")  # A 0 in any of them means no loss.

# Matches up to the last point at which every tokenizer that splits text into words would also split it.
LAST_WORD_END = re.compile(r".*(?:\S(?= \S)|[^\W_](?=[\n.,\u3001\u3002\uff0c]))", re.DOTALL)
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # Bytes that aren't UTF-8 are decoded as those surrogates.


def read_blocks(source: Input, field: str) -> Iterator[tuple[Block, int]]:
    """Yield each block of an input, with the number of bytes of the file read so far."""
    with _opened(source) as file:
        yield from ((block, file.tell()) for block in READERS[source.kind](source, file, field))


@contextlib.contextmanager
def _opened(source: Input) -> Iterator[IO[bytes]]:
    try:
        with io.BytesIO() if source.kind == "hub" else open(source.name, "rb") as file:
            yield file
    except (OSError, EOFError, ValueError, zlib.error) as error:
        if "too much memory" in str(error):
            raise UserError(
                f"{source.name} was packed with a window of over 128 MB (zstd --long), which can't be read here. "
                "Repack it: zstd -d --long=31 -c OLD.zst | zstd -o NEW.zst"
            ) from None
        raise UserError(f"cannot read {source.name}: {first_line(error)}") from None


def read_pieces(source: Input, field: str, skip_bad: bool) -> Iterator[Piece]:
    """Read and parse an input in this process, for code that needs only its start or doesn't tokenize it."""
    for block, _ in read_blocks(source, field):
        yield from filter(None, pieces(block, field, skip_bad))


def read_table(source: Input) -> Iterator[Any]:
    """Yield all columns of an input that has rows, as Arrow's record batches."""
    arrow = import_extra("pyarrow", "reading a table of tokens")
    with _opened(source) as file:
        if source.kind in ("parquet", "arrow"):
            yield from _parquet_file(file).iter_batches(TABLE_ROWS) if source.kind == "parquet" else arrow_batches(file)
            return
        records = _records(source, file)
        while rows := list(itertools.islice(records, TABLE_ROWS)):
            columns = {}
            for name in dict.fromkeys(itertools.chain(*rows)):
                values = [row.get(name) for row in rows]
                firsts = (value[0] for value in values if value and isinstance(value, list))
                # Only lists of numbers are of use, and Arrow would refuse another column with mixed types.
                columns[name] = (
                    values if any(isinstance(first, int | float) for first in firsts) else [None] * len(rows)
                )
            try:
                yield arrow.RecordBatch.from_pydict(columns)
            except (TypeError, OverflowError) as error:
                raise ValueError(error) from None


def column_names(inputs: list[Input]) -> set[str]:
    """The columns of these inputs. Records count by the first of each file, and text has none."""

    def of_one(source: Input) -> list[str]:
        with _opened(source) as file:
            if source.kind in ("parquet", "arrow"):
                return (
                    _parquet_file(file).schema_arrow.names
                    if source.kind == "parquet"
                    else _arrow_reader(file).schema.names
                )
            with contextlib.suppress(ValueError):  # prepare says what is wrong with it.
                return list(next(_records(source, file), {}))
        return []

    tables = [source for source in inputs if source.kind != "text"]
    key = ["columns", [source.stamp() for source in tables]]
    return set(remembered(key, lambda: [*{name for source in tables for name in of_one(source)}]) if tables else ())


def _records(source: Input, file: IO[bytes]) -> Iterator[dict[str, Any]]:
    if source.kind == "hub":
        yield from _hub_records(source)
        return
    for block in _jsonl(source, file, ""):
        for number, line in enumerate(block.values, block.first):
            try:
                if line := line.removeprefix("\ufeff").strip():
                    yield json_object(line)
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None


def _decoded(source: Input, file: IO[bytes]) -> IO[str]:
    """Decompress and decode a file. Invalid bytes become surrogates, so that an error can name their line."""
    raw: Any = file
    if source.compression == "gzip":
        raw = gzip.open(file)  # noqa: SIM115
    if source.compression == "zstd":
        raw = import_extra("pyarrow", "reading zstd").CompressedInputStream(file, "zstd")
    return io.TextIOWrapper(raw, encoding="utf-8-sig", errors="surrogateescape")


def _text(source: Input, file: IO[bytes], field: str) -> Iterator[Block]:
    """Read a file's documents. A long one is cut at the ends of words, so the pieces tokenize as the whole would."""
    pending, context, share, has_markers = "", "", 0.0, False

    def piece(text: str, last: bool) -> Iterator[Piece]:
        if context or (text.strip() if has_markers else text):  # The line end after the last marker is no document.
            yield Piece(text, share if context else content_share(text), context, last)

    stream = _decoded(source, file)  # Dropping it closes the file, so it has to outlive the last piece.
    for text in _valid_text(source, stream):
        if isinstance(text, BadRecord):
            yield text
            continue
        *ended, pending = (pending + text).split(END_OF_TEXT)
        has_markers |= bool(ended)
        for document in ended:
            yield from piece(document, last=True)
            context = ""
        if len(pending) >= BLOCK_CHARS:
            word_end = LAST_WORD_END.match(pending, len(pending) - CUT_WINDOW)
            # A marker has no word's end inside it, but the text so far may end with the start of one.
            started = max(n for n in range(len(END_OF_TEXT)) if pending.endswith(END_OF_TEXT[:n]))
            cut = word_end.end() if word_end else len(pending) - started
            share = share if context else content_share(pending)
            yield Piece(pending[:cut], share, context, last=False)
            pending, context = pending[cut:], pending[cut - CONTEXT_CHARS : cut]
    yield from piece(pending, last=True)


def _valid_text(source: Input, stream: IO[str]) -> Iterator[str | BadRecord]:
    """Yield a file's text in chunks, with a BadRecord in place of each line that is not text."""
    first_line_number = 1
    while chunk := stream.read(BLOCK_CHARS) + stream.readline(BLOCK_CHARS):
        if _is_not_text(chunk):
            good = []
            for number, line in enumerate(io.StringIO(chunk), first_line_number):
                found = NOT_TEXT.search(line)
                if found:
                    what = "a NUL byte, as binary and UTF-16 files have" if found[0] == "\0" else "not valid UTF-8"
                    yield BadRecord(f"{source.name}, line {number}: {what}")
                else:
                    good.append(line)
            yield "".join(good)
        else:
            yield chunk
        first_line_number += chunk.count("\n")


def _is_not_text(text: str) -> bool:
    """Whether NOT_TEXT would match. This is many times faster than the search."""
    return "\0" in text or len(text.encode(errors="ignore")) != len(text.encode(errors="replace"))


def _jsonl(source: Input, file: IO[bytes], field: str) -> Iterator[Records]:
    stream, line = _decoded(source, file), 1
    while text := stream.read(BLOCK_CHARS) + stream.readline(MAX_RECORD_CHARS + 1):
        yield Records(source.name, "line", line, text.split("\n"))
        line += text.count("\n")
        if not text.endswith("\n"):  # Skip the rest of a line that is over the limit.
            while (rest := stream.readline(BLOCK_CHARS)) and not rest.endswith("\n"):
                pass
            line += 1


def _parquet(source: Input, file: IO[bytes], field: str) -> Iterator[Block]:
    table = _parquet_file(file)
    _require_field(field, table.schema_arrow.names, source)
    return _column(source, table.iter_batches(BLOCK_ROWS, columns=[field], use_threads=False), field)


def _parquet_file(file: IO[bytes]) -> Any:
    return import_extra("pyarrow.parquet", "reading Parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def _arrow(source: Input, file: IO[bytes], field: str) -> Iterator[Block]:
    _require_field(field, _arrow_reader(file).schema.names, source)
    return _column(source, arrow_batches(file), field)


def arrow_batches(file: Any) -> Iterable[Any]:
    reader = _arrow_reader(file)
    return map(reader.get_batch, range(reader.num_record_batches)) if hasattr(reader, "get_batch") else reader


def _arrow_reader(file: Any) -> Any:
    """Arrow has two formats, one of which has an index at its end."""
    ipc = import_extra("pyarrow.ipc", "reading Arrow")
    file.seek(0)
    has_index = file.read(6) == b"ARROW1"
    file.seek(0)
    return ipc.open_file(file) if has_index else ipc.open_stream(file)


def _column(source: Input, batches: Iterable[Any], field: str) -> Iterator[Block]:
    row = 1
    for batch in batches:
        for start in range(0, len(batch), BLOCK_ROWS):
            values = batch.column(field).slice(start, BLOCK_ROWS)
            if "string" in str(values.type) and not values.type.num_fields:
                values = values.cast("large_binary")  # Decoded row by row, so that bad UTF-8 has a row number.
            yield Records(source.name, "row", row, values.to_pylist())
            row += len(values)


def _hub_records(source: Input) -> Iterator[dict[str, Any]]:
    name, _, config = source.name.partition(":")
    datasets = import_extra("datasets", f"{source.name} is not a file, and reading it from the hub")
    try:
        return iter(datasets.load_dataset(name, config or None, split="train", streaming=True))
    except Exception as error:
        raise UserError(f"{source.name} is not a file, and not a data set that loads: {first_line(error)}") from None


def _hub(source: Input, file: IO[bytes], field: str) -> Iterator[Block]:
    records, row = _hub_records(source), 1
    while batch := list(itertools.islice(records, BLOCK_ROWS)):
        _require_field(field, list(batch[0]), source)
        yield Records(source.name, "row", row, [record.get(field) for record in batch])
        row += len(batch)


def _require_field(field: str, fields: list[str], source: Input) -> None:
    if field not in fields:
        raise UserError(f"{source.name}: {missing_field(field, fields)}")


READERS: dict[str, Any] = {"text": _text, "jsonl": _jsonl, "parquet": _parquet, "arrow": _arrow, "hub": _hub}
