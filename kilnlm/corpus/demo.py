"""The demo's text: the language reference that ships inside CPython, as bytes."""

import sys
import zlib
from pathlib import Path

import numpy as np

from kilnlm.corpus.cache import cached
from kilnlm.corpus.shards import DTYPES
from kilnlm.corpus.stream import Shard, TokenFile, TokenStream
from kilnlm.tokenization import load_vocabulary

DEMO_PATHS = ("demo:train", "demo:valid")
HELD_OUT_ONE_IN = 20


def demo_documents() -> dict[str, list[list[str]]]:
    """Split each topic's paragraphs between the training and the validation path."""
    from pydoc_data.topics import topics

    seen: set[str] = set()
    documents: dict[str, list[list[str]]] = {path: [[] for _ in topics] for path in DEMO_PATHS}
    for index, topic in enumerate(topics.values()):
        for paragraph in topic.split("\n\n"):
            # Topics quote each other, at times indented or wrapped differently. A copy on the
            # training side would turn the validation loss into a test of memorization.
            words = " ".join(paragraph.split())
            if words and words not in seen:
                seen.add(words)
                held_out = zlib.crc32(words.encode()) % HELD_OUT_ONE_IN == 0
                documents["demo:valid" if held_out else "demo:train"][index].append(paragraph)
    return documents


def open_demo(path: str) -> TokenStream:
    def fill(folder: Path) -> None:
        texts = ["\n\n".join(paragraphs).encode() for paragraphs in demo_documents()[path] if paragraphs]
        ids = [id for text in texts for id in (*text, vocabulary.eot_id)]
        np.array(ids, DTYPES["uint16"]).tofile(folder / "tokens.bin")

    vocabulary = load_vocabulary("bytes")
    file = TokenFile(cached([path, sys.version], fill) / "tokens.bin")
    ids = np.fromfile(file.path, DTYPES["uint16"])
    return TokenStream(path, [Shard(file, ids.dtype, len(ids))], vocabulary, int((ids != vocabulary.eot_id).sum()))
