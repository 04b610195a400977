"""Sharded runs against one process, on gloo."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, call, python
from rounding import assert_close, close, in_float64, launch_in_float64

SHARED = {"n_layers": 2, "steps_budget": 9, "batch_size": 8, "micro_batch_size": 2, "eval_every_steps": 3, "lr": 3e-3}
SHARED |= {"vocab_size": 65, "grad_clip": 0.5, "eps": 1e-6}  # 65 rows shard unevenly.
slow = pytest.mark.slow


def assert_matches_one_process(lab, dtype=None):
    assert_close(lab.tensors(), lab.tensors("one"), dtype)
    for key in ("train/loss", "valid/loss", "grad_norm"):
        assert lab.column(key) == close(lab.column(key, "one"), dtype)


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_embeddings": True},
        pytest.param({"optim": "muon"}, marks=slow),
        pytest.param({"activation_checkpointing": True}, marks=slow),
        pytest.param({"optim": "sfo_adamw", "intra_doc_masking": True}, marks=slow),
        pytest.param({"optim": "nadamw"}, marks=slow),
        pytest.param({"optim": "signSGD"}, marks=slow),
    ],
)
@in_float64()
def test_a_run_that_moves_into_fsdp_matches_one_process(lab, changes):
    lab.run("one", **SHARED | changes)
    lab.run(stop_at_step=2, **SHARED | changes)
    assert "sharded" in launch_in_float64(lab, ranks=2, parallel="fsdp", **SHARED | changes).stderr
    assert_matches_one_process(lab)


@slow
@pytest.mark.parametrize(
    ("changes", "dtype"),
    [
        ({"activation_checkpointing": True, "torch_compile": True}, torch.float32),
        ({"optim": "sgd", "dtype": "float16"}, torch.float16),
    ],
    ids=["compiled", "float16"],
)
def test_so_does_a_run_that_cannot_be_in_float64(lab, changes, dtype):
    eager = SHARED | changes | {"torch_compile": False}
    lab.run("one", **eager)
    lab.run(stop_at_step=2, **eager)
    assert "sharded" in lab.launch(ranks=2, parallel="fsdp", **SHARED | changes).stderr
    assert_matches_one_process(lab, dtype)
    lab.run("half", **eager | {"batch_size": 4})  # A rank that never hears from the other.
    assert lab.column("grad_norm") != close(lab.column("grad_norm", "half"), dtype)


@slow
@in_float64()
def test_a_checkpoint_moves_from_fsdp_to_ddp_to_one_process(lab):
    lab.run("one", **SHARED)
    launch_in_float64(lab, ranks=2, parallel="fsdp", stop_at_step=3, **SHARED)
    launch_in_float64(lab, ranks=2, stop_at_step=6, **SHARED)
    lab.run(**SHARED)
    assert_matches_one_process(lab)


@slow
def test_fsdp_resumes_exactly(lab):
    settings = SHARED | {"ranks": 2, "parallel": "fsdp", "optim": "muon", "dropout": 0.2}
    lab.launch("straight", **settings)
    lab.launch(stop_at_step=4, **settings)
    lab.launch(**settings)
    lab.assert_identical("a", "straight")


@slow
def test_divergence_stops_all_shards(lab):
    assert "diverged" in lab.launch(ranks=2, parallel="fsdp", ok=False, **SHARED | {"lr": 1e30}).stderr
    assert lab.summary()["status"] == "diverged"


@slow
@pytest.mark.parametrize("changes", [{"parallel": "ddp"}, {"parallel": "fsdp", "shard_within_node": True}])
@in_float64()
def test_two_nodes_of_two_ranks(lab, changes):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = python("-m", "torch.distributed.run", "--nnodes=2", "--nproc_per_node=2", warm=True)
    launcher += ["--master_addr=127.0.0.1", f"--master_port={port}"]
    lab.run("one", **SHARED)
    lab.run(stop_at_step=2, **SHARED)
    arguments = [ROOT / "tests" / "rounding.py", *lab.arguments("a", **SHARED | changes | {"micro_batch_size": 1})]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    agents = [subprocess.Popen([*launcher, f"--node_rank={node}", *arguments], env=env) for node in (0, 1)]
    try:
        assert [agent.wait(300) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert lab.summary()["hardware"]["processes"] == 4
    assert_matches_one_process(lab)


@slow
def test_a_rank_holds_only_its_share():
    result = call(ROOT / "benchmarks" / "sharded_memory.py", "--layers=8")
    assert result.returncode == 0, result.stderr
    peaks = json.loads(result.stdout)
    assert peaks["fsdp x 2"] < 0.85 * peaks["ddp x 2"] and peaks["fsdp x 4"] < 0.8 * peaks["fsdp x 2"]
