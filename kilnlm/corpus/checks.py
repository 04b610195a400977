"""Refuse data that does not fit the run's settings, or whose parts do not fit each other."""

import itertools

import numpy as np

from kilnlm.corpus.cache import remembered
from kilnlm.corpus.stream import TokenStream
from kilnlm.messages import UserError
from kilnlm.settings import Settings
from kilnlm.tokenization import load_vocabulary
from kilnlm.vocabulary import Vocabulary

VOCABULARY_PADDING = 257  # A model may have this many more ids than its token files can hold.


def check_start_tokens(streams: list[TokenStream]) -> None:
    """Documents must start in the same way in all training and validation data."""
    starts = {stream.vocabulary.start_id: stream.name for stream in streams if stream.vocabulary}
    if len(starts) > 1:
        raise UserError(f"only one of {' and '.join(starts.values())} has a start token: prepare both again")


def check_separator_occurs(train: list[TokenStream], separator_id: int | None) -> None:
    """Document masking would silently do nothing on a source in which no document follows another."""

    def has_documents(source: TokenStream) -> bool:
        blocks = source.blocks(stop=source.n_tokens - 1)
        return remembered(["separator", source.span(), separator_id], lambda: any(separator_id in b for b in blocks))

    lacking = [source for source in train if not source.marks_documents and not has_documents(source)]
    for source in lacking:
        # One long document may be part of a mixture, if it is certain that this is its separator.
        if len(lacking) == len(train) or not source.vocabulary or source.vocabulary.eot_id != separator_id:
            raise UserError(
                f"the separator {separator_id} never occurs between the tokens of {source.name}, so it is one "
                "document. Set separator_id to the id that ends one, put <|endoftext|> between those of a text file, "
                "or set intra_doc_masking=false"
            )


def check_stream(
    stream: TokenStream, cfg: Settings, vocab_size: int, separator_id: int | None, for_training: bool
) -> None:
    """Check one stream's length, ids and labels against the settings."""
    if stream.n_rows(cfg.seq_len) == 0 and (for_training or stream.n_targets() == 0):
        needed = cfg.seq_len + 1 if for_training else 2
        raise UserError(f"{stream.name} has {stream.n_tokens} token(s), and one row needs {needed}")
    if stream.is_labelled and not for_training and (cfg.valid_tokens or cfg.seq_len) < cfg.seq_len:
        raise UserError(f"valid_tokens is less than one row, so the labels of {stream.name} may leave none to score")
    for shard in stream.shards:
        path, found = shard.file.path, shard.file.contents
        if shard.raw and vocab_size > np.iinfo(shard.dtype).max + VOCABULARY_PADDING:
            raise UserError(f"token_dtype={shard.dtype} can't hold a vocabulary of {vocab_size}: {path} must be wider")
        if found.min_id < 0 or found.max_id >= vocab_size:
            outside = f"the id {found.min_id}" if found.min_id < 0 else f"ids up to {found.max_id}"
            raise UserError(f"{path} has {outside}, but vocab_size is {vocab_size}")
    stream.check_labels(vocab_size)
    if cfg.intra_doc_masking and not stream.marks_documents and separator_id is None:
        raise UserError(f"intra_doc_masking needs the separator of {stream.name}: set tokenizer or separator_id")


def shared_vocabulary(streams: list[TokenStream], cfg: Settings) -> Vocabulary | None:
    """Return the vocabulary that the streams and the tokenizer setting agree on, or None if none names one."""
    known = [(stream.name, stream.vocabulary) for stream in streams if stream.vocabulary]
    names = {stream.tokenizer_name: stream.name for stream in streams if stream.tokenizer_name}
    if cfg.tokenizer:
        known.append(("the tokenizer setting", load_vocabulary(cfg.tokenizer)))
    # datatrove records only a name, which may be a path on another machine, so it is loaded only when needed.
    settings_need_it = not cfg.vocab_size or (cfg.intra_doc_masking and cfg.separator_id is None)
    if len(names) > 1 or (not cfg.tokenizer and (known or settings_need_it)):
        for name, where in names.items():
            try:
                known.append((where, load_vocabulary(name)))
            except UserError as error:
                raise UserError(
                    f"{where} was made with {name}, so set tokenizer to where that is now: {error}"
                ) from None
    for (first, one), (second, other) in itertools.combinations(known, 2):
        if not one.matches(other):
            raise UserError(f"tokenizers differ: {first} has {one.name}, {second} has {other.name}")
    return known[0][1] if known else None
