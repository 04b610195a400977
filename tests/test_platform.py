"""GPUs, clusters and libraries, with stand-ins for what isn't here."""

import functools
import os
import subprocess
import sys
import types

import pytest
import torch
from helpers import ROOT, tiny
from rounding import assert_apart, assert_close, in_float64

import models
import torch_utils
from kilnlm.commands import sweep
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


def test_a_long_sweep_goes_in_as_several_arrays_and_gpu_options_win(tmp_path, monkeypatch):
    for name, script in (("scontrol", "echo 'MaxArraySize    = 1001'"), ("sbatch", f'echo "$@" >> {tmp_path}/calls')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    sweep.submit([3, 4, 1000, 1001, 1500], ["--config=x"], tmp_path, ["--gpus-per-node=4"])
    first, second = (line.split() for line in (tmp_path / "calls").read_text().splitlines())
    assert (first[0], second[0]) == ("--array=3-4,1000-1000", "--array=0-0,499-499") and "--gres=none" in first
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm" / "launch.sh").write_text('echo "$@"')
    env = os.environ | {"KILNLM_DIR": str(tmp_path), "SLURM_ARRAY_TASK_ID": "499", "SLURM_ARRAY_JOB_ID": "7"}
    launched = subprocess.run(
        ["bash", *second[second.index(str(ROOT / "slurm" / "array.sbatch")) :]], env=env, capture_output=True
    )
    assert launched.stdout == b"--job_idx=1500 --job_cluster=7 --config=x\n"


@pytest.mark.parametrize(
    ("tasks", "size"), [("max_array_tasks=100,", 100), ("max_array_tasks=9000,", 4000), ("", 4000)]
)
def test_an_array_keeps_to_the_smaller_of_slurms_two_limits(tmp_path, monkeypatch, tasks, size):
    shown = f"MaxArraySize        = 4000\nSchedulerParameters = bf_continue,{tasks}sched_interval=1"
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\necho '{shown}'\n")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert sweep.max_array_size() == size


@pytest.mark.parametrize(
    ("variable", "asked", "nodes", "given", "refused"),
    [
        ("SLURM_GPUS_PER_NODE", "4", 1, 1, True),
        ("SLURM_GPUS_PER_NODE", "a100:2,v100:2", 1, 1, True),
        ("SLURM_GPUS_PER_TASK", "4", 1, 1, True),
        ("SLURM_GPUS", "a100:8", 2, 1, True),
        ("SLURM_GPUS_PER_NODE", "a100:4", 1, 4, False),
        ("SLURM_GPUS", "8", 2, 4, False),
        ("SLURM_GPUS", "", 2, 1, False),
    ],
)
def test_a_job_with_fewer_gpus_than_were_asked_for_is_refused(variable, asked, nodes, given, refused):
    env = {"PATH": os.environ["PATH"], "KILNLM_DIR": str(ROOT), "SLURM_JOB_ID": "1", variable: asked}
    env |= {"SLURM_JOB_NUM_NODES": str(nodes), "SLURM_GPUS_ON_NODE": str(given)}
    # With `false` for Python, a job that is let through ends at its first step.
    script = ["bash", ROOT / "slurm" / "one_node.sbatch"]
    job = subprocess.run(script, env=env | {"KILNLM_PYTHON": "false"}, capture_output=True, text=True)
    assert (job.returncode, "--gres=gpu:4" in job.stderr) == ((2, True) if refused else (1, False))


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
