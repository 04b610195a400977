"""Checks shared by every reader of JSON lines. They raise ValueError, and the caller adds the file and the line."""

import json
from typing import Any

MAX_RECORD_CHARS = 1 << 26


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
