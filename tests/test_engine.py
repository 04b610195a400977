import json

import pytest
import torch
import torch.nn.functional as F
from engine_cases import batch, linear_engine, update
from helpers import ROOT, call, open_loaders, random_ids, tiny, write_tokens
from rounding import assert_close, close, in_float64

from data import Batch
from engine import TorchEngine, total_norm
from models import construct_model
from torch_utils import World, best_dtype

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def two_ranks():
    result = call(ROOT / "tests" / "engine_cases.py", ranks=2)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_tokens_weigh_the_same_in_any_micro_batch_or_rank(two_ranks):
    assert update(linear_engine(), [batch(4), batch(*[2] * 9)]) == close((2.2, 2.2))
    assert two_ranks["uneven"] == close([2.2, 2.2])


def test_clipping_happens_once_after_the_sum(two_ranks):
    # With two tokens in the update, these give gradients of +10 and -9.
    assert update(linear_engine(grad_clip=1.0), [batch(20), batch(-18)])[1] == close(1)
    assert two_ranks["clipped"][1] == close(1)
    assert update(linear_engine(grad_clip=0.25), [batch(20), batch(-18)])[1] == close(0.25)
    assert update(linear_engine(grad_clip=5.0), [batch(20), batch(-18)])[1] == close(1)


def test_ranks_with_fewer_or_no_validation_batches(two_ranks):
    assert two_ranks["three_batches"] == two_ranks["one_batch"] == 2.0


def loaders(tmp_path, valid_ids, **changes):
    paths = {
        "trainset_path": write_tokens(tmp_path / "train", random_ids(200, seed=1), 64),
        "validset_path": write_tokens(tmp_path / "valid", valid_ids, 64),
    }
    cfg = tiny(**paths, **changes)
    return cfg, *open_loaders(cfg)


@pytest.mark.parametrize("rows", [1, 4, 5])
def test_validation_is_the_mean_over_tokens(tmp_path, rows):
    _, _, valid = loaders(tmp_path, [1] * 8 + [6, 6, 0], seq_len=2, micro_batch_size=rows)
    assert linear_engine().evaluate(valid) == 2.0


@pytest.mark.parametrize(("rows", "valid_tokens"), [(1, None), (3, None), (8, 21), (2, 10**9)])
@in_float64()
def test_validation_matches_a_plain_loop_over_the_tokens(tmp_path, rows, valid_tokens):
    ids = torch.tensor(random_ids(70))
    cfg, _, valid = loaders(tmp_path, ids, micro_batch_size=rows, valid_tokens=valid_tokens, dropout=0.5)
    model = construct_model(cfg).eval()
    ids = ids[: (valid_tokens or 70) + 1]
    logits = torch.cat([model.logits(row[None])[0] for row in ids[:-1].split(16)])
    expected = F.cross_entropy(logits, ids[1:]).item()
    assert TorchEngine(model.train(), cfg, World(CPU)).evaluate(valid) == close(expected)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("optim", ["adamw", "sgd"])
@in_float64()
def test_updates_match_a_textbook_loop(optim, fused):
    cfg = tiny(
        optim=optim, fused_optim=fused, scheduler=None, grad_clip=0.3, beta1=0.8, beta2=0.9, eps=1e-4, dampening=0.3
    )
    engine, model = TorchEngine(construct_model(cfg), cfg, World(CPU)), construct_model(cfg)
    groups = [
        {"params": [p for n, p in model.named_parameters() if "norm" not in n], "weight_decay": 0.1},
        {"params": [p for n, p in model.named_parameters() if "norm" in n], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.01, momentum=0.8, dampening=0.3)
    if optim == "adamw":
        optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9), eps=1e-4)
    for step, rows in enumerate(torch.tensor(random_ids(4 * 4 * 17)).view(4, 4, 17)):
        for part in rows.chunk(2):
            engine.step(Batch(part[:, :-1], part[:, 1:]))
        stats = engine.update(step)
        loss = F.cross_entropy(model.logits(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        norm = torch.cat([param.grad.flatten() for param in model.parameters()]).norm()
        for param in model.parameters():
            param.grad *= 0.3 / norm
        optimizer.step()
        optimizer.zero_grad()
        assert norm > 0.3
        assert (stats.loss, stats.grad_norm) == close((loss.item(), norm.item()))
    assert_close(engine.model.state_dict(), model.state_dict())


def test_the_norm_of_a_large_gradient_is_accurate():
    grad = torch.randn(50_000, 256, generator=torch.Generator().manual_seed(0))
    assert total_norm([grad]).item() == close(grad.double().norm().item())


def test_a_float16_overflow_skips_the_update_and_halves_the_scale():
    cfg = tiny()
    engine = TorchEngine(construct_model(cfg), cfg, World(CPU, torch.float16))
    engine.load_state_dict(engine.state_dict() | {"scaler.scale": torch.tensor(2.0**40)})
    ids = torch.tensor(random_ids(64)).view(4, 16)
    engine.step(Batch(ids, ids))
    assert engine.update(0).grad_norm is None
    assert engine.state_dict()["scaler.scale"] == 2.0**39
    torch.testing.assert_close(engine.model.state_dict(), construct_model(cfg).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [
        ({"avx512_f": True}, torch.float32),
        ({"avx512_bf16": True}, torch.bfloat16),
        ({"amx_bf16": True}, torch.bfloat16),
    ],
)
def test_auto_takes_bfloat16_only_where_it_is_native(monkeypatch, flags, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert best_dtype(CPU) == dtype


@pytest.mark.parametrize(
    ("name", "dtype", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", torch.bfloat16, 2 * 989e12),
        ("NVIDIA H100 PCIe", torch.bfloat16, 2 * 756e12),
        ("NVIDIA A100-SXM4-80GB", torch.float16, 2 * 312e12),
        ("NVIDIA A100-SXM4-80GB", torch.float32, None),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", torch.bfloat16, None),
        ("NVIDIA RTX A1000", torch.bfloat16, None),
        ("NVIDIA GB200", torch.bfloat16, 2 * 2500e12),
        ("NVIDIA L40", torch.bfloat16, 2 * 181e12),
        ("NVIDIA L40S", torch.bfloat16, 2 * 362e12),
        ("NVIDIA GeForce RTX 4090", torch.bfloat16, 2 * 165.2e12),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", torch.bfloat16, None),
    ],
)
def test_the_peak_is_that_of_the_device_in_use(monkeypatch, name, dtype, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert World(torch.device("cuda", 0), dtype, size=2).peak_flops == peak
