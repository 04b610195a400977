"""A small model's blocks are compiled in groups. That must change no number, whatever a block does."""

import functools

import pytest
import torch
from helpers import load_plugins, mostly_slow, random_ids, tiny, without_zeros
from rounding import assert_close
from torch._dynamo.backends.debugging import aot_eager

from kilnlm.layers.metrics import LayerMetrics
from models import construct_model

IDS = torch.tensor(random_ids(32)).view(2, 16)
BLOCKS = """
import torch, kilnlm, models

@kilnlm.block("by_depth")
class ByDepth(models.Block):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg, layer_index)
        self.index, self.scale = layer_index, 1 / (1 + layer_index)
    def forward(self, x, context):
        return super().forward(x.roll(self.index, -1) * self.scale, context)

@kilnlm.block("counting")
class Counting(models.Block):
    calls = 0
    def forward(self, x, context):
        self.calls += 1
        return super().forward(x, context) * (1 + self.calls)

@kilnlm.block("averaging")
class Averaging(models.Block):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg, layer_index)
        self.register_buffer("mean", torch.zeros(cfg.d_model))
    def forward(self, x, context):
        self.mean.lerp_(x.detach().mean((0, 1)), 0.5)
        return super().forward(x - self.mean, context)

@kilnlm.block("sharing")
class Sharing(models.Block):
    def forward(self, x, context):
        earlier, context.shared["last"] = context.shared.get("last", x), x
        return super().forward(x + earlier, context)

@kilnlm.block("reporting")
class Reporting(models.Block):
    def forward(self, x, context):
        context.add_loss("size", x.square().mean((1, 2)), 100.0)
        return super().forward(x, context)

@kilnlm.block("branching")
class Branching(models.Block):
    def forward(self, x, context):
        return super().forward(x if x.sum() > 0 else -x, context)
"""


def two_passes(model):
    metrics = LayerMetrics()
    losses = [model(ids, ids, metrics=metrics) for ids in (IDS, IDS.flip(1))]
    return [*losses, *torch.autograd.grad(sum(losses), list(model.parameters())), *metrics.sums.values()]


@pytest.mark.parametrize(
    "block", mostly_slow([None, "by_depth", "counting", "averaging", "sharing", "reporting", "branching"])
)
def test_compiled_blocks_give_the_eager_losses_gradients_and_metrics(block, tmp_path, monkeypatch):
    calls = []

    def counting_calls(graph, inputs):
        function = aot_eager(graph, inputs)
        return lambda *arguments: calls.append(graph) or function(*arguments)

    (tmp_path / "blocks.py").write_text(BLOCKS)
    load_plugins(str(tmp_path / "blocks.py"))
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counting_calls))
    cfg = tiny(n_layers=6, plugins=str(tmp_path / "blocks.py"), block=block)
    eager, compiled = (without_zeros(construct_model(cfg)) for _ in range(2))
    torch.compiler.reset()
    compiled.compile_parts()
    assert_close(two_passes(compiled), two_passes(eager))
    assert len(calls) == 2 * 3 or block == "branching"  # Each pass calls two groups and the final norm.


@pytest.mark.slow
def test_so_does_the_code_that_torch_generates():
    eager, compiled = (without_zeros(construct_model(tiny(n_layers=8))) for _ in range(2))
    torch.compiler.reset()
    compiled.compile_parts()
    assert_close(two_passes(compiled), two_passes(eager))
