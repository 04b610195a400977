import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from layers import loss as fused
from layers.loss import IGNORE, head_loss


def problem(n=50, vocab=37, seed=0, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randn(1, n, 8, generator=generator).mul(scale).requires_grad_()
    weight = torch.randn(vocab, 8, generator=generator).requires_grad_()
    targets = torch.randint(vocab, (1, n), generator=generator)
    return hidden, weight, targets.masked_fill(torch.rand(1, n, generator=generator) < 0.3, IGNORE)


def compare(hidden, weight, targets, dtype, tolerance, compiled=False):
    with pytest.MonkeyPatch.context() as patch, torch.autocast("cpu", dtype, enabled=dtype is not None):
        patch.setitem(fused.CHUNK_LOGITS, "cpu", 16 * len(weight))
        ours = head_loss(hidden, weight, targets, compiled)
        with torch.no_grad():
            assert head_loss(hidden, weight, targets, compiled) == ours
    plain = F.cross_entropy(hidden[0].double() @ weight.double().T, targets[0], reduction="sum")
    assert ours.dtype == torch.float32
    results = [(value, *torch.autograd.grad(0.37 * value, (hidden, weight))) for value in (ours, plain)]
    for got, expected in zip(*results, strict=True):
        assert (got - expected).norm() <= tolerance * expected.norm() + 1e-5


@given(st.integers(1, 70), st.integers(2, 90), st.integers(0, 1000), st.sampled_from([0.01, 1.0, 10.0]))
def test_loss_and_gradients_match_the_plain_ones(n, vocab, seed, scale):
    compare(*problem(n, vocab, seed, scale), None, 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_half_precision(dtype, tolerance):
    compare(*problem(), dtype, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 2e-2)])
def test_compiled(dtype, tolerance):
    compare(*problem(n=48), dtype, tolerance, compiled=True)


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


def test_a_padded_vocabulary_changes_nothing(monkeypatch):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 8, requires_grad=True) for rows in (20, 67))
    targets = torch.randint(67, (20,))
    monkeypatch.setitem(fused.VOCABULARY_MULTIPLE, "cpu", 64)
    pair = head_loss(hidden, weight, targets), F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    torch.testing.assert_close(*((value, *torch.autograd.grad(value, (hidden, weight))) for value in pair))
