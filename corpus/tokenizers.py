"""Tokenizers by name. Each turns text into ids and adds nothing: the caller appends the separator."""

import functools
import hashlib
import itertools
import json
import re
import threading
import unicodedata
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tiktoken
import tiktoken.load
from tiktoken_ext.openai_public import r50k_pat_str

from support.messages import UserError, did_you_mean, first_line, import_extra

GPT2_NAME = "openai-community/gpt2"
GPT2_FILES = f"https://huggingface.co/{GPT2_NAME}/resolve/main"
# Hugging Face's gpt2 and an exported `bytes` give the ids of the built-in ones, so they may be mixed.
KNOWN_DIGESTS = {"9f8411c44d54eb39": "gpt2", "a1d7c30a2508f9f8": "bytes"}
DOWNLOAD_SECONDS = 120


@dataclass(frozen=True)
class Vocabulary:
    """What shards and checkpoints record of their tokenizer."""

    name: str
    size: int
    eot_id: int
    digest: str = ""  # of a Hugging Face vocabulary, which can go by many names and paths

    @property
    def identity(self) -> str:
        return self.digest or self.name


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
        return printable("\n\n".join(self.to_bytes(list(run)).decode(errors="replace") for eot, run in runs if not eot))


def printable(text: str) -> str:
    return "".join(char for char in text if char in "\n\t" or unicodedata.category(char) not in ("Cc", "Cs"))


BUILT_IN = {"bytes": Vocabulary("bytes", 257, 256), "gpt2": Vocabulary("gpt2", 50257, 50256)}


def load_vocabulary(name: str) -> Vocabulary:
    return BUILT_IN.get(name.lower()) or load_tokenizer(name).vocabulary


@functools.cache
def load_tokenizer(name: str) -> Tokenizer:
    if name.lower() == "bytes":
        return Tokenizer(BUILT_IN["bytes"], lambda text: np.frombuffer(text.encode(), np.uint8), bytes)
    if name.lower() in tiktoken.list_encoding_names():
        return _tiktoken(name.lower())
    return _hugging_face(name)


def _hugging_face(name: str) -> Tokenizer:
    transformers = import_extra("transformers", f"the tokenizer {name}, which is none of tiktoken's,")
    folder = Path(name).expanduser()
    source = str(folder.resolve()) if folder.is_dir() else name
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        guess = did_you_mean(name, ["bytes", *tiktoken.list_encoding_names()]) if "/" not in name else ""
        raise UserError(f"cannot load the tokenizer {name}: {first_line(error)} {guess}".strip()) from None
    ids = tokenizer.get_vocab()
    eot = next(filter(None, (tokenizer.eos_token, tokenizer.sep_token, tokenizer.bos_token)), None)
    if eot is None or set(ids) <= set(tokenizer.all_special_tokens):
        raise UserError(f"the tokenizer {name} has no {'vocabulary' if eot else 'end-of-text token'}")

    def encode(text: str) -> np.ndarray:
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        encoded = np.array(tokenizer.encode(text, **options), np.uint32)
        if eot in text and len(eot) > 1 and ids[eot] in encoded:  # It is also an ordinary piece, as T5's is.
            parts = re.split(f"(?<={re.escape(eot[0])})(?={re.escape(eot[1:])})", text)
            return np.concatenate([encode(part) for part in parts])
        return encoded

    digest = hashlib.sha256(json.dumps([sorted(ids.items()), eot]).encode()).hexdigest()[:16]
    vocabulary = Vocabulary(source, max(ids.values()) + 1, ids[eot], KNOWN_DIGESTS.get(digest, digest))
    return Tokenizer(vocabulary, encode, lambda ids: tokenizer.decode(ids, clean_up_tokenization_spaces=False).encode())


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

    def encode(text: str) -> np.ndarray:
        try:
            return encoding.encode_to_numpy(text, disallowed_special=())
        except ValueError:  # Its regex runs out of stack on a million spaces in a row.
            return np.concatenate([encode(text[: len(text) // 2]), encode(text[len(text) // 2 :])])

    return Tokenizer(Vocabulary(name, encoding.n_vocab, encoding.eot_token), encode, encoding.decode_bytes)


def _gpt2() -> tiktoken.Encoding:
    ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(
        vocab_bpe_file=f"{GPT2_FILES}/merges.txt",
        encoder_json_file=f"{GPT2_FILES}/vocab.json",
        vocab_bpe_hash="1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
        encoder_json_hash="196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    )
    special = {"<|endoftext|>": BUILT_IN["gpt2"].eot_id}
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special)
