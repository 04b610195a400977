"""Read JSON lines. The checks raise ValueError, to which a reader adds the file and the line."""

import gzip
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from kilnlm import files
from kilnlm.messages import UserError

T = TypeVar("T")
MAX_RECORD_CHARS, MAX_FILE_CHARS = 1 << 26, 1 << 30
Located = tuple[str, str | dict[str, Any]]  # A record's place in its file, and the record as a line or already parsed.


def read_whole(name: str) -> str:
    """Read a file that may be gzipped. Bytes that aren't UTF-8 are kept, so that an error can name their line."""
    opener: Any = gzip.open if name.lower().endswith(".gz") else open
    try:
        with opener(files.user_path(name), "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(MAX_FILE_CHARS + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {name}: {error}") from None
    if len(text) > MAX_FILE_CHARS:
        raise UserError(f"{name} is over the limit of {MAX_FILE_CHARS:,} characters")
    return text


def lines_of(text: str) -> Iterator[Located]:
    return ((f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def parse_records(name: str, records: Iterable[Located], parse: Callable[[dict[str, Any]], T]) -> list[T]:
    """Give each record of a file to `parse`, with its keys in lower case."""
    parsed = []
    for where, raw in records:
        try:
            record = json_object(checked_text(raw, "the line")) if isinstance(raw, str) else raw
            parsed.append(parse({key.strip().lower(): value for key, value in record.items()}))
        except ValueError as error:
            raise UserError(f"{name}, {where}: {error}") from None
    if not parsed:
        raise UserError(f"{name} holds no records")
    return parsed


def json_object(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (json.JSONDecodeError, RecursionError) as error:
        reason = getattr(error, "msg", "nested too deeply")
        raise ValueError(f"not valid JSON ({reason}); each line must be one whole object") from None
    if not isinstance(record, dict):
        raise ValueError("not a JSON object; each line must be one whole object")
    return record


def checked_text(value: Any, field: str) -> str:
    """Return the value of a record's field if it is valid UTF-8 text within the limit."""
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    if not isinstance(text, str):
        found = "null" if text is None else f"a value of type {type(text).__name__}"
        raise ValueError(f"{field!r} holds {found}, not text")
    if len(text) > MAX_RECORD_CHARS:
        raise ValueError(f"the record is over the limit of {MAX_RECORD_CHARS:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("not valid UTF-8") from None
    return text
