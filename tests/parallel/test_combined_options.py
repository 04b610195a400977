"""Muon, the moving average and a growing batch together, on several ranks."""

import pytest
import torch
from rounding import close, in_float64, launch_in_float64

RAMP = {"batch_size": 7, "batch_size_start": 2, "batch_ramp_steps": 6, "micro_batch_size": 3}


OPTIONS = RAMP | {"optim": "muon", "ema_decay": 0.5, "n_layers": 2, "steps_budget": 9, "eval_every_steps": 3}
OPTIONS |= {"trainset_path": "demo:train", "validset_path": "demo:valid", "valid_tokens": 200, "micro_batch_size": 1}


@pytest.mark.slow
@pytest.mark.parametrize("how", [{}, {"parallel": "fsdp", "fsdp_keep_gathered": True}], ids=str)
@in_float64()
def test_all_options_with_muon_on_several_ranks(lab, how):
    lab.run("one", **OPTIONS)
    for stop in (4, None):
        launch_in_float64(lab, ranks=3, stop_at_step=stop, **OPTIONS, **how)
    for key in ("train/loss", "valid/loss", "valid/ema_loss"):
        assert lab.column(key) == close(lab.column(key, "one"))


@pytest.mark.slow
def test_all_options_on_shards_in_bfloat16(lab):
    lab.run("one", **OPTIONS)
    for stop in (4, None):
        lab.launch(ranks=2, parallel="fsdp", dtype="bfloat16", stop_at_step=stop, **OPTIONS)
    lab.run("frozen", **OPTIONS | {"lr": 0})
    for key in ("train/loss", "valid/loss", "valid/ema_loss"):
        assert lab.column(key) == close(lab.column(key, "one"), torch.bfloat16)
        assert lab.column(key) != close(lab.column(key, "frozen"), torch.bfloat16)
