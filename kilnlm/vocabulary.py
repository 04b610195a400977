"""What every kind of tokenizer provides, and what shards and checkpoints record of one."""

import itertools
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired

import numpy as np
from typing_extensions import TypedDict


class StoredVocabulary(TypedDict):
    name: str
    size: int
    eot_id: int
    digest: str
    start_id: NotRequired[int | None]
    contents: NotRequired[str | None]


@dataclass(frozen=True)
class Vocabulary:
    """What shards and checkpoints record of their tokenizer."""

    name: str
    size: int
    eot_id: int
    digest: str = ""  # checksum of a Hugging Face tokenizer's pieces and ids. Any other is identified by its name.
    start_id: int | None = None  # the token that its model expects before every text
    contents: str | None = None  # checksum of a whole Hugging Face tokenizer, missing from older shards and runs

    @property
    def start_ids(self) -> list[int]:
        return [] if self.start_id is None else [self.start_id]

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    @property
    def checksum(self) -> str:
        """The most complete checksum that was recorded. To compare two tokenizers, use `matches`."""
        return self.contents or self.digest or self.name

    def matches(self, other: "Vocabulary") -> bool:
        """Whether both are the same tokenizer. For an older record, only the pieces and their ids can be compared."""
        if any(one.digest and not one.contents for one in (self, other)):
            return (self.digest or self.name) == (other.digest or other.name)
        return self.checksum == other.checksum


@dataclass(frozen=True)
class Tokenizer:
    """Converts between text and ids. `encode` adds no special tokens: the caller adds a start token or separator."""

    vocabulary: Vocabulary
    encode: Callable[[str], np.ndarray]
    to_bytes: Callable[[Sequence[int]], bytes]
    save: Callable[[Path], object] | None = None  # writes a Hugging Face tokenizer into a folder

    def text_of(self, ids: np.ndarray) -> bytes:
        """The text that the ids stand for, without separators and start tokens."""
        is_special = np.isin(ids, [self.vocabulary.eot_id, *self.vocabulary.start_ids])
        return self.to_bytes(ids[~is_special].tolist())

    def count_bytes(self, ids: np.ndarray) -> int:
        return len(self.text_of(ids))

    def to_text(self, ids: Sequence[int]) -> str:
        """Decode for a terminal: documents become paragraphs, and control characters are dropped."""
        groups = itertools.groupby(ids, lambda id: id == self.vocabulary.eot_id)
        documents = [self.to_bytes(list(group)) for is_separator, group in groups if not is_separator]
        return printable(b"\n\n".join(documents).decode(errors="replace"))


def printable(text: str) -> str:
    return "".join(char for char in text if char in "\n\t" or unicodedata.category(char) not in ("Cc", "Cs"))


def byte_letters() -> dict[str, int]:
    """Map the letters of a byte-level vocabulary to bytes. A printable byte is itself, and others count from 256."""
    shown = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    others = [byte for byte in range(256) if byte not in shown]
    return {chr(byte): byte for byte in shown} | {chr(256 + i): byte for i, byte in enumerate(others)}
