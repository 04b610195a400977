"""plainLM's run folders, against the losses that plainLM itself gave."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from helpers import shared_file, snapshot
from rounding import assert_apart, assert_close, close
from torch.utils.data import DistributedSampler, RandomSampler

import data

NEXT_LOSSES = [2.631456, 2.593675, 2.599338, 2.554468, 2.511547]
BRANCH = {"resume": True, "resume_exp_name": "glu", "resume_step": 100}


@pytest.fixture
def lab(lab):
    shutil.copytree(shared_file("plainlm"), lab.out, copy_function=shutil.copyfile)
    np.fromfile(shared_file("tinyshakespeare.txt"), np.uint8, 100_000).astype("<u2").tofile(lab.root / "bytes.bin")
    data = {"trainset_path": str(lab.root / "bytes.bin"), "token_dtype": "uint16", "tokenizer": "bytes"}
    theirs = yaml.safe_load((lab.out / "glu" / "config.yaml").read_text())
    lab.config.write_text(json.dumps(theirs | data | {"out_dir": str(lab.out), "save_last_checkpoint": True}))
    lab.data = [f"validset_path={lab.root / 'bytes.bin'}", "token_dtype=uint16", "valid_tokens=2048", "dtype=float32"]
    return lab


def change(folder, **settings):
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | settings))


@pytest.mark.parametrize(("name", "loss"), [("glu", 2.648602), ("relu_sq_tied/ckpt_step_100.pth", 3.211017)])
def test_eval_generate_export_and_init_from(lab, kilnlm, name, loss):
    before = snapshot(lab.out)
    assert json.loads(kilnlm("eval", lab.out / name, *lab.data))["valid/loss"] == close(loss)
    kilnlm("export", lab.out / name, "--out", lab.root / "hf", "tokenizer=bytes")
    # The export knows its tokenizer and the token file doesn't, so the user has to say that they are the same.
    kilnlm("eval", lab.root / "hf", *lab.data, code=2)
    assert "doesn't name its own" in kilnlm.err and "set tokenizer=" in kilnlm.err
    assert json.loads(kilnlm("eval", lab.root / "hf", *lab.data, "tokenizer=bytes"))["valid/loss"] == close(loss)
    texts = {
        kilnlm("generate", path, "tokenizer=bytes", "--prompt=KING", "--max_new_tokens=20")
        for path in (lab.out / name, lab.root / "hf")
    }
    assert len(texts) == 1 and snapshot(lab.out) == before
    shape = {} if name == "glu" else {"mlp_class": "mlp_relu_sq", "tie_embeddings": True}
    lab.run(init_from=lab.out / name, batch_size=64, steps_budget=1, warmup_steps=0, **shape)
    assert lab.column("train/loss") == close([loss])


def test_the_plain_mlp_prefixed_keys_and_rms_norm_whatever_the_config_says(lab, kilnlm):
    import kilnlm as library

    folder = lab.out / "relu_sq_tied"
    saved = torch.load(folder / "ckpt_step_100.pth", weights_only=True)
    weights = saved["state_dict"]
    torch.save(
        saved | {"state_dict": {f"_orig_mod.module.{k}": v for k, v in weights.items()}}, folder / "ckpt_step_100.pth"
    )
    change(folder, mlp_class="mlp", rms_norm=False, plugins="no_such_file.py", their_own_key=1)
    block, x = library.load(folder)[0].layers[1], torch.randn(3, 32, generator=torch.Generator().manual_seed(0)) + 1
    normed = x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt() * weights["layers.1.mlp_norm.weight"]
    hidden = torch.nn.functional.silu(normed @ weights["layers.1.mlp.fc1.weight"].T)
    assert_close(block.mlp(block.mlp_norm(x)), hidden @ weights["layers.1.mlp.fc2.weight"].T)
    assert_apart(block.mlp(block.mlp_norm(x - x.mean(-1, keepdim=True))), block.mlp(block.mlp_norm(x)))


def test_a_branch_goes_on_to_plainlms_own_losses_and_cools_down(lab, capsys):
    lab.run(stop_at_step=102, **BRANCH)
    lab.run(stop_at_step=105, **BRANCH)
    assert lab.column("train/loss") == close(NEXT_LOSSES)
    assert lab.column("tokens")[0] == 101 * 256
    lab.run("glu", resume=True, resume_step=100, scheduler="linear_cooldown", cooldown_steps=4, lr_end=0)
    assert lab.column("lr", "glu/cooldown_from_100_for_4") == pytest.approx([0.003, 0.00225, 0.0015, 0.00075])
    shape = {"mlp_class": "mlp_relu_sq", "tie_embeddings": True}
    lab.run("b", code=2, **BRANCH | {"resume_exp_name": "relu_sq_tied"}, **shape)
    assert "saved without the optimizer" in capsys.readouterr().err


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_branch_reads_the_rows_that_plainlms_shuffle_would(lab, monkeypatch, ranks):
    change(lab.out / "glu", sampler="random", sampler_seed=5)
    (lab.out / "glu" / "metrics.json").write_text(json.dumps({"micro_step": [100], "tokens": [100 * 256 * ranks]}))
    rows, collate, everything = [], data.collate, range(99_999 // 32)
    monkeypatch.setattr(
        data, "collate", lambda some, *rest: rows.extend(row[1] for row in some) or collate(some, *rest)
    )
    lab.run(stop_at_step=101, sampler="random", sampler_seed=5, num_workers=0, **BRANCH)
    samplers = [DistributedSampler(everything, ranks, rank, seed=5, drop_last=True) for rank in range(ranks)]
    if ranks == 1:
        samplers = [RandomSampler(everything, generator=torch.Generator().manual_seed(5))]
    assert sorted(rows) == sorted(row for sampler in samplers for row in list(sampler)[800:808])


def test_a_pickle_with_code_in_it_is_refused(lab, kilnlm):
    class Trap:
        def __reduce__(self):
            return open, (str(lab.root / "ran"), "w")

    torch.save({"step": 100, "state_dict": {}, "scheduler": Trap()}, lab.out / "glu" / "ckpt_step_100.pth")
    assert "could run code" in kilnlm("eval", lab.out / "glu", *lab.data, code=2)
    assert not (lab.root / "ran").exists()
