"""Which documents make a bank: in training, and in the control of validation."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

from kilnlm.corpus.order import shuffled
from kilnlm.memory.records import Document

T = TypeVar("T")


def drawn_bank(position: int, n_documents: int, size: int, seed: int | None) -> list[int]:
    """Each epoch shuffles all the documents anew, and cuts them into banks."""
    epoch, row = divmod(position, n_documents // size)
    places = range(row * size, (row + 1) * size)
    return [shuffled(place, n_documents, f"banks of {size} {seed} {epoch}") for place in places]


def wrong_banks(banks: list[list[Document]], spare: list[Document]) -> list[list[Document]]:
    """For each bank, as many documents that share no article and no text with it, or all that there are.

    They come from the other banks and then from `spare`. The search starts half of the articles away,
    since a document that names no article counts as one, and its neighbours are likely to be its kin.
    """
    pools = [_articles([one for bank in banks for one in bank]), _articles(spare)]
    articles = list(pools[0].values())
    places = {name: place for place, name in enumerate(pools[0])}
    spares, found, taken = list(pools[1].values()), [], 0
    for bank in banks:
        names, texts = {one.source for one in bank}, {one.text for one in bank}
        far = _from(places[bank[0].source] + len(articles) // 2, articles)
        others = (one for one in itertools.chain(far, _from(taken, spares)) if one[0].source not in names)
        documents = (one for article in others for one in _from(taken, article) if one.text not in texts)
        found.append(list(itertools.islice(documents, len(bank))))
        taken += len(bank)
    return found


def _articles(documents: list[Document]) -> dict[str, list[Document]]:
    articles = defaultdict(list)
    for one in documents:
        articles[one.source].append(one)
    return articles


def _from(start: int, items: Sequence[T]) -> Iterator[T]:
    return (items[(start + step) % len(items)] for step in range(len(items)))
