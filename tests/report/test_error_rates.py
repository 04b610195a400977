"""How often the comparisons err, measured by simulation. Run with -s to see the figures of docs/reports.md.

placebo_losses.csv holds real final losses of a one-layer transformer of width 32, after 150 steps of AdamW on Tiny
Shakespeare's characters. Each row is one of 42 learning rates, 1.19 times apart, and each further column is a seed.
"""

import csv
import math
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import shared_file

from kilnlm.compare import make_plan
from kilnlm.report.comparisons import compare_variants, trends_of
from kilnlm.report.statistics import Trial, looks
from kilnlm.settings import Settings
from kilnlm.study.variants import Variant

pytestmark = pytest.mark.slow
PLACEBO = np.loadtxt(Path(__file__).with_name("placebo_losses.csv"), delimiter=",")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def real_losses(rng):
    """Draw different runs of one recipe, from those of modded-nanogpt's optimizer track."""
    recipes = defaultdict(list)
    with shared_file("speedrun_seeds.csv").open() as file:
        for row in csv.DictReader(file):
            recipes[row["recipe"]].append(float(row["loss"]))

    # No recipe has 40 runs, so for that many all recipes are moved to one mean.
    pooled = np.concatenate([np.round(3.28 + np.array(losses) - np.mean(losses), 5) for losses in recipes.values()])

    def draw(settings, seeds):
        enough = [losses for losses in recipes.values() if len(losses) >= settings * seeds] or [pooled]
        return rng.choice(enough[rng.integers(len(enough))], (settings, seeds), replace=False)

    return draw


def trial(variant, losses, first_seed=0, **values):
    return Trial(variant, values, dict(enumerate(map(float, losses), first_seed)))


def verdicts(make_trials, repeats=600):
    """The share of studies in which each verdict occurs."""
    counts = Counter()
    for _ in range(repeats):
        counts.update({one.verdict for one in compare_variants(make_trials(), "baseline")})
    shares = {verdict: counts[verdict] / repeats for verdict in ("better", "worse")}
    print(shares)
    return shares


def is_rare(share, repeats=600):
    """At most 5%, within two standard errors of the simulation."""
    return share <= 0.05 + 2 * math.sqrt(0.05 * 0.95 / repeats)


@pytest.mark.parametrize("seeds", [2, 3, 8])
def test_equal_arms_are_seldom_called_different(real_losses, seeds):
    """Adding a gap moves the interval by as much, so this measures its coverage too."""
    found = verdicts(lambda: list(map(trial, ("baseline", "idea"), real_losses(2, seeds))), 2000)
    assert is_rare(found["better"] + found["worse"], 2000) and found["better"] > 0.01


def test_eight_seeds_find_a_gap_of_two_thousandths(real_losses):
    found = verdicts(lambda: list(map(trial, ("baseline", "idea"), real_losses(2, 8) - [[0], [0.002]])))
    assert found["better"] >= 0.8


@pytest.mark.parametrize("seeds", [2, 3, 8])
@pytest.mark.parametrize("setting", [float, str])
def test_eight_equal_settings_seldom_beat_one(rng, seeds, setting):
    def make():
        first, *others = rng.normal(3, 0.001, (9, seeds))
        return [trial("baseline", first), *(trial("idea", one, lr=setting(2**k)) for k, one in enumerate(others))]

    assert is_rare(verdicts(make)["better"])


def test_five_equal_ideas_raise_no_more_alarms_than_one(real_losses):
    found = verdicts(lambda: list(map(trial, ("baseline", *"abcde"), real_losses(6, 3))))
    assert is_rare(found["better"] + found["worse"])


@pytest.mark.parametrize("case", ["rounded", "two unpaired seeds against eight"])
def test_awkward_tables_raise_no_more_alarms(rng, case):
    def make():
        if case == "rounded":
            return list(map(trial, ("baseline", "idea"), rng.normal(3, 0.001, (2, 2)).round(3)))
        return [trial("baseline", rng.normal(3, 0.001, 8)), trial("idea", rng.normal(3, 0.001, 2), first_seed=8)]

    assert is_rare(sum(verdicts(make).values()))


def test_the_seeds_needed_do_decide(rng):
    def arms(seeds):
        return [trial("baseline", rng.normal(3, 0.01, seeds)), trial("idea", rng.normal(2.99, 0.01, seeds))]

    # These three differences have the mean and the standard deviation of those between the arms.
    pilot = [trial("baseline", [3, 3, 3]), trial("idea", 2.99 + 0.01 * math.sqrt(2) * np.array([-1, 0, 1]))]
    needed = compare_variants(pilot, "baseline")[0].seeds_needed
    assert 0.74 < verdicts(lambda: arms(needed))["better"] < 0.88


def study_verdict(loss_of, seeds, max_seeds, first_looks=(), lrs=None):
    """Replay the plan of `compare` at one size. `lrs` has each side's grid, and its start on it."""
    variants = {}
    for name in ("baseline", "idea"):
        grid, start = lrs[name] if lrs else (None, None)
        variants[name] = Variant(name, [], None, Settings.from_dict({"lr": start}), None, {"lr": grid} if lrs else {})
    study = SimpleNamespace(
        variants=variants, baseline=variants["baseline"], sizes=[None], n_seeds=seeds, max_seeds=max_seeds
    )
    study.tuning_seeds, study.confirmation_seeds = [-1, -2, -3], range(max_seeds)
    study.first_looks, study.second_budget = {("idea", 0): first_looks}, lambda size: None

    class Losses(dict):
        __contains__, __missing__ = lambda _, run: True, lambda _, run: loss_of(run)
        get = lambda _, run, default: loss_of(run)  # noqa: E731

    plan, by_setting = make_plan(study, Losses()), defaultdict(dict)
    for run in plan.runs:
        by_setting[run.variant, run.point][run.seed] = loss_of(run)
    level = plan.false_alarms["idea", 0]
    trials = [
        Trial(name, variants[name].values(point), own, held_out=frozenset(own) - {-1, -2, -3}, false_alarms=level)
        for (name, point), own in by_setting.items()
    ]
    return compare_variants(trials, "baseline")[0].verdict


def test_the_label_holds_through_all_looks_also_if_the_user_adds_seeds(real_losses):
    repeats, default, extended = 6000, 0, 0
    for _ in range(repeats):
        arms = dict(zip(("baseline", "idea"), real_losses(2, 20).tolist(), strict=True))
        found = [
            study_verdict(lambda run, arms=arms: arms[run.variant][run.seed], seeds, 2 * seeds, list(looks(3, 6)))
            for seeds in (3, 5, 7, 10)
        ]
        arms = dict(zip(("baseline", "idea"), real_losses(2, 6).tolist(), strict=True))
        default += study_verdict(lambda run, arms=arms: arms[run.variant][run.seed], 3, 6) != "undecided"
        extended += set(found) != {"undecided"}
    print(default / repeats, extended / repeats)
    assert 0.03 < default / repeats <= 0.055 and extended / repeats <= 0.065


@pytest.mark.parametrize("seeds", [3, 4])
def test_a_study_with_up_to_eight_seeds_finds_a_gap_of_two_thousandths(real_losses, seeds):
    found = []
    for _ in range(3000):
        arms = dict(zip(("baseline", "idea"), (real_losses(2, 8) - [[0], [0.002]]).tolist(), strict=True))
        found.append(study_verdict(lambda run, arms=arms: arms[run.variant][run.seed], seeds, 8))
    print(found.count("better") / len(found))
    assert found.count("better") / len(found) >= 0.85


@pytest.mark.parametrize(("seeds", "max_seeds"), [(3, 6), (4, 8)])
@pytest.mark.parametrize("gain", [0, 0.2])
def test_a_hidden_factor_on_the_learning_rate_is_seldom_called_better(rng, seeds, max_seeds, gain):
    """The two sides start anywhere on the curve, on grids that lie half a step apart."""
    found = []
    for _ in range(600):
        columns, offset = 1 + rng.permutation(12), rng.integers(2)
        rows = {"baseline": PLACEBO[offset::2], "idea": PLACEBO[1 - offset :: 2] - ([0] + [gain] * 12)}
        lrs = {name: (own[:, 0].tolist(), own[rng.integers(21), 0]) for name, own in rows.items()}

        def loss_of(run, rows=rows, columns=columns):
            return float(rows[run.variant][run.point[0], columns[run.seed]])

        found.append(study_verdict(loss_of, seeds, max_seeds, lrs=lrs))
    share = found.count("better") / len(found)
    print(share)
    assert share > 0.8 if gain else share <= 0.05


@pytest.mark.parametrize("stride", [2, 4, 7])
def test_a_placebo_is_seldom_better_on_grids_that_may_miss_the_best(rng, stride):
    """Each side is a sweep of four learning rates and three seeds, placed anywhere on the curve."""

    def sweep(variant, seeds):
        rows = PLACEBO[rng.integers(len(PLACEBO) - 3 * stride) :: stride][:4]
        return [trial(variant, row[seeds], lr=row[0]) for row in rows]

    def make():
        seeds = 1 + rng.permutation(12)[:3]
        return sweep("baseline", seeds) + sweep("idea", seeds)

    assert verdicts(make)["better"] <= 0.05


def ladder(rng, savings, noise, seeds=3, exponent=0.4, second_budget=2):
    """Runs from a known law, in which the idea is worth `savings` times the tokens at each size."""
    trials, luck = [], rng.normal(0, 0.01, seeds)
    for size, saving in enumerate(savings):
        n_params = 1e6 * 2.5**size
        for variant, budget, worth in (("baseline", 1, 1), ("baseline", second_budget, 1), ("idea", 1, saving)):
            losses = (
                3 - 0.2 * size + 0.15 / exponent * (budget * worth) ** -exponent + luck + rng.normal(0, noise, seeds)
            )
            trials.append(Trial(variant, {}, dict(enumerate(losses.tolist())), "", n_params, 20 * n_params * budget))
    return compare_variants(trials, "baseline")


@pytest.mark.parametrize(
    ("saving", "exponent", "second_budget"),
    [(1.3, 0.4, 2), (1.3, 0.4, 0.5), (2.5, 0.2, 2), (1.5, 0.7, 2), (0.7, 0.4, 2)],
)
def test_the_interval_of_a_saving_covers_it(rng, saving, exponent, second_budget):
    found = np.array([ladder(rng, [saving], 0.002, 3, exponent, second_budget)[0].saving() for _ in range(200)])
    assert np.mean((found[:, 1] <= saving) & (saving <= found[:, 2])) >= 0.95
    assert np.median(found[:, 0]) == pytest.approx(saving, rel=0.12) and np.median(found[:, 2] / found[:, 1]) < 2


@pytest.mark.parametrize(
    ("savings", "seeds", "trend"),
    [
        ((1.3, 1.3, 1.3), 3, "holds"),
        ((1.4, 1.25, 1.1), 3, "shrinks"),
        ((1.1, 1.25, 1.4), 3, "grows"),
        ((1.4, 1.3, 1.2, 1.1), 1, "shrinks"),
        ((1.4, 1.1), 3, "unknown"),
    ],
)
def test_a_trend_is_that_of_the_saving(rng, savings, seeds, trend):
    found = [trends_of(ladder(rng, savings, 0.0007, seeds))["idea"] for _ in range(40)]
    assert found.count(trend) >= 36
