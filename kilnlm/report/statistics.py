"""What could have moved a difference of two mean losses: the noise of seeds, looking several times, and tuning.

Lower is better throughout, so a score such as an accuracy comes here with its sign changed.
"""

import bisect
import functools
import math
import statistics
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy

FALSE_ALARMS = 0.05  # the share of intervals that may miss the truth
# A study looks at its result several times. These are the shares for all its early looks together, for its last one,
# and for each that the user adds later. They sum to a little over FALSE_ALARMS, because the looks share their seeds.
EARLY_LOOKS, LAST_LOOK, LATER_LOOK = 0.008, 0.044, 0.004
POWER = 0.8  # the chance of a verdict that `seeds_needed` aims at
MAX_SEEDS = 10**9
FAR_ABOVE = 0.25  # A loss that exceeds the best by this share of it has diverged, and says nothing about the optimum.
# Past the edge of a grid, the loss is assumed to keep falling for two steps, and a learning rate's for a factor of 8.
STEPS_PAST_EDGE = 2
LR_FACTOR_PAST_EDGE = 8
BySeed = Mapping[Hashable, float]


# Seeds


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


def looks(seeds: int, max_seeds: int, first: Sequence[int] = ()) -> dict[int, float]:
    """The numbers of seeds at which a study judges an idea, each with its share of false alarms.

    `first` has the numbers of the first command that judged it. They have used up FALSE_ALARMS.
    """
    own = sorted({min(seeds << doublings, max_seeds) for doublings in range(max_seeds.bit_length() + 1)})
    *early, last = first or own
    early = [count for count in early if count > 1]  # One seed gives no verdict.
    shares = {count: EARLY_LOOKS / len(early) for count in early} | {last: LAST_LOOK if early else FALSE_ALARMS}
    return {count: shares.get(count, LATER_LOOK) for count in sorted({*own, *first}) if seeds <= count <= max_seeds}


def t_quantile(probability: float, degrees: float) -> float:
    return float(scipy.special.stdtrit(degrees, probability))


def _variance(values: list[float]) -> float:
    return float(np.var(values, ddof=1))


def _rounding_variance(values: list[float]) -> float:
    """The variance that rounding to the values' last decimal adds to each."""
    decimals = next((places for places in range(15) if all(round(x, places) == x for x in values)), 15)
    return 10.0 ** (-2 * decimals) / 12


# Tuning
#
# The best setting may have been lucky, so that its true loss is higher than it looks. And a setting that was never
# tried, or that lost through bad luck, may be better, so that the variant's true loss is lower.


@dataclass(frozen=True, eq=False)
class Trial:
    """One setting of one variant, at one size and budget, with the final loss of each of its seeds."""

    variant: str
    tuned: dict[str, Any]  # its values of the tuned keys
    losses: BySeed  # infinite where a run diverged
    shape: str = ""  # Variants are only compared at the same shape.
    n_params: float | None = None
    tokens: float | None = None
    costs: dict[str, BySeed] = field(default_factory=dict)  # the `flops` and `seconds` of each seed, where known
    decayed: bool = True  # whether its learning rate decayed
    repeats_data: bool = False
    held_out: frozenset[Hashable] | None = None  # In a study, those of its seeds that had no part in tuning.
    false_alarms: float = FALSE_ALARMS  # In a study, the share of the look that it has reached.
    sign: int = 1  # -1 if the losses are the negatives of a score
    scores: dict[str, BySeed] = field(default_factory=dict)  # the others, besides the one that is judged
    scored_with: dict[str, Any] = field(default_factory=dict)  # its seq_len and intra_doc_masking

    @property
    def diverged(self) -> bool:
        return not all(math.isfinite(loss) for loss in self.losses.values())


@dataclass(frozen=True)
class Best:
    """A variant's best setting at one size and budget."""

    trial: Trial
    losses: BySeed  # of the seeds that are reported
    scores: dict[Trial, float]  # each setting's mean loss on the seeds that chose the best
    tuning_seeds: dict[Trial, int]  # the number of those seeds. It is empty if they are the reported ones.

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses.values())

    def score(self, name: str) -> BySeed:
        """Another score, on the same seeds."""
        return {seed: value for seed, value in self.trial.scores.get(name, {}).items() if seed in self.losses}

    @property
    def rivals(self) -> list[Trial]:
        return [trial for trial in self.scores if trial is not self.trial and not trial.diverged]

    @functools.cached_property
    def luck(self) -> float:
        """How much too low its loss is expected to be, if it was chosen on the seeds that are reported.

        That is the expected minimum of the noise of all the settings that these seeds can't tell from the best.
        """
        seeds = len(self.losses)
        if self.tuning_seeds or not self.rivals or seeds < 2:
            return 0.0
        gaps = [difference(rival.losses, self.losses) for rival in self.rivals]
        # The median ignores the settings near divergence, whose noise is much larger.
        variances = [gap.error**2 / 2 / _median_share(gap.degrees) for gap in gaps if gap.error]
        variances.append(statistics.variance(self.losses.values()) / seeds / _median_share(seeds - 1))
        error = math.sqrt(statistics.median_low(variances))
        reach = t_quantile(0.99, len(gaps) * (seeds - 1)) * math.sqrt(2) * error
        contenders = 1 + sum(gap.mean <= reach for gap in gaps)
        # Blom's formula for the expected largest of so many normal draws.
        return error * float(scipy.special.ndtri((contenders - 0.375) / (contenders + 0.25)))

    def allowance(self, noise: float) -> float:
        """What finer tuning could still gain. `noise` is the standard deviation of a difference of two runs."""
        total = sum(_gain_along(key, self.curve(key), self.trial.tuned[key]) for key in self.tuned_keys)
        # A setting that lost by less than the noise may be the better one, and no later seed would show it.
        doubts = [
            noise / math.sqrt(self.tuning_seeds[rival]) - (self.scores[rival] - self.scores[self.trial])
            for rival in self.rivals
            if self.tuning_seeds
        ]
        return total + max([0, *doubts])

    @functools.cached_property
    def tuned_keys(self) -> list[str]:
        """The keys that are numbers, and of which several values were tried."""
        return [key for key, value in self.trial.tuned.items() if _is_number(value) and len(self.curve(key)) > 1]

    @property
    def edges(self) -> list[str]:
        """The keys whose best value is the lowest or highest tried. There is nothing below 0 to try."""
        values = self.trial.tuned
        return [key for key in self.tuned_keys if values[key] and values[key] in _ends(self.curve(key))]

    def curve(self, key: str) -> dict[float, float]:
        """The lowest loss at each value of `key`, in the order of those values."""
        lowest: dict[float, float] = {}
        for trial, score in self.scores.items():
            value = trial.tuned[key]
            if _is_number(value):
                lowest[value] = min(score, lowest.get(value, math.inf))
        return dict(sorted(lowest.items()))


def best_of(trials: Sequence[Trial]) -> Best | None:
    """The best of one variant's settings at one size and budget, or None if each of them diverged on some seed.

    It is chosen on the seeds that all settings have. If it has at least as many others, only those are reported.
    A study has made the choice itself, by giving one setting seeds that are held out.
    """
    stable = [trial for trial in trials if not trial.diverged]
    if not stable:
        return None
    scores = dict.fromkeys(trials, math.inf)
    if winner := next((trial for trial in stable if trial.held_out), None):
        fresh = {seed: loss for seed, loss in winner.losses.items() if seed in (winner.held_out or ())}
        own = winner.losses.keys() - fresh.keys()
        shared = {trial: own & trial.losses.keys() for trial in stable}
        if not all(shared.values()):  # It was not tuned, as the baseline is not for its second budget.
            return Best(winner, fresh, {winner: statistics.fmean(fresh.values())}, {})
        for trial, seeds in shared.items():  # Close rivals have more seeds than the others.
            scores[trial] = _mean(winner.losses, own) + _mean(trial.losses, seeds) - _mean(winner.losses, seeds)
        return Best(winner, fresh, scores, {trial: len(seeds) for trial, seeds in shared.items()})

    common = set.intersection(*(set(trial.losses) for trial in stable))
    scores |= {trial: _mean(trial.losses, common or trial.losses) for trial in stable}
    best = min(stable, key=lambda trial: (scores[trial], -len(trial.losses)))
    if best.held_out is not None:  # A study that is still tuning. One seed gives no interval, and so no verdict.
        return Best(best, dict([next(iter(best.losses.items()))]), scores, {})
    fresh = {seed: loss for seed, loss in best.losses.items() if seed not in common}
    if common and len(fresh) >= len(common):
        return Best(best, fresh, scores, dict.fromkeys(stable, len(common)))
    return Best(best, best.losses, scores, {})


def _gain_along(key: str, curve: dict[float, float], best: float) -> float:
    """How far below its best point a tuning curve could reach."""
    curve = {value: max(loss, curve[best]) for value, loss in curve.items()}  # A close rival has its own allowance.
    values = list(curve)
    index = values.index(best)
    neighbors = [values[place] for place in (index - 1, index + 1) if 0 <= place < len(values)]
    far = FAR_ABOVE * abs(curve[best])
    rises = {value: curve[value] - curve[best] for value in neighbors}
    rises = {value: rise for value, rise in rises.items() if rise <= far}
    if len(neighbors) == 1 and best != 0:
        further: float = STEPS_PAST_EDGE
        if key.endswith("lr") and min(neighbors) > 0:
            further = max(further, abs(math.log(LR_FACTOR_PAST_EDGE, best / neighbors[0])))
        # A neighbor that is far higher may have diverged, or the curve may be that steep.
        return further * min(curve[neighbors[0]] - curve[best], far)
    if len(rises) < len(neighbors):  # The loss could keep falling until it diverges.
        return sum(rises.values())
    if len(neighbors) == 1:
        return sum(rises.values()) / 4
    # The optimum of a parabola is at most half a step from the best point. With even steps, this gives a quarter of
    # the mean rise to the two neighbors.
    steps = [abs(math.log(value / best)) if min(neighbors) > 0 else abs(value - best) for value in neighbors]
    curvature = sum(rise / step for rise, step in zip(rises.values(), steps, strict=True)) / sum(steps)
    return curvature * (max(steps) / 2) ** 2


def _median_share(degrees: float) -> float:
    """The median of an estimated variance, as a share of the true one."""
    return float(scipy.special.chdtri(degrees, 0.5)) / degrees


def _ends(curve: dict[float, float]) -> tuple[float, float]:
    return min(curve), max(curve)


def _mean(losses: BySeed, seeds: Iterable[Hashable]) -> float:
    return statistics.fmean(losses[seed] for seed in seeds)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
