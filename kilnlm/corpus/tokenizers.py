"""Tokenizers by name. Each turns text into ids and adds nothing: the caller adds any start token, and the separator."""

import dataclasses
import functools
import hashlib
import itertools
import json
import re
import shutil
import tempfile
import threading
import unicodedata
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
import tiktoken.load
from tiktoken_ext.openai_public import r50k_pat_str

from kilnlm import files
from kilnlm.messages import UserError, did_you_mean, first_line, import_extra, notice

GPT2_NAME = "openai-community/gpt2"
GPT2_FILES = f"https://huggingface.co/{GPT2_NAME}/resolve/main"
# Hugging Face's gpt2 and an exported `bytes` give the ids of the built-in ones, so they may be mixed.
KNOWN_DIGESTS = {"9f8411c44d54eb39": "gpt2", "a1d7c30a2508f9f8": "bytes"}
KNOWN_CONTENTS = {"510a3bda0c555a01": "gpt2", "e9bd20ff7c162d7c": "bytes"}
DOWNLOAD_SECONDS = 120
PRIVATE = 0x10FE00


@dataclass(frozen=True)
class Vocabulary:
    """What shards and checkpoints record of their tokenizer."""

    name: str
    size: int
    eot_id: int
    digest: str = ""  # of a Hugging Face tokenizer's pieces and their ids; the name says all about any other
    start_id: int | None = None  # what its model expects in front of every text
    contents: str | None = None  # of a whole Hugging Face tokenizer; older shards and runs don't have it

    @property
    def start_ids(self) -> list[int]:
        return [] if self.start_id is None else [self.start_id]

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    @property
    def checksum(self) -> str:
        """Of the whole tokenizer, or of as much as was recorded. To compare two tokenizers, use `matches`."""
        return self.contents or self.digest or self.name

    def matches(self, other: "Vocabulary") -> bool:
        """Whether both are the same tokenizer. An older record can only be held to its pieces and their ids."""
        if any(one.digest and not one.contents for one in (self, other)):
            return (self.digest or self.name) == (other.digest or other.name)
        return self.checksum == other.checksum


@dataclass(frozen=True)
class Tokenizer:
    vocabulary: Vocabulary
    encode: Callable[[str], np.ndarray]
    to_bytes: Callable[[Sequence[int]], bytes]
    save: Callable[[Path], object] | None = None  # into a folder; one that its name defines needs no copy

    def count_bytes(self, ids: np.ndarray) -> int:
        return len(self.to_bytes(ids[~np.isin(ids, [self.vocabulary.eot_id, *self.vocabulary.start_ids])].tolist()))

    def to_text(self, ids: Sequence[int]) -> str:
        """For a terminal: documents become paragraphs, and control characters are dropped."""
        runs = itertools.groupby(ids, lambda id: id == self.vocabulary.eot_id)
        return printable("\n\n".join(self.to_bytes(list(run)).decode(errors="replace") for eot, run in runs if not eot))


def printable(text: str) -> str:
    return "".join(char for char in text if char in "\n\t" or unicodedata.category(char) not in ("Cc", "Cs"))


BUILT_IN = {"bytes": Vocabulary("bytes", 257, 256), "gpt2": Vocabulary("gpt2", 50257, 50256)}


def load_vocabulary(name: str) -> Vocabulary:
    return BUILT_IN.get(name.lower()) or load_tokenizer(name).vocabulary


def located(vocabulary: Vocabulary, *folders: Path) -> Vocabulary:
    """Named after the first of these folders, or else its recorded place, that holds this very tokenizer."""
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


def keep_copy(vocabulary: Vocabulary, folder: Path) -> None:
    """Make `folder` a copy of the tokenizer, for `located` to find when the original has gone."""
    if not vocabulary.digest:
        return
    try:
        source = located(vocabulary, folder).name
    except UserError as error:
        # Tokens can be trained on without their tokenizer, and whatever needs it later is refused by `located`.
        notice(f"note: the run keeps no copy of its tokenizer: {error}")
        return
    if source == str(folder.resolve()) or source in BUILT_IN:
        return
    save, partial = load_tokenizer(source).save, folder.with_name(f".{folder.name}.partial")
    assert save
    shutil.rmtree(partial, ignore_errors=True)
    save(partial)
    for path in partial.iterdir():
        files.sync(path)
    shutil.rmtree(folder, ignore_errors=True)
    files.rename(partial, folder)


def load_tokenizer(name: str) -> Tokenizer:
    """Loaded once, unless it is a folder that has moved or whose files have changed since."""
    folder = files.user_path(name)
    found = [path.stat() for path in sorted(folder.iterdir()) if path.is_file()] if folder.is_dir() else []
    stamps = tuple((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in found)
    return _load(name, (folder.resolve(), stamps) if found else None)


@functools.cache
def _load(name: str, stamps: object) -> Tokenizer:
    if name.lower() == "bytes":
        return Tokenizer(BUILT_IN["bytes"], lambda text: np.frombuffer(text.encode(), np.uint8), bytes)
    if name.lower() in tiktoken.list_encoding_names():
        return _tiktoken(name.lower())
    return _hugging_face(name)


def _hugging_face(name: str) -> Tokenizer:
    transformers = import_extra("transformers", f"the tokenizer {name}, which is none of tiktoken's,")
    folder = files.user_path(name)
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

    digest = _checksum([sorted(ids.items()), eot])
    # An encoder's tokenizer frames a text with CLS, which is no habit of a language model.
    starts = tokenizer.cls_token is None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    start_id = tokenizer.bos_token_id if starts else None
    contents = _checksum([digest, start_id, _rules(tokenizer, sorted(ids.values()))])
    digest, contents = KNOWN_DIGESTS.get(digest, digest), KNOWN_CONTENTS.get(contents, contents)
    vocabulary = Vocabulary(source, max(ids.values()) + 1, ids[eot], digest, start_id, contents)
    return Tokenizer(vocabulary, encode, functools.partial(_exact_bytes, tokenizer), tokenizer.save_pretrained)


def _checksum(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _rules(tokenizer: Any, ids: list[int]) -> object:
    """All that decides a text's ids and the ids' text, in a form that saving and loading don't change."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        # One that is written in Python has its rules in its files, and shows its options on a text of all its pieces.
        with tempfile.TemporaryDirectory() as folder:
            saved = [files.sha256(Path(name)) for name in tokenizer.save_vocabulary(folder)]
        text = tokenizer.decode(ids, skip_special_tokens=True)
        return saved, tokenizer.encode(text + text.upper(), add_special_tokens=False, verbose=False)
    backend = tokenizer.backend_tokenizer
    # Each saving can move the last bit of a piece's score.
    parts = json.loads(backend.to_str(), parse_float=lambda text: float(np.float32(text)))
    # Special tokens are never looked for in a text, and the post-processor only adds them.
    added = [token for token in parts["added_tokens"] if not token["special"]]
    steps = [_options_in_use(parts[name]) for name in ("normalizer", "pre_tokenizer", "model")]
    return steps, added, backend.decode(ids, skip_special_tokens=False)


def _options_in_use(step: Any) -> Any:
    """Versions of `tokenizers` differ in which unused options they write, and how. Offsets decide no id."""
    if not isinstance(step, dict):
        return step
    options = {key: value for key, value in step.items() if value and key != "trim_offsets"}
    for key in options.keys() & {"normalizers", "pretokenizers"}:
        options[key] = [_options_in_use(inner) for inner in options[key]]
    return options


def byte_letters() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and number the others from 256."""
    shown = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    others = [byte for byte in range(256) if byte not in shown]
    return {chr(byte): byte for byte in shown} | {chr(256 + i): byte for i, byte in enumerate(others)}


def _exact_bytes(tokenizer: Any, ids: Sequence[int]) -> bytes:
    """A tokenizer's own decoder turns a character that is cut in two, and at times its neighbours, into U+FFFD."""
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    if "\ufffd" not in text and "\u2581" not in text:
        return text.encode()
    pieces, letters = tokenizer.convert_ids_to_tokens(list(ids)), byte_letters()
    if tokenizer.convert_tokens_to_string(["a", "\u0120"]) == "a ":
        added = tokenizer.get_added_vocab()
        return b"".join(
            piece.encode() if piece in added else bytes(map(letters.__getitem__, piece)) for piece in pieces
        )
    # A piece that stands for one byte goes through the decoder as a private-use character.
    marked = [chr(PRIVATE + int(p[3:5], 16)) if re.fullmatch("<0x[0-9A-F]{2}>", p) else p for p in pieces]
    chars = tokenizer.convert_tokens_to_string(marked)
    raw = b"".join(bytes([ord(c) - PRIVATE]) if 0 <= ord(c) - PRIVATE < 256 else c.encode() for c in chars)
    return raw.replace("\u2581".encode(), b" ")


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
