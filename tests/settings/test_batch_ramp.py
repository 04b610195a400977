"""A global batch that grows."""

import numpy as np
from helpers import tiny, write_tokens
from hypothesis import given, strategies as st

from engine import TorchEngine

RAMP = {"batch_size": 7, "batch_size_start": 2, "batch_ramp_steps": 6, "micro_batch_size": 3}


def test_a_growing_batch_reads_each_row_once_and_resumes_exactly(lab, monkeypatch):
    settings = RAMP | {"trainset_path": write_tokens(lab.root / "counting", np.arange(1000), 1000), "eval": False}
    settings |= {"tokens_budget": 16 * 45, "sampler": "sequential"}
    rows, step = [], TorchEngine.step
    with monkeypatch.context() as patch:
        patch.setattr(
            TorchEngine,
            "step",
            lambda e, b, last: rows.extend(b.inputs[b.targets[:, 0] >= 0, 0].tolist()) or step(e, b, last),
        )
        lab.run("straight", **settings)
    assert np.diff([0, *lab.column("tokens", "straight")]).tolist() == [16 * n for n in (2, 2, 2, 4, 4, 4, 7, 7, 7)]
    assert rows == list(range(0, 16 * 39, 16))
    for stop in (2, 6, None):
        lab.run(stop_at_step=stop, **settings)
    lab.assert_identical("a", "straight")


@given(st.integers(1, 9), st.integers(0, 40), st.sampled_from([0.3, 0.9, 1, 25]), st.integers(500, 3000))
def test_a_token_budget_is_never_overspent_and_leaves_less_than_an_update(start, more, ramp, rows):
    sizes = {"batch_size_start": start, "batch_size": start + more, "batch_ramp_steps": ramp}
    cfg = tiny(steps_budget=None, tokens_budget=16 * rows, **sizes)
    batches = [cfg.stage_at(step).batch_size for step in range(cfg.steps_budget)]
    assert batches == sorted(batches) and rows - 2 * cfg.batch_size < sum(batches) <= rows
    assert cfg.stage_at(cfg.batch_ramp_steps).batch_size == cfg.batch_size
