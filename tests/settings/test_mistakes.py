"""Keys without effect get a note, and damaged files or odd input get one line and no traceback."""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, random_ids
from hypothesis import given, strategies as st

from kilnlm.corpus.shards import open_shards
from kilnlm.messages import UserError
from kilnlm.run_folder import Damaged, open_checkpoint, read_summary

BRANCH = {"resume": True, "resume_exp_name": "p", "resume_step": 2}


@pytest.mark.parametrize(
    ("idle", "others"),
    [
        ({"warmup_steps": 0.01}, {}),
        ({"cooldown_steps": 0.01}, {"scheduler": "wsd"}),
        ({"lr_start": 0.001}, {"warmup_steps": 0}),
        ({"warmup_steps": 1, "lr_start": 0.001}, BRANCH),
        (
            {"warmup_steps": 4, "lr_start": 1e-4, "steps_budget": 1000},
            BRANCH | {"scheduler": "linear_cooldown", "cooldown_steps": 1},
        ),
        ({"sampler_seed": 3, "separator_id": 1}, {"sampler": "sequential"}),
        ({"head_lr": 0.1, "table_lr": 0.1, "bank_size": 3}, {"tie_embeddings": True}),
        ({"beta2": 0.5, "muon_momentum": 0.5}, {"optim": "sgd"}),
        ({}, {"keep_checkpoints": 3, "wandb_project": "x", "parallel": "fsdp"}),  # These change no number.
        ({}, {"warmup_steps": 2, "lr_start": 1e-4, "save_every_steps": 2, "keep_checkpoints": 1, "valid_tokens": 9}),
    ],
    ids=lambda value: " ".join(value),
)
def test_a_key_without_effect_gets_one_note(lab, capsys, idle, others):
    lab.write_config(steps_budget=4)
    if "resume" in others:
        lab.run("p", stop_at_step=2)
    capsys.readouterr()
    lab.run(**idle, **others)
    notes = [line.partition(" ha")[0] for line in capsys.readouterr().err.splitlines() if "no effect" in line]
    assert sorted(key for line in notes for key in line.removeprefix("note: ").split(", ")) == sorted(idle)


def test_data_faults(lab, capsys):
    (folder := lab.root / "sh").mkdir()
    for index in range(3):
        random_ids(2000, index).astype("<u2").tofile(folder / f"shard_{index}.bin")
    raw = {"trainset_path": folder, "token_dtype": "uint16", "steps_budget": 1}
    lab.run(validset_path=folder / "shard_0.bin", vocab_size=64, **raw)
    assert "shard_0.bin: validation data, not trained on" in capsys.readouterr().err
    np.arange(50_000).astype("<u2")[::-1].tofile(lab.root / "wide.bin")
    lab.run("b", code=2, trainset_path=lab.root / "wide.bin", token_dtype="uint8", vocab_size=50257, eval=False)
    assert "token_dtype=uint8 can't hold" in capsys.readouterr().err
    lab.run("b", code=2, intra_doc_masking=True, separator_id=50256)
    assert "outside the vocabulary" in capsys.readouterr().err
    (folder := lab.root / "olmo").mkdir()
    random_ids(645).astype("<u2").tofile(folder / "part-0-00000.npy")
    lab.run("b", code=2, trainset_path=folder)
    assert "set token_dtype" in capsys.readouterr().err
    lab.run("b", **raw | {"trainset_path": folder})
    lab.run("c", steps_budget=1)
    lab.assert_identical("b", "c")


@pytest.mark.parametrize("key", ["out_dir", "trainset_path", "validset_path", "init_from", "tokenizer", "model"])
def test_a_tilde_without_a_user_in_a_setting(lab, capsys, key):
    lab.run(code=2, **{key: "~data/a.bin"})
    assert "~data/a.bin" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("report ~data/a", "~data/a"),
        ("eval ~data/a", "~data/a"),
        ("generate RUN --input ~data/a", "~data/a"),
        ("export RUN --out ~data/a", "~data/a"),
        ("prepare tiny.yaml --out ~data/a", "~data/a"),
        ("sweep --config=demo --list out_dir=~data/a", "~data/a"),
        ("generate RUN --prompt caf\udce9", "not valid UTF-8"),
        ("export RUN --out loop", "loop of links"),
        ("eval RUN seq_len=1e30", "less than or equal"),
        *((f"check {key}", "less than or equal") for key in ("d_model=1e10", "vocab_size=1e19", "lr=1e39")),
        ("check expand=1e30", "too large"),
    ],
    ids=ascii,
)
def test_odd_input_is_one_line(lab, kilnlm, monkeypatch, command, message):
    monkeypatch.chdir(lab.root)
    (lab.root / "loop").symlink_to("loop")
    error = kilnlm(*command.replace("RUN", str(ROOT / "tests/fixtures/v1/runs/v1")).split(), code=2)
    assert message in error and error.count("\n") == 1


@pytest.mark.parametrize("change", ["-status", "-n_params", "-tokens", "-valid/loss", "swept", "starts", "data"])
def test_a_damaged_summary_is_named_by_the_report_and_the_run_goes_on(lab, kilnlm, change):
    lab.run("straight")
    lab.run(stop_at_step=10)
    summary = lab.summary()
    if change.startswith("-"):
        del summary[change[1:]]
    else:
        summary[change] = summary["data"] | {"weights": None} if change == "data" else None
    (lab.out / "a" / "summary.json").write_text(json.dumps(summary))
    assert "straight" in kilnlm("report", lab.out) and f"left out {lab.out / 'a'}" in kilnlm.err
    lab.run()
    lab.assert_identical("a", "straight")


def test_foreign_lines_in_the_metrics_are_skipped(lab, kilnlm):
    lab.run("straight")
    lab.run(stop_at_step=10)
    with (lab.out / "a" / "metrics.jsonl").open("a") as file:
        file.write('{"note": "raised lr here"}\n{"step": 3, "train/loss": null}\n5\nnull\n[]\n')
        file.write('{"step": 3, "tokens": 5, "train/loss": NaN}\n')
    kilnlm("report", lab.out)
    lab.run()
    lab.assert_identical("a", "straight")


@pytest.fixture(scope="module", params=["0e5d0f6", "510b42d"])
def released(request, tmp_path_factory):
    return shutil.copytree(ROOT / "tests" / "fixtures" / request.param, tmp_path_factory.mktemp("x") / "disk")


@pytest.mark.parametrize(
    "name", ["runs/branch/summary.json", "runs/branch/ckpt_step_4/checkpoint.json", "tokens/train/manifest.json"]
)
@given(data=st.data())
def test_no_value_in_one_of_our_files_causes_a_traceback(released, name, data):
    from kilnlm.report.runs import collect

    path = released / name
    original = path.read_bytes()
    content = inner = json.loads(original)
    key = data.draw(st.sampled_from(list(inner)))
    while isinstance(inner[key], dict | list) and inner[key] and data.draw(st.booleans()):
        inner = inner[key]
        key = data.draw(st.sampled_from(list(inner) if isinstance(inner, dict) else range(len(inner))))
    inner[key] = data.draw(st.sampled_from([None, "x", -1, 0.5, [], {}, [None], {"a": None}, True]))
    path.write_text(json.dumps(content))
    try:
        if name.endswith("summary.json"):
            assert bool(collect(released / "runs").warnings) >= (read_summary(path.parent) is None)
        else:
            (open_shards if "manifest" in name else open_checkpoint)(path.parent)
    except (UserError, Damaged) as error:
        assert str(path.parent) in str(error)
    finally:
        path.write_bytes(original)
