"""tokens_per_param and mlp_multiple, which let a ladder of small models keep its shape."""

import pytest
from helpers import tiny

from models import construct_model

SPARSE = {"mlp_class": "moe", "expert_width": 8}


@pytest.mark.parametrize("model", [{}, SPARSE])
def test_the_budget_follows_the_active_parameters(lab, kilnlm, model):
    lab.write_config(steps_budget=None, tokens_per_param=0.05, mlp_multiple=8, exp_name="s", **model)
    lab.run("s", "--job_idx=0", stop_at_step=1)
    lab.run("s", "--job_idx=0")
    summary = lab.summary("s/job_idx_0")
    step_tokens = summary["tokens"] // summary["step"]
    assert summary["step"] == summary["n_active_params"] // 20 // step_tokens > 1
    assert (summary["n_active_params"] < summary["n_params"]) == bool(model)
    rows = kilnlm("sweep", "--config", lab.config, "--list", "tokens_per_param=[0.1,0.05]").splitlines()[1:]
    assert [row.split()[1::2] for row in rows] == [
        ["finished", "tokens_per_param=0.05"],
        ["pending", "tokens_per_param=0.1"],
    ]


@pytest.mark.parametrize(("changes", "width"), [({}, 256), ({"mlp_multiple": 8}, 88), ({"mlp_multiple": 1}, 85)])
def test_the_mlps_width_is_rounded_up(changes, width):
    assert construct_model(tiny(d_model=32, expand="8/3", **changes)).layers[0].mlp.up_proj.out_features == width
