"""The order of the training rows, as pure functions of the position in the run."""

import functools
import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction

from kilnlm.identity import Record

ROUNDS = 6
MASK = (1 << 64) - 1


class Mixture:
    """Interleaves sources in proportion to their weights, deterministically.

    Positions are divided between the two halves of the sources by rounding each half's exact share, and then again
    within each half. Each halving can put a source half a row off its exact share, and there is no error whenever all
    shares are whole numbers.
    """

    def __init__(self, weights: Iterable[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._sums = [0, *itertools.accumulate(int(weight * scale) for weight in exact)]

    def locate(self, position: int) -> tuple[int, int]:
        """Return the source at a position, and how many rows it has supplied before it."""
        low, high = 0, len(self._sums) - 1
        while high - low > 1:
            middle, before = (low + high) // 2, self._first_half(position, low, high)
            if self._first_half(position + 1, low, high) > before:
                position, high = before, middle
            else:
                position, low = position - before, middle
        return low, position

    def count(self, source: int, n: int) -> int:
        """How many of the first n positions go to the source."""
        low, high = 0, len(self._sums) - 1
        while high - low > 1:
            middle, first = (low + high) // 2, self._first_half(n, low, high)
            n, low, high = (first, low, middle) if source < middle else (n - first, middle, high)
        return n

    def _first_half(self, n: int, low: int, high: int) -> int:
        """How many of n positions go to the first half of the sources from low to high."""
        part, whole = self._sums[(low + high) // 2] - self._sums[low], self._sums[high] - self._sums[low]
        return (2 * n * part + whole) // (2 * whole)


def rows_read(record: Record, rows_seen: int) -> Counter[str]:
    """Count the rows that a run and its ancestors have taken from each source, by its key."""
    read: Counter[str] = Counter()
    for weights, n in [*record.earlier_data, (record.data.weights, rows_seen)]:
        mixture = Mixture(weights.values())
        read.update({key: mixture.count(source, n) for source, key in enumerate(weights)})
    return read


def shuffled(index: int, n: int, key: str) -> int:
    """Map an index to its place in a shuffle of range(n), without storing the shuffle.

    This is a Feistel network on the next power of 4, applied again until the result is below n.
    """
    half = max(((n - 1).bit_length() + 1) // 2, 2)
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for round_key in _round_keys(key):
            mixed = (right ^ round_key) * 0x9E3779B97F4A7C15 & MASK
            mixed = (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 & MASK
            left, right = right, left ^ mixed >> (64 - half)
        index = left << half | right
        if index < n:
            return index


@functools.lru_cache(256)
def _round_keys(key: str) -> tuple[int, ...]:
    bits = hashlib.sha512(key.encode()).digest()
    return tuple(int.from_bytes(bits[8 * i : 8 * i + 8], "little") for i in range(ROUNDS))
