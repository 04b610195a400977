"""The order of the training rows, as pure functions of the position in the run."""

import functools
import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from kilnlm.identity import Record, Weights, mixture_checksum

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


@dataclass(frozen=True)
class Stretch:
    """Consecutive stages with the same data and length of rows.

    Sources are always shuffled in rows of the top-level seq_len, and a shorter row is a piece of one. So no token comes
    twice in an epoch, however the length changes.
    """

    first_row: int  # The value of rows_seen at its start.
    seq_len: int
    pieces: int  # How many of its rows one full row gives.
    weights: Weights
    position: int  # Its first full row's place in the stream of this mixture.
    earlier: list[tuple[Weights, int]]  # Each mixture that was read before, with its number of full rows.

    def history(self, rows_seen: int) -> list[tuple[Weights, int]]:
        """`earlier`, and then what has been read of this mixture. A full row that has been begun counts as read."""
        return [*self.earlier, (self.weights, self.position - (self.first_row - rows_seen) // self.pieces)]


def stretches(record: Record) -> list[Stretch]:
    """A stage with another mixture starts a new stream of rows, just as a branch on other data does."""
    cfg = record.settings
    found: list[Stretch] = []
    step, rows_seen = 0, 0
    if record.inherited and cfg.stages:
        step, rows_seen = record.inherited[0], record.inherited[1] - sum(n for _, n in record.earlier_data)
    history = [*record.earlier_data, (record.data.weights_of(cfg.stage_at(step).trainset_path), rows_seen)]
    for stage in (stage for stage in cfg.timeline if stage.end > step):
        weights = record.data.weights_of(stage.trainset_path)
        earlier, position = continuing(history, weights)
        if not found or earlier != found[-1].earlier or stage.seq_len != found[-1].seq_len:
            found.append(Stretch(rows_seen, stage.seq_len, cfg.seq_len // stage.seq_len, weights, position, earlier))
        rows_seen += stage.n_steps(step, stage.end) * stage.batch_size
        history = found[-1].history(rows_seen)
    return found


def stretch_at(all_stretches: list[Stretch], rows_seen: int) -> Stretch:
    return next(one for one in reversed(all_stretches) if one.first_row <= rows_seen)


def continuing(history: list[tuple[Weights, int]], weights: Weights) -> tuple[list[tuple[Weights, int]], int]:
    """The earlier mixtures and the first position, for reading on with these weights."""
    is_same = mixture_checksum(history[-1][0]) == mixture_checksum(weights)
    return (history[:-1], history[-1][1]) if is_same else (history, 0)


def rows_read(history: list[tuple[Weights, int]]) -> Counter[str]:
    """Count the full rows that have been taken from each source, by its key."""
    read: Counter[str] = Counter()
    for weights, n in history:
        mixture = Mixture(weights.values())
        read.update({key: mixture.count(source, n) for source, key in enumerate(weights)})
    return read


def rows_of_whole_run(record: Record, step: int, rows_seen: int) -> Counter[str]:
    """The full rows that a run at this step, and its ancestors, will have taken from each source by its end."""
    at_end = rows_seen + record.settings.rows_in(step, record.settings.steps_budget)
    return rows_read(stretch_at(stretches(record), at_end).history(at_end))


def most_epochs(record: Record) -> float:
    """How often a run and its ancestors go through the source that they repeat most, by the end of the budget."""
    step, rows = (record.inherited[0], record.inherited[1]) if record.inherited else (0, 0)
    read = rows_of_whole_run(record, step, rows - sum(n for _, n in record.earlier_data))
    return max(read[key] / record.data.source_rows.get(key, record.data.n_rows or 1) for key in record.data.keys)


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
