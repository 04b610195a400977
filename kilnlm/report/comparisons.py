"""Is an idea better than the baseline? The statistics behind both `report --baseline` and `compare`.

docs/reports.md explains the method, and tests/report/test_error_rates.py measures how often it errs.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kilnlm.report import savings
from kilnlm.report.savings import Saving
from kilnlm.report.statistics import LATER_LOOK, Best, Difference, Trial, best_of, difference, seeds_needed

SAME_TOKENS = 1.02  # Batches of other sizes round a budget differently.
SAME_PARAMS = 1.05  # A setting that adds a few parameters doesn't make another size.
NEAR_PARAMS = 1.5  # An idea's size is compared with the baseline's nearest one, if they are within this factor.
COSTS = ("tokens", "flops", "seconds")
FOLLOW_THE_LOSS = re.compile(r"valid/(.+/)?(bpb|ema_loss|ema_bpb)")
Estimate = tuple[Any, Any, Any]  # A number and the two ends of its interval, with None for what is unknown.


@dataclass(frozen=True, eq=False)
class Cell:
    """All settings of one variant at one size and budget."""

    variant: str
    shape: str
    size: float  # `n_params` and `tokens`, each rounded down to the lowest value that is nearly the same; 0 if unknown
    budget: float
    trials: list[Trial]
    best: Best | None  # None if each setting diverged on some seed

    @property
    def trial(self) -> Trial:
        """The setting that stands for the cell."""
        return self.best.trial if self.best else self.trials[0]


@dataclass
class Comparison:
    """An idea against the baseline, at one size and budget. The gap is the idea's loss minus the baseline's."""

    idea: Cell
    baseline: Cell
    verdict: str = "undecided"
    measured: Difference | None = None
    gap_low: float | None = None
    gap_high: float | None = None
    seeds_needed: int | None = None
    more_seeds_may_tell: bool = False  # False once the gap is surely smaller than what finer tuning could gain.
    scores: dict[str, Estimate] = field(default_factory=dict)  # the gap in each other score
    savings: dict[str, Saving] = field(default_factory=dict)  # in each of COSTS, where known
    saving_from: str | None = None

    @property
    def variant(self) -> str:
        return self.idea.variant

    @property
    def shape(self) -> str:
        return self.idea.shape

    @property
    def gap(self) -> float | None:
        return self.measured.mean if self.measured else None

    @property
    def gap_in_metric(self) -> Estimate:
        """With the metric's own sign, so that a higher accuracy is a positive gap."""
        estimate = self.gap, self.gap_low, self.gap_high
        if self.idea.trial.sign > 0:
            return estimate
        gap, high, low = (None if value is None else -value for value in estimate)
        return gap, low, high

    @property
    def other_scores(self) -> dict[str, Estimate]:
        """The gaps that add something to the judged one."""
        names = (name for name in self.scores if name != self.judged_set and not FOLLOW_THE_LOSS.fullmatch(name))
        return {name: self.scores[name] for name in names}

    @property
    def judged_set(self) -> str | None:
        """The first of several validation sets gives valid/loss, and the same values under a name of its own."""
        return next((name for name, gap in self.scores.items() if name.endswith("/loss") and gap[0] == self.gap), None)

    @property
    def is_identical(self) -> bool:
        return bool(self.measured and self.measured.paired and self.gap == 0 and not self.measured.error)

    @property
    def is_lopsided(self) -> bool:
        """Whether only one side has several settings."""
        return (len(self.idea.trials) > 1) != (len(self.baseline.trials) > 1)

    def saving(self, cost: str = "tokens") -> Estimate:
        """The ratio and the two ends of its interval."""
        return self.savings[cost].ratios() if cost in self.savings else (None, None, None)

    def to_json(self) -> dict[str, Any]:
        ends = ("gap", "gap_low", "gap_high")
        content: dict[str, Any] = {
            "variant": self.variant,
            "n_params": self.idea.trial.n_params,
            "tokens": self.idea.trial.tokens,
            **dict(zip(ends, self.gap_in_metric, strict=True)),
            "verdict": self.verdict,
            "seeds": self.measured.seeds if self.measured else None,
            "seeds_needed": self.seeds_needed,
            "scores": {name: dict(zip(ends, estimate, strict=True)) for name, estimate in self.scores.items()},
        }
        for cost, name in zip(COSTS, ("saving", "flops_saving", "seconds_saving"), strict=True):
            content |= dict(zip((name, f"{name}_low", f"{name}_high"), self.saving(cost), strict=True))
        for name, cell in (("best", self.idea), ("baseline_best", self.baseline)):
            content[name] = cell.best.trial.tuned if cell.best else None
        return content


def compare_variants(trials: Iterable[Trial], baseline: str) -> list[Comparison]:
    """Each other variant against `baseline`, at each size and budget that both have."""
    return compare_cells(cells_of(trials), baseline)


def cells_of(trials: Iterable[Trial]) -> list[Cell]:
    """The trials by variant, size and budget, with the smallest sizes and budgets first."""
    trials = list(trials)
    budgets = nearly_equal((trial.tokens or 0 for trial in trials), SAME_TOKENS)
    models = defaultdict(list)
    for trial in trials:
        models[trial.variant, trial.shape].append(trial)
    members = defaultdict(list)
    for (variant, shape), own in models.items():
        sizes = nearly_equal((trial.n_params or 0 for trial in own), SAME_PARAMS)
        for trial in own:
            members[variant, shape, sizes[trial.n_params or 0], budgets[trial.tokens or 0]].append(trial)
    cells = [Cell(*key, own, best_of(own)) for key, own in members.items()]
    return sorted(cells, key=lambda cell: (cell.size, cell.budget))


def nearly_equal(values: Iterable[float], factor: float) -> dict[float, float]:
    """Map each value to the lowest of a group of values that lie within `factor` of each other."""
    groups, lowest = {}, -math.inf
    for value in sorted(set(values)):
        if value > factor * lowest:
            lowest = value
        groups[value] = lowest
    return groups


def compare_cells(cells: list[Cell], baseline: str) -> list[Comparison]:
    ideas_of: dict[Cell, list[Cell]] = {cell: [] for cell in cells if cell.variant == baseline}
    for idea in cells:
        if idea.variant != baseline and (partner := matching_cell(idea, cells, baseline)):
            ideas_of[partner].append(idea)
    comparisons = []
    for partner, ideas in ideas_of.items():
        for idea in ideas:
            # Bonferroni's correction: the intervals of all ideas at this size and budget hold together.
            comparison = _judge(idea, partner, len(ideas))
            _price(comparison, cells)
            comparisons.append(comparison)
    return comparisons


def trends_of(comparisons: Sequence[Comparison]) -> dict[str, str]:
    """For each idea, what its saving in tokens does as the model grows."""
    points: dict[str, list[tuple[float, float, Saving]]] = {one.variant: [] for one in comparisons}
    for one in comparisons:
        if one.baseline.size and "tokens" in one.savings:
            points[one.variant].append((one.baseline.size, one.baseline.budget, one.savings["tokens"]))
    return {variant: savings.trend(own) for variant, own in points.items()}


def matching_cell(idea: Cell, cells: list[Cell], baseline: str) -> Cell | None:
    """Another variant's cell of the same shape and budget, at the matching size. An idea may add parameters."""
    own, theirs = (
        sorted({cell.size for cell in cells if (cell.variant, cell.shape) == (variant, idea.shape)})
        for variant in (idea.variant, baseline)
    )

    def distance(one: float, other: float) -> float:
        return abs(math.log((one or 1) / (other or 1)))

    if not theirs:
        return None
    size = min(theirs, key=lambda other: distance(other, idea.size))
    is_mutual = min(own, key=lambda other: distance(other, size)) == idea.size
    if not is_mutual or (len(own) + len(theirs) > 2 and distance(size, idea.size) > math.log(NEAR_PARAMS)):
        return None
    wanted = (baseline, idea.shape, size, idea.budget)
    return next((cell for cell in cells if (cell.variant, cell.shape, cell.size, cell.budget) == wanted), None)


def _judge(idea: Cell, baseline: Cell, n_ideas: int) -> Comparison:
    comparison, false_alarms = Comparison(idea, baseline), idea.trial.false_alarms / n_ideas
    if not idea.best or not baseline.best:
        never_finished = not any(math.isfinite(loss) for trial in idea.trials for loss in trial.losses.values())
        if baseline.best and never_finished:
            comparison.verdict = "worse"
        return comparison
    gap = comparison.measured = difference(idea.best.losses, baseline.best.losses)
    same_tokens = idea.trial.scored_with.get("tokenizer") == baseline.trial.scored_with.get("tokenizer")
    comparable = [name for name in idea.trial.scores if same_tokens or name.startswith("task/")]
    for name in (name for name in comparable if idea.best.score(name) and baseline.best.score(name)):
        other = difference(idea.best.score(name), baseline.best.score(name))
        margin = other.margin(false_alarms)
        low, high = (None, None) if other.error is None else (other.mean - margin, other.mean + margin)
        comparison.scores[name] = other.mean, low, high
    if gap.error is None:
        comparison.more_seeds_may_tell = not comparison.is_identical
        return comparison

    # To win, a side must stay ahead with its own luck taken away and with the other side tuned more finely.
    noise = gap.error * math.sqrt(gap.seeds)
    against_idea = (idea.best.luck, baseline.best.allowance(noise))
    against_baseline = (baseline.best.luck, idea.best.allowance(noise))
    comparison.gap_high = gap.mean + gap.margin(false_alarms) + sum(against_idea)
    comparison.gap_low = gap.mean - gap.margin(false_alarms) - sum(against_baseline)
    if comparison.gap_high < 0:
        comparison.verdict = "better"
    elif comparison.gap_low > 0:
        comparison.verdict = "worse"
    else:
        margin = gap.margin(false_alarms)
        comparison.more_seeds_may_tell = margin - gap.mean > against_idea[1] or margin + gap.mean > against_baseline[1]
        if idea.trial.held_out is not None:  # More seeds would be a further look.
            false_alarms = LATER_LOOK / n_ideas
        comparison.seeds_needed = seeds_needed(gap, false_alarms, *(against_idea if gap.mean < 0 else against_baseline))
    return comparison


def _price(comparison: Comparison, cells: list[Cell]) -> None:
    """Read the saving from the baseline's other budgets, or from the idea's if the baseline has none."""
    idea, baseline, gap = comparison.idea.best, comparison.baseline.best, comparison.measured
    if not idea or not baseline or not gap or not idea.trial.tokens or not baseline.trial.tokens:
        return
    if idea.trial.repeats_data or baseline.trial.repeats_data:
        return
    low = -math.inf if comparison.gap_low is None else comparison.gap_low
    high = math.inf if comparison.gap_high is None else comparison.gap_high
    run_margin = gap.margin() * math.sqrt(gap.seeds)
    token_ratio = baseline.trial.tokens / idea.trial.tokens

    budgets = _other_budgets(comparison.baseline, cells)
    tokens = savings.tokens_to_reach(baseline, budgets, gap.mean, low, high, run_margin)
    source = "the baseline's budgets"
    if tokens is None:
        budgets = _other_budgets(comparison.idea, cells)
        needed = savings.tokens_to_reach(idea, budgets, -gap.mean, -high, -low, run_margin)
        if needed is None:
            return
        tokens, source = needed.inverse(), "its own budgets"
    comparison.savings["tokens"], comparison.saving_from = tokens, source
    for cost in COSTS[1:]:
        costs = [side.trial.costs.get(cost, {}) for side in (baseline, idea)]
        if saving := savings.in_other_cost(tokens, costs[0], costs[1], token_ratio):
            comparison.savings[cost] = saving


def _other_budgets(cell: Cell, cells: list[Cell]) -> list[Best]:
    """A run whose learning rate never decayed is not on the same curve as the others, nor one that repeats data."""

    def curve_of(one: Cell) -> tuple[Any, ...]:
        return one.variant, one.shape, one.size, one.trial.decayed, one.trial.repeats_data

    return [other.best for other in cells if other.best and other is not cell and curve_of(other) == curve_of(cell)]
