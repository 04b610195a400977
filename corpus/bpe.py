"""A byte-level BPE of the corpus's own. A small model spends most of its work on a large vocabulary's rows."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from corpus.documents import pieces
from corpus.inputs import TRAINED_ON, Input
from corpus.readers import read_blocks
from corpus.shards import FORMAT_VERSION, TOKENIZER
from support import files
from support.messages import UserError, import_extra, notice

END_OF_TEXT = "<|endoftext|>"
SMALLEST, LARGEST = 257, 1 << 20
MAX_CHARS = 1 << 28


def train_tokenizer(inputs: list[Input], size: int, field: str, held_out: float, skip_bad: bool, out: Path) -> Path:
    """Returns its folder below `out`. One that is there already, from the same inputs, is kept."""
    tokenizers, transformers = (import_extra(name, "--train_tokenizer") for name in ("tokenizers", "transformers"))
    listing = [(os.path.realpath(source.name), source.size, source.mtime_ns) for source in inputs]
    identity = {"vocab_size": size, "inputs": hashlib.sha256(repr((listing, field, held_out)).encode()).hexdigest()}
    folder, partial = out / TOKENIZER, out / f".{TOKENIZER}.partial"
    out.mkdir(parents=True, exist_ok=True)
    with files.lock(out):
        if folder.exists() or (out / "train").exists():
            try:
                same = identity.items() <= files.read_json(folder / TRAINED_ON, FORMAT_VERSION).items()
            except (OSError, ValueError):
                same = False
            if not same:
                raise UserError(
                    f"{out} has another tokenizer, or one of other inputs: delete it, or choose another --out"
                )
            return folder

        notice(f"training a tokenizer of {size:,} ids")
        backend, byte_level = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
        backend.pre_tokenizer, backend.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=size, special_tokens=[END_OF_TEXT], initial_alphabet=byte_level.alphabet(), show_progress=False
        )
        # A corpus of a few documents holds out its tail instead, and may have none on the training side of the hash.
        texts = list(_texts(inputs, field, held_out, skip_bad)) or list(_texts(inputs, field, 0, skip_bad))
        backend.train_from_iterator(texts, trainer)
        if backend.get_vocab_size() < size:
            raise UserError(f"the text has merges for only {backend.get_vocab_size():,} ids: lower --train_tokenizer")
        shutil.rmtree(partial, ignore_errors=True)
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_TEXT).save_pretrained(partial)
        files.write_json(partial / TRAINED_ON, {"format_version": FORMAT_VERSION} | identity)
        for path in partial.iterdir():
            files.sync(path)
        files.rename(partial, folder)
    return folder


def _texts(inputs: list[Input], field: str, held_out: float, skip_bad: bool) -> Iterator[str]:
    """The first MAX_CHARS of the documents that won't be held out."""
    left = MAX_CHARS
    for block, _ in (pair for source in inputs for pair in read_blocks(source, field)):
        for piece in pieces(block, field, skip_bad):
            if piece and piece.share >= held_out:
                yield piece.text
                left -= len(piece.text)
        if left <= 0:
            return
