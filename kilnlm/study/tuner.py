"""Coordinate descent on a grid of settings. It knows nothing of runs, so it can be replayed on a table of losses."""

import math
import operator
import statistics
from collections.abc import Callable, Container, Sequence
from typing import Any, get_args

from kilnlm.settings import Steps, is_valid

Point = tuple[int, ...]  # An index into each tuned key's grid.
Evaluate = Callable[[list[Point]], list[float]]  # Final losses, with infinity for a setting that diverged.

GRID_RATIO = math.sqrt(2)
GRID_REACH = 36  # Grid points on each side of the starting value.
COARSE_STRIDE = 3
TUNING_SEEDS, MAX_RIVALS = 3, 3  # The best point and up to this many rivals get further seeds.
RUNS_FROM_SCRATCH, RUNS_FROM_NEARBY = 16, 8  # The most runs for each tuned key.


def grid(start: float, key: Any) -> list[Any]:
    """Return a key's values in ascending order, spaced by GRID_RATIO around `start`."""
    is_steps = key is not None and Steps in get_args(key.annotation)
    factors = [GRID_RATIO**power for power in range(-GRID_REACH, GRID_REACH + 1) if power]
    values: list[Any]
    if isinstance(start, int) or (is_steps and start >= 1):
        values = [round(start * factor) for factor in factors]
    elif 0.5 < start < 1 and (key is None or not is_valid(key, 2)):
        # For a momentum, what matters is the distance from 1.
        values = [round(1 - _three_digits((1 - start) * factor), 12) for factor in factors]
    else:
        values = [_three_digits(start * factor) for factor in factors]
    if is_steps and start < 1:
        values = [value for value in values if value < 1]
    return sorted({start, *(value for value in values if value > 0 and (key is None or is_valid(key, value)))})


def _three_digits(value: float) -> float:
    return float(f"{value:.3g}")


def max_runs(n_keys: int, from_scratch: bool) -> int:
    return max(n_keys * (RUNS_FROM_SCRATCH if from_scratch else RUNS_FROM_NEARBY), 1)


def best_point(losses: dict[Point, float]) -> Point:
    """Of points with equal losses, the one that was tried first wins."""
    return min(losses, key=losses.__getitem__)


def tune(lengths: Sequence[int], start: Point, evaluate: Evaluate, from_scratch: bool = True) -> dict[Point, float]:
    """Search grids of these lengths until the best point has no better neighbour, and return every loss that was seen.

    The first key should be the learning rate. A search `from_scratch` begins with large strides, and any other expects
    the best point to be near `start`.
    """
    losses, limit = dict[Point, float](), max_runs(len(lengths), from_scratch)

    def visit(points: list[Point]) -> None:
        new = _untried(points, lengths, losses)[: max(limit - len(losses), 0)]
        losses.update(zip(new, evaluate(new), strict=True))

    def descend(stride: int) -> None:
        previous = None
        while best_point(losses) != previous:
            previous = best_point(losses)
            for axis in range(len(lengths)):
                visit(_neighbours(best_point(losses), axis, stride))

    if not lengths:
        visit([start])
        return losses
    visit([start, *_neighbours(start, 0, COARSE_STRIDE if from_scratch else 1)])
    for distance in range(2 * COARSE_STRIDE, start[0] + 1, 2 * COARSE_STRIDE):
        if math.isinf(min(losses.values())):  # Everything has diverged so far.
            visit([_moved(start, 0, -distance)])
    if math.isinf(min(losses.values())):
        return losses

    if from_scratch:
        previous = None
        while best_point(losses) != previous:
            descend(COARSE_STRIDE)
            # Far too high a learning rate can give a poor but finite loss that has dips of its own, so look well below.
            previous = best_point(losses)
            if min(point[0] for point in losses) > previous[0] - 2 * COARSE_STRIDE:
                visit([_moved(previous, 0, -3 * COARSE_STRIDE)])
    descend(1)
    return losses


def best_on_more_seeds(
    lengths: Sequence[int], first: dict[Point, float], evaluate: Callable[[list[Point], int], list[list[float]]]
) -> Point | None:
    """Choose among the points of a search, one of which may have had a lucky seed. None means that all diverge.

    The best few get a second seed, which shows how noisy their differences are. Then all points that are within that
    noise of the best get a third, and so do any such neighbours of a new best.
    `evaluate` gives each point's losses on so many seeds.
    """
    losses = {point: [loss] for point, loss in first.items() if math.isfinite(loss)}
    tried, rivals = set(first), sorted(losses, key=losses.__getitem__)[:MAX_RIVALS]
    for n_seeds in (*range(2, TUNING_SEEDS + 1), TUNING_SEEDS):
        if len(rivals) < 2 or all(len(losses[point]) >= n_seeds for point in rivals):
            break
        losses |= zip(rivals, evaluate(rivals, n_seeds), strict=True)
        losses = {point: own for point, own in losses.items() if math.isfinite(sum(own))}
        stable = [point for point in rivals if point in losses]
        if not stable:
            return min(losses, key=losses.__getitem__, default=None)
        best = min(stable, key=lambda point: sum(losses[point]))
        around = [point for axis in range(len(lengths)) for point in _neighbours(best, axis, 1)]
        new = _untried(around, lengths, tried)
        losses |= {point: own for point, own in zip(new, evaluate(new, 1), strict=True) if math.isfinite(sum(own))}
        tried.update(new)

        gaps = {point: list(map(operator.sub, own, losses[best])) for point, own in losses.items() if point != best}
        variances = [statistics.variance(gaps[point]) for point in stable if point != best]
        noise = math.sqrt(statistics.fmean(variances)) if variances else 0.0
        # How many standard errors each point lies behind the best, times the noise.
        behind = {point: sum(own) / math.sqrt(len(own)) for point, own in gaps.items()}
        rivals = [best, *sorted((point for point in gaps if behind[point] < 2 * noise), key=behind.__getitem__)]
        rivals = rivals[: 1 + MAX_RIVALS]
    return rivals[0] if rivals else None


def max_further_runs(n_keys: int) -> int:
    """The most runs that `best_on_more_seeds` adds."""
    return (MAX_RIVALS + 2 * (1 + 2 * MAX_RIVALS) + 6 * n_keys) * bool(n_keys)


def _untried(points: list[Point], lengths: Sequence[int], tried: Container[Point]) -> list[Point]:
    on_grid = (point for point in points if all(0 <= i < n for i, n in zip(point, lengths, strict=True)))
    return [point for point in dict.fromkeys(on_grid) if point not in tried]


def _neighbours(point: Point, axis: int, stride: int) -> list[Point]:
    return [_moved(point, axis, -stride), _moved(point, axis, stride)]


def _moved(point: Point, axis: int, distance: int) -> Point:
    return (*point[:axis], point[axis] + distance, *point[axis + 1 :])
