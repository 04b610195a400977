"""Signals, kills, divergence and failing machines, with real processes."""

import os
import shutil
import signal
import subprocess

import pytest
import torch
from helpers import ROOT, call, wait_for
from rounding import close
from soak import workers_of

from kilnlm.run_folder import open_checkpoint

ENDLESS = {"steps_budget": 10**6, "dropout": 0.2}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("ranks", "target", "how"),
    [
        (1, "launcher", signal.SIGTERM),
        (1, "group", signal.SIGINT),
        pytest.param(2, "worker", signal.SIGUSR1, marks=slow),
        pytest.param(2, "launcher", signal.SIGTERM, marks=slow),
        pytest.param(1, "launcher", signal.SIGUSR1, marks=slow),
        pytest.param(2, "worker", signal.SIGTERM, marks=slow),
        pytest.param(2, "launcher", signal.SIGUSR1, marks=slow),
        pytest.param(2, "group", signal.SIGINT, marks=slow),
        pytest.param(2, "file", None, marks=slow),
    ],
)
def test_a_request_to_stop_ends_with_one_whole_checkpoint(lab, start, ranks, target, how):
    in_a_tree = target == "group" or (ranks > 1 and target != "file")
    process = start(ranks=ranks, warm=not in_a_tree, **ENDLESS)
    wait_for(lambda: len(lab.metrics()) >= 3, process)
    if target == "file":
        (lab.out / "a" / "STOP").touch()
    elif target == "group":
        os.killpg(process.pid, how)
    else:
        os.kill(workers_of(process.pid)[-1] if target == "worker" else process.pid, how)
    _, err = process.communicate(timeout=60)  # Ends when the workers have closed the pipes too.
    if ranks == 1 or target in ("worker", "file"):  # A torchrun that is signalled itself never exits 0.
        assert process.returncode == 0, err

    step = lab.summary()["step"]
    assert (lab.summary()["status"], lab.steps(), lab.column("step")[-1]) == ("stopped", [step], step), err
    assert f"stopped at step {step}" in err
    assert open_checkpoint(lab.out / "a" / f"ckpt_step_{step}").progress.step == step
    lab.run(stop_at_step=step + 3, **ENDLESS)
    lab.run("straight", stop_at_step=step + 3, batch_size=4 * ranks, **ENDLESS)
    assert lab.column("train/loss")[step:] == close(lab.column("train/loss", "straight")[step:])
    assert lab.column("train/loss")[step:] != close(lab.column("train/loss", "straight")[step - 1 : -1])


def test_the_stop_file_is_used_up(lab):
    (lab.out / "a").mkdir(parents=True)
    (lab.out / "a" / "STOP").touch()
    lab.run(save_last_checkpoint=False)
    assert (lab.summary()["status"], lab.steps()) == ("stopped", [1])
    lab.run()
    assert lab.summary()["status"] == "finished"


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_max_minutes(lab, ranks):
    assert "(max_minutes)" in lab.launch(ranks=ranks, max_minutes=0.05, **ENDLESS).stderr
    assert (lab.summary()["status"], lab.steps()) == ("stopped", [lab.summary()["step"]])


def test_a_second_start_is_refused_and_a_dead_runs_lock_blocks_nothing(lab, start, capsys):
    process = start(save_every_steps=2, keep_checkpoints=2, **ENDLESS)
    wait_for(lab.steps, process)
    for over_write in (False, True):
        lab.run(code=2, over_write=over_write, **ENDLESS)
        assert "in use by another kilnlm process" in capsys.readouterr().err
    process.kill()
    process.communicate()
    last = lab.steps()[-1] + 5
    lab.run(stop_at_step=last, **ENDLESS)
    assert lab.column("step") == list(range(1, last + 1))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_a_kill_during_a_save(lab, ranks):
    settings = {"ranks": ranks, "save_every_steps": 5, "keep_checkpoints": 1}
    lab.launch(fault="die_saving:10", ok=False, **settings)
    assert lab.steps() == [5]
    assert "unfinished save" in lab.launch(**settings).stderr
    assert not list((lab.out / "a").glob(".ckpt*"))
    lab.launch("straight", **settings)
    lab.assert_identical("a", "straight")


def test_replayed_steps_are_logged_once_under_one_wandb_id(lab):
    settings = {"save_every_steps": 10, "use_wandb": True, "wandb_dir": lab.root}
    lab.launch(fault="die:13", ok=False, **settings)
    assert (lab.column("step")[-1], lab.steps()) == (13, [10])
    with (lab.out / "a" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 14, "tok')
    lab.run(**settings)
    assert lab.column("step") == list(range(1, 21))
    lab.run(
        "b", scheduler="linear_cooldown", resume=True, resume_exp_name="a", resume_step=10, cooldown_steps=2, **settings
    )
    ids = sorted(path.stem.removeprefix("run-") for path in (lab.root / "wandb").glob("offline-run-*/run-*.wandb"))
    assert ids == sorted([lab.summary()["wandb_id"]] * 2 + [lab.summary("b")["wandb_id"]])
    assert len(set(ids)) == 2


@pytest.mark.parametrize("broken", ["wandb.init", "wandb.Run.log", "wandb.Run.finish"])
def test_a_wandb_failure_does_not_end_training(lab, monkeypatch, capsys, broken):
    import wandb

    with monkeypatch.context() as patch:
        patch.setattr(broken, lambda *_, **__: 1 / 0)
        lab.run(use_wandb=True)
    wandb.teardown()
    assert "wandb failed" in capsys.readouterr().err
    assert (lab.summary()["status"], len(lab.metrics())) == ("finished", 20)


def test_a_nan_gradient_on_one_rank_stops_all_before_the_update(lab):
    result = lab.launch(ranks=2, fault="nan:7", ok=False, log_every_steps=10, save_every_steps=1, keep_checkpoints=2)
    assert "diverged in step 7" in result.stderr and "layers.0.mlp.up_proj.weight" in result.stderr
    assert (lab.summary()["status"], lab.summary()["step"], lab.steps()) == ("diverged", 6, [5, 6])
    assert all(tensor.isfinite().all() for tensor in lab.tensors().values())


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("budget", [3, 20])
def test_weights_that_overflow_are_never_saved_or_called_finished(lab, dtype, budget):
    lab.run(code=1, dtype=dtype, lr=1e30, steps_budget=budget, save_every_steps=1, eval=False, scheduler=None)
    assert lab.summary()["status"] == "diverged"
    assert all(tensor.isfinite().all() for step in lab.steps() for tensor in lab.tensors(step=step).values())


def test_the_scalers_skipped_steps_are_not_divergence(lab, monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *a, **k: scaler(*a, init_scale=2.0**26, **k))
    lab.run("straight", dtype="float16")
    assert lab.column("grad_norm", "straight")[:3] == [None] * 3 and lab.column("grad_norm", "straight")[-1] > 0
    lab.run(dtype="float16", stop_at_step=2)
    lab.run(dtype="float16")
    lab.assert_identical("a", "straight")


@pytest.mark.slow
def test_a_save_that_fails_ends_all_ranks_and_keeps_the_one_before(lab):
    result = lab.launch(ranks=2, fault="quota:150", ok=False, save_every_steps=100, log_every_steps=50, **ENDLESS)
    assert f"error: cannot save {lab.out / 'a' / 'ckpt_step_200'}" in result.stderr
    assert lab.steps() == [100] and "cannot save" in lab.summary()["error"]
    assert not list((lab.out / "a").glob(".ckpt*"))


def test_a_full_disk(lab, capsys):
    lab.out.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=520k", "tmpfs", lab.out]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small tmpfs")
    try:
        lab.run(code=1, save_every_steps=5)
        assert "No space left on device" in capsys.readouterr().err
        assert lab.steps() == [5, 10]
        subprocess.run(["mount", "-o", "remount,size=10m", lab.out], check=True)
        lab.run()
        lab.run("straight")
        lab.assert_identical("a", "straight")
    finally:
        subprocess.run(["umount", "--lazy", lab.out], check=True)


@pytest.mark.slow
def test_an_unwritable_folder_is_one_message_from_two_ranks(lab):
    result = lab.launch(ranks=2, ok=False, out_dir=lab.config / "runs")
    assert f"error: cannot write to {lab.config / 'runs' / 'a'}" in result.stderr


def test_running_out_of_memory(lab, capsys):
    lab.run(code=1, vocab_size=10**14)
    assert "error: out of memory" in capsys.readouterr().err


@pytest.mark.slow
def test_a_dead_rank_ends_the_others(lab):
    result = lab.launch(ranks=2, fault="die:8", ok=False, save_every_steps=5)
    assert "error: lost contact with another rank" in result.stderr
    assert lab.steps() == [5, 8] and lab.summary()["status"] != "finished"


@slow
def test_a_short_soak():
    """Under torchrun. The test of benchmarks/kills.py has more kills, of one rank too, but starts the ranks itself."""
    result = call(ROOT / "tests" / "soak.py", "--kills=3", "--ranks=2")
    assert result.returncode == 0, result.stdout + result.stderr
