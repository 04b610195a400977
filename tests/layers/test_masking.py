"""Packed documents against the same documents alone."""

import functools

import pytest
import torch
from helpers import open_loaders, random_ids, tiny, write_tokens
from rounding import assert_apart, assert_close, in_float64

from kilnlm.layers.attention_kernels import document_mask
from models import construct_model

SEPARATOR = 63
A, OTHER_A, B = (list(random_ids(n, seed) % 63) for seed, n in enumerate((5, 5, 10)))


def packed(folder, first, **changes):
    path = write_tokens(folder, [*first, SEPARATOR, *B, 0], 64, eot_id=changes.pop("eot_id", 0))
    cfg = tiny(trainset_path=path, intra_doc_masking=True, micro_batch_size=1, **changes)
    return open_loaders(cfg)[0].micro_batches(0)[0]


def scrambled(**changes):
    model = construct_model(tiny(d_model=64, n_heads=4, n_layers=2, **changes))
    for index, param in enumerate(model.parameters()):
        param.data += 0.1 * torch.randn(param.shape, generator=torch.Generator().manual_seed(index))
    return model


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("block_sparse", [False, True])
@pytest.mark.parametrize("n_kv_heads", [4, 2])
@pytest.mark.parametrize("source", [{"separator_id": SEPARATOR}, {"eot_id": SEPARATOR}])
@torch.no_grad()
@in_float64()
def test_a_document_does_not_see_the_one_before(tmp_path, block_sparse, n_kv_heads, source):
    model = scrambled(n_kv_heads=n_kv_heads)
    model.document_mask = functools.partial(document_mask, block_sparse=block_sparse)
    one, other = packed(tmp_path / "a", A, **source), packed(tmp_path / "b", OTHER_A, **source)
    assert one.positions.tolist() == [[*range(6), *range(10)]]
    logits = model.logits(one.inputs, one.positions)[:, 6:]
    assert torch.equal(logits, model.logits(other.inputs, other.positions)[:, 6:])
    assert_close(logits, model.logits(torch.tensor([B])))
    assert_apart(logits, model.logits(one.inputs)[:, 6:])


@pytest.mark.slow
def test_compiled_masking_matches_and_compiles_once(tmp_path):
    eager, compiled, unmasked = scrambled(), scrambled(), scrambled()
    compiled.compile_parts()
    for index, stance in enumerate(["default", "fail_on_recompile"]):
        batch = packed(tmp_path / str(index), A + [SEPARATOR, 1] * index, separator_id=SEPARATOR)
        with torch.compiler.set_stance(stance):
            for model in (eager, compiled):
                model(batch.inputs, batch.targets, batch.positions).backward()
        unmasked(batch.inputs, batch.targets).backward()
    for ours, expected in zip(compiled.parameters(), eager.parameters(), strict=True):
        assert_close(ours.grad, expected.grad)
    assert_apart(unmasked.head_weight.grad, eager.head_weight.grad)


def test_masking_reaches_training_and_validation(lab):
    lab.run("plain", lr=0, steps_budget=3)
    lab.run("masked", lr=0, steps_budget=3, intra_doc_masking=True, separator_id=int(random_ids(9, seed=1)[8]))
    assert all(lab.column(key, "plain") != lab.column(key, "masked") for key in ("train/loss", "valid/loss"))
