"""Keep validation data out of training, by the hashes that contents.py has taken of every file and document."""

import numpy as np

from kilnlm.corpus.cache import remembered
from kilnlm.corpus.contents import documents
from kilnlm.corpus.stream import TokenStream
from kilnlm.messages import UserError

# Boilerplate and short lines recur in any corpus. Above this share, a validation set was not really held out.
MAX_SHARE_TRAINED_ON = 0.25


def without_copies(source: TokenStream, held_out: list[TokenStream]) -> TokenStream:
    """Leave out the files of a source that have the ids of a validation set or of one of its files."""
    spans = {valid.span() for valid in held_out} | {file.contents.ids for valid in held_out for file in valid.files}
    is_copy = source.span() in spans
    copies = [file for file in source.files if is_copy or file.contents.ids in spans]
    if not copies:
        return source
    if len(copies) == len(source.files):
        raise UserError(
            f"trainset_path: all of {source.name} is validation data too: name other data, or set validset_path=null"
        )
    rest = source.without(copies)
    rest.left_out = [*source.left_out, *(str(file.path) for file in copies)]
    return rest


def share_trained_on(valid: TokenStream, train: list[TokenStream], separator_id: int | None) -> float:
    """The share of a validation set's tokens that are in documents which are also trained on. A large one is refused.

    A set with labels is not searched for: its prompts may recur, and only its answers are scored.
    """
    if separator_id is None or valid.is_labelled:
        return 0.0

    def share_in(sources: list[TokenStream]) -> float:
        key = ["overlap", separator_id, [stream.span() for stream in (valid, *sources)]]
        return remembered(key, lambda: _search(valid, sources))

    # What prepare held out is a fair sample of its corpus, even of one that repeats itself.
    others = [source for source in train if not valid.made_from or source.made_from != valid.made_from]
    if others and share_in(others) > MAX_SHARE_TRAINED_ON:
        raise UserError(
            f"{share_in(others):.0%} of {valid.name} is also in trainset_path, so its loss would be a training loss: "
            "take those documents out of the training data, or let `kilnlm prepare` hold some out"
        )
    return share_in(train)


def _search(valid: TokenStream, sources: list[TokenStream]) -> float:
    hashes, lengths = np.concatenate(list(documents(file.contents for file in valid.files))).T
    wanted, places = np.unique(hashes, return_inverse=True)
    if not len(wanted):
        return 0.0
    is_found = np.zeros(len(wanted), bool)
    for source in sources:
        for spans in documents(file.contents for file in source.files):
            nearest = np.searchsorted(wanted, spans[:, 0]) % len(wanted)
            is_found[nearest[wanted[nearest] == spans[:, 0]]] = True
    return int(lengths[is_found[places]].sum()) / valid.n_tokens
