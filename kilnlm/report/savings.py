"""The price of a gap in loss: the baseline's cost over the idea's for the same loss, and its trend with model size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kilnlm.messages import UserError
from kilnlm.report.laws import MIN_SIZES, Points, fit_power_law
from kilnlm.report.statistics import FALSE_ALARMS, Best, BySeed, difference, t_quantile

# Between budgets the loss is taken to be a D^-b + c. Two budgets don't determine b, so intervals span a range of it.
USUAL_EXPONENT = 0.35
EXPONENT_RANGE = (0.1, 0.8)
MAX_EXTRAPOLATION = 8  # No saving is stated that rests on a budget this many times outside the measured ones.
# A trend is a change in the logarithm of the saving, from the smallest size to the largest.
NEGLIGIBLE_CHANGE = 0.02
SMALL_CHANGE = 0.1


@dataclass(frozen=True)
class Saving:
    """A ratio with its 95% interval, as logarithms. An end that nothing bounds is infinite."""

    log: float
    log_low: float = -math.inf
    log_high: float = math.inf

    def inverse(self) -> "Saving":
        return Saving(-self.log, -self.log_high, -self.log_low)

    def ratios(self) -> Any:
        """The ratio and the two ends of its interval, with None for what is unknown."""
        return tuple(math.exp(x) if abs(x) < math.log(1e6) else None for x in (self.log, self.log_low, self.log_high))


def tokens_to_reach(
    start: Best, others: Sequence[Best], gap: float, low: float, high: float, run_margin: float
) -> Saving | None:
    """The factor on `start`'s tokens that would change its loss by `gap`, which lies between `low` and `high`.

    `others` are the same variant's other budgets at this size. `run_margin` is the margin of a difference of two runs,
    for a budget that has only one seed. The result is None if no other budget shows the loss falling with tokens.
    """
    ratios = {id(other): _tokens(other) / _tokens(start) for other in others}
    falling = [other for other in others if (other.loss - start.loss) * (ratios[id(other)] - 1) < 0]
    if not falling:
        return None
    # The curve goes through `start` and the nearest budget beyond the target, or failing that the nearest to it.
    beyond = [other for other in falling if (other.loss - start.loss - gap) * gap >= 0]
    other = min(beyond or falling, key=lambda other: abs(other.loss - start.loss - gap))
    change, ratio = difference(other.losses, start.losses), ratios[id(other)]
    if change.mean * (ratio - 1) >= 0:
        return None

    def log_factor(loss_change: float, exponent: float) -> float:
        power = 1 + loss_change / change.mean * (ratio**-exponent - 1)
        return -math.log(power) / exponent if power > 0 else math.inf

    exponent = _exponent([start, *others])
    center = log_factor(gap, exponent)
    measured = np.log([1, *ratios.values()])
    if not measured.min() - math.log(MAX_EXTRAPOLATION) < center < measured.max() + math.log(MAX_EXTRAPOLATION):
        center = math.copysign(math.inf, center)
    if math.isinf(high):
        return Saving(center)
    # The slope of the curve is uncertain too, so the ends are read from the steepest and the flattest plausible one.
    doubt = (run_margin if change.error is None else change.margin()) / abs(change.mean)
    ends = [_widened(gap, low, doubt), _widened(gap, high, doubt)]
    factors = [log_factor(end, b) for end in ends for b in (exponent, *EXPONENT_RANGE)]
    return Saving(center, min(factors), max(factors))


def in_other_cost(tokens: Saving, baseline: BySeed, idea: BySeed, token_ratio: float) -> Saving | None:
    """A saving in tokens as one in FLOPs or seconds, from each run's cost and the ratio of the two sides' tokens."""
    if not baseline or not idea:
        return None
    logs = [{seed: math.log(cost) for seed, cost in side.items()} for side in (baseline, idea)]
    price = difference(logs[0], logs[1])
    shift, margin = price.mean - math.log(token_ratio), price.margin()
    if math.isinf(tokens.log):
        return Saving(tokens.log, tokens.log_low + shift - margin, tokens.log_high + shift + margin)
    center = tokens.log + shift
    below, above = math.hypot(tokens.log - tokens.log_low, margin), math.hypot(tokens.log_high - tokens.log, margin)
    return Saving(center, center - below, center + above)


def trend(savings: Sequence[tuple[float, float, Saving]]) -> str:
    """What the saving does as the model grows, from the parameters, tokens and saving of each comparison.

    The logarithm of the saving is regressed on that of the size. The slope's error comes from the savings' intervals,
    or from their scatter around the line if some have no interval.
    """
    savings = [entry for entry in savings if math.isfinite(entry[2].log)]
    if len({n_params for n_params, _, _ in savings}) < MIN_SIZES:
        return "unknown"
    sizes, budgets = np.log([(n_params, tokens / n_params) for n_params, tokens, _ in savings]).T
    logs, lows, highs = np.array([(saving.log, saving.log_low, saving.log_high) for _, _, saving in savings]).T
    design = np.stack([sizes / np.ptp(sizes), np.ones_like(sizes)], axis=1)
    if len(savings) > len(set(sizes)):  # The saving may depend on the budget too, and sizes may have different ones.
        design = np.column_stack([design, budgets])
    weights = np.linalg.pinv(design)
    change = weights[0] @ logs
    degrees = len(logs) - design.shape[1]
    if np.isfinite([lows, highs]).all():
        # Each end of the slope's interval takes from each saving the side that would move the slope that way.
        down, up = logs - lows, highs - logs
        low = change - np.linalg.norm(weights[0] * np.where(weights[0] > 0, down, up))
        high = change + np.linalg.norm(weights[0] * np.where(weights[0] > 0, up, down))
    elif degrees > 0:
        scatter = np.linalg.norm(design @ weights @ logs - logs) / math.sqrt(degrees)
        margin = t_quantile(1 - FALSE_ALARMS / 2, degrees) * scatter * np.linalg.norm(weights[0])
        low, high = change - margin, change + margin
    else:
        return "unknown"
    if high < 0 and change < -NEGLIGIBLE_CHANGE:
        return "shrinks"
    if low > 0 and change > NEGLIGIBLE_CHANGE:
        return "grows"
    return "holds" if max(-low, high) < max(SMALL_CHANGE, abs(logs.mean()) / 2) else "unknown"


def _widened(gap: float, end: float, doubt: float) -> float:
    """An end of the gap's interval, moved out for a slope that is only known to within the share `doubt` of itself.

    This is Fieller's interval for a ratio: the x on that side with (x - gap)^2 = (end - gap)^2 + (doubt x)^2. It has
    the sign of `end`, so the saving's interval excludes 1 just when the gap's excludes 0.
    """
    side, flatness = math.copysign(1, end - gap), 1 - doubt**2
    if end == gap:
        return gap
    if flatness <= 0:
        return side * math.inf
    return (gap + side * math.sqrt(flatness * (end - gap) ** 2 + (doubt * gap) ** 2)) / flatness


def _exponent(budgets: Sequence[Best]) -> float:
    try:
        return -fit_power_law(Points("tokens", [_tokens(one) for one in budgets], [one.loss for one in budgets])).b
    except UserError:
        return USUAL_EXPONENT


def _tokens(best: Best) -> float:
    assert best.trial.tokens, "a variant with several budgets knows its tokens"
    return best.trial.tokens
