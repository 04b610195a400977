"""The demo's text: the language reference that ships inside CPython, as bytes."""

import zlib
from pathlib import Path

import numpy as np

from kilnlm.corpus.shards import DTYPES
from kilnlm.corpus.stream import Shard, TokenStream
from kilnlm.tokenization import load_tokenizer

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
    tokenizer = load_tokenizer("bytes")
    texts = [tokenizer.encode("\n\n".join(paragraphs)) for paragraphs in demo_documents()[path] if paragraphs]
    ids = np.concatenate([np.append(text, tokenizer.vocabulary.eot_id) for text in texts]).astype(DTYPES["uint16"])
    shard = Shard(Path(path), ids.dtype, len(ids), max_id=int(ids.max()), content=ids.tobytes())
    return TokenStream(path, [shard], tokenizer.vocabulary, n_bytes=sum(map(len, texts)))
