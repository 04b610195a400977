"""Which runs a study needs. This is a pure function of the finished runs, so a restart arrives at the same plan."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from kilnlm.compare.study import BASELINE, Run, Study, Variant
from kilnlm.compare.tuner import Point, best_point, max_runs, tune
from kilnlm.messages import UserError
from kilnlm.report.comparisons import compare_variants
from kilnlm.report.tuning import Trial, best_of

SECOND_BUDGET = 2  # The baseline also trains for this many times the tokens, to show what a gap in loss is worth.
MAX_WINNERS = 2  # If the best setting diverges on a fresh seed, the next best is confirmed instead.

Losses = dict[Run, float]  # Of the runs that have ended, with infinity for those that diverged.


class Unfinished(Exception):
    """The next decision needs a run that hasn't ended."""


@dataclass
class Plan:
    runs: dict[Run, bool] = field(default_factory=dict)  # Every run so far, and whether the report should count it.
    winners: dict[tuple[str, int], Point] = field(default_factory=dict)  # Confirmed settings, by variant and size.
    losses: dict[tuple[str, int], float] = field(default_factory=dict)  # Their losses, as the report gives them.
    stopped: dict[str, str] = field(default_factory=dict)  # Why a variant goes to no larger size.
    size: int = 0  # The size that is being worked on.


def make_plan(study: Study, losses: Losses, failed: Collection[str] = ()) -> Plan:
    """Replay the study as far as the finished runs allow. The variants in `failed` get no further runs."""
    return _Planner(study, losses, failed).climb()


class _Planner:
    def __init__(self, study: Study, losses: Losses, failed: Collection[str]) -> None:
        self.study, self.losses, self.failed = study, losses, failed
        self.plan = Plan()

    def climb(self) -> Plan:
        plan = self.plan
        for size in range(len(self.study.sizes)):
            climbing = [variant for variant in self.study.variants.values() if variant.name not in plan.stopped]
            if BASELINE in plan.stopped or len(climbing) == 1:
                break
            plan.size = size
            are_settled = [self.settle(variant, size) for variant in climbing]
            if not any(run.size == size and run.variant != BASELINE and counts for run, counts in plan.runs.items()):
                self.discard(self.study.baseline, size)  # No idea is left to compare it with.
                break
            if (BASELINE, size) in plan.winners:
                winner, seeds = plan.winners[BASELINE, size], self.study.confirmation_seeds
                plan.runs |= {Run(BASELINE, size, winner, seed, SECOND_BUDGET): True for seed in seeds}
            if not all(are_settled):
                break
            if size + 1 < len(self.study.sizes) and BASELINE not in plan.stopped:
                self.stop_worse_ideas(size)

        if BASELINE in plan.stopped or BASELINE in self.failed:  # That ends the whole study.
            for name, variant in self.study.variants.items():
                if BASELINE in plan.stopped or (name, plan.size) not in plan.winners:
                    self.discard(variant, plan.size)
            plan.runs = {run: counts for run, counts in plan.runs.items() if run in self.losses}
        return plan

    def settle(self, variant: Variant, size: int) -> bool:
        """Tune and confirm one variant at one size. Return False if that is waiting for runs."""
        try:
            if size and self.stays_identical(variant, size):
                self.plan.stopped[variant.name] = f"it is identical to the baseline at sizes {size} and {size + 1}"
                self.discard(variant, size)
            elif (winner := self.confirmed_winner(variant, size)) is None:
                self.plan.stopped[variant.name] = f"it diverged at size {size + 1}"
            else:
                self.plan.winners[variant.name, size] = winner
        except Unfinished:
            if variant.name not in self.failed:
                return False
            self.plan.stopped[variant.name] = f"a run failed at size {size + 1}"
            self.discard(variant, size)
        return True

    def confirmed_winner(self, variant: Variant, size: int) -> Point | None:
        lengths = [len(values) for values in variant.grids.values()]
        start = self.plan.winners[variant.name, size - 1] if size else variant.start
        evaluate = functools.partial(self.tuning_losses, variant, size)
        tuned: dict[Point, float] = {}
        for _ in range(MAX_WINNERS):
            tuned = tune(lengths, start, evaluate, from_scratch=size == 0, known=tuned)
            winner = best_point(tuned)
            if math.isinf(tuned[winner]):
                break
            self.need([Run(variant.name, size, winner, seed) for seed in self.study.confirmation_seeds])
            best = best_of(self.trials(variant, size))
            if best and best.trial.values == variant.values(winner):
                self.plan.losses[variant.name, size] = best.loss
                return winner
            tuned[winner] = math.inf
        return None

    def tuning_losses(self, variant: Variant, size: int, points: list[Point]) -> list[float]:
        """A setting that would be refused is not run, and counts as infinitely bad."""
        runs = [Run(variant.name, size, point, self.study.tuning_seed) for point in points]
        self.need([run for run in runs if run in self.losses or self.is_possible(run)])
        return [self.losses.get(run, math.inf) for run in runs]

    def is_possible(self, run: Run) -> bool:
        try:
            self.study.check(run)
        except UserError:
            return False
        return True

    def need(self, runs: list[Run]) -> None:
        self.plan.runs |= dict.fromkeys(runs, True)
        if any(run not in self.losses for run in runs):
            raise Unfinished

    def discard(self, variant: Variant, size: int) -> None:
        """Start no more runs of a variant's incomplete size, and keep it out of the report."""
        self.plan.winners.pop((variant.name, size), None)
        for run in [run for run in self.plan.runs if (run.variant, run.size) == (variant.name, size)]:
            if run in self.losses:
                self.plan.runs[run] = False
            else:
                del self.plan.runs[run]

    def stays_identical(self, idea: Variant, size: int) -> bool:
        """An idea with the baseline's very losses gets one run at the next size, where it may differ, as muP does."""

        def run_of(variant: Variant, at: int) -> Run:
            return Run(variant.name, at, self.plan.winners[variant.name, size - 1], self.study.tuning_seed)

        baseline = self.study.baseline
        if idea is baseline or self.losses[run_of(idea, size - 1)] != self.losses[run_of(baseline, size - 1)]:
            return False
        self.need([run_of(idea, size), run_of(baseline, size)])
        return self.losses[run_of(idea, size)] == self.losses[run_of(baseline, size)]

    def stop_worse_ideas(self, size: int) -> None:
        confirmed = [variant for variant in self.study.variants.values() if (variant.name, size) in self.plan.winners]
        trials = [trial for variant in confirmed for trial in self.trials(variant, size)]
        for comparison in compare_variants(trials, baseline=BASELINE):
            if comparison.verdict == "worse":
                self.plan.stopped[comparison.variant] = f"it is clearly worse at size {size + 1}"

    def trials(self, variant: Variant, size: int) -> list[Trial]:
        by_point: dict[Point, dict[Hashable, float]] = defaultdict(dict)
        for run in self.plan.runs:
            if (run.variant, run.size, run.budget) == (variant.name, size, 1):
                by_point[run.point][run.seed] = self.losses[run]
        return [Trial(variant.name, variant.values(point), losses) for point, losses in by_point.items()]


def run_budgets(study: Study, variant: Variant, size: int, worst_case: bool) -> list[int]:
    """Return the budget of each run that a variant needs at a size, either usually or in the worst case."""
    n_keys = len(variant.grids)
    if worst_case:
        count = max_runs(n_keys, from_scratch=size == 0) + MAX_WINNERS * study.n_seeds
    else:
        count = 1 + n_keys * (3 if size else 6) + study.n_seeds
    return [1] * count + ([SECOND_BUDGET] * study.n_seeds if variant.name == BASELINE else [])
