import math

import pytest
import torch
from helpers import tiny
from hypothesis import given, strategies as st

from engine import learning_rate


def rates(**changes):
    cfg = tiny(**changes)
    return [learning_rate(cfg, t) for t in range(cfg.steps_budget)]


WSD = {"scheduler": "wsd", "cooldown_steps": 15, "lr_end_pct": 0.1}


@pytest.mark.parametrize("warmup", [0, 7])
@pytest.mark.parametrize(
    ("ours", "name", "theirs"),
    [
        ({"scheduler": "warmup_cosine"}, "cosine", {}),
        ({"scheduler": "warmup_cosine", "lr_end": 1e-3}, "cosine_with_min_lr", {"min_lr": 1e-3}),
        ({"scheduler": "warmup_linear"}, "linear", {}),
        ({"scheduler": "warmup_constant"}, "constant_with_warmup", {}),
        ({"scheduler": None}, "constant", {}),
        ({"scheduler": "inverse_sqrt"}, "inverse_sqrt", {}),
        (WSD | {"cooldown_shape": "linear"}, "warmup_stable_decay", {"decay_type": "linear"}),
        (WSD | {"cooldown_shape": "cosine"}, "warmup_stable_decay", {"decay_type": "cosine"}),
        (WSD | {"cooldown_shape": "sqrt"}, "warmup_stable_decay", {"decay_type": "1-sqrt"}),
    ],
)
def test_schedules_match_transformers(ours, name, theirs, warmup):
    transformers = pytest.importorskip("transformers")
    if name == "warmup_stable_decay":  # Its warm-up starts from the lowest rate.
        ours, theirs = ours | {"lr_start": 1e-3}, theirs | {"num_decay_steps": 15, "min_lr_ratio": 0.1}
    warmup = max(warmup, name == "inverse_sqrt")
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.01)
    schedule = transformers.get_scheduler(name, optimizer, warmup, 50, theirs)
    expected = [0.01 * schedule.lr_lambdas[0](t) for t in range(50)]
    assert rates(steps_budget=50, warmup_steps=warmup, **ours) == pytest.approx(expected, abs=1e-12)


def test_empty_phases_are_skipped():
    assert rates(scheduler="warmup_cosine", warmup_steps=0)[0] == 0.01
    assert rates(scheduler="wsd", cooldown_steps=0) == [0.01] * 20
    assert rates(steps_budget=4, warmup_steps=4) == pytest.approx([0, 0.0025, 0.005, 0.0075])
    assert rates(steps_budget=10, scheduler="wsd", warmup_steps=0.01, cooldown_steps=0.01) == [0.01] * 10


def test_a_decay_stays_at_its_end():
    assert learning_rate(tiny(lr_end=1e-4, lr_end_pct=0.5), 500) == 1e-4
    assert learning_rate(tiny(lr_end_pct=0.5), 500) == 0.005
    assert learning_rate(tiny(scheduler="inverse_sqrt", warmup_steps=1, lr_end=1e-3), 500) == 1e-3


@given(
    st.sampled_from(["warmup_cosine", "wsd", "warmup_constant", "warmup_linear", "inverse_sqrt"]),
    st.sampled_from(["linear", "cosine", "sqrt"]),
    st.integers(1, 60),
    st.data(),
)
def test_rates_rise_then_fall_and_stay_in_range(scheduler, shape, budget, data):
    warmup = data.draw(st.integers(1, budget))
    cooldown = data.draw(st.integers(0, budget - warmup))
    cfg = tiny(
        scheduler=scheduler, cooldown_shape=shape, steps_budget=budget, warmup_steps=warmup, cooldown_steps=cooldown
    )
    values = [learning_rate(cfg, t) for t in range(budget + 5)]
    assert all(math.isfinite(value) and 0 <= value <= 0.01 for value in values)
    assert values[: warmup + 1] == sorted(values[: warmup + 1])
    assert values[warmup:] == sorted(values[warmup:], reverse=True)
