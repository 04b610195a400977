"""lr_scales, and the names in each parameter group."""

import pytest
import torch
from helpers import tiny
from rounding import assert_close

from data import Batch
from engine import TorchEngine
from models import construct_model
from torch_utils import World


def test_the_factors_of_all_matching_patterns_scale_a_parameters_step():
    ids = torch.randint(64, (4, 17), generator=torch.Generator().manual_seed(0))
    scales = {"*.mlp.*": 0.5, "*.down_proj.weight": 4.0, "embed_tokens.weight": 0.0}
    steps = []
    for lr_scales in (None, scales):
        cfg = tiny(lr_scales=lr_scales, scheduler=None, optim="signSGD", lr=0.125)
        engine = TorchEngine(construct_model(cfg), cfg, World(torch.device("cpu")))
        before = {name: param.detach().clone() for name, param in engine.params.items()}
        engine.step(Batch(ids[:, :-1], ids[:, 1:]))
        engine.update(0)
        steps.append({name: param.detach() - before[name] for name, param in engine.params.items()})
        for group in engine.optimizers[0].param_groups:
            assert [id(engine.params[name]) for name in group["names"]] == [id(param) for param in group["params"]]
    factors = {"gate_proj": 0.5, "up_proj": 0.5, "down_proj": 2, "embed_tokens": 0}
    assert_close(steps[1], {name: factors.get(name.split(".")[-2], 1) * step for name, step in steps[0].items()})


def test_lr_scales_can_be_resumed_swept_and_changed_in_a_branch(lab):
    settings = {"lr_scales": "{'*.mlp.*': 0.5}", "steps_budget": 3, "scheduler": "null"}
    lab.run(**settings, stop_at_step=2)
    lab.run(**settings)
    frozen = settings | {"lr_scales": "{'*.mlp.*': 0}"}
    lab.run(code=2, **frozen)
    lab.run("b", **frozen, resume=True, resume_exp_name="a", resume_step=2)
    key = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(lab.tensors("b")[key], lab.tensors(step=2)[key])
    assert not torch.equal(lab.tensors()[key], lab.tensors(step=2)[key])

    lab.run("sweep", "--job_idx=1", **settings | {"lr_scales": "[{'*.mlp.*': 2}, {'*.mlp.*': 0.5}]"})
    lab.assert_identical("sweep/job_idx_1", "a")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("{mlp: 2}", "mlp matches no trained parameter"),
        ("{'*': -1}", "greater than or equal to 0"),
        ("{'*': [1, 2]}", "a finite number"),
        ("{'*': 1, '*': 2}", "twice"),
        ("0.5", "a valid dictionary"),
    ],
)
def test_a_wrong_value_is_refused(lab, capsys, value, expected):
    lab.run(code=2, lr_scales=value)
    assert expected in capsys.readouterr().err
