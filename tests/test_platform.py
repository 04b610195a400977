"""GPUs, clusters and libraries, with stand-ins for what isn't here."""

import functools
import os
import sys
import types

import pytest
import torch
from helpers import tiny
from rounding import assert_apart, assert_close, in_float64

import models
import torch_utils
from kilnlm.messages import UserError
from models import construct_model


@pytest.mark.parametrize(("slurm", "count", "device"), [("4", 0, "auto"), ("0", 4, "auto"), ("0", 0, "cuda")])
def test_gpus_that_cannot_be_used_are_not_replaced_by_the_cpu(monkeypatch, slurm, count, device):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", slurm)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    with pytest.raises(UserError, match=r"CUDA 12\.6.*device=cpu"):
        torch_utils.pytorch_setup(tiny(device=device))
    assert torch_utils.pytorch_setup(tiny(device="cpu")).device.type == "cpu"


def test_the_document_mask_compiles_as_one_graph():
    positions = torch.arange(200)[None] % 70
    compiled = torch.compile(models.document_mask, backend="eager", fullgraph=True)(positions, True)
    assert compiled.mask_mod(torch.tensor(0), None, torch.tensor(71), torch.arange(69, 73)).tolist() == [0, 1, 1, 0]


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


def test_ranks_wait_an_hour_and_wandb_a_minute(lab, monkeypatch):
    seen = {}
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.delenv("WANDB_FINISH_TIMEOUT", raising=False)
    lab.run(use_wandb=True, steps_budget=1)
    assert os.environ["WANDB_FINISH_TIMEOUT"] == "60"
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda _, **options: seen.update(options) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        torch_utils.pytorch_setup(tiny())
    assert seen["timeout"].total_seconds() >= 3600


@pytest.mark.parametrize(("capability", "dtype"), [((6, 1), "float32"), ((7, 5), "float16"), ((8, 0), "bfloat16")])
def test_auto_takes_the_16_bits_that_a_gpu_has(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capability >= (8, 0))
    assert torch_utils.best_dtype(torch.device("cuda")) == getattr(torch, dtype)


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
