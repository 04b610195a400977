"""The best of a variant's settings, and the two errors that come from tuning.

The best setting may have been lucky, so that its true loss is higher than it looks. And a setting that was never tried,
or that lost through bad luck, may be better, so that the variant's true loss is lower. More seeds cure only the first.
"""

import functools
import math
import statistics
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import scipy

from kilnlm.report.intervals import BySeed, difference, t_quantile

FAR_ABOVE = 0.25  # A loss that exceeds the best by this share of it has diverged, and says nothing about the optimum.
# Past the edge of a grid, the loss is assumed to keep falling for two steps, and a learning rate's for a factor of 8.
STEPS_PAST_EDGE = 2
LR_FACTOR_PAST_EDGE = 8


@dataclass(frozen=True, eq=False)
class Trial:
    """One setting of one variant, at one size and budget, with the final loss of each of its seeds."""

    variant: str
    values: dict[str, Any]  # of the tuned keys
    losses: BySeed  # infinite where a run diverged
    shape: str = ""  # Variants are only compared at the same shape.
    n_params: float | None = None
    tokens: float | None = None
    costs: dict[str, BySeed] = field(default_factory=dict)  # the `flops` and `seconds` of each seed, where known
    decayed: bool = True  # whether its learning rate decayed

    @property
    def diverged(self) -> bool:
        return not all(math.isfinite(loss) for loss in self.losses.values())


@dataclass(frozen=True)
class Best:
    """A variant's best setting at one size and budget."""

    trial: Trial
    losses: BySeed  # of the seeds that are reported
    scores: dict[Trial, float]  # each setting's mean loss on the seeds that chose the best
    tuning_seeds: int  # the number of those seeds, if they are not reported, and otherwise 0

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses.values())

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
        total = sum(_gain_along(key, self.curve(key), self.trial.values[key]) for key in self.tuned_keys)
        if self.tuning_seeds and self.rivals:
            # A setting that lost by less than the noise may be the better one, and no later seed would show it.
            lead = min(self.scores[rival] for rival in self.rivals) - self.scores[self.trial]
            total += max(noise / math.sqrt(self.tuning_seeds) - lead, 0)
        return total

    @functools.cached_property
    def tuned_keys(self) -> list[str]:
        """The keys that are numbers, and of which several values were tried."""
        return [key for key, value in self.trial.values.items() if _is_number(value) and len(self.curve(key)) > 1]

    @property
    def edges(self) -> list[str]:
        """The keys whose best value is the lowest or highest tried. There is nothing below 0 to try."""
        values = self.trial.values
        return [key for key in self.tuned_keys if values[key] and values[key] in _ends(self.curve(key))]

    def curve(self, key: str) -> dict[float, float]:
        """The lowest loss at each value of `key`, in the order of those values."""
        lowest: dict[float, float] = {}
        for trial, score in self.scores.items():
            value = trial.values[key]
            if _is_number(value):
                lowest[value] = min(score, lowest.get(value, math.inf))
        return dict(sorted(lowest.items()))


def best_of(trials: Sequence[Trial]) -> Best | None:
    """The best of one variant's settings at one size and budget, or None if each of them diverged on some seed.

    It is chosen on the seeds that all settings have. If it has at least as many others, only those are reported.
    """
    stable = [trial for trial in trials if not trial.diverged]
    if not stable:
        return None
    common = set.intersection(*(set(trial.losses) for trial in stable))
    scores = dict.fromkeys(trials, math.inf) | {trial: _mean(trial.losses, common or trial.losses) for trial in stable}
    best = min(stable, key=lambda trial: (scores[trial], -len(trial.losses)))
    fresh = {seed: loss for seed, loss in best.losses.items() if seed not in common}
    if common and len(fresh) >= len(common):
        return Best(best, fresh, scores, len(common))
    return Best(best, best.losses, scores, 0)


def _gain_along(key: str, curve: dict[float, float], best: float) -> float:
    """How far below its best point a tuning curve could reach."""
    values = list(curve)
    index = values.index(best)
    neighbors = [values[place] for place in (index - 1, index + 1) if 0 <= place < len(values)]
    rises = {value: curve[value] - curve[best] for value in neighbors}
    rises = {value: rise for value, rise in rises.items() if rise <= FAR_ABOVE * curve[best]}
    if len(neighbors) == 1 and best != 0:
        further: float = STEPS_PAST_EDGE
        if key.endswith("lr") and min(neighbors) > 0:
            further = max(further, abs(math.log(LR_FACTOR_PAST_EDGE, best / neighbors[0])))
        # A neighbor that is far higher may have diverged, or the curve may be that steep.
        return further * min(curve[neighbors[0]] - curve[best], FAR_ABOVE * curve[best])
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
