"""The experts' grouped product against their loop. test_gpu.py has the tests that need CUDA."""

import pytest
import torch
import torch.nn.functional as F
from helpers import tiny
from rounding import assert_close, in_float64

from kilnlm.layers import grouped_experts
from kilnlm.layers.grouped_experts import can_group, grouped_mixture
from kilnlm.layers.mlp import MLP
from kilnlm.layers.moe import MixtureOfExperts


def experts(**changes):
    torch.manual_seed(0)
    return MixtureOfExperts(tiny(**{"mlp_class": "moe", "n_experts": 6, "expert_width": 24} | changes))


def assert_same_as_the_loop(layer, chosen):
    x, weights = torch.randn(*chosen.shape[:2], 16).requires_grad_(), torch.rand(chosen.shape).requires_grad_()
    found = grouped_mixture(layer.experts, x, weights, chosen)
    expected = (weights[..., None] * layer.outputs(x, chosen)).sum(2)
    inputs, direction = [x, weights, *layer.experts.parameters()], torch.randn_like(x)
    assert_close(*([y, *torch.autograd.grad(y, inputs, direction)] for y in (found, expected)))


@pytest.mark.parametrize("per_token", [1, 2, 6])
@pytest.mark.parametrize("shape", [(1, 1), (3, 17)])
@in_float64()
def test_outputs_and_gradients_are_those_of_the_loop(per_token, shape):
    layer = experts()
    assert_same_as_the_loop(layer, torch.rand(*shape, 6).topk(per_token).indices)


@in_float64()
def test_an_expert_without_tokens_gets_zeros_whatever_the_kernel_leaves_there(monkeypatch):
    grouped_mm, spoiled = F.grouped_mm, []

    def careless(rows, matrices, offs):
        spoiled.append(empty := offs.diff(prepend=offs.new_zeros(1)) == 0)
        matrices.register_hook(lambda grad: grad.masked_fill(empty[:, None, None], torch.nan))
        return grouped_mm(rows, matrices, offs=offs)

    monkeypatch.setattr(F, "grouped_mm", careless)
    assert_same_as_the_loop(experts(), torch.tensor([[[1, 4], [4, 2], [2, 1]]]))
    assert [empty.tolist() for empty in spoiled] == [[True, False, False, True, False, True]] * 3


class Rounded(torch.nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.round())


def test_what_the_kernel_cannot_do_is_left_to_the_loop(monkeypatch):
    x = torch.zeros(1, 1, 16)
    assert not can_group(experts().experts, x)
    monkeypatch.setattr(grouped_experts, "has_kernel", lambda x: True)
    assert can_group(experts().experts, x)
    assert not can_group(experts(expert_width=20).experts, x)
    assert not can_group(experts(d_model=12).experts, x[..., :12])
    assert not can_group([experts().experts[0]] * 1024, x)
    for change in (
        lambda modules: modules.append(MLP(tiny())),
        lambda modules: modules.append(experts(expert_width=32).experts[0]),
        lambda modules: modules[1].add_module("up_proj", Rounded(16, 24, bias=False)),
        lambda modules: modules[1].add_module("up_proj", torch.nn.Linear(16, 24)),
        lambda modules: modules[2].down_proj.register_forward_hook(print),
    ):
        change(modules := experts().experts)
        assert not can_group(modules, x)
