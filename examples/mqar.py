"""Multi-query associative recall (Arora et al., 2023), as Arrow rows with labels.

    python examples/mqar.py    # writes tokens/mqar/<pairs>/train and valid, for examples/mqar.yaml

A row opens with pairs of a key and a value. Later each key comes once more, among random tokens, and only the
prediction that follows it is scored: that key's value, which is not fed back.
"""

import argparse
from pathlib import Path

import datasets
import numpy as np


def one_row(rng: np.random.Generator, pairs: int, length: int, vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
    half, n_slots = vocabulary // 2, length // 2 - pairs
    keys, values = 1 + rng.choice(half - 1, pairs, replace=False), half + rng.choice(half, pairs, replace=False)
    chances = np.arange(1, n_slots + 1) ** -0.99
    places = 2 * pairs + 2 * rng.choice(n_slots, pairs, replace=False, p=chances / chances.sum())
    ids, labels = rng.integers(vocabulary, size=length + 1, dtype=np.int32), np.full(length + 1, -100, np.int32)
    ids[0 : 2 * pairs : 2], ids[1 : 2 * pairs : 2] = keys, values
    ids[places], labels[places + 1] = keys, values
    return ids, labels


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default="tokens/mqar")
    parser.add_argument("--pairs", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--seq_len", type=int, default=64)
    parser.add_argument("--vocab_size", type=int, default=256, help="the paper has 8,192")
    parser.add_argument("--rows", type=int, default=32_000, help="the paper has 100,000; validation gets 3%%")
    args = parser.parse_args()
    if not all(0 < 4 * pairs <= args.seq_len and pairs < args.vocab_size // 2 for pairs in args.pairs):
        parser.error("--pairs must be at most a quarter of --seq_len, and less than half of --vocab_size")
    for pairs in args.pairs:
        rng = np.random.default_rng(pairs)
        for split, n_rows in (("train", args.rows), ("valid", max(3 * args.rows // 100, 1))):
            rows = (one_row(rng, pairs, args.seq_len, args.vocab_size) for _ in range(n_rows))
            ids, labels = map(np.stack, zip(*rows, strict=True))
            datasets.Dataset.from_dict({"input_ids": ids, "labels": labels}).save_to_disk(args.out / f"{pairs}/{split}")
