"""A `labels` column: the loss and the accuracy of the scored tokens alone, against transformers' own loss."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, call, random_ids
from rounding import close, in_float64, launch_in_float64

from kilnlm.transfer.load import open_with_values

datasets = pytest.importorskip("datasets")
IDS = random_ids(24 * 17).reshape(24, 17)
# From one scored token in a row to all of them, and not the next ids.
LABELS = np.where(np.arange(17) >= 16 - np.arange(24)[:, None] % 16, np.roll(IDS, 1, axis=1), -100)


def save(folder, ids=IDS, labels=LABELS):
    columns = {"input_ids": list(ids)} | ({} if labels is None else {"labels": list(labels)})
    datasets.Dataset.from_dict(columns).save_to_disk(folder, num_shards=2)
    # Validation has the same rows in reverse, so that a few steps show in its accuracy.
    valid = folder.with_name(f"{folder.name}_valid")
    datasets.Dataset.from_dict({name: rows[::-1] for name, rows in columns.items()}).save_to_disk(valid)
    return {"trainset_path": folder, "validset_path": valid, "vocab_size": 64}


@in_float64()
def test_loss_accuracy_and_tokens(lab, kilnlm):
    transformers = pytest.importorskip("transformers")
    lab.run(**save(lab.root / "rows"), steps_budget=30, micro_batch_size=5)
    kilnlm("export", lab.out / "a", "--out", lab.root / "hf")
    labels = torch.tensor(LABELS)
    output = transformers.AutoModelForCausalLM.from_pretrained(lab.root / "hf")(torch.tensor(IDS), labels=labels)
    accuracy = (output.logits.argmax(-1)[:, :-1] == labels[:, 1:]).sum() / (labels[:, 1:] >= 0).sum()
    expected = output.loss.item(), accuracy.item()
    assert 0.1 < accuracy < 1 and lab.column("tokens")[-1] == 30 * 5 * 16
    for found in (lab.metrics()[-1], json.loads(kilnlm("eval", lab.out / "a", "dtype=float32"))):
        assert (found["valid/loss"], found["valid/accuracy"]) == close(expected)


@in_float64()
def test_an_auxiliary_loss_keeps_its_weight_on_any_split(lab):
    changes = save(lab.root / "rows") | {"mlp_class": "moe", "balance_weight": 5, "sampler": "sequential", "lr": 0}
    for rows in (6, 4, 1):
        lab.run(f"by{rows}", batch_size=6, micro_batch_size=rows, steps_budget=1, **changes)
    model = open_with_values(str(lab.out / "by1"), {}).load().train().requires_grad_()
    context = model.new_context(torch.tensor(IDS[:6, :-1]))
    logits = F.linear(model.hidden_states(context), model.head_weight)
    loss = F.cross_entropy(logits.mT, torch.tensor(LABELS[:6, 1:]))
    weights = {"expert_balance": 5, "expert_z": 0.001}
    (loss + sum(weights.get(name, 0) * values.mean() for values, name, _ in context.metrics)).backward()
    norm = torch.cat([param.grad.flatten() for param in model.parameters()]).norm()
    for rows in (6, 4, 1):
        first = lab.metrics(f"by{rows}")[0]
        assert (first["train/loss"], first["grad_norm"]) == close((loss.item(), norm.item()))


def test_rows_with_nothing_to_score_are_left_out(lab, capsys):
    lab.run("clean", **save(lab.root / "clean"), sampler="sequential")
    at = [0, 0, 0, 0, 0, 9, 24]
    padded = save(lab.root / "padded", np.insert(IDS, at, 1, axis=0), np.insert(LABELS, at, -100, axis=0))
    lab.run(**padded, sampler="sequential")
    lab.assert_identical("a", "clean")
    assert "7 of the 31 rows" in capsys.readouterr().err


def test_labels_that_repeat_the_ids_change_nothing_and_nor_does_validating_on_labels(lab):
    lab.run("plain", **save(lab.root / "plain", labels=None))
    lab.run(**save(lab.root / "rows", labels=IDS))
    lab.assert_identical("a", "plain")
    lab.run("other", **save(lab.root / "valid2") | {"trainset_path": lab.root / "plain"}, eval_every_steps=3)
    torch.testing.assert_close(lab.tensors("other"), lab.tensors(), rtol=0, atol=0)


def test_a_resume_is_exact_and_refuses_other_labels(lab, capsys):
    rows = save(lab.root / "rows")
    lab.run("straight", **rows)
    lab.run(stop_at_step=7, **rows)
    lab.run(code=2, **save(lab.root / "other", labels=np.where(LABELS == 3, 4, LABELS)))
    assert "trainset_path" in capsys.readouterr().err
    lab.run(**rows)
    lab.assert_identical("a", "straight")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.where(LABELS < 0, -1, LABELS), "has the label -1 in row 0"),
        (np.where(LABELS < 0, 64, LABELS), "has the label 64 in row 0"),
        (np.full_like(LABELS, -100), "nothing to score"),
        (LABELS[:, 1:], "input_ids and labels of one length"),
        (LABELS / 1, "labels must be lists of integers"),
    ],
    ids=range(5),
)
def test_bad_labels_are_refused_before_any_work(lab, capsys, labels, message):
    lab.run(code=2, **save(lab.root / "rows", labels=labels))
    assert message in capsys.readouterr().err and not (lab.out / "a" / "metrics.jsonl").exists()


@pytest.mark.parametrize("config", [{"model_type": "llama"}, {"model_type": "gemma2", "head_dim": 8}], ids=str)
@in_float64()
def test_hugging_face_models(lab, kilnlm, config):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    (lab.root / "config.json").write_text(json.dumps(config | sizes | {"num_key_value_heads": 2}))
    lab.run(model=lab.root / "config.json", **save(lab.root / "rows"))
    found, last = json.loads(kilnlm("eval", lab.out / "a", "dtype=float32")), lab.metrics()[-1]
    assert (last["valid/loss"], last["valid/accuracy"]) == close((found["valid/loss"], found["valid/accuracy"]))


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@in_float64()
def test_two_ranks_match_one(lab, parallel):
    changes = save(lab.root / "rows") | {"batch_size": 5, "micro_batch_size": 2, "mlp_class": "moe", "steps_budget": 6}
    lab.run("one", balance_weight=1, **changes)
    launch_in_float64(lab, ranks=2, parallel=parallel, balance_weight=1, **changes)
    for key in ("train/loss", "grad_norm", "valid/loss", "valid/accuracy"):
        assert lab.column(key) == close(lab.column(key, "one"))


def test_the_recall_example_asks_for_each_key_once_and_its_sweep_runs(lab, monkeypatch):
    monkeypatch.chdir(lab.root)
    assert call(ROOT / "examples" / "mqar.py", "--pairs", 4, "--rows", 100).returncode == 0
    for row in datasets.load_from_disk("tokens/mqar/4/train"):
        ids, values = row["input_ids"], dict(zip(row["input_ids"][0:8:2], row["input_ids"][1:8:2], strict=True))
        asked = [(ids[i - 1], label) for i, label in enumerate(row["labels"]) if label != -100]
        assert sorted(asked) == sorted(values.items()) and max(values) < 128 <= min(values.values())
        assert len(ids) == 65 and row["labels"][:9] == [-100] * 9
    lab.config = ROOT / "examples" / "mqar.yaml"
    lab.run("a", "--job_idx=0", torch_compile=False, warmup_steps=1)
    assert lab.column("valid/accuracy", "a/job_idx_0")[-1] < 0.5
    drawn = call(ROOT / "examples" / "mqar_plot.py", lab.root, "mqar.svg")
    assert f"attention; 4 pairs: {100 * lab.column('valid/accuracy', 'a/job_idx_0')[-1]:.1f}% at 0.01" in drawn.stdout


def save_columns(folder, **columns):
    datasets.Dataset.from_dict({"input_ids": IDS} | columns).save_to_disk(folder, num_shards=2)
    return {"trainset_path": folder, "validset_path": None, "vocab_size": 64}


NOT_PADDING, ANSWER = np.arange(17) < 6 + np.arange(24)[:, None] % 12, np.tile(np.arange(17) > 3, (24, 1))


@pytest.mark.parametrize(
    "columns",
    [
        {"attention_mask": NOT_PADDING.astype(np.int8)},
        {"completion_mask": ANSWER},
        {"assistant_masks": ANSWER * 1, "attention_mask": NOT_PADDING * 1},
        {"loss_mask": ANSWER * 1.0, "labels": IDS // 2},
        {"attention_mask": np.ones_like(IDS)},
    ],
    ids=" ".join,
)
def test_masks_score_what_labels_would(lab, columns):
    scored = np.all([mask for name, mask in columns.items() if name != "labels"], axis=0)
    labels = np.where(scored, columns.get("labels", IDS), -100)
    lab.run("labels", **save_columns(lab.root / "labels", labels=labels), steps_budget=6)
    lab.run(**save_columns(lab.root / "masks", **columns), steps_budget=6)
    lab.assert_identical("a", "labels")


@pytest.mark.parametrize(
    ("columns", "code", "message"),
    [
        ({"is_answer": ANSWER}, 2, "has the column is_answer"),
        ({"loss_mask": ANSWER / 2}, 2, "loss_mask may hold only 0 and 1"),
        ({"completion_mask": ANSWER[:, 1:]}, 2, "completion_mask must have a 0 or a 1 for each"),
        ({"attention_mask": ANSWER}, 2, "pad on the right"),
        ({"prompt_length": [4] * 24, "position_ids": IDS}, 0, "the columns position_ids, prompt_length"),
    ],
    ids=range(5),
)
def test_no_other_column_is_dropped_unnamed(lab, capsys, columns, code, message):
    lab.run(code=code, **save_columns(lab.root / "rows", **columns), steps_budget=1)
    assert message in capsys.readouterr().err
