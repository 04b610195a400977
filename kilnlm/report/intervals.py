"""How far the seeds' noise could have moved a difference of two means."""

import bisect
import math
import statistics
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import scipy

FALSE_ALARMS = 0.05  # the share of intervals that may miss the truth
POWER = 0.8  # the chance of a verdict that `seeds_needed` aims at
MAX_SEEDS = 10**9
BySeed = Mapping[Hashable, float]


@dataclass(frozen=True)
class Difference:
    """One mean less another. `error` is its standard error, or None if one side has a single seed."""

    mean: float
    seeds: int
    paired: bool
    error: float | None = None
    degrees: float = 0  # of freedom

    def margin(self, false_alarms: float = FALSE_ALARMS) -> float:
        """Half the width of its interval, from Student's t distribution."""
        if self.error is None:
            return math.inf
        return t_quantile(1 - false_alarms / 2, self.degrees) * self.error


def difference(first: BySeed, second: BySeed) -> Difference:
    """Paired on the shared seeds if they are at least half of the smaller side's. Otherwise by Welch's test."""
    shared = [seed for seed in first if seed in second]
    fewest = min(len(first), len(second))
    # Rounded losses often differ by exactly the same amount on every seed, which doesn't mean that there is no noise.
    rounding = _rounding_variance([*first.values(), *second.values()])
    if len(shared) >= max(min(fewest, 2), fewest / 2):
        gaps = [first[seed] - second[seed] for seed in shared]
        if len(gaps) == 1:
            return Difference(gaps[0], 1, paired=True)
        variance = max(_variance(gaps), 2 * rounding) if any(gaps) else 0.0
        return Difference(statistics.fmean(gaps), len(gaps), True, math.sqrt(variance / len(gaps)), len(gaps) - 1)

    mean = statistics.fmean(first.values()) - statistics.fmean(second.values())
    if fewest == 1:
        return Difference(mean, 1, paired=False)
    one, other = (max(_variance(list(side.values())), rounding) / len(side) for side in (first, second))
    degrees = (one + other) ** 2 / (one**2 / (len(first) - 1) + other**2 / (len(second) - 1))
    if len(first) != len(second):  # Welch's formula is too bold when the smaller side has very few seeds.
        degrees = min(degrees, 2 * (fewest - 1))
    return Difference(mean, fewest, False, math.sqrt(one + other), degrees)


def seeds_needed(gap: Difference, false_alarms: float, luck: float, allowance: float) -> int | None:
    """The seeds on each side that would probably decide a gap of this size, or None if no number would.

    `luck` is a part of the interval that shrinks with more seeds, as the noise does. `allowance` is one that doesn't.
    """
    if gap.error is None:
        return None
    error = gap.error

    def is_enough(seeds: int) -> bool:
        degrees = gap.degrees * (seeds - 1) / (gap.seeds - 1)
        noise = (t_quantile(1 - false_alarms / 2, degrees) + t_quantile(POWER, degrees)) * error
        return (noise + luck) * math.sqrt(gap.seeds / seeds) + allowance < abs(gap.mean)

    candidates = range(gap.seeds + 1, MAX_SEEDS)
    index = bisect.bisect_left(candidates, True, key=is_enough)
    return candidates[index] if index < len(candidates) else None


def t_quantile(probability: float, degrees: float) -> float:
    return float(scipy.special.stdtrit(degrees, probability))


def _variance(values: list[float]) -> float:
    return float(np.var(values, ddof=1))


def _rounding_variance(values: list[float]) -> float:
    """The variance that rounding to the values' last decimal adds to each."""
    decimals = next((places for places in range(15) if all(round(x, places) == x for x in values)), 15)
    return 10.0 ** (-2 * decimals) / 12
