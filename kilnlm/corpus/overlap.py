"""Find validation tokens in the training data, by comparing contents."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kilnlm.corpus.stream import BLOCK_TOKENS, WINDOW_TOKENS, TokenStream
from kilnlm.messages import UserError

SEARCH_TOKENS = 1 << 25  # Every start reads this much of each stream, in well under a second.
# Boilerplate and short lines recur in any corpus. Above this share, a validation set was not really held out.
MAX_SHARE_TRAINED_ON = 0.25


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
        and np.array_equal(one.read(0, WINDOW_TOKENS), other.read(0, WINDOW_TOKENS))
        and one.checksum_of_ids() == other.checksum_of_ids()
    )


def shares_trained_on(
    train: Sequence[TokenStream], held_out: Sequence[TokenStream], separator_id: int | None
) -> dict[str, float]:
    """By each validation set's name, the share of its tokens that are in documents which are also trained on.

    Sets with labels are skipped: their prompts may recur, and only their answers are scored.
    """
    unlabelled = [valid for valid in held_out if not valid.is_labelled]
    if separator_id is None or not unlabelled:
        return {}
    lengths = {valid: list(_documents(valid, separator_id)) for valid in unlabelled}
    wanted = {checksum for documents in lengths.values() for checksum, _ in documents}
    found = {checksum for source in train for checksum, _ in _documents(source, separator_id) if checksum in wanted}
    shares = {}
    for valid, documents in lengths.items():
        n_trained_on = sum(length for checksum, length in documents if checksum in found)
        shares[valid.name] = n_trained_on / min(valid.n_tokens, SEARCH_TOKENS)
    return shares


def refuse_overlap(
    train: list[TokenStream], held_out: list[TokenStream], shares: dict[str, float], separator_id: int | None
) -> None:
    """Refuse validation data inside a training file, which cannot be left out as a whole file can."""
    for valid in held_out:
        # What prepare held out is a fair sample of its corpus, even of one that repeats itself.
        others = [source for source in train if not valid.made_from or source.made_from != valid.made_from]
        share = shares.get(valid.name, 0)
        if share and len(others) < len(train):
            share = shares_trained_on(others, [valid], separator_id)[valid.name]
        if share > MAX_SHARE_TRAINED_ON or any(token_copies(source, [valid]) for source in train):
            part = f"{share:.0%} of {valid.name}" if share > MAX_SHARE_TRAINED_ON else f"a file of {valid.name}"
            raise UserError(
                f"{part} is also in trainset_path, so its loss would be a training loss: take those documents out of "
                "the training data, or let `kilnlm prepare` hold some out"
            )


def _documents(stream: TokenStream, separator_id: int) -> Iterator[tuple[bytes, int]]:
    """Yield the checksum and length of each non-empty document that ends within the first SEARCH_TOKENS."""
    hasher, length = hashlib.sha256(), 0
    for first in range(0, min(stream.n_tokens, SEARCH_TOKENS), BLOCK_TOKENS):
        ids, start = stream.read(first, first + BLOCK_TOKENS).astype("<u4"), 0
        for end in (np.flatnonzero(ids == separator_id) + 1).tolist():
            hasher.update(ids[start:end].data)
            length += end - start
            if length > 1:
                yield hasher.digest(), length
            hasher, length, start = hashlib.sha256(), 0, end
        hasher.update(ids[start:].data)
        length += len(ids) - start
