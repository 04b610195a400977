"""A run's loss curves, thinned as they are read, so that a thousand long runs fit in memory."""

import contextlib
from pathlib import Path

import numpy as np

from experiment.run_files import METRICS, metrics_row

MAX_POINTS, LINES_A_POINT = 300, 8


def read_curves(run: Path) -> dict[str, np.ndarray]:
    """For each loss, rows of step, tokens and loss. A point of the training loss is a mean over several steps."""
    lines: list[bytes] = []
    with contextlib.suppress(OSError):
        lines = (run / METRICS).read_bytes().splitlines()
    chosen = {
        "train/loss": _spread(lines, MAX_POINTS * LINES_A_POINT),
        "valid/loss": _spread([line for line in lines if b'"valid/loss"' in line], MAX_POINTS),
    }
    curves = {}
    for key, some in chosen.items():
        rows = (row for row in map(metrics_row, some) if row and key in row)
        points = np.array([(row["step"], row["tokens"], row[key]) for row in rows]).reshape(-1, 3)
        if len(points) > MAX_POINTS:
            starts = np.linspace(0, len(points), MAX_POINTS + 1).astype(int)
            points = np.add.reduceat(points, starts[:-1]) / np.diff(starts)[:, None]
        curves[key] = points
    return curves


def _spread(lines: list[bytes], count: int) -> list[bytes]:
    return lines if len(lines) <= count else [lines[i] for i in np.linspace(0, len(lines) - 1, count).astype(int)]
