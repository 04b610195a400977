"""Which runs a study needs. This is a pure function of the finished runs, so a restart arrives at the same plan.

At each size every variant is tuned, and its best setting is confirmed on seeds that had no part in that. Each idea then
gets further seeds until its verdict is decided. The statistics are the report's.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field

from kilnlm.report.comparisons import Comparison, compare_variants
from kilnlm.report.listing import BASELINE
from kilnlm.report.statistics import FALSE_ALARMS, Trial, looks
from kilnlm.study.tuner import Point, best_on_more_seeds, tune
from kilnlm.study.variants import Run, Study, Variant

MAX_WINNERS = 2  # If the best setting diverges on a fresh seed, the next best is confirmed instead.

Losses = dict[Run, float]  # Of the runs that have ended. Lower is better, and one that diverged has infinity.
At = tuple[str, int]  # A variant's name and a size.


class Unfinished(Exception):
    """The next decision needs a run that hasn't ended."""


class Unstable(Exception):
    """A variant's best setting has diverged on a fresh seed. The argument is that run."""


@dataclass
class Plan:
    runs: dict[Run, bool] = field(default_factory=dict)  # Every run so far, and whether the report should count it.
    winners: dict[At, Point] = field(default_factory=dict)  # The confirmed settings.
    false_alarms: dict[At, float] = field(default_factory=dict)  # The share of the look that each idea has reached.
    judged: set[At] = field(default_factory=set)  # Where an idea has had a look that could give a verdict.
    stopped: dict[str, str] = field(default_factory=dict)  # Why a variant goes to no larger size.
    size: int = 0  # The size that is being worked on.


def make_plan(study: Study, losses: Losses, failed: Collection[str] = ()) -> Plan:
    """Replay the study as far as the finished runs allow. The variants in `failed` get no further runs."""
    return _Planner(study, losses, failed).climb()


class _Planner:
    def __init__(self, study: Study, losses: Losses, failed: Collection[str]) -> None:
        self.study, self.losses, self.failed = study, losses, failed
        self.plan = Plan()
        self.unstable: list[Run] = []

    def climb(self) -> Plan:
        plan = self.plan
        for size in range(len(self.study.sizes)):
            climbing = [variant for variant in self.study.variants.values() if variant.name not in plan.stopped]
            if BASELINE in plan.stopped or len(climbing) == 1:
                break
            plan.size = size
            if not self.settle(climbing):
                break

        if BASELINE in plan.stopped or BASELINE in self.failed:  # That ends the whole study.
            for name, variant in self.study.variants.items():
                if BASELINE in plan.stopped or (name, plan.size) not in plan.winners:
                    self.discard(variant)
            plan.runs = {run: counts for run, counts in plan.runs.items() if run in self.losses}
        return plan

    def settle(self, variants: list[Variant]) -> bool:
        """Take the variants through the current size. Return whether the study can go on to the next."""
        plan, stopped_before = self.plan, dict(self.plan.stopped)
        try:
            are_confirmed = [self.attempt(self.tune_and_confirm, variant) for variant in variants]
            if not any(run.size == plan.size and run.variant != BASELINE for run in self.counted()):
                self.discard(self.study.baseline)  # No idea is left to compare it with.
                return False
            if (BASELINE, plan.size) not in plan.winners:
                return False
            self.add_second_budget()
            ideas = [variant for variant in variants[1:] if (variant.name, plan.size) in plan.winners]
            # The intervals depend on the number of ideas, so none is judged before all are confirmed.
            are_judged = [self.attempt(self.judge, idea) for idea in ideas if all(are_confirmed)]
            return all(are_confirmed + are_judged)
        except Unstable as error:
            self.unstable += error.args
            for variant in variants:
                self.discard(variant)
            plan.stopped, plan.runs = stopped_before, plan.runs | dict.fromkeys(self.unstable, True)
            return self.settle(variants)

    def attempt(self, work: Callable[[Variant], None], variant: Variant) -> bool:
        """Return False if the work is waiting for runs."""
        try:
            work(variant)
        except Unfinished:
            if variant.name not in self.failed:
                return False
            self.plan.stopped[variant.name] = f"a run failed at size {self.plan.size + 1}"
            self.discard(variant)
        return True

    def tune_and_confirm(self, variant: Variant) -> None:
        plan, size = self.plan, self.plan.size
        if size and self.stays_identical(variant):
            plan.stopped[variant.name] = f"it is identical to the baseline at sizes {size} and {size + 1}"
            self.discard(variant)
            return
        lengths = [len(values) for values in variant.grids.values()]
        start = plan.winners[variant.name, size - 1] if size else variant.start
        evaluate = functools.partial(self.tuning_losses, variant)
        tuned = tune(lengths, start, lambda points: [loss for (loss,) in evaluate(points, 1)], from_scratch=not size)
        rejected = [run.point for run in self.unstable if (run.variant, run.size) == (variant.name, size)]
        stable = {point: math.inf if point in rejected else loss for point, loss in tuned.items()}
        winner = best_on_more_seeds(lengths, stable, evaluate) if len(rejected) < MAX_WINNERS else None
        if winner is None:
            plan.stopped[variant.name] = f"it diverged at size {size + 1}"
        else:
            self.confirm({variant.name: winner}, self.study.n_seeds)
            plan.winners[variant.name, size] = winner

    def tuning_losses(self, variant: Variant, points: list[Point], n_seeds: int) -> list[list[float]]:
        """A setting that would be refused is not run, and counts as infinitely bad."""
        seeds = self.study.tuning_seeds[:n_seeds]
        runs = [[Run(variant.name, self.plan.size, point, seed) for seed in seeds] for point in points]
        self.need([run for own in runs for run in own if run in self.losses or self.study.is_possible(run)])
        return [[self.losses.get(run, math.inf) for run in own] for own in runs]

    def confirm(self, settings: dict[str, Point], n_seeds: int) -> None:
        seeds = self.study.confirmation_seeds[:n_seeds]
        runs = [Run(name, self.plan.size, point, seed) for seed in seeds for name, point in settings.items()]
        for run in (run for run in runs if math.isinf(self.losses.get(run, 0))):
            raise Unstable(run)
        self.need(runs)

    def add_second_budget(self) -> None:
        """The baseline's loss at another number of tokens shows what a gap is worth."""
        size, seeds = self.plan.size, self.study.confirmation_seeds[: self.study.n_seeds]
        if budget := self.study.second_budget(size):
            runs = (Run(BASELINE, size, self.plan.winners[BASELINE, size], seed, budget) for seed in seeds)
            self.plan.runs |= {run: True for run in runs if run in self.losses or self.study.is_possible(run)}

    def judge(self, idea: Variant) -> None:
        """Give an idea and the baseline more seeds, until its verdict is decided or no more could decide it."""
        plan, study, at = self.plan, self.study, (idea.name, self.plan.size)
        for n_seeds, share in looks(study.n_seeds, study.max_seeds, study.first_looks.get(at, ())).items():
            plan.false_alarms[at] = share
            self.confirm({name: plan.winners[name, plan.size] for name in (BASELINE, idea.name)}, n_seeds)
            comparison = self.comparison(idea)
            if n_seeds > 1:
                plan.judged.add(at)
            if not comparison.more_seeds_may_tell:
                break
        if comparison.verdict == "worse" and plan.size + 1 < len(study.sizes):
            plan.stopped[idea.name] = f"it is clearly worse at size {plan.size + 1}"

    def comparison(self, idea: Variant) -> Comparison:
        by_setting: dict[tuple[str, Point], dict[Hashable, float]] = defaultdict(dict)
        for run in self.counted():
            if (run.size, run.budget) == (self.plan.size, 1) and run in self.losses:
                by_setting[run.variant, run.point][run.seed] = self.losses[run]
        trials = [
            Trial(
                name,
                self.study.variants[name].values(point),
                losses,
                held_out=frozenset(losses.keys() - set(self.study.tuning_seeds)),
                false_alarms=self.plan.false_alarms.get((name, self.plan.size), FALSE_ALARMS),
            )
            for (name, point), losses in by_setting.items()
        ]
        return next(one for one in compare_variants(trials, BASELINE) if one.variant == idea.name)

    def stays_identical(self, idea: Variant) -> bool:
        """An idea with the baseline's very losses gets one run at the next size, where it may differ, as muP does."""
        baseline, size = self.study.baseline, self.plan.size

        def run_of(variant: Variant, at: int) -> Run:
            return Run(variant.name, at, self.plan.winners[variant.name, size - 1], self.study.tuning_seeds[0])

        if idea is baseline or self.losses[run_of(idea, size - 1)] != self.losses[run_of(baseline, size - 1)]:
            return False
        self.need([run_of(idea, size), run_of(baseline, size)])
        return self.losses[run_of(idea, size)] == self.losses[run_of(baseline, size)]

    def need(self, runs: list[Run]) -> None:
        self.plan.runs |= dict.fromkeys(runs, True)
        if any(run not in self.losses for run in runs):
            raise Unfinished

    def counted(self) -> list[Run]:
        return [run for run, counts in self.plan.runs.items() if counts]

    def discard(self, variant: Variant) -> None:
        """Start no more runs of a variant at the current size, and keep them out of the report."""
        self.plan.winners.pop((variant.name, self.plan.size), None)
        for run in [run for run in self.plan.runs if (run.variant, run.size) == (variant.name, self.plan.size)]:
            if run in self.losses:
                self.plan.runs[run] = False
            else:
                del self.plan.runs[run]
