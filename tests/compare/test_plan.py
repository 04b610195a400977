"""The plan and the ladder, with made-up losses in place of runs."""

import math
import random
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, strategies as st

from kilnlm.compare import make_plan
from kilnlm.layers.mlp import mlp_width
from kilnlm.resolve import resolve
from kilnlm.settings import Settings
from kilnlm.settings_checks import check
from kilnlm.study.cost import run_budgets
from kilnlm.study.ladder import scaled_model, shapes
from kilnlm.study.variants import Run, read_study, split_overrides

BETTER, WORSE, SAME = "optim=muon", "optim=sgd", "fused_optim=false"
BEST_LR = {"baseline": 0.01, BETTER: 0.08, WORSE: 0.3, SAME: 0.01}
GAP = {"baseline": 0, BETTER: -0.1, WORSE: 0.3, SAME: 0}


@pytest.fixture
def study_of(lab):
    def study_of(*ideas, overrides=("lr=1e-3",), tune=("lr",), sizes=3, seeds=3, max_seeds=None):
        return read_study("compare_demo", [f"out_dir={lab.out}", *overrides], ideas, tune, sizes, seeds, max_seeds)

    return study_of


def made_up_loss(study, run):
    lr = study.settings(run).lr / BEST_LR[run.variant] * 1.3**run.size
    if lr > 6:
        return math.inf
    noise = random.Random(repr((GAP[run.variant], run.size, run.point, run.seed)))
    return 3 - 0.3 * run.size - 0.1 * run.budget + GAP[run.variant] + 0.05 * math.log(lr) ** 2 + noise.gauss(0, 0.002)


def play(study, loss=made_up_loss, losses=None, order=None, failing=()):
    """Finish the runs that the plan asks for, all at once or one by one in a random order, until it asks for none."""
    losses, failed = dict(losses or {}), set()
    while waiting := [run for run in make_plan(study, losses, failed).runs if run not in losses]:
        for run in [order.choice(waiting)] if order else waiting:
            if (run.variant, run.size) in failing:
                failed.add(run.variant)
            else:
                losses[run] = loss(study, run)
    return make_plan(study, losses, failed), losses


def test_a_study_tunes_confirms_grows_and_keeps_within_its_listed_cost(study_of):
    study = study_of(BETTER, WORSE, SAME)
    plan, losses = play(study)
    assert plan.stopped == {
        WORSE: "it is clearly worse at size 1",
        SAME: "it is identical to the baseline at sizes 1 and 2",
    }
    for (name, size), point in plan.winners.items():
        assert 0.7 < study.variants[name].values(point)["lr"] / BEST_LR[name] * 1.3**size < 1.42
        assert all(Run(name, size, point, seed) in losses for seed in (1, 2, 3))
    assert {(run.variant, run.size) for run in losses if run.budget != 1} == {("baseline", size) for size in range(3)}
    counts = Counter((run.variant, run.size) for run in losses)
    assert (counts[SAME, 1], counts[SAME, 2], counts[WORSE, 1]) == (1, 0, 0)
    assert all(n <= len(run_budgets(study, study.variants[name], size, True)) for (name, size), n in counts.items())


def test_the_order_in_which_runs_end_changes_nothing(study_of):
    study = study_of(BETTER, WORSE, sizes=2)
    expected = play(study)
    assert all(play(study, order=random.Random(seed)) == expected for seed in range(3))


def test_another_idea_seed_or_size_keeps_every_run(study_of):
    small, large = study_of(BETTER, sizes=2, seeds=2, max_seeds=2), study_of(WORSE, BETTER, sizes=3, seeds=3)
    before, after = play(small)[1], play(large)[1]
    assert before.keys() < after.keys()
    assert all(small.overrides(run) == large.overrides(run) for run in before)


def test_a_winner_that_diverges_on_a_fresh_seed_gives_way_to_the_next(study_of):
    study = study_of(BETTER, sizes=1)
    first = play(study)[0].winners[BETTER, 0]
    unlucky = Run(BETTER, 0, first, seed=2)
    plan, losses = play(study, lambda study, run: math.inf if run == unlucky else made_up_loss(study, run))
    (second,) = plan.winners[BETTER, 0]
    assert abs(second - first[0]) == 1 and Run(BETTER, 0, (second,), 3) in losses


def test_a_failure_stops_an_idea_and_a_failed_baseline_stops_all(study_of):
    study = study_of(BETTER, SAME)
    plan, _ = play(study, failing=[(SAME, 0)])
    assert plan.stopped == {SAME: "a run failed at size 1"} and (BETTER, 2) in plan.winners
    plan, losses = play(study, failing=[(SAME, 0), (BETTER, 0)])
    assert len(losses) == 3 and not plan.winners  # The baseline's first runs were under way.
    plan, losses = play(study, failing=[("baseline", 1)])
    assert "baseline" in plan.stopped and max(run.size for run in losses) == 1


def test_an_idea_that_always_diverges_is_a_result(study_of):
    plan, _ = play(study_of(BETTER), lambda study, run: math.inf if run.variant == BETTER else made_up_loss(study, run))
    assert plan.stopped == {BETTER: "it diverged at size 1"} and plan.size == 0


def test_settings_that_would_be_refused_are_not_run(study_of):
    study = study_of(BETTER, overrides=["lr=0.04", "lr_end=0.025"], sizes=1)
    assert min(study.overrides(run)["lr"] for run in play(study)[1]) == 0.0283


def test_a_dip_in_one_seeds_tuning_curve_is_not_chosen(study_of):
    study = study_of(BETTER, overrides=["lr=0.01"], sizes=1)
    first = dict(zip(range(34, 39), (2.521, 2.524, 2.507, 2.580, 2.544), strict=True))
    truth = dict(zip(range(34, 39), (2.52, 2.51, 2.56, 2.57, 2.58), strict=True))

    def loss(study, run):
        (index,), noise = run.point, random.Random(repr(run)).gauss(0, 0.01)
        if run.variant == BETTER:
            return 2.49 + 0.02 * (index - 36) ** 2 + noise
        return first.get(index, 2.7) if run.seed == 0 else truth.get(index, 2.7) + noise

    assert play(study, loss)[0].winners["baseline", 0] in [(34,), (35,)]


def test_a_clear_tuning_curve_gets_no_third_seed(study_of):
    _, losses = play(study_of(BETTER, sizes=1), lambda study, run: made_up_loss(study, run) + abs(run.point[0] - 42))
    assert Counter(run.seed for run in losses if run.seed >= 1000) == {1000: 6}


@pytest.mark.parametrize(("gap", "seeds"), [(-0.5, 3), (-0.04, 6), (0, 6)])
def test_an_idea_gets_seeds_until_it_is_decided(study_of, gap, seeds):
    study = study_of(BETTER, WORSE, tune=[], sizes=1)

    def loss(study, run):
        return 3 + {BETTER: gap, WORSE: 1}.get(run.variant, 0) + (run.variant != "baseline") * (-1) ** run.seed / 100

    counts = Counter(run.variant for run in play(study, loss)[1] if run.seed and run.budget == 1)
    assert counts == {"baseline": seeds, BETTER: seeds, WORSE: 3}


def test_no_seeds_are_added_where_only_finer_tuning_could_tell(study_of):
    def loss(study, run):
        return 3 + (run.point[0] - 36) ** 2 / 10 + random.Random(repr(run)).gauss(0, 1e-4)

    assert max(run.seed for run in play(study_of(BETTER, sizes=1), loss)[1] if run.seed < 1000) == 3


@pytest.mark.parametrize(("tokens", "budgets"), [(100_000, {1, 2}), (250_000, {1, 0.5}), (600_000, {1})])
def test_the_second_budget_never_repeats_data(study_of, tokens, budgets):
    study = study_of(BETTER, overrides=[f"tokens_budget={tokens}"], tune=[], sizes=1)
    assert {run.budget for run in play(study)[1]} == budgets


@pytest.mark.parametrize(
    "idea",
    [
        "batch_size=56",
        "seq_len=64",
        "batch_size_start=3 batch_ramp_steps=0.3",
        "stages={0%: {seq_len: 8, batch_size: 7}, 30%: {}}",
        "stages={step 20: {batch_size: 23}}",
    ],
)
def test_every_idea_gets_the_baselines_tokens_at_every_size(study_of, idea):
    study = study_of(idea)
    for index, size in enumerate(study.sizes):
        cfg = resolve(study.settings(Run(idea, index, (36,), 0)), 257, 10**6, world_size=1)
        assert size.tokens - cfg.seq_len < cfg.tokens_in(0, cfg.steps_budget) <= size.tokens


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("trainset_path={a: 0.5, b: 0.5} lr=1", ["trainset_path={a: 0.5, b: 0.5}", "lr=1"]),
        (
            "lr_scales={'*.a b': 2}  stages={0%: {seq_len: 8}, 9%: {}}",
            ["lr_scales={'*.a b': 2}", "stages={0%: {seq_len: 8}, 9%: {}}"],
        ),
        ("plugins='my idea.py' \"optim_args={a: 1}\"", ["plugins=my idea.py", "optim_args={a: 1}"]),
    ],
)
def test_an_idea_may_hold_a_mapping(text, words):
    assert split_overrides(text) == words


def test_each_variant_tunes_the_keys_that_it_uses(study_of):
    study = study_of(BETTER, tune=["muon_momentum", "lr"], sizes=1)
    assert [list(variant.grids) for variant in study.variants.values()] == [["lr"], ["lr", "muon_momentum"]]


def test_an_idea_replaces_the_command_lines_values(study_of):
    study = study_of("lr=0.5 cooldown_ratio=0.2", overrides=["lr=0.1", "cooldown_steps=9", "beta2=0.9"], sizes=1)
    found = [(one.cfg.lr, one.cfg.cooldown_steps, one.cfg.beta2) for one in study.variants.values()]
    assert found == [(0.1, 9, 0.9), (0.5, None, 0.9)]


def test_sizes_keep_the_tokens_per_parameter_and_the_schedules_shape(study_of):
    study = study_of(BETTER, overrides=["steps_budget=200", "warmup_steps=20"])
    runs = [study.overrides(Run(BETTER, size, (36,), 0)) for size in range(3)]
    assert runs[0]["tokens_budget"] == 200 * 16 * 32
    for run, size in zip(runs, study.sizes, strict=True):
        assert run["tokens_budget"] / size.n_params == pytest.approx(200 * 8 * 64 / study.sizes[0].n_params, rel=0.01)
        assert run["warmup_steps"] == run["tokens_budget"] // (8 * 64) // 10


@given(st.sampled_from([8, 16, 64]), st.integers(2, 12), st.integers(1, 12), st.sampled_from([8, 256]), st.booleans())
def test_a_ladder_keeps_the_head_size_and_the_mlps_proportion(head, n_heads, n_layers, multiple, one_kv_head):
    base = Settings(d_model=head * n_heads, n_heads=n_heads, n_layers=n_layers, mlp_multiple=multiple)
    base = base.replace(trainset_path="x", steps_budget=1)
    idea = base.replace(n_heads=1) if not one_kv_head else base.replace(n_kv_heads=1)
    for index, (width, depth) in enumerate(shapes(base, 4)):
        factors = Fraction(width, base.d_model), Fraction(depth, n_layers)
        ours, theirs = (cfg.replace(**scaled_model(cfg, *factors)) for cfg in (base, idea))
        check(theirs)
        assert (theirs.d_model, theirs.n_layers) == (ours.d_model, ours.n_layers) == (width, depth)
        assert ours.d_model == head * ours.n_heads
        assert mlp_width(ours) / width == pytest.approx(mlp_width(base) / base.d_model, rel=0.15)
        assert factors[0] ** 2 * factors[1] == pytest.approx(2.5**index, rel=0.35)
