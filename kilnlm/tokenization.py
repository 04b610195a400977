"""Load tokenizers by name, and recognize them by their contents."""

import contextlib
import dataclasses
import functools
import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import tiktoken
import tiktoken.load
from tiktoken_ext.openai_public import r50k_pat_str

from kilnlm import files
from kilnlm.messages import UserError, notice
from kilnlm.vocabulary import Tokenizer, Vocabulary

GPT2_NAME = "openai-community/gpt2"
GPT2_FILES = f"https://huggingface.co/{GPT2_NAME}/resolve/main"
DOWNLOAD_SECONDS = 120


BUILT_IN = {"bytes": Vocabulary("bytes", 257, 256), "gpt2": Vocabulary("gpt2", 50257, 50256)}


def load_vocabulary(name: str) -> Vocabulary:
    """Describe a tokenizer. A built-in one is not loaded, so this needs no download."""
    return BUILT_IN.get(name.lower()) or load_tokenizer(name).vocabulary


def located(vocabulary: Vocabulary, *folders: Path) -> Vocabulary:
    """Find a recorded tokenizer in one of these folders or at its recorded place, and return it under that name."""
    if not vocabulary.digest:
        return vocabulary
    places = [str(folder.resolve()) for folder in folders if folder.is_dir()] + [vocabulary.name]
    if vocabulary.checksum in BUILT_IN:
        places.append(vocabulary.checksum)
    problems = []
    for place in places:
        try:
            if load_vocabulary(place).matches(vocabulary):
                return dataclasses.replace(vocabulary, name=place)
            problems.append(f"{place} now holds another tokenizer")
        except UserError as error:
            problems.append(str(error))
    raise UserError(f"{'; '.join(problems)}. Set tokenizer to a copy of the one that was at {vocabulary.name}")


def located_if_possible(vocabulary: Vocabulary, *folders: Path) -> Vocabulary:
    """A missing tokenizer is an error only for code that uses it."""
    try:
        return located(vocabulary, *folders)
    except UserError:
        return vocabulary


def keep_copy(vocabulary: Vocabulary, folder: Path, other_copies: Sequence[Path] = ()) -> None:
    """Make `folder` a copy of the tokenizer, for `located` to find when the original has gone."""
    if not vocabulary.digest:
        return
    try:
        source = located(vocabulary, folder, *other_copies).name
    except UserError as error:
        # Training needs only the tokens. A later command that needs the tokenizer reports that it is missing.
        notice(f"note: the run keeps no copy of its tokenizer: {error}")
        return
    if source == str(folder.resolve()) or source in BUILT_IN:
        return
    save = load_tokenizer(source).save
    assert save
    with writing_folder(folder) as partial:
        save(partial)


@contextlib.contextmanager
def writing_folder(folder: Path) -> Iterator[Path]:
    """Give a temporary folder to write into, which replaces `folder` once it is complete and on disk."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    yield partial
    for path in partial.iterdir():
        files.sync(path)
    shutil.rmtree(folder, ignore_errors=True)
    files.rename(partial, folder)


def load_tokenizer(name: str) -> Tokenizer:
    """Load a tokenizer. The result is cached until its folder moves or its files change."""
    folder = files.user_path(name)
    found = [path.stat() for path in (sorted(folder.iterdir()) if folder.is_dir() else [folder]) if path.is_file()]
    stamps = tuple((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in found)
    return _load(name, (folder.resolve(), stamps) if found else None)


@functools.cache
def _load(name: str, stamps: object) -> Tokenizer:
    """`stamps` only serves as part of the cache key."""
    if name.lower() == "bytes":
        return Tokenizer(BUILT_IN["bytes"], lambda text: np.frombuffer(text.encode(), np.uint8), bytes)
    if name.lower() in tiktoken.list_encoding_names():
        return _tiktoken(name.lower())

    from kilnlm.hf_tokenizer import load_hf_tokenizer

    return load_hf_tokenizer(name)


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
