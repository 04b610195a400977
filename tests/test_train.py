"""Whole runs, as a user starts them."""

import json
import math
import os
import pty
import subprocess
import sys
import termios
import types

import pytest
import torch
from helpers import ROOT, call, python, shared_file, snapshot
from rounding import assert_close, close, in_float64, launch_in_float64

import train
from kilnlm.cli import run_command
from torch_utils import World


@pytest.mark.plots
def test_the_run_folder(lab, capsys):
    lab.run(log_every_steps=3, eval_every_steps=8, scheduler="warmup_constant", warmup_steps=10)
    assert lab.column("step") == [3, 6, 8, 9, 12, 15, 16, 18, 20]
    assert [row["step"] for row in lab.metrics() if "valid/loss" in row] == [8, 16, 20]
    assert lab.column("tokens") == [64 * step for step in lab.column("step")]
    assert lab.column("lr")[:2] == pytest.approx([0.002, 0.005])
    assert all(row["tokens_per_s"] > 0 and row["grad_norm"] > 0 and "mfu" not in row for row in lab.metrics())
    assert lab.steps() == [20]
    assert lab.tensors()["optim.norm.weight.step"] == 20
    summary, last = lab.summary(), lab.metrics()[-1]
    assert (summary["status"], summary["step"], summary["n_params"]) == ("finished", 20, 15_408)
    assert (summary["train/loss"], summary["valid/loss"]) == (last["train/loss"], last["valid/loss"])
    assert (lab.out / "a" / "loss.png").read_bytes().startswith(b"\x89PNG")
    out, err = capsys.readouterr()
    assert "loss.png" in out and "\r" not in err
    for text in ("cpu", "float32", "15,408", "64 tokens an update", "2 epochs", "4 tokens left over", "step 20/20"):
        assert text in err


@in_float64()
def test_the_logged_learning_rate_is_the_one_used(lab):
    lab.run(optim="sgd", beta1=0, weight_decay=0, grad_clip=0, lr=1, warmup_steps=4, steps_budget=6, save_every_steps=1)
    for row in lab.metrics()[1:]:
        before, after = lab.tensors(step=row["step"] - 1), lab.tensors(step=row["step"])
        moved = math.hypot(*((after[key] - before[key]).norm().item() for key in after))
        assert moved / row["grad_norm"] == close(row["lr"])


def test_config_yaml_runs_again_as_it_is(lab, capsys):
    lab.run("a", "--job_idx=1", seed="[1,2]", epochs=1, warmup_steps=0.3, dropout=0.1)
    config = str(lab.out / "a" / "job_idx_1" / "config.yaml")
    assert run_command(train.main, ["--config", config, "exp_name=b"]) == 0
    lab.assert_identical("a/job_idx_1", "b")
    assert run_command(train.main, ["--config", config]) == 0
    assert "already finished" in capsys.readouterr().err


@in_float64()
def test_every_layout_of_a_batch_gives_the_same_weights(lab):
    shared = {"optim": "sgd", "lr": 0.5, "steps_budget": 5}
    lab.run("whole", micro_batch_size=8, **shared)
    lab.run("accumulated", micro_batch_size=2, grad_accumulation_steps=4, num_workers=0, **shared)
    lab.run("uneven", micro_batch_size=3, batch_size=8, **shared)
    launch_in_float64(lab, "ranks", ranks=2, micro_batch_size=2, grad_accumulation_steps=2, **shared)
    for name in ("accumulated", "uneven", "ranks"):
        assert_close(lab.tensors(name), lab.tensors("whole"))
        for key in ("train/loss", "valid/loss", "grad_norm", "tokens"):
            assert lab.column(key, name) == close(lab.column(key, "whole"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_follows_float32(lab, dtype):
    lab.run("full", qk_norm=True)
    lab.run("half", qk_norm=True, dtype=dtype)
    assert lab.column("train/loss", "half") != lab.column("train/loss", "full")
    assert lab.column("train/loss", "half") == close(lab.column("train/loss", "full"), torch.bfloat16)
    lab.run("frozen", qk_norm=True, lr=0)  # As if every update were skipped.
    assert lab.column("train/loss", "half") != close(lab.column("train/loss", "frozen"), torch.bfloat16)


def test_a_loss_of_800_is_logged(lab, monkeypatch):
    monkeypatch.setattr("kilnlm.inference.validation.mean_loss", lambda *_: 800.0)
    lab.run(steps_budget=1)
    assert lab.column("valid/loss") == [800.0]
    assert lab.metrics()[0]["valid/ppl"] is None


def test_mfu_where_the_peak_is_known(lab, monkeypatch):
    monkeypatch.setattr(World, "peak_flops", 1e12)
    lab.run(steps_budget=2)
    flops = 6 * (4 * 16 * 16 + 3 * 16 * 256 + 64 * 16) + 12 * 16 * 16
    assert lab.column("mfu") == pytest.approx([rate * flops / 1e12 for rate in lab.column("tokens_per_s")])


@pytest.mark.slow
def test_without_a_compiler_it_says_so_and_runs_eagerly(lab):
    result = lab.launch(torch_compile=True, env={"CXX": "/no/such/compiler"})
    assert "C++ compiler" in result.stderr and "Traceback" not in result.stderr
    lab.run("eager")
    lab.assert_identical("a", "eager")


def test_validation_on_a_cpu_compiles_nothing(lab, monkeypatch):
    modes, compile = [], torch.compile

    def backend(graph, _):
        modes.append(torch.is_grad_enabled())
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend, **options))
    torch.compiler.reset()
    lab.run(torch_compile=True, steps_budget=2)
    torch.compiler.reset()
    assert lab.summary("a")["valid/loss"] and len(modes) > 1 and all(modes)


def test_a_terminal_gets_a_bar(lab):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    subprocess.run(python(ROOT / "train.py", *lab.arguments("a"), warm=True), stderr=theirs, check=True, timeout=120)
    shown = os.read(ours, 1 << 16).decode()
    assert all(text in shown for text in ("100%|", "20/20 loss", "tokens/s", "left"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "did you mean train"),
        (["train", "--config", "nothing.yaml"], "neither a file nor a preset"),
        (["train", "--lr=1"], "write lr=VALUE"),
        (["train", "--job_idx=x"], "job_idx"),
        (["train", "lr=[1,2]"], "sweep of 2 jobs"),
        (["train", "trainset_path=nothing"], "trainset_path: nothing does not exist"),
        (["prepare", "nothing.txt", "--out", "tokens"], "nothing.txt: no such file"),
    ],
)
def test_a_mistake_is_one_line_and_exit_code_2(tmp_path, arguments, message):
    result = call(ROOT, *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_wandb_gets_every_row(lab, monkeypatch):
    import wandb

    rows, log = [], wandb.Run.log

    def keep_and_log(run, row):
        assert run.settings.finish_timeout == 60  # If this fails, the row is lost and the test fails below.
        rows.append(row)
        log(run, row)

    monkeypatch.delenv("WANDB_FINISH_TIMEOUT", raising=False)
    monkeypatch.setattr(wandb.Run, "log", keep_and_log)
    lab.run(use_wandb=True, steps_budget=3)
    assert rows == lab.metrics()
    assert len(list((lab.out / "a").glob(f"wandb/offline-run-*/run-{lab.summary()['wandb_id']}.wandb"))) == 1


def test_a_run_that_wandb_already_has_is_refused(lab, monkeypatch, capsys):
    finished = []

    def init(config, **_):
        finished.append(config["settings_hash"])
        return None

    def runs(project, filters):
        return [types.SimpleNamespace(name="twin")] * (filters["config.settings_hash"] in finished)

    api = types.SimpleNamespace(runs=runs)
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=init, Api=lambda: api, Settings=dict))
    shared = {"use_wandb": True, "check_existing_wandb_run": True, "steps_budget": 2}
    lab.run("a", **shared)
    lab.run("b", lr=0.02, **shared)
    before = snapshot(lab.out)
    lab.run("c", code=2, **shared)
    assert "finished run twin" in capsys.readouterr().err
    assert snapshot(lab.out) == before


def test_the_demo_holds_out_no_paragraph_that_it_trains_on():
    from kilnlm.corpus.demo import demo_documents

    parts = [[" ".join(text.split()) for topic in part for text in topic] for part in demo_documents().values()]
    assert len(set(parts[0] + parts[1])) == len(parts[0]) + len(parts[1])
    assert 0.02 < len(parts[1]) / len(parts[0]) < 0.1


def test_the_demo_learns_and_prints_a_sample(tmp_path, capsys):
    assert run_command(train.main, [f"out_dir={tmp_path}", "steps_budget=60", "sample_tokens=50"]) == 0
    # Knowing only how often each byte occurs gives 3.1.
    assert json.loads((tmp_path / "demo" / "summary.json").read_text())["valid/loss"] < 2.8
    assert "A sample" in capsys.readouterr().out


@pytest.mark.slow
def test_shakespeare_on_two_ranks_matches_one(lab):
    tokens = lab.root / "shakespeare"
    assert call(ROOT, "prepare", shared_file("tinyshakespeare.txt"), "--out", tokens).returncode == 0
    counts = [json.loads((tokens / part / "manifest.json").read_text())["n_tokens"] for part in ("train", "valid")]
    assert sum(counts) == 338_025 + 1
    shared = {"trainset_path": tokens / "train", "validset_path": tokens / "valid", "batch_size": 8, "seq_len": 32}
    shared |= {"d_model": 32, "n_layers": 2, "steps_budget": 20, "lr": 0.01}
    lab.run("one", micro_batch_size=8, **shared)
    lab.launch("two", ranks=2, **shared)
    assert lab.column("valid/loss", "one")[0] < 9
    for key in ("train/loss", "valid/loss"):
        assert lab.column(key, "two") == close(lab.column(key, "one"))
