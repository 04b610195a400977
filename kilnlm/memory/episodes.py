"""Choose the documents of each bank, for training and for the wrong-bank control in validation."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

from kilnlm.corpus.order import shuffled
from kilnlm.memory.records import Document

T = TypeVar("T")


def drawn_bank(position: int, n_documents: int, size: int, seed: int | None) -> list[int]:
    """The indices of a training bank's documents. Each epoch shuffles all documents and cuts them into banks."""
    epoch, row = divmod(position, n_documents // size)
    places = range(row * size, (row + 1) * size)
    return [shuffled(place, n_documents, f"banks of {size} {seed} {epoch}") for place in places]


def wrong_banks(banks: list[list[Document]], spare: list[Document]) -> list[list[Document]]:
    """For each bank, choose up to as many documents that share no article and no text with it.

    They come from the other banks, and then from `spare`. The search starts halfway round the articles, because a
    document without a title counts as its own article and its neighbours are probably related to it.
    """
    by_name = _articles([document for bank in banks for document in bank])
    articles, spare_articles = list(by_name.values()), list(_articles(spare).values())
    index_of = {name: index for index, name in enumerate(by_name)}
    controls = []
    offset = 0  # It grows with each bank, so that the controls differ from each other.
    for bank in banks:
        names, texts = {one.source for one in bank}, {one.text for one in bank}
        start = index_of[bank[0].source] + len(articles) // 2
        candidates = itertools.chain(_rotated(start, articles), _rotated(offset, spare_articles))
        unrelated = (article for article in candidates if article[0].source not in names)
        documents = (one for article in unrelated for one in _rotated(offset, article) if one.text not in texts)
        controls.append(list(itertools.islice(documents, len(bank))))
        offset += len(bank)
    return controls


def _articles(documents: list[Document]) -> dict[str, list[Document]]:
    articles = defaultdict(list)
    for one in documents:
        articles[one.source].append(one)
    return articles


def _rotated(start: int, items: Sequence[T]) -> Iterator[T]:
    return (items[(start + step) % len(items)] for step in range(len(items)))
