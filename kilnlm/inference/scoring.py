"""What a task asks of a model, and how its texts become ids, as in lm-eval. likelihood.py has the answers."""

import functools
import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

from kilnlm.vocabulary import Tokenizer

Request = tuple[str, str]  # a context and its continuation
Answer = tuple[float, bool]  # the continuation's log-probability, and whether it is the greedy one
Scores = dict[str, float | None]  # None where a metric has no finite value
Ids = list[int]

SPARE_TOKENS = 256  # A cut in a text can change the few tokens after it, so these are thrown away.


def checksum(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def tokenized(requests: Iterable[Request], tokenizer: Tokenizer, seq_len: int) -> Iterator[tuple[Ids, Ids]]:
    """The last seq_len ids of each context, and the ids of its continuation."""
    vocabulary = tokenizer.vocabulary
    encode = functools.lru_cache(4)(tokenizer.encode)  # An item's choices share their context.

    @functools.lru_cache(1)
    def end_of(context: str) -> str:
        """A tokenizer may need hundreds of bytes for each character, so it is given little more than is used."""
        wanted = seq_len + SPARE_TOKENS
        n_chars = 8 * wanted
        while start := _word_boundary(context, len(context) - n_chars):
            if len(encode(context[start:].rstrip())) >= wanted:
                break
            n_chars *= 2
        return context[start:]

    for whole_context, continuation in requests:
        context = end_of(whole_context)
        before = encode(context.rstrip())  # A space belongs to the word after it.
        after = encode(context + continuation)[len(before) :].tolist() or encode(continuation).tolist()
        ids = vocabulary.start_ids + before[-seq_len:].tolist()
        yield ids[-seq_len:] or [vocabulary.eot_id], after


def _word_boundary(text: str, limit: int) -> int:
    """Where the last stretch of white space before `limit` begins, or 0. Inside a word, a cut could move all tokens."""
    last = max(text.rfind(space, 0, max(limit, 0)) for space in " \n")
    return len(text[: max(last, 0)].rstrip())
