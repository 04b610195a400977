import csv
import math
import os
import statistics
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from kilnlm.settings import KEYS
from kilnlm.study.tuner import best_point, grid, max_runs, tune


def search(loss, lengths, start, **options):
    """Return the best point, and every point that was asked for."""
    asked = []
    losses = tune(lengths, start, lambda points: [asked.append(p) or loss(*p) for p in points], **options)
    return best_point(losses), asked


@pytest.mark.skipif("KILNLM_TEST_DATA" not in os.environ, reason="needs steplaw_dense.csv in KILNLM_TEST_DATA")
def test_replayed_on_published_grids_it_ends_near_the_best_in_few_runs():
    tables = defaultdict(dict)
    with Path(os.environ["KILNLM_TEST_DATA"], "steplaw_dense.csv").open() as file:
        for row in csv.DictReader(file):
            tables[row["n_params"], row["tokens"]][float(row["lr"]), float(row["batch"])] = float(row["loss"])
    hits, runs = [], []
    for table in tables.values():
        lrs, batches = (sorted(set(values)) for values in zip(*table, strict=True))
        losses = defaultdict(lambda: math.inf, {(lrs.index(lr), batches.index(b)): x for (lr, b), x in table.items()})
        for start in [point for point, loss in losses.items() if loss < 4]:
            best, asked = search(lambda *point, losses=losses: losses[point], (len(lrs), len(batches)), start)
            hits.append(losses[best] <= min(table.values()) + 0.005)
            runs.append(len(asked))  # The holes in a table count as runs too.
    print(f"{statistics.fmean(hits):.1%} of {len(hits)} starts, in {statistics.fmean(runs):.1f} runs")
    assert len(hits) == 1730 and statistics.fmean(hits) >= 0.9 and statistics.fmean(runs) <= 15


@given(st.integers(-20, 20), st.integers(-8, 8), st.floats(0.1, 3))
def test_it_finds_the_bottom_of_a_bowl_with_all_its_neighbours(first, second, steepness):
    best, asked = search(lambda x, y: (x - 36 - first) ** 2 + steepness * (y - 36 - second) ** 2, (73, 73), (36, 36))
    x, y = 36 + first, 36 + second
    assert best == (x, y) and {(x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)} <= set(asked)
    assert len(set(asked)) == len(asked)


@pytest.mark.parametrize("too_high", [lambda x: math.inf, lambda x: 500 + abs(x - 36)])
def test_it_gets_out_of_a_start_that_diverges(too_high):
    assert search(lambda x: too_high(x) if x > 27 else (x - 23) ** 2, (73,), (36,))[0] == (23,)


@pytest.mark.parametrize("from_scratch", [True, False])
@pytest.mark.parametrize("loss", [lambda x: -x, lambda x: math.inf, lambda x: 1.0])
def test_it_keeps_to_its_most_runs(loss, from_scratch):
    assert len(search(loss, (1000,), (500,), from_scratch=from_scratch)[1]) <= max_runs(1, from_scratch)


@pytest.mark.parametrize(
    ("name", "start", "around"),
    [
        ("lr", 1e-3, [5e-4, 7.07e-4, 1e-3, 1.41e-3, 2e-3]),
        ("beta2", 0.95, [0.9, 0.9293, 0.95, 0.9646, 0.975]),
        ("batch_size", 3, [1, 2, 3, 4, 6]),
        ("warmup_steps", 0.5, [0.25, 0.354, 0.5, 0.707]),
    ],
)
def test_a_grid_suits_its_key(name, start, around):
    values = grid(start, KEYS[name])
    assert values[values.index(start) - 2 : values.index(start) + 3] == around
