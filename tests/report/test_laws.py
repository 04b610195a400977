"""Laws in both size and tokens, against published fits and against runs made from a known law."""

import itertools
import json

import numpy as np
import pytest
from helpers import shared_file
from matplotlib.text import Text

from kilnlm.report.figures import figures
from kilnlm.report.findings import Findings
from kilnlm.report.laws import NAMES, fit_laws, isoflop_law, loss_law, optimal_size, predicted_loss

TRUE = {"E": 1.8, "A": 400, "B": 2000, "alpha": 0.34, "beta": 0.37}


def made_runs(rng, noise=0.004, sizes=range(5), budgets=range(5)):
    pairs = itertools.product(2e7 * 3.0 ** np.array(sizes), 4e8 * 3.0 ** np.array(budgets))
    return [
        {"n_params": n, "tokens": d, "loss": predicted_loss(TRUE, n, d) * rng.lognormal(0, noise)} for n, d in pairs
    ]


def test_chinchilla(kilnlm):
    laws = json.loads(kilnlm("report", shared_file("chinchilla_epoch.csv"), "--drop_worst=5", "--json"))["laws"]
    assert [laws["loss"][name] for name in NAMES] == pytest.approx([1.8172, 477.8, 2143.9, 0.3473, 0.3672], rel=2e-3)
    assert 0.44 < laws["isoflop"]["exponent"] < 0.56  # Hoffmann et al. found 0.49.


@pytest.mark.slow
def test_step_law(kilnlm):
    found = json.loads(kilnlm("report", shared_file("steplaw_dense.csv"), "--json"))
    law, pairs = found["laws"]["lr"], {(row["n_params"], row["tokens"]) for row in found["rows"]}
    ratios = [
        law["c"] * n ** law["n_exponent"] * d ** law["d_exponent"] / (1.79 * n**-0.713 * d**0.307) for n, d in pairs
    ]
    assert len(ratios) == 17 and 1 / 1.41 < min(ratios) < max(ratios) < 1.41


def test_a_known_law_comes_back_with_its_best_size():
    law = loss_law(made_runs(np.random.default_rng(0), noise=0), [1e21], resamples=5)
    assert {name: law[name] for name in NAMES} == pytest.approx(TRUE, rel=1e-4)
    sizes = np.geomspace(1e8, 1e11, 10_000)
    best = sizes[predicted_loss(TRUE, sizes, 1e21 / 6 / sizes).argmin()]
    assert law["optimal"][0]["n_params"] == pytest.approx(best, rel=2e-3) and law["held_out"]["worst_error"] < 1e-5


def test_the_held_out_error_sees_largest_runs_that_leave_the_law():
    rows = made_runs(np.random.default_rng(0), noise=0)
    rows[-1]["loss"] *= 1.25
    assert loss_law(rows, resamples=5)["held_out"]["worst_error"] == pytest.approx(0.2, abs=1e-3)


@pytest.mark.slow
def test_intervals_cover_the_true_law_about_as_often_as_they_say():
    rng, hits = np.random.default_rng(0), []
    for _ in range(30):
        intervals = loss_law(made_runs(rng), resamples=60)["intervals"]
        hits += [low <= TRUE[name] <= high for name, (low, high) in intervals.items()]
        assert np.ptp(intervals["alpha"]) < 0.2
    assert 0.87 <= np.mean(hits) < 1


def test_a_stray_run_does_not_cut_a_budget_in_two():
    shares = {0.4: 0.96, 0.7: 1.04, 1.2: 0.98, 2: 1.02, 3: 1.0, 9: 0.87}  # of the best size, and of the budget
    pairs = [(optimal_size(TRUE, c) * f, c * share) for c in (1e18, 1e19) for f, share in shares.items()]
    law = isoflop_law(
        [{"n_params": n, "tokens": c / 6 / n, "loss": predicted_loss(TRUE, n, c / 6 / n)} for n, c in pairs]
    )
    assert [len(one["runs"]) for one in law["minima"]] == [5, 5]


def test_logarithmic_axes_have_numbers_for_ticks():
    pictures = figures(Findings([], laws=[fit_laws(made_runs(np.random.default_rng(0)))]))
    for _, figure, _ in (drawn := list(pictures)):
        figure.draw_without_rendering()
        assert not any("$" in text.get_text() for text in figure.findobj(Text))
    assert drawn[0][1].axes[1].get_yscale() == "log"


def test_isoflop_minima_lie_at_the_best_sizes():
    pairs = [(optimal_size(TRUE, c) * f, c) for c in (1e18, 1e19, 1e20) for f in (0.4, 0.7, 1.2, 2, 3)]
    law = isoflop_law(
        [{"n_params": n, "tokens": c / 6 / n, "loss": predicted_loss(TRUE, n, c / 6 / n)} for n, c in pairs]
    )
    assert law["exponent"] == pytest.approx(0.37 / 0.71, abs=1e-3)
    assert law["minima"][1]["n_params"] == pytest.approx(optimal_size(TRUE, 1e19), rel=0.02)


@pytest.mark.parametrize(
    ("choose", "message"),
    [
        (lambda rows: rows[:10], "it takes 3 sizes, 3 token budgets and 7 pairs of them; there are 2, 5 and 10"),
        (lambda rows: made_runs(np.random.default_rng(0), 0, range(8), range(8))[::9], "move in step"),
        (lambda rows: [row | {"loss": 2 + 1e3 / row["tokens"] ** 0.3} for row in rows], "doesn't fall with parameters"),
    ],
)
def test_what_the_runs_cannot_determine_is_refused(choose, message):
    laws = fit_laws(choose(made_runs(np.random.default_rng(0))))
    assert "loss" not in laws.found and message in laws.refusals[0]


def test_a_best_learning_rate_at_the_grids_edge_is_no_evidence():
    rows = [
        row | {"lr": lr, "loss": 3 - lr} for row in made_runs(np.random.default_rng(0))[:10] for lr in (0.1, 0.2, 0.4)
    ]
    assert "not counting 10 whose best lr is at the grid's edge" in fit_laws(rows).refusals[-1]
