"""Find validation text among the training files, before either is tokenized."""

import hashlib
from collections.abc import Iterator, Sequence

from kilnlm.corpus.prepare.inputs import Input
from kilnlm.corpus.prepare.readers import read_pieces

OPENING_CHARS = 256


def text_copies(inputs: Sequence[Input], held_out: Sequence[Input]) -> list[int]:
    """The indices of the inputs whose text equals that of a held-out input.

    Only files that start with the same characters are read whole.
    """
    openings = {_opening(source) for source in held_out}
    alike = [index for index, source in enumerate(inputs) if _opening(source) in openings]
    checksums = {_text_checksum(source) for source in held_out} if alike else set()
    return [index for index in alike if _text_checksum(inputs[index]) in checksums]


def _characters(source: Input) -> Iterator[str]:
    """A file's text without white space, so that neither its format nor its line ends hide a copy."""
    if source.kind == "hub":
        yield source.name
        return
    for piece in read_pieces(source, "text", skip_bad=True):
        yield "".join(piece.text.split())


def _opening(source: Input) -> str:
    opening = ""
    for characters in _characters(source):
        opening += characters
        if len(opening) >= OPENING_CHARS:
            break
    return opening[:OPENING_CHARS]


def _text_checksum(source: Input) -> str:
    hasher = hashlib.sha256()
    for characters in _characters(source):
        hasher.update(characters.encode())
    return hasher.hexdigest()
