"""Exact match and F1 as SQuAD defines them, and ROUGE-L. Each takes the best reference."""

import re
import string
from collections import Counter

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def score(answer: str, references: list[str]) -> dict[str, float]:
    ours, words = _normal(answer), _words(answer)
    return {
        "exact_match": max(float(ours == _normal(text)) for text in references),
        "f1": max(_f((Counter(ours) & Counter(other)).total(), ours, other) for other in map(_normal, references)),
        "rouge_l": max(_f(_common_subsequence(words, other), words, other) for other in map(_words, references)),
    }


def _normal(text: str) -> list[str]:
    return [word for word in text.lower().translate(NO_PUNCTUATION).split() if word not in ("a", "an", "the")]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def _f(shared: int, ours: list[str], theirs: list[str]) -> float:
    return 2 * shared / (len(ours) + len(theirs)) if ours or theirs else 1.0


def _common_subsequence(ours: list[str], theirs: list[str]) -> int:
    lengths = [0] * (len(theirs) + 1)
    for word in ours:
        before = lengths.copy()
        for index, other in enumerate(theirs):
            lengths[index + 1] = before[index] + 1 if word == other else max(lengths[index], before[index + 1])
    return lengths[-1]
