"""Which row stands at each position of the training stream. Nothing here has state."""

import functools
import hashlib

ROUNDS = 6
MASK = (1 << 64) - 1


def shuffled(index: int, n: int, key: str) -> int:
    """A bijection on range(n): a Feistel network on the next power of 4, repeated until it lands below n."""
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
    digest = hashlib.sha512(key.encode()).digest()
    return tuple(int.from_bytes(digest[8 * i : 8 * i + 8], "little") for i in range(ROUNDS))
