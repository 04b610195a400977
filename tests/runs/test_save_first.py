"""No way out of the loop loses good weights, and nothing deletes a run that it wasn't asked to."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import filelock
import numpy as np
import pyarrow
import pytest
from helpers import ROOT, call, mostly_slow, python, random_ids, snapshot, wait_for
from pyarrow import parquet
from rounding import close

ENDLESS = {"steps_budget": 10**6}
slow = pytest.mark.slow


def raw(lab, name, n):
    np.save(lab.root / f"{name}.npy", random_ids(n, seed=7).astype(np.uint16))
    return lab.root / f"{name}.npy"


def with_a_bad_row(lab):
    """A table whose row 71 has a fault that shows only when it is read, with document masking."""
    rows = {"input_ids": random_ids(99 * 17, seed=7).reshape(99, 17).tolist(), "docs_lengths": [[17]] * 99}
    rows["docs_lengths"][71] = [3]
    parquet.write_table(pyarrow.table(rows), lab.root / "bad.parquet")
    return lab.root / "bad.parquet"


def assert_saved_where_it_ended(lab, name="a"):
    assert lab.steps(name)[-1] == lab.summary(name)["step"] == lab.column("step", name)[-1] > 0


def test_the_advice_after_over_write_goes_on_and_keeps_the_finished_run(lab, start):
    lab.run(seed=1)
    process = start(over_write=True, seed=2, **ENDLESS)
    wait_for(lambda: len(lab.metrics()) > 25, process)
    process.terminate()
    assert "add resume=true to go on" in process.communicate(timeout=60)[1]
    step = lab.summary()["step"]
    lab.run(over_write=True, resume=True, seed=2, stop_at_step=step + 1, **ENDLESS)
    assert lab.summary()["starts"][-1]["step"] == step
    lab.run(over_write=True, seed=2, stop_at_step=1, **ENDLESS)
    assert (lab.summary("a.previous")["status"], lab.steps("a.2.previous")) == ("finished", [step, step + 1])


def test_failures_never_displace_a_finished_run(lab):
    lab.write_config(intra_doc_masking=True)
    lab.run()
    good = snapshot(lab.out / "a" / "ckpt_step_20")
    for _ in range(3):
        lab.run(code=2, over_write=True, seed=2, validset_path=with_a_bad_row(lab))
        assert lab.steps() == [20] and lab.summary()["status"] == "running"
    assert snapshot(lab.out / "a.previous" / "ckpt_step_20") == good
    assert sorted(os.listdir(lab.out)) == ["a", "a.2.previous", "a.3.previous", "a.previous"]
    lab.run(seed=2)
    lab.run("straight", seed=2)
    lab.assert_identical("a", "straight")


def test_over_write_never_deletes_a_run(lab):
    lab.run(steps_budget=3)
    own = snapshot(lab.out / "a")
    for _ in range(3):
        lab.run(over_write=True, steps_budget=4)
    assert snapshot(lab.out / "a.previous") == own
    assert [lab.steps(name) for name in ("a.2.previous", "a.3.previous", "a")] == [[4]] * 3


def test_a_kill_under_default_settings_loses_at_most_twenty_minutes(lab, monkeypatch):
    import checkpoint_utils

    # Each step takes seven minutes by the clock that decides.
    clock = types.SimpleNamespace(monotonic=lambda: 7 * 60 * len(lab.metrics()))
    monkeypatch.setattr(checkpoint_utils, "time", clock)
    lab.run(steps_budget=12, save_last_checkpoint=False, save_optim=False)
    assert lab.steps() == [7, 10]  # That of step 4 gave way to them.
    assert any(key.startswith("optim.") for key in lab.tensors())


def test_a_damaged_timed_checkpoint_has_another_to_fall_back_on(lab):
    lab.run("straight")
    lab.launch(fault="die:9", ok=False, save_every_minutes=1e-9)
    older, newest = lab.steps()[-2:]
    (lab.out / "a" / f"ckpt_step_{newest}" / "state.safetensors").write_bytes(b"")
    lab.run()
    assert lab.summary()["starts"][-1]["step"] == older
    lab.assert_identical("a", "straight")


def test_pruning_reads_no_other_run(lab):
    for name in ("b", "c/d"):
        lab.run(name, steps_budget=1)
    touched, listening = [], [True]
    events = ("open", "os.scandir", "os.listdir")
    sys.addaudithook(lambda event, args: listening and event in events and touched.append(str(args[0])))
    try:
        lab.run(save_every_steps=2, keep_checkpoints=1)
    finally:
        listening.clear()
    below = {Path(path).relative_to(lab.out).parts[:1] for path in touched if path.startswith(str(lab.out))}
    assert lab.steps() == [20] and below == {("a",)}


def test_a_folder_that_another_nfs_client_deletes_is_treated_as_deleted(lab, monkeypatch):
    from engine import TorchEngine

    update, stat = TorchEngine.update, Path.stat

    def as_on_nfs(path, **options):
        if path.parent == lab.out / "a":
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return stat(path, **options)

    def deleting(engine, step, *arguments, **options):
        if step == 4:
            shutil.rmtree(lab.out / "a")
            monkeypatch.setattr(Path, "stat", as_on_nfs)
        return update(engine, step, *arguments, **options)

    monkeypatch.setattr(TorchEngine, "update", deleting)
    lab.run()
    assert_saved_where_it_ended(lab, "a.rescued1")


def test_timed_checkpoints_do_not_displace_those_that_were_asked_for(lab):
    lab.run(save_every_minutes=1e-9, save_every_steps=6, keep_checkpoints=3)
    assert lab.steps() == [12, 17, 18, 19, 20]
    lab.run("off", save_every_minutes=1e-9, save_intermediate_checkpoints=False)
    assert lab.steps("off") == [20]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_a_killed_run_goes_on_from_its_timed_checkpoint(lab, start, ranks):
    settings = {"batch_size": 4, **ENDLESS}
    process = start(save_every_minutes=0.003, ranks=ranks, **settings)
    wait_for(lambda: len(lab.steps()) and len(lab.metrics()) > lab.steps()[-1], process)
    os.kill(filelock.SoftFileLease(lab.out / "a" / ".lease").pid, signal.SIGKILL)
    process.communicate(timeout=120)
    saved, end = lab.steps()[-1], len(lab.metrics()) + 2
    for name in ("a", "straight"):
        lab.run(name, stop_at_step=end, **settings)
    assert lab.summary()["starts"][-1]["step"] == saved
    if ranks == 1:
        lab.assert_identical("a", "straight")


def test_a_run_that_starts_again_from_nothing_keeps_its_old_metrics(lab):
    lab.run(stop_at_step=5)
    logged = (lab.out / "a" / "metrics.jsonl").read_bytes()
    shutil.rmtree(lab.out / "a" / "ckpt_step_5")
    lab.run(stop_at_step=2)
    assert (lab.out / "a" / "superseded" / "1" / "metrics.jsonl").read_bytes() == logged


@slow
def test_compiling_is_logged_apart_from_the_seconds_of_training(lab):
    lab.launch(torch_compile=True, stop_at_step=10)
    compiling, training = lab.column("compile_seconds"), lab.column("seconds")
    assert compiling[0] > 0 and compiling[-1] == compiling[1] and training == sorted(training)
    assert training[0] < compiling[0]
    lab.run()
    assert lab.summary()["compile_seconds"] == compiling[-1]


def test_over_write_takes_the_first_free_name(lab):
    for name in ("u.previous", "u", "mine"):
        lab.run(name, steps_budget=2)
    (lab.out / "mine").rename(lab.out / "u.2.previous")
    before = [snapshot(lab.out / name) for name in ("u.previous", "u.2.previous")]
    lab.run("u", over_write=True, steps_budget=2)
    assert [snapshot(lab.out / name) for name in ("u.previous", "u.2.previous")] == before
    assert lab.steps("u.3.previous") == [2]


@pytest.mark.parametrize("how", mostly_slow([{}, {"parallel": "ddp"}, {"parallel": "fsdp"}]), ids=str)
@pytest.mark.parametrize(("key", "step"), [("trainset_path", 17), ("validset_path", 3)])
def test_a_bad_row_is_an_error_after_a_save(lab, capsys, key, step, how):
    settings = {key: with_a_bad_row(lab), "sampler": "sequential", "eval_every_steps": 3, "batch_size": 4}
    settings["intra_doc_masking"] = True
    error = lab.launch(ranks=2, ok=False, **settings, **how).stderr if how else lab.run(code=2, **settings)
    assert "docs_lengths of row 71" in (error or capsys.readouterr().err)
    assert lab.steps() == [step]
    assert_saved_where_it_ended(lab)


def test_an_error_in_a_users_layer_comes_after_a_save(lab, monkeypatch):
    from models import GLU

    lab.run("straight")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        forward = GLU.forward
        patch.setattr(GLU, "forward", lambda *a: 1 / 0 if len(lab.metrics()) == 7 else forward(*a))
        lab.run()
    assert lab.steps() == [7]
    lab.run()
    lab.assert_identical("a", "straight")


@pytest.mark.parametrize("how", [{}, pytest.param({"ranks": 2, "parallel": "fsdp"}, marks=slow)], ids=str)
@pytest.mark.parametrize("budget", [10, 20])
@pytest.mark.slow
def test_a_stop_is_heard_during_a_long_validation(lab, start, budget, how):
    settings = {"validset_path": raw(lab, "long", 5_000_000), "eval_every_steps": 10, "steps_budget": budget}
    process = start(batch_size=4, **settings, **how)
    wait_for(lambda: len(lab.metrics()) == 9, process)
    time.sleep(0.5)
    process.terminate()
    process.communicate(timeout=20)
    assert (lab.summary()["status"], lab.steps(), lab.column("valid/loss")) == ("stopped", [10], [])
    for name in ("a", "straight"):
        lab.run(name, valid_tokens=100, **settings)
    assert lab.column("valid/loss") == close(lab.column("valid/loss", "straight"))
    assert (lab.summary()["status"], lab.column("step")) == ("finished", list(range(1, budget + 1)))


def test_a_checkpoint_that_is_due_does_not_wait_for_the_validation(lab, start):
    settings = {"validset_path": raw(lab, "long", 5_000_000), "eval_every_steps": 10, "save_every_steps": 10}
    process = start(**settings)
    wait_for(lab.steps, process)
    process.kill()
    process.communicate()
    assert lab.column("step")[-1] == 9
    for name in ("a", "straight"):
        lab.run(name, valid_tokens=100, **settings)
    lab.assert_identical("a", "straight")


@slow
def test_a_closed_pipe_does_not_end_a_run_or_its_clean_stop(lab):
    command = python(ROOT / "train.py", *lab.arguments("a", eval_every_steps=1, **ENDLESS), warm=True)
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        wait_for(lambda: len(lab.metrics()) > 3, process)
        process.stdout.close()
        steps = len(lab.metrics())
        wait_for(lambda: len(lab.metrics()) > steps + 10, process)
    finally:
        process.send_signal(signal.SIGINT)
    assert (process.wait(60), lab.summary()["status"]) == (0, "stopped")
    assert_saved_where_it_ended(lab)


@pytest.mark.parametrize("nohup", [False, True])
@slow
def test_a_hang_up_stops_it_unless_under_nohup(lab, nohup):
    command = ["nohup"] * nohup + python(ROOT / "train.py", *lab.arguments("a", **ENDLESS))
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be under nohup themselves.
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    signal.signal(signal.SIGHUP, inherited)
    try:
        wait_for(lambda: len(lab.metrics()) > 3, process)
        process.send_signal(signal.SIGHUP)
        if nohup:
            steps = len(lab.metrics())
            wait_for(lambda: len(lab.metrics()) > steps + 10, process)
            process.send_signal(signal.SIGUSR2)
        assert (process.wait(60), lab.summary()["stop_reason"]) == (0, "SIGUSR2" if nohup else "SIGHUP")
    finally:
        process.kill()
    assert_saved_where_it_ended(lab)


@pytest.mark.parametrize("moved", [True, False])
@slow
def test_a_folder_that_is_moved_or_deleted_while_it_trains(lab, start, moved):
    new = "a.rescued1"
    process = start(warm=False, **ENDLESS)  # SIGSTOP can't be passed on.
    wait_for(lambda: len(lab.metrics()) > 3, process)
    process.send_signal(signal.SIGSTOP)
    (lab.out / "a").rename(lab.out / "b") if moved else shutil.rmtree(lab.out / "a")
    process.send_signal(signal.SIGCONT)
    assert f"saved in {lab.out / new}" in process.communicate(timeout=60)[1]
    assert_saved_where_it_ended(lab, new)
    lab.run(new, stop_at_step=lab.steps(new)[-1] + 1, **ENDLESS)


def test_pruning_a_link_leaves_what_it_points_to(lab):
    settings = {"save_every_steps": 5, "keep_checkpoints": 2}
    lab.run(stop_at_step=10, **settings)
    (lab.out / "a" / "ckpt_step_5").rename(lab.root / "archive")
    for name in ("ckpt_step_5", ".ckpt_step_1.deleting"):
        (lab.out / "a" / name).symlink_to(lab.root / "archive")
    lab.run(**settings)
    assert lab.steps() == [15, 20] and len(snapshot(lab.root / "archive")) == 2


@pytest.mark.parametrize("change", ["cut short", "has changed", "touched"])
def test_a_token_file_that_changes_under_a_run(lab, capsys, monkeypatch, change):
    from engine import TorchEngine

    path, update = raw(lab, "tokens", 200_000), TorchEngine.update

    def meddling(engine, step, **requests):
        if step == 8 and change == "cut short":
            os.truncate(path, 0)
        if step == 8 and change == "has changed":
            np.save(path, np.full(200_000, 7, np.uint16))
        if step == 8 and change == "touched":
            os.utime(path, (1, 1))
        return update(engine, step, **requests)

    monkeypatch.setattr(TorchEngine, "update", meddling)
    lab.run(code=0 if change == "touched" else 2, trainset_path=path)
    words = "touched" if change == "touched" else "has changed"
    assert any(str(path) in line and words in line for line in capsys.readouterr().err.splitlines())
    assert_saved_where_it_ended(lab)


@slow
def test_random_histories_lose_nothing_and_end_with_the_undisturbed_bits(tmp_path):
    result = call(ROOT / "tests" / "histories.py", tmp_path, 0, 1, warm=True)
    assert result.returncode == 0, result.stderr
    assert len(json.loads(result.stdout)) == 5


@slow
def test_a_few_kills_of_each_layout_and_optimizer():
    result = call(ROOT / "benchmarks" / "kills.py", "--kills=18", warm=True)
    assert result.stdout.count("identical") == 9, result.stdout + result.stderr


LATE_STATE = """import kilnlm, threading

@kilnlm.callback("late")
class Late:
    def __init__(self, cfg, model):
        self.kept = None

    def after_update(self, step, optimizers):
        self.kept = threading.Lock() if step > 3 else None
"""


def test_a_run_that_could_not_save_a_plugins_state_says_what_it_saved(lab, capsys):
    (lab.root / "late.py").write_text(LATE_STATE)
    settings = {"plugins": lab.root / "late.py", "callbacks": "late"}
    lab.run(code=2, stop_at_step=8, **settings)
    assert "only the weights of step 8 are saved" in capsys.readouterr().err
    lab.run(code=2, **settings)
    error = capsys.readouterr().err
    assert "some state could not be saved" in error and "save_optim" not in error
