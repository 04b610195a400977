"""Train a byte-level BPE on the corpus. With a large vocabulary, a small model does most of its work in the head."""

import hashlib
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from kilnlm import files
from kilnlm.corpus.prepare.documents import Piece
from kilnlm.corpus.prepare.inputs import Input
from kilnlm.corpus.prepare.preparation import BY_CONTENT, NOTHING, Recipe, choose_split, tail_start
from kilnlm.corpus.prepare.readers import END_OF_TEXT, read_pieces
from kilnlm.corpus.shards import FORMAT_VERSION, TOKENIZER, TRAINED_ON
from kilnlm.files import Lease
from kilnlm.messages import UserError, import_extra, notice
from kilnlm.tokenization import writing_folder

SMALLEST, LARGEST = 257, 1 << 20
MAX_CHARS = 1 << 28


def train_tokenizer(inputs: list[Input], size: int, recipe: Recipe, skip_bad: bool, out: Path) -> Path:
    """Train a tokenizer and return its folder in `out`. One already trained on the same inputs is reused."""
    transformers = import_extra("transformers", "--train_tokenizer")
    listing = [(os.path.realpath(source.name), source.size, source.mtime_ns) for source in inputs]
    checksum = hashlib.sha256(repr((listing, recipe.text_field, recipe.valid_fraction)).encode()).hexdigest()
    identity = {"vocab_size": size, "inputs": checksum, "max_tokens": recipe.max_tokens}
    folder = out / TOKENIZER
    with Lease(out):
        if folder.exists() or (out / "train").exists():
            try:
                recorded = {"max_tokens": recipe.max_tokens} | files.read_json(folder / TRAINED_ON, FORMAT_VERSION)
                same = identity.items() <= recorded.items()
            except (OSError, ValueError):
                same = False
            if not same:
                raise UserError(
                    f"{out} has another tokenizer, or one of other inputs: delete it, or choose another --out"
                )
            return folder

        notice(f"training a tokenizer of {size:,} ids")
        backend = _learn_from_training_part(inputs, size, recipe, skip_bad)
        if backend.get_vocab_size() < size:
            raise UserError(f"the text has merges for only {backend.get_vocab_size():,} ids: lower --train_tokenizer")
        with writing_folder(folder) as partial:
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_TEXT)
            tokenizer.save_pretrained(partial)
            files.write_json(partial / TRAINED_ON, {"format_version": FORMAT_VERSION} | identity)
    return folder


def _learn_from_training_part(inputs: list[Input], size: int, recipe: Recipe, skip_bad: bool) -> Any:
    """Train only on text that prepare will not hold out."""

    def read() -> Iterator[Piece]:
        for source in inputs:
            yield from read_pieces(source, recipe.text_field, skip_bad)

    fraction, max_tokens = recipe.valid_fraction, recipe.max_tokens or math.inf
    split = choose_split(inputs, recipe, skip_bad)
    if split == NOTHING:
        return _learn(_first_chars(read(), MAX_CHARS), size)
    if split == BY_CONTENT:
        backend = _learn(_first_chars((piece for piece in read() if piece.share >= fraction), MAX_CHARS), size)
        before_held_out = itertools.takewhile(lambda piece: piece.share >= fraction, read())
        if _count_tokens(backend, before_held_out, max_tokens) < max_tokens:
            return backend
        # Otherwise --max_tokens ends the corpus before its first held-out document, and prepare takes the tail.

    # The tail is a share of the tokens, so where it starts depends on the tokenizer. Learn from the start of the text,
    # see where the tail would begin, and if that is within what was learned from, try again with less.
    n_chars = int(sum(map(len, _first_chars(read(), MAX_CHARS))) * (1 - fraction))
    while True:
        texts = _first_chars(read(), n_chars)
        backend = _learn(texts, size)
        n_learned = sum(len(backend.encode(text)) + 1 for text in texts)
        enough = min(n_learned / (1 - fraction) + 3, max_tokens)
        n_train = tail_start(int(min(_count_tokens(backend, read(), enough), max_tokens)), fraction)
        if n_learned <= n_train:
            return backend
        n_chars = int(n_chars * n_train / n_learned * 0.99)


def _learn(texts: list[str], size: int) -> Any:
    tokenizers = import_extra("tokenizers", "--train_tokenizer")
    backend, byte_level = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    backend.pre_tokenizer, backend.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END_OF_TEXT], initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    backend.encode_special_tokens = True  # As in prepare, text that spells the separator is text.
    return backend


def _first_chars(found: Iterable[Piece], count: int) -> list[str]:
    texts = []
    for piece in found:
        if count <= 0:
            break
        texts.append(piece.text[:count])
        count -= len(piece.text)
    return texts


def _count_tokens(backend: Any, found: Iterable[Piece], enough: float) -> int:
    """Count tokens, separators included, and stop once there are enough."""
    count = 0
    for piece in found:
        count += len(backend.encode(piece.text))
        if piece.last:
            count += 1
        if count >= enough:
            break
    return count
