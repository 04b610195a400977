"""The workers' part of prepare: parse blocks of input into documents, and tokenize them."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from kilnlm.corpus.jsonl import checked_text, json_object
from kilnlm.messages import UserError
from kilnlm.tokenization import load_tokenizer, located
from kilnlm.vocabulary import Tokenizer, Vocabulary

KEY_CHARS = 1 << 16


@dataclass(frozen=True)
class Piece:
    """A document, or part of a long one."""

    text: str
    share: float  # the content_share of the whole document
    context: str = ""  # the end of the previous piece
    last: bool = True  # whether the document ends here


@dataclass(frozen=True)
class BadRecord:
    message: str


@dataclass(frozen=True)
class Records:
    """Consecutive lines of a JSONL file, not yet parsed, or consecutive rows of a table's text column."""

    source: str
    unit: Literal["line", "row"]
    first: int  # the number of the first one in its file
    values: list[Any]


Block = Piece | BadRecord | Records


@dataclass(frozen=True)
class Encoded:
    """The ids of several pieces, end to end, with each piece's number of tokens, number of bytes and share."""

    ids: np.ndarray
    n_tokens: np.ndarray
    n_bytes: np.ndarray
    shares: np.ndarray
    n_documents: int
    n_skipped: int


def content_share(text: str) -> float:
    """Hash a document to a number in [0, 1). Those below valid_fraction are held out, so copies fall on one side."""
    checksum = hashlib.blake2b(text[:KEY_CHARS].strip().encode(), digest_size=6).digest()
    return int.from_bytes(checksum, "big") / 2**48


def missing_field(field: str, fields: Iterable[str]) -> str:
    return f"no field {field!r}; the fields are {', '.join(map(repr, fields)) or 'none'}. Choose one with --text_field"


def pieces(block: Block, field: str, skip_bad: bool) -> Iterator[Piece | None]:
    """Yield the pieces of a block, and None for each bad record that is skipped."""
    for found in _parse(block, field):
        if isinstance(found, BadRecord) and not skip_bad:
            raise UserError(f"{found.message}. --skip_bad_records would leave it out.")
        yield None if isinstance(found, BadRecord) else found


def _parse(block: Block, field: str) -> Iterator[Piece | BadRecord]:
    if isinstance(block, Piece | BadRecord):
        yield block
        return
    for number, record in enumerate(block.values, block.first):
        try:
            text = checked_text(_json_field(record, field) if block.unit == "line" else record, field)
        except ValueError as error:
            yield BadRecord(f"{block.source}, {block.unit} {number}: {error}")
        else:
            if text:
                yield Piece(text, content_share(text))


def _json_field(line: str, field: str) -> Any:
    line = checked_text(line, field).removeprefix("\ufeff").strip()  # Files joined with cat keep their BOMs.
    if not line:
        return ""
    record = json_object(line)
    if field not in record:
        raise ValueError(missing_field(field, record))
    return record[field]


def encode_blocks(blocks: list[Block], vocabulary: Vocabulary, field: str, skip_bad: bool) -> Encoded:
    """Tokenize the blocks, adding a start token before each document if there is one, and a separator after it."""
    tokenizer = load_tokenizer(located(vocabulary).name)
    separator = np.array([vocabulary.eot_id], np.uint32)
    # A start token that equals the separator is already there, at the end of the previous document.
    start = np.array([id for id in vocabulary.start_ids if id != vocabulary.eot_id], np.uint32)
    found = [piece for block in blocks for piece in pieces(block, field, skip_bad)]
    good = [piece for piece in found if piece]
    encoded = []
    for piece in good:
        parts = [_encode(piece, tokenizer)]
        if not piece.context:
            parts.insert(0, start)
        if piece.last:
            parts.append(separator)
        encoded.append(np.concatenate(parts, dtype=np.uint32))
    return Encoded(
        ids=np.concatenate(encoded) if encoded else np.empty(0, np.uint32),
        n_tokens=np.array([len(ids) for ids in encoded], np.int64),
        n_bytes=np.array([len(piece.text.encode()) for piece in good], np.int64),
        shares=np.array([piece.share for piece in good]),
        n_documents=sum(piece.last for piece in good),
        n_skipped=len(found) - len(good),
    )


def _encode(piece: Piece, tokenizer: Tokenizer) -> np.ndarray:
    """Encode a piece after its context, so that a tokenizer that marks the start of a text does not mark it again."""
    if piece.context:
        before, ids = tokenizer.encode(piece.context), tokenizer.encode(piece.context + piece.text)
        if np.array_equal(ids[: len(before)], before):
            return ids[len(before) :]
    return tokenizer.encode(piece.text)
