"""benchmarks/gpu_estimate.py, against figures worked out by hand."""

import importlib.util
import json
import os
import re
import sys

import pytest
import torch
from helpers import ROOT, call

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or bool(torch.version.cuda), reason="needs torch's CPU wheel on Linux"),
]
HAS_TRITON = bool(importlib.util.find_spec("triton"))

WAITING_MLP = """
import kilnlm, models

@kilnlm.mlp("waiting")
class Waiting(models.GLU):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg, layer_index, 2048)

    def forward(self, x, context):
        if x.is_cuda:
            x.sum().item()
        return super().forward(x)
"""


def estimate(*settings):
    return call(ROOT / "benchmarks" / "gpu_estimate.py", "--config", "transformer_160m", *settings, env=os.environ)


def test_the_times_memory_and_waits_of_an_eager_model(tmp_path):
    (tmp_path / "waiting.py").write_text(WAITING_MLP)
    result = estimate("torch_compile=false", "n_layers=2", f"plugins={tmp_path}/waiting.py", "mlp_class=waiting")
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])

    tokens, head, blocks = 32 * 2048, 50304 * 768, 2 * (4 * 768 * 768 + 3 * 768 * 2048)
    milliseconds = float(re.search(r"16 bits ([\d.]+)", result.stdout)[1])
    assert milliseconds == pytest.approx(1e3 * 6 * (head + blocks) * tokens / 650e12, abs=0.06)
    flops = 6 * (head + blocks) + 2 * 12 * 768 * 2048
    assert found["mfu"] == pytest.approx(found["tokens_per_s"] * flops / 989e12, abs=1e-4)

    # The weights, their gradients and AdamW's two moments, and what the MLPs keep for the backward pass.
    least_bytes = 16 * (2 * head + blocks) + 2 * 4 * 2 * 2048 * tokens
    assert least_bytes < found["peak_gib"] * 2**30 < 4 * least_bytes

    assert found["host_waits"] == 8 * 2 + 1  # Each MLP waits in each micro-batch, and the update waits once.
    assert re.search(r"waits 2 x at \S*waiting.py:11", result.stdout)


@pytest.mark.skipif(HAS_TRITON, reason="triton is installed")
def test_without_triton_it_says_what_to_install():
    result = estimate()
    assert result.returncode == 2 and "pip install --no-deps triton==" in result.stderr, result.stderr


@pytest.mark.skipif(not HAS_TRITON, reason="needs triton")
def test_the_compiled_preset_keeps_its_speed():
    result = estimate()
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    assert found["mfu"] >= 0.49 and found["peak_gib"] < 24
    assert (found["host_waits"], found["graph_breaks"], found["recompiled"]) == (1, 0, 0)
