"""A moving average of the weights, a batch that grows, and a tokenizer of the corpus's own."""

import copy
import json

import numpy as np
import pytest
import torch
from helpers import tiny, write_tokens
from hypothesis import given, strategies as st
from rounding import assert_close, close, in_float64, launch_in_float64

import kilnlm as library
from engine import TorchEngine
from kilnlm.corpus.shards import open_shards

RAMP = {"batch_size": 7, "batch_size_start": 2, "batch_ramp_steps": 6, "micro_batch_size": 3}


@in_float64()
def test_the_average_has_no_bias_resumes_exactly_and_changes_no_bit_of_training(lab, kilnlm):
    settings = {"steps_budget": 6, "eval_every_steps": 2}
    lab.run("plain", **settings)
    lab.run("straight", ema_decay=0.7, save_every_steps=1, **settings)
    lab.run(ema_decay=0.7, stop_at_step=3, **settings)
    lab.run(ema_decay=0.7, **settings)
    lab.assert_identical("a", "straight")
    assert all(torch.equal(tensor, lab.tensors()[key]) for key, tensor in lab.tensors("plain").items())
    from kilnlm.transfer.source import open_with_overrides

    models = [open_with_overrides(str(lab.out / "straight" / f"ckpt_step_{step}"), []).load() for step in range(1, 7)]
    shares = 0.7 ** torch.arange(5.0, -1, -1)
    expected = {
        name: sum(share * model.get_parameter(name) for share, model in zip(shares, models, strict=True)) / shares.sum()
        for name, _ in models[0].named_parameters()
    }
    lab.run("light", ema_decay=0.7, save_optim=False, **settings)
    assert_close({name: lab.tensors("light")[f"ema.{name}"] for name in expected}, expected)
    average = copy.deepcopy(models[0])
    average.load_state_dict(expected)
    ids = torch.tensor(open_shards(lab.root / "valid").read(0, 70))
    total = sum(average(x[None], y[None]) for x, y in zip(ids[:-1].split(16), ids[1:].split(16), strict=True))
    assert lab.column("valid/ema_loss")[-1] == close(total.item() / 69)
    assert lab.column("valid/ema_loss")[-1] != close(lab.column("valid/loss")[-1])


def test_a_growing_batch_reads_each_row_once_and_resumes_exactly(lab, monkeypatch):
    settings = RAMP | {"trainset_path": write_tokens(lab.root / "counting", np.arange(1000), 1000), "eval": False}
    settings |= {"tokens_budget": 16 * 45, "sampler": "sequential"}
    rows, step = [], TorchEngine.step
    with monkeypatch.context() as patch:
        patch.setattr(
            TorchEngine,
            "step",
            lambda e, b, last: rows.extend(b.inputs[b.targets[:, 0] >= 0, 0].tolist()) or step(e, b, last),
        )
        lab.run("straight", **settings)
    assert np.diff([0, *lab.column("tokens", "straight")]).tolist() == [16 * n for n in (2, 2, 2, 4, 4, 4, 7, 7, 7)]
    assert rows == list(range(0, 16 * 39, 16))
    for stop in (2, 6, None):
        lab.run(stop_at_step=stop, **settings)
    lab.assert_identical("a", "straight")


@given(st.integers(1, 9), st.integers(0, 40), st.sampled_from([0.3, 0.9, 1, 25]), st.integers(500, 3000))
def test_a_token_budget_is_never_overspent_and_leaves_less_than_an_update(start, more, ramp, rows):
    sizes = {"batch_size_start": start, "batch_size": start + more, "batch_ramp_steps": ramp}
    cfg = tiny(steps_budget=None, tokens_budget=16 * rows, **sizes)
    batches = [cfg.rows_at(step) for step in range(cfg.steps_budget)]
    assert batches == sorted(batches) and rows - 2 * cfg.batch_size < sum(batches) <= rows
    assert cfg.rows_at(cfg.batch_ramp_steps) == cfg.batch_size


ALL_OF_IT = RAMP | {"optim": "muon", "ema_decay": 0.5, "n_layers": 2, "steps_budget": 9, "eval_every_steps": 3}
ALL_OF_IT |= {"trainset_path": "demo:train", "validset_path": "demo:valid", "valid_tokens": 200, "micro_batch_size": 1}


@pytest.mark.slow
@pytest.mark.parametrize("how", [{}, {"parallel": "fsdp", "fsdp_keep_gathered": True}], ids=str)
@in_float64()
def test_all_of_it_with_muon_on_several_ranks(lab, how):
    lab.run("one", **ALL_OF_IT)
    for stop in (4, None):
        launch_in_float64(lab, ranks=3, stop_at_step=stop, **ALL_OF_IT, **how)
    for key in ("train/loss", "valid/loss", "valid/ema_loss"):
        assert lab.column(key) == close(lab.column(key, "one"))


@pytest.mark.slow
def test_all_of_it_on_shards_in_bfloat16(lab):
    lab.run("one", **ALL_OF_IT)
    for stop in (4, None):
        lab.launch(ranks=2, parallel="fsdp", dtype="bfloat16", stop_at_step=stop, **ALL_OF_IT)
    lab.run("frozen", **ALL_OF_IT | {"lr": 0})
    for key in ("train/loss", "valid/loss", "valid/ema_loss"):
        assert lab.column(key) == close(lab.column(key, "one"), torch.bfloat16)
        assert lab.column(key) != close(lab.column(key, "frozen"), torch.bfloat16)


def test_a_trained_tokenizer_goes_with_its_shards_and_into_the_export(lab, kilnlm):
    transformers = pytest.importorskip("transformers")
    from kilnlm.corpus.demo import demo_documents

    texts = [text for topic in demo_documents()["demo:valid"] for text in topic]
    (lab.root / "text").mkdir()
    (lab.root / "text" / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    command = ["prepare", lab.root / "text", "--out", lab.root / "text" / "t", "--valid_fraction=0.2"]
    assert kilnlm(*command, "--train_tokenizer=500") == kilnlm(*command, "--train_tokenizer=500")
    assert "another tokenizer" in kilnlm(*command, "--train_tokenizer=600", code=2)
    assert "merges for only" in kilnlm(*command[:3], lab.root / "u", "--train_tokenizer=90000", code=2)
    moved = (lab.root / "text" / "t").rename(lab.root / "moved")
    lab.run(trainset_path=moved / "train", validset_path=moved / "valid", steps_budget=1)
    kilnlm("export", lab.out / "a", "--out", lab.root / "hf")
    stock, stream = transformers.AutoTokenizer.from_pretrained(lab.root / "hf"), open_shards(moved / "train")
    ids = stream.read(0, stream.n_tokens).tolist()
    first = ids[: ids.index(stock.eos_token_id)]
    assert stock.decode(first) in texts and stock(stock.decode(first)).input_ids == first
    assert lab.summary()["settings"]["vocab_size"] == len(stock) == 500 and stream.n_bytes > 2 * stream.n_tokens
    tokenizer = library.load(lab.out / "a")[1]
    assert tokenizer.decode(tokenizer.encode("東京 é")) == "東京 é"
