"""From blocks of input to documents, and from documents to ids. This is the workers' part of prepare."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kilnlm.corpus.tokenizers import Tokenizer, Vocabulary, load_tokenizer, located
from kilnlm.messages import UserError

MAX_RECORD_CHARS = 1 << 26
KEY_CHARS = 1 << 16


@dataclass(frozen=True)
class Piece:
    """A document, or part of a long one."""

    text: str
    share: float  # the document's content_share
    context: str = ""  # the end of the piece before
    last: bool = True


@dataclass(frozen=True)
class BadRecord:
    message: str


@dataclass(frozen=True)
class JsonLines:
    source: str
    first_line: int
    text: str


@dataclass(frozen=True)
class Values:
    source: str
    first_row: int
    values: list[Any]


Block = Piece | BadRecord | JsonLines | Values


@dataclass(frozen=True)
class Encoded:
    """Some pieces' ids, end to end, and for each piece its tokens, bytes and share."""

    ids: np.ndarray
    n_tokens: np.ndarray
    n_bytes: np.ndarray
    shares: np.ndarray
    n_documents: int
    n_skipped: int


def content_share(text: str) -> float:
    """A number in [0, 1) that is the same for copies of a document. Those below valid_fraction are held out."""
    digest = hashlib.blake2b(text[:KEY_CHARS].strip().encode(), digest_size=6).digest()
    return int.from_bytes(digest, "big") / 2**48


def missing_field(field: str, fields: Iterable[str]) -> str:
    return f"no field {field!r}; the fields are {', '.join(map(repr, fields)) or 'none'}. Choose one with --text_field"


def pieces(block: Block, field: str, skip_bad: bool) -> Iterator[Piece | None]:
    """None stands for a record that was skipped."""
    for found in _parse(block, field):
        if isinstance(found, BadRecord) and not skip_bad:
            raise UserError(f"{found.message}. --skip_bad_records would leave it out.")
        yield None if isinstance(found, BadRecord) else found


def _parse(block: Block, field: str) -> Iterator[Piece | BadRecord]:
    if isinstance(block, Piece | BadRecord):
        yield block
        return
    if isinstance(block, JsonLines):
        unit, records = "line", enumerate(block.text.split("\n"), block.first_line)
    else:
        unit, records = "row", enumerate(block.values, block.first_row)
    for number, record in records:
        try:
            text = checked_text(_json_field(record, field) if unit == "line" else record, field)
        except ValueError as error:
            yield BadRecord(f"{block.source}, {unit} {number}: {error}")
        else:
            if text:
                yield Piece(text, content_share(text))


def _json_field(line: str, field: str) -> Any:
    line = checked_text(line, field).removeprefix("\ufeff").strip()  # Files joined with cat keep their BOMs.
    if not line:
        return ""
    if field not in (record := json_object(line)):
        raise ValueError(missing_field(field, record))
    return record[field]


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
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    if not isinstance(text, str):
        raise ValueError(
            f"{field!r} holds {'null' if text is None else f'a value of type {type(text).__name__}'}, not text"
        )
    if len(text) > MAX_RECORD_CHARS:
        raise ValueError(f"the record is over the limit of {MAX_RECORD_CHARS:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("not valid UTF-8") from None
    return text


def encode_blocks(blocks: list[Block], vocabulary: Vocabulary, field: str, skip_bad: bool) -> Encoded:
    tokenizer = load_tokenizer(located(vocabulary).name)
    separator = np.array([tokenizer.vocabulary.eot_id], np.uint32)
    parts: list[np.ndarray] = [separator[:0]]
    good: list[Piece] = []
    n_tokens, n_skipped = [], 0
    for piece in (piece for block in blocks for piece in pieces(block, field, skip_bad)):
        if piece is None:
            n_skipped += 1
            continue
        ids = _encode(piece, tokenizer)
        if not piece.context and tokenizer.vocabulary.start_id not in (None, separator[0]):
            ids = np.concatenate([np.array(tokenizer.vocabulary.start_ids, np.uint32), ids])
        parts += [ids, separator] if piece.last else [ids]
        n_tokens.append(len(ids) + piece.last)
        good.append(piece)
    return Encoded(
        np.concatenate(parts, dtype=np.uint32),
        np.array(n_tokens, np.int64),
        np.array([len(piece.text.encode()) for piece in good], np.int64),
        np.array([piece.share for piece in good]),
        sum(piece.last for piece in good),
        n_skipped,
    )


def _encode(piece: Piece, tokenizer: Tokenizer) -> np.ndarray:
    """Some tokenizers mark the start of a text. Encoded after its context, a later piece gets no such mark."""
    if piece.context:
        before, ids = tokenizer.encode(piece.context), tokenizer.encode(piece.context + piece.text)
        if np.array_equal(ids[: len(before)], before):
            return ids[len(before) :]
    return tokenizer.encode(piece.text)
