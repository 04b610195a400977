import pytest
import torch
from helpers import random_ids, tiny
from rounding import assert_close, in_float64

from data import Batch
from engine import TorchEngine
from models import construct_model
from torch_utils import World

ROWS = torch.tensor(random_ids(3 * 8 * 17)).view(3, 8, 17)


def activations(model):
    outputs = []
    for block in model.layers:
        block.register_forward_hook(lambda _, __, output: outputs.append(output))
    logits = model.logits(ROWS[0, :, :-1])
    return [*outputs, logits]


def coordinates(width, **changes):
    """How far three updates move each block's output and the logits. Under muP the initial logits shrink with width."""
    shape = {"d_model": width, "n_heads": width // 16, "n_layers": 2, "expand": "4", "micro_batch_size": 8}
    cfg = tiny(**shape, scheduler=None, lr=0.002, weight_decay=0, **changes)
    engine = TorchEngine(construct_model(cfg), cfg, World(torch.device("cpu")))
    for step, rows in enumerate(ROWS):
        engine.step(Batch(rows[:, :-1], rows[:, 1:]))
        engine.update(step)
    pairs = zip(activations(engine.model), activations(construct_model(cfg)), strict=True)
    return [(after - before).abs().mean().item() for after, before in pairs]


@pytest.mark.parametrize("optim", ["adamw", pytest.param("muon", marks=pytest.mark.slow), "signSGD"])
def test_activations_stay_flat_across_widths_only_with_mup(optim):
    def spread(**changes):
        sizes = torch.tensor([coordinates(width, optim=optim, **changes) for width in (64, 128, 256, 512)])
        return (sizes.amax(0) / sizes.amin(0)).max()

    assert spread(mup_base_width=64) < 1.8 and spread() > 4


def test_at_the_base_width_nothing_changes(lab):
    lab.run("plain", steps_budget=4)
    lab.run(steps_budget=4, mup_base_width=16)
    lab.assert_identical("a", "plain")


def test_learning_rates_decay_and_init(lab, capsys):
    lab.run(steps_budget=1, d_model=64, mup_base_width=16, print_parameters=True)
    rows = {line.split()[0]: line.split() for line in capsys.readouterr().err.splitlines() if ".weight" in line}
    expected = {"embed_tokens": (0.02, 0.01), "layers.0.attn.q_proj": (0.01, 0.0025), "lm_head": (0.02, 0.01)}
    for name, figures in (expected | {"norm": (0, 0.01)}).items():
        assert list(map(float, rows[f"{name}.weight"][-2:])) == pytest.approx(figures, rel=0.05)
    cfg = tiny(d_model=64, mup_base_width=16)
    groups = TorchEngine(construct_model(cfg), cfg, World(torch.device("cpu"))).optimizers[0].param_groups
    assert [group["lr_scale"] * group["weight_decay"] for group in groups] == pytest.approx([0.1, 0, 0.1, 0.1])


@in_float64()
def test_multipliers():
    plain, scaled = construct_model(tiny()), construct_model(tiny(mup_input_mult=4.0, mup_output_mult=0.5))
    plain.embed_tokens.weight.data *= 4
    assert_close(scaled.logits(ROWS[0]), plain.logits(ROWS[0]) / 2)


@pytest.mark.parametrize("optim", ["sgd", "adafactor"])
def test_an_optimizer_without_a_rule_is_refused(lab, capsys, optim):
    lab.run(code=2, optim=optim, mup_base_width=8)
    assert "no muP rule" in capsys.readouterr().err
