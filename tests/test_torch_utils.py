"""Choosing the device and the dtype, with stand-ins for the GPUs that aren't here."""

import pytest
import torch
from helpers import tiny

import torch_utils
from kilnlm.messages import UserError


@pytest.mark.parametrize(("slurm", "count", "device"), [("4", 0, "auto"), ("0", 4, "auto"), ("0", 0, "cuda")])
def test_gpus_that_cannot_be_used_are_not_replaced_by_the_cpu(monkeypatch, slurm, count, device):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", slurm)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    with pytest.raises(UserError, match=r"CUDA 12\.6.*device=cpu"):
        torch_utils.pytorch_setup(tiny(device=device))
    assert torch_utils.pytorch_setup(tiny(device="cpu")).device.type == "cpu"


@pytest.mark.parametrize(("capability", "dtype"), [((6, 1), "float32"), ((7, 5), "float16"), ((8, 0), "bfloat16")])
def test_auto_takes_the_16_bits_that_a_gpu_has(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capability >= (8, 0))
    assert torch_utils.best_dtype(torch.device("cuda")) == getattr(torch, dtype)


def test_a_rank_waits_an_hour_for_the_others(monkeypatch):
    """One rank may be tokenizing or saving for much longer than torch's default timeout."""
    dist, join = torch.distributed, torch.distributed.init_process_group
    alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **options: join(backend, **options, **alone))
    world = torch_utils.pytorch_setup(tiny(device="cpu"))
    try:
        assert dist.group.WORLD._get_backend(world.device).options._timeout.total_seconds() >= 3600
    finally:
        dist.destroy_process_group()
