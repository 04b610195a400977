"""SQuAD's sentences with a colour in place of the answer, so that nothing but reading can give it."""

import itertools
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kilnlm.memory.records import Document, read_documents

COLOURS = re.findall(
    r"\w+",
    """amber azure beige black blue bronze brown coral crimson cyan gold green grey indigo ivory khaki
    lilac lime magenta maroon mauve ochre olive orange pink purple red scarlet teal violet white yellow""",
)
MAX_WORDS, COMMON_WORDS = 40, 100
WORD, SENTENCE_END = re.compile(r"\w+"), re.compile(r"(?<=[.!?])\s+(?=[A-Z\"(])")


@dataclass(frozen=True)
class Gap:
    """A sentence without its answer."""

    before: str
    after: str
    question: str
    article: str

    def filled(self, colour: str) -> Document:
        return Document(self.before + colour + self.after, [(self.question, [colour])], self.article)

    def words(self) -> list[str]:
        return WORD.findall(f"{self.before} {self.after} {self.question}".lower())


def read_gaps(path: str) -> list[Gap]:
    """Of the questions whose answer is in their paragraph once, as whole words, and is not in the question."""
    gaps = []
    for paragraph in read_documents(path):
        for question, (answer, *_) in paragraph.questions:
            if paragraph.text.count(answer) != 1 or answer.lower() in question.lower():
                continue
            for sentence in SENTENCE_END.split(paragraph.text):
                parts = re.split(rf"(?<!\w){re.escape(answer)}(?!\w)", sentence)
                if len(parts) == 2 and len(sentence.split()) <= MAX_WORDS:
                    gaps.append(Gap(*parts, question, paragraph.article))
    return [gap for gap in gaps if not set(gap.words()) & set(COLOURS)]


def endless(gaps: list[Gap], rng: random.Random) -> Iterator[Gap]:
    while True:
        yield from rng.sample(gaps, len(gaps))


def renamed(gaps: list[Gap], share: float, rng: random.Random) -> Iterator[Gap]:
    """Without end, and each time with a share of the rarer words swapped, alike in the sentence and the question.

    A few thousand sentences can be learnt by heart, or told apart by topic. These can only be matched.
    """
    counts = Counter(word for gap in gaps for word in gap.words())
    rare = [word for word, _ in counts.most_common()[COMMON_WORDS:]]
    known = set(rare)
    for gap in endless(gaps, rng):
        swaps = {word: rng.choice(rare) for word in gap.words() if word in known and rng.random() < share}

        def swap(found: re.Match, swaps: dict[str, str] = swaps) -> str:
            return swaps.get(found[0].lower(), found[0])

        yield replace(gap, **{name: WORD.sub(swap, getattr(gap, name)) for name in ("before", "after", "question")})


def phrase(gap: Gap, rng: random.Random) -> Gap:
    """A first lesson: the few words around the gap, and some of them for a question."""
    before, after = gap.before.split()[-rng.randint(1, 4) :], gap.after.split()[: rng.randint(1, 4)]
    asked = rng.sample(before + after, min(3, len(before + after)))
    return Gap(" ".join([*before, ""]), " ".join(["", *after]), " ".join(asked) + "?", gap.article)


def choose_banks(gaps: list[Gap], count: int, size: int, rng: random.Random, one_article: bool = False) -> list:
    """Each of sentences from different articles, or else of different sentences from one."""
    articles = defaultdict(list)
    for gap in gaps:
        articles[gap.article].append(gap)
    streams = [endless(own, rng) for own in articles.values()]
    if not one_article:
        return [[next(stream) for stream in rng.sample(streams, size)] for _ in range(count)]
    banks = []
    for stream in itertools.islice(itertools.cycle(streams), count):
        banks.append(bank := [])
        for gap in itertools.islice(stream, 100 * size):
            if len(bank) < size and not any(_same_sentence(gap, other) for other in bank):
                bank.append(gap)
    return banks


def plant(bank: list[Gap], rng: random.Random) -> list[Document]:
    return [gap.filled(colour) for gap, colour in zip(bank, rng.sample(COLOURS, len(bank)), strict=True)]


def _same_sentence(one: Gap, other: Gap) -> bool:
    starts, ends = (sorted([getattr(one, name), getattr(other, name)], key=len) for name in ("before", "after"))
    return starts[1].startswith(starts[0]) and ends[1].endswith(ends[0])
