"""A run's curves, thinned as they are read, so that long runs fit in memory."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kilnlm.run_folder import METRICS, metrics_rows

MAX_POINTS = 300
LINES_PER_POINT = 8  # Each point of a long run's training loss is the mean of this many logged steps.
POINTS_PER_REACH = 20  # A training loss is averaged over a tenth of the run.
COLUMNS = ("step", "tokens", "loss", "flops", "seconds")
COSTS = ("tokens", "flops", "seconds")


def read_curves(
    run: Path, later: list[dict[str, Any]], name_of: Callable[[str, int], str | None], also: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """For each loss, score and norm, rows of COLUMNS; what is unknown is NaN. A training loss is a mean over steps.

    `name_of` gives the curve that a key logged at a step belongs to, if any. `later` are rows of evals.json.
    `also` names further scores to read.
    """
    lines: list[bytes] = []
    with contextlib.suppress(OSError):
        lines = (run / METRICS).read_bytes().splitlines()
    scored = [index for index, line in enumerate(lines) if b'"valid/' in line or b'"task/' in line]
    chosen = {*_evenly_spaced(range(len(lines)), MAX_POINTS * LINES_PER_POINT), *_evenly_spaced(scored, MAX_POINTS)}
    rows = metrics_rows(lines[index] for index in sorted(chosen))
    by_step = {}
    for row in rows:
        drawn = {name_of(key, row["step"]): value for key, value in row.items() if is_drawn(key) or key in also}
        by_step[row["step"]] = {key: row.get(key) for key in COLUMNS} | {key: drawn[key] for key in drawn if key}
    for row in later:
        scores = {key: value for key, value in row["scores"].items() if is_drawn(key.partition(" @")[0])}
        by_step[row["step"]] = by_step.get(row["step"], {"step": row["step"], "tokens": row["tokens"]}) | scores
    points: dict[str, list[list[Any]]] = {"train/loss": [], "valid/loss": []}
    for _, row in sorted(by_step.items()):
        for key in (key for key in row if key not in COLUMNS and type(row[key]) in (int, float)):
            costs = [row.get(name) if type(row.get(name)) is float else None for name in COLUMNS[3:]]
            points.setdefault(key, []).append([row["step"], row["tokens"], row[key], *costs])
    curves = {key: _thinned(np.array(found, float).reshape(-1, len(COLUMNS))) for key, found in points.items()}
    curves["train/loss"][:, 2] = _smoothed(curves["train/loss"][:, 2])
    return curves


@functools.cache
def is_drawn(key: str) -> bool:
    return key.endswith(("/loss", "/acc")) or "_norm/" in key


def mean_curve(curves: list[np.ndarray]) -> np.ndarray:
    """The mean over seeds, at the steps that all have reached. Two more columns hold the lowest and highest loss."""
    curves = [curve for curve in curves if len(curve)]
    if not curves:
        return np.empty((0, len(COLUMNS) + 2))
    steps = curves[0][:, 0]
    steps = steps[(steps >= max(c[0, 0] for c in curves)) & (steps <= min(c[-1, 0] for c in curves))]
    seeds = np.array([[np.interp(steps, curve[:, 0], column) for column in curve.T] for curve in curves])
    return np.vstack([seeds.mean(0), seeds[:, 2].min(0), seeds[:, 2].max(0)]).T


def _smoothed(losses: np.ndarray) -> np.ndarray:
    """The loss of a single batch is too noisy to show a gap. This is a moving average, which narrows at both ends."""
    reach = len(losses) // POINTS_PER_REACH
    spans = (min(reach, index, len(losses) - 1 - index) for index in range(len(losses)))
    return np.array([losses[index - span : index + span + 1].mean() for index, span in enumerate(spans)])


def _thinned(points: np.ndarray) -> np.ndarray:
    """At most MAX_POINTS rows, each the mean of some neighboring ones."""
    if len(points) <= MAX_POINTS:
        return points
    starts = np.linspace(0, len(points), MAX_POINTS + 1).astype(int)
    return np.add.reduceat(points, starts[:-1]) / np.diff(starts)[:, None]


def _evenly_spaced(items: Sequence[int], count: int) -> Sequence[int]:
    return items if len(items) <= count else [items[i] for i in np.linspace(0, len(items) - 1, count).astype(int)]
