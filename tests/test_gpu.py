"""The CUDA path against the CPU's. `pytest -m gpu` runs these alone."""

import pytest
import torch

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA device")]
SHARED = {"d_model": 64, "n_heads": 2, "n_kv_heads": 1, "qk_norm": True, "lr": 3e-3, "batch_size": 8}
# On random tokens any model's loss stays near log V. Here it falls far, and each word is a document.
SHARED |= {"trainset_path": "demo:train", "validset_path": "demo:valid", "valid_tokens": 2000, "separator_id": 32}


def assert_follows_the_cpu(lab, tolerance, **settings):
    lab.run("cpu", **SHARED | settings)
    assert "cpu" not in lab.summary()["hardware"]["device"]
    assert lab.column("train/loss", "cpu")[0] - lab.column("valid/loss", "cpu")[-1] > 1.5
    assert lab.column("grad_norm")[0] == pytest.approx(lab.column("grad_norm", "cpu")[0], rel=tolerance)
    for key in ("train/loss", "valid/loss"):
        assert lab.column(key) == pytest.approx(lab.column(key, "cpu"), abs=tolerance)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.02), ("float16", 0.02)])
def test_precision_compilation_and_masking(lab, compiled, masked, dtype, tolerance):
    torch.compiler.reset()
    lab.run(device="cuda", dtype=dtype, torch_compile=compiled, intra_doc_masking=masked, **SHARED)
    assert lab.summary()["hardware"]["compiled"] == compiled
    assert_follows_the_cpu(lab, tolerance, intra_doc_masking=masked)
    lab.run("other", intra_doc_masking=not masked, **SHARED)
    assert lab.column("train/loss") != pytest.approx(lab.column("train/loss", "other"), abs=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 5e-3), ("bfloat16", 0.05)])
@pytest.mark.parametrize(
    "layers",
    [
        {"addons": "short_conv,bigrams,value_embeddings,ngram_copy"},
        {"mixers": "window,deltanet,mom", "n_layers": 3, "attention_window": 5, "mlp_class": "moe"},
    ],
    ids=["addons", "architectures"],
)
def test_other_layers(lab, layers, dtype, tolerance):
    torch.compiler.reset()
    lab.run(device="cuda", dtype=dtype, torch_compile=True, intra_doc_masking=True, **SHARED | layers)
    assert_follows_the_cpu(lab, tolerance, intra_doc_masking=True, **layers)


@pytest.mark.parametrize(("optim", "dtype"), [("adamw", "float16"), ("muon", "bfloat16"), ("nadamw", "float32")])
def test_resume_is_exact(lab, optim, dtype):
    settings = SHARED | {"device": "cuda", "deterministic": True, "dropout": 0.2, "optim": optim, "dtype": dtype}
    lab.launch("straight", **settings)
    lab.launch(stop_at_step=10, **settings)
    lab.launch(**settings)
    lab.assert_identical("a", "straight")


@pytest.mark.skipif(GPUS < 2, reason="NCCL needs a GPU for each rank")
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_nccl(lab, parallel):
    settings = SHARED | {"ranks": 2, "device": "cuda", "parallel": parallel, "torch_compile": True}
    lab.launch(stop_at_step=10, **settings)
    lab.launch(**settings)
    assert_follows_the_cpu(lab, 1e-3)
