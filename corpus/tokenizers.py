"""Tokenizers by name. Each turns text into ids and adds nothing: the caller appends the separator."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import tiktoken
import tiktoken.load
from tiktoken_ext.openai_public import r50k_pat_str

from experiment.messages import UserError, did_you_mean

GPT2_FILES = "https://huggingface.co/openai-community/gpt2/resolve/main"
DOWNLOAD_SECONDS = 120


@dataclass(frozen=True)
class Vocabulary:
    """What shards and checkpoints record of their tokenizer."""

    name: str
    size: int
    eot_id: int


@dataclass(frozen=True)
class Tokenizer:
    vocabulary: Vocabulary
    encode: Callable[[str], np.ndarray]
    to_bytes: Callable[[Sequence[int]], bytes]

    def count_bytes(self, ids: np.ndarray) -> int:
        return len(self.to_bytes(ids[ids != self.vocabulary.eot_id].tolist()))

    def to_text(self, ids: Sequence[int]) -> str:
        """For a terminal: documents become paragraphs, and control characters are dropped."""
        runs = itertools.groupby(ids, lambda id: id == self.vocabulary.eot_id)
        text = "\n\n".join(self.to_bytes(list(run)).decode(errors="replace") for eot, run in runs if not eot)
        return "".join(char for char in text if char.isprintable() or char in "\n\t")


BUILT_IN = {"bytes": Vocabulary("bytes", 257, 256), "gpt2": Vocabulary("gpt2", 50257, 50256)}


def load_vocabulary(name: str) -> Vocabulary:
    return BUILT_IN.get(name.lower()) or load_tokenizer(name).vocabulary


@functools.cache
def load_tokenizer(name: str) -> Tokenizer:
    if name.lower() == "bytes":
        return Tokenizer(BUILT_IN["bytes"], lambda text: np.frombuffer(text.encode(), np.uint8), bytes)
    if name.lower() in tiktoken.list_encoding_names():
        return _tiktoken(name.lower())
    raise UserError(f"unknown tokenizer {name}; {did_you_mean(name, ['bytes', *tiktoken.list_encoding_names()])}")


def _tiktoken(name: str) -> Tokenizer:
    loading: Future[tiktoken.Encoding] = Future()

    def load() -> None:
        try:
            loading.set_result(_gpt2() if name == "gpt2" else tiktoken.get_encoding(name))
        except Exception as error:
            loading.set_exception(error)

    # tiktoken downloads with no timeout, which hangs for ever on a node behind a firewall.
    threading.Thread(target=load, daemon=True).start()
    try:
        encoding = loading.result(DOWNLOAD_SECONDS)
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot download the {name} vocabulary ({type(error).__name__}). Run this once on a machine with "
            "internet access, with TIKTOKEN_CACHE_DIR set to a folder that both machines see."
        ) from None
    return Tokenizer(
        Vocabulary(name, encoding.n_vocab, encoding.eot_token),
        lambda text: encoding.encode_to_numpy(text, disallowed_special=()),
        encoding.decode_bytes,
    )


def _gpt2() -> tiktoken.Encoding:
    ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(
        vocab_bpe_file=f"{GPT2_FILES}/merges.txt",
        encoder_json_file=f"{GPT2_FILES}/vocab.json",
        vocab_bpe_hash="1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
        encoder_json_hash="196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    )
    special = {"<|endoftext|>": BUILT_IN["gpt2"].eot_id}
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special)
