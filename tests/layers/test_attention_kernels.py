"""The attention kernels that a GPU would use, run on a CPU."""

import functools
import types

import pytest
import torch
from helpers import tiny
from rounding import assert_apart, assert_close, in_float64

import models
from models import construct_model


def test_the_document_mask_compiles_as_one_graph():
    index = torch.arange(300)
    mask = torch.compile(models.document_mask, backend="eager", fullgraph=True)(index[None] % 70, True)
    expected = (index[:, None] >= index) & (index[:, None] // 70 == index // 70)
    assert torch.equal(mask.mask_mod(torch.tensor(0), None, index[:, None], index), expected)
    # Of the 3 x 3 blocks of 128 tokens, the kernel skips the future, and the block that no document reaches.
    assert mask.to_dense()[0, 0].tolist() == [[1, 0, 0], [1, 1, 0], [0, 1, 1]]


@in_float64()
def test_grouped_heads_are_repeated_where_cuda_has_no_kernel_for_them(monkeypatch):
    def kernel(capability, dtype, mask):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        return models.has_grouped_kernel(types.SimpleNamespace(is_cuda=True, dtype=dtype), mask)

    cases = [((8, 0), torch.bfloat16, None), ((7, 5), torch.float16, None), ((9, 0), torch.float32, None)]
    assert [kernel(*case) for case in (*cases, ((9, 0), torch.bfloat16, torch.ones(1)))] == [True, False, False, False]
    model, ids = construct_model(tiny(n_heads=4, n_kv_heads=2)), torch.arange(16)[None]
    expected = model.logits(ids)
    monkeypatch.setattr(models, "has_grouped_kernel", lambda *_: False)
    assert_close(model.logits(ids), expected)


@pytest.mark.slow
def test_flex_attention_gives_the_dense_masks_gradients_and_compiles_once(monkeypatch):
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)  # It refuses a CPU.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    dense, flex = (construct_model(tiny(d_model=64, n_heads=4, n_kv_heads=2, seq_len=200)) for _ in range(2))
    flex.compile_parts(torch.device("cuda"))
    flex.compiled, ids = False, torch.arange(400).view(2, 200) % 64
    for length, stance in ((70, "default"), (33, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            for model in (dense, flex):
                model(ids, ids, torch.arange(200).repeat(2, 1) % length).backward()
    for ours, expected in zip(flex.parameters(), dense.parameters(), strict=True):
        assert_close(ours.grad, expected.grad)
    dense.zero_grad()
    (2 * dense(ids, ids)).backward()
    assert_apart(flex.head_weight.grad, dense.head_weight.grad)
