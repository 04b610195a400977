from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from rounding import assert_close, in_float64, tolerance
from torch.utils._python_dispatch import TorchDispatchMode

from kilnlm.layers import loss as fused
from kilnlm.layers.loss import IGNORE, head_loss


def problem(n=50, vocab=37, seed=0, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randn(1, n, 8, generator=generator).mul(scale).requires_grad_()
    weight = torch.randn(vocab, 8, generator=generator).requires_grad_()
    targets = torch.randint(vocab, (1, n), generator=generator)
    return hidden, weight, targets.masked_fill(torch.rand(1, n, generator=generator) < 0.3, IGNORE)


def compare(hidden, weight, targets, dtype=None, compiled=False):
    with pytest.MonkeyPatch.context() as patch, torch.autocast("cpu", dtype, enabled=dtype is not None):
        patch.setitem(fused.CHUNK_LOGITS, "cpu", 16 * len(weight))
        ours = head_loss(hidden, weight, targets, compiled)
        with torch.no_grad():
            assert head_loss(hidden, weight, targets, compiled) == ours
    plain = F.cross_entropy(hidden[0].double() @ weight.double().T, targets[0], reduction="sum")
    assert ours.dtype == hidden.dtype
    results = [(value, *torch.autograd.grad(0.37 * value, (hidden, weight))) for value in (ours, plain)]
    for got, expected in zip(*results, strict=True):
        # The operands, the logits, their exponentials and the gradient are each rounded to the dtype.
        assert (got - expected).norm() <= 4 * tolerance(dtype) * max(expected.norm(), 1)


@given(st.integers(1, 70), st.integers(2, 90), st.integers(0, 1000), st.sampled_from([0.01, 1.0, 10.0]))
@in_float64()
def test_loss_and_gradients_match_the_plain_ones(n, vocab, seed, scale):
    compare(*problem(n, vocab, seed, scale))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    compare(*problem(), dtype)


@pytest.mark.slow
def test_compiled():
    compare(*problem(n=48), torch.bfloat16, compiled=True)


def test_float32_on_a_cpu_compiles_nothing(monkeypatch):
    fused._kernel.cache_clear()
    monkeypatch.setattr(torch, "compile", None)
    compare(*problem(), compiled=True)


def test_the_widest_tolerance_would_see_one_token_left_out():
    hidden, weight, targets = problem()
    fewer = targets.clone()
    fewer[0, (targets[0] != IGNORE).nonzero()[-1]] = IGNORE
    right, wrong = (torch.autograd.grad(head_loss(hidden, weight, t), hidden)[0] for t in (targets, fewer))
    assert (wrong - right).norm() > 2 * 4 * tolerance(torch.bfloat16) * right.norm()


def test_a_loss_far_beyond_the_range_of_exp():
    assert head_loss(torch.ones(1, 1, 1), torch.tensor([[800.0], [0.0]]), torch.tensor([[1]])) == 800


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_no_tensor_holds_all_the_logits(monkeypatch, dtype):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setitem(fused.CHUNK_LOGITS, "cpu", 16 * 500)
    hidden, weight, targets = problem(n=256, vocab=500)
    with Watch(), torch.autocast("cpu", dtype, enabled=dtype is not None):
        head_loss(hidden, weight, targets).backward()
    assert max(sizes) == 16 * 500


@in_float64()
def test_a_padded_vocabulary_changes_nothing(monkeypatch):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 8, requires_grad=True) for rows in (20, 67))
    targets = torch.randint(67, (20,))
    monkeypatch.setitem(fused.VOCABULARY_MULTIPLE, "cpu", 64)
    pair = head_loss(hidden, weight, targets), F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    assert_close(*((value, *torch.autograd.grad(value, (hidden, weight))) for value in pair))


@pytest.mark.parametrize(
    ("gib", "dtype", "compiled", "tokens"),
    [
        (24, torch.bfloat16, True, 4096),
        (79, torch.bfloat16, True, 16384),
        (79, torch.bfloat16, False, 4096),
        (79, torch.float32, True, 4096),
    ],
)
def test_only_a_large_card_takes_large_chunks(monkeypatch, gib, dtype, compiled, tokens):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gib << 30))
    assert fused._tokens_per_chunk(50304, torch.device("cuda"), dtype, compiled) == tokens
