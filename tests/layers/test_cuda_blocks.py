"""What makes blocks fast on a GPU, as far as a CPU can show it: bfloat16_residual, and compiling in halves."""

import functools

import pytest
import torch
from helpers import ROOT, load_plugins, random_ids, tiny
from rounding import assert_apart, assert_close, tolerance
from torch.nn.utils import get_total_norm

import models
from models import construct_model

IDS = torch.tensor(random_ids(32)).view(2, 16)
PLUGINS = str(ROOT / "tests" / "plugins" / "odd_models.py")


def input_dtypes(model, modules):
    seen = set()
    for module in modules:
        module.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].dtype))
    model(IDS, IDS)
    return seen


def gradients(model):
    return torch.autograd.grad(model(IDS, IDS), list(model.parameters()))


def test_only_the_residual_stream_is_rounded():
    exact, model = (construct_model(tiny(n_layers=2, bfloat16_residual=setting)) for setting in (False, True))
    layers = [layer for block in model.layers for layer in (block.attn, block.mlp)]
    with torch.autocast("cpu", torch.bfloat16):
        assert input_dtypes(model, [*model.layers, model.norm]) == {torch.bfloat16}
        assert input_dtypes(model, [*layers, model.at_head]) == {torch.float32}
        found = gradients(model)
    expected = gradients(exact)
    error = get_total_norm([a - b for a, b in zip(found, expected, strict=True)])
    assert error < 4 * tolerance(torch.bfloat16) * get_total_norm(expected)


def test_a_norm_does_not_round_its_weight():
    norm, x = models.RMSNorm(4, 0.0), torch.ones(4, dtype=torch.bfloat16)
    norm.weight.data += 2**-10
    assert_close(norm(x), norm.weight)


@pytest.mark.parametrize(
    "changes", [{}, {"addons": "bigrams"}, {"plugins": PLUGINS, "block": "twice"}, {"rms_norm": False}], ids=str
)
def test_the_setting_decides_for_every_variant_alike(changes):
    load_plugins(PLUGINS)
    for setting, dtype, stream in (
        (True, torch.bfloat16, torch.bfloat16),
        (True, torch.float16, torch.float32),
        (False, torch.bfloat16, torch.float32),
    ):
        model = construct_model(tiny(n_layers=2, bfloat16_residual=setting, **changes))
        with torch.autocast("cpu", dtype):
            assert input_dtypes(model, [*model.layers, *(block.mlp_norm for block in model.layers)]) == {stream}


@pytest.mark.parametrize(("patched", "n_graphs"), [(False, 3), (True, 2)])
def test_blocks_share_their_graphs_and_a_patched_forward_is_kept(monkeypatch, patched, n_graphs):
    """The graphs are those of a block's two halves, or of the whole of a patched one, and that of the final norm."""
    graphs = []
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=lambda g, _: graphs.append(g) or g))
    eager, compiled = (construct_model(tiny(n_layers=3, activation_checkpointing=True)) for _ in range(2))
    if patched:
        plain, forward = eager.logits(IDS), models.Block.forward
        monkeypatch.setattr(models.Block, "forward", lambda self, x, context: forward(self, x, context).roll(1, -1))
        assert_apart(eager.logits(IDS), plain)
    torch.compiler.reset()
    compiled.compile_parts(torch.device("cuda"))
    assert_close(gradients(compiled), gradients(eager))
    assert len(graphs) == n_graphs
