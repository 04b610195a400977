"""Find validation data among training data, by contents."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kilnlm.corpus.prepare.documents import pieces
from kilnlm.corpus.prepare.inputs import Input
from kilnlm.corpus.prepare.readers import read_blocks
from kilnlm.corpus.stream import DIGEST_BLOCK, PROBE_TOKENS, TokenStream

OPENING_CHARS = 256
SEARCH_TOKENS = 1 << 25  # Every start reads this much of each stream, in well under a second.


def text_copies(inputs: Sequence[Input], held_out: Sequence[Input]) -> list[int]:
    """The indices of the inputs that have the text of one of `held_out`. Only those that open alike are read whole."""
    openings = {_opening(source) for source in held_out}
    alike = [index for index, source in enumerate(inputs) if _opening(source) in openings]
    checksums = {_text_checksum(source) for source in held_out} if alike else set()
    return [index for index in alike if _text_checksum(inputs[index]) in checksums]


def _characters(source: Input) -> Iterator[str]:
    """A file's text without white space, so that neither its format nor its line ends hide a copy."""
    if source.kind == "hub":
        yield source.name
        return
    for block, _ in read_blocks(source, "text"):
        yield from ("".join(piece.text.split()) for piece in pieces(block, "text", skip_bad=True) if piece)


def _opening(source: Input) -> str:
    opening = ""
    for characters in _characters(source):
        opening += characters
        if len(opening) >= OPENING_CHARS:
            break
    return opening[:OPENING_CHARS]


def _text_checksum(source: Input) -> str:
    digest = hashlib.sha256()
    for characters in _characters(source):
        digest.update(characters.encode())
    return digest.hexdigest()


def token_copies(source: TokenStream, held_out: Sequence[TokenStream]) -> list[Path]:
    """The files of `source` that have the ids of a validation set or of one of its files, in whatever format."""
    parts = [part for valid in held_out for part in (valid, *valid.by_file().values())]
    own = source.by_file()
    if any(_same_ids(source, part) for part in parts):
        return list(own)
    return [path for path, file in own.items() if any(_same_ids(file, part) for part in parts)]


def _same_ids(one: TokenStream, other: TokenStream) -> bool:
    return (
        one.n_tokens == other.n_tokens
        and np.array_equal(one.read(0, PROBE_TOKENS), other.read(0, PROBE_TOKENS))
        and one.digest_of_ids() == other.digest_of_ids()
    )


def shares_trained_on(train: Sequence[TokenStream], held_out: Sequence[TokenStream], separator_id: int) -> list[float]:
    """For each validation set, the share of its tokens that lie in documents which are training documents too."""
    if not held_out:
        return []
    documents = [list(_documents(valid, separator_id)) for valid in held_out]
    wanted = {checksum for own in documents for checksum, _ in own}
    found = {checksum for source in train for checksum, _ in _documents(source, separator_id) if checksum in wanted}
    return [
        sum(length for checksum, length in own if checksum in found) / min(valid.n_tokens, SEARCH_TOKENS)
        for valid, own in zip(held_out, documents, strict=True)
    ]


def _documents(stream: TokenStream, separator_id: int) -> Iterator[tuple[bytes, int]]:
    """The checksum and length of each document that ends in the first SEARCH_TOKENS, unless it is empty."""
    digest, length = hashlib.sha256(), 0
    for first in range(0, min(stream.n_tokens, SEARCH_TOKENS), DIGEST_BLOCK):
        ids, start = stream.read(first, first + DIGEST_BLOCK).astype("<u4"), 0
        for end in (np.flatnonzero(ids == separator_id) + 1).tolist():
            digest.update(ids[start:end].data)
            length += end - start
            if length > 1:
                yield digest.digest(), length
            digest, length, start = hashlib.sha256(), 0, end
        digest.update(ids[start:].data)
        length += len(ids) - start
