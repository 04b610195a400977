"""Parents, checkpoints and data are known by their contents, and a branch's budget counts what its parent read."""

import json
import shutil

import numpy as np
import pytest
from helpers import random_ids, write_tokens

PARENT = {"scheduler": "warmup_constant", "steps_budget": 40, "save_every_steps": 5, "keep_checkpoints": 2}
COOLDOWN = {"scheduler": "linear_cooldown", "resume": True, "resume_step": 10, "cooldown_steps": 5}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def kill_before_its_first_save(folder):
    for path in folder.glob("ckpt_step_*"):
        shutil.rmtree(path)
    edit(folder / "summary.json", status="running")


def test_a_renamed_parent_is_still_the_parent_and_keeps_the_branch_point(lab):
    lab.run("p", stop_at_step=10, **PARENT)
    lab.run("straight", resume_exp_name="p", **COOLDOWN)
    lab.run("p", stop_at_step=12, **COOLDOWN)
    lab.run("died", resume_exp_name="p", **COOLDOWN)
    kill_before_its_first_save(lab.out / "died")
    (lab.out / "p").rename(lab.out / "q")
    lab.run("q", **PARENT)
    assert lab.steps("q") == [10, 35, 40]
    lab.run("q", **COOLDOWN)
    lab.run("died", resume_exp_name="q", **COOLDOWN)
    for name in ("q/cooldown_from_10_for_5", "died"):
        lab.assert_identical(name, "straight")


def test_the_cooldowns_of_a_renamed_sweep_are_listed(lab, kilnlm):
    lab.write_config(lr=[0.01, 0.02], **PARENT | {"steps_budget": 10})
    for index in (0, 1):
        lab.run("s", f"--job_idx={index}")
    lab.run("s", "--job_idx=0", **COOLDOWN)
    (lab.out / "s").rename(lab.out / "t")
    lines = kilnlm("sweep", *lab.arguments("t", "--list", **COOLDOWN)).splitlines()
    assert [line.split()[1] for line in lines[1:]] == ["finished", "pending"]


def test_another_run_under_the_parents_name_is_refused(lab, capsys):
    lab.run("p", seed=1, stop_at_step=10, **PARENT)
    lab.run("br", seed=1, resume_exp_name="p", **COOLDOWN)
    expected = lab.summary("br")["valid/loss"]
    lab.run("p", over_write=True, seed=2, lr=0.03, stop_at_step=10, **PARENT)
    kill_before_its_first_save(lab.out / "br")
    lab.run("br", code=2, seed=1, resume_exp_name="p", **COOLDOWN)
    assert "is no longer the run that" in capsys.readouterr().err
    lab.run("br", seed=1, resume_exp_name="p.previous", **COOLDOWN)
    assert lab.summary("br")["valid/loss"] == expected


def test_a_checkpoint_that_was_copied_in_is_never_taken_for_the_runs(lab, kilnlm, capsys):
    lab.run("straight", seed=1)
    lab.run(seed=1, stop_at_step=5)
    lab.run("y", seed=2, lr=0.03, stop_at_step=10)
    shutil.copytree(lab.out / "y" / "ckpt_step_10", lab.out / "a" / "ckpt_step_10")
    shutil.copytree(lab.out / "a" / "ckpt_step_5", lab.out / "a" / "ckpt_step_7")
    assert "is another run's" in kilnlm("eval", lab.out / "a", code=2)
    lab.run("b", code=2, resume=True, resume_exp_name="a", resume_step=10)
    lab.run(seed=1)
    assert "ckpt_step_7 holds step 5" in capsys.readouterr().err
    lab.assert_identical("a", "straight")


@pytest.mark.parametrize(
    "change",
    [{"rows_seen": 30}, {"next_lr": 1}, {"files": None}, {"rows_seen": None}, {"step": "10"}, {"checksum": None}],
    ids=str,
)
def test_any_change_to_a_checkpoints_json_is_damage(lab, capsys, change):
    lab.run("straight")
    lab.run(stop_at_step=10, save_every_steps=5)
    edit(lab.out / "a" / "ckpt_step_10" / "checkpoint.json", **change)
    lab.run()
    assert "ckpt_step_10 is damaged" in capsys.readouterr().err
    lab.assert_identical("a", "straight")


def test_a_change_anywhere_in_another_tools_file_is_noticed(lab, kilnlm, capsys):
    ids = random_ids(1_000_000).astype(np.uint16)
    np.save(lab.root / "tokens.npy", ids)
    lab.write_config(trainset_path=str(lab.root / "tokens.npy"), lr=[0.01, 0.02], exp_name="s")
    lab.run("s", "--job_idx=0", stop_at_step=5)
    ids.astype("<u4").tofile(lab.root / "copy.bin")
    ids[1100:15100] = 7
    np.save(lab.root / "tokens.npy", ids)
    lab.run("s", "--job_idx=0", code=2)
    assert "the checksum of trainset_path (was" in capsys.readouterr().err
    assert "the checksum of trainset_path (was" in kilnlm("sweep", "--config", lab.config, "--list", code=2)
    lab.run("s", "--job_idx=0", trainset_path=lab.root / "copy.bin", token_dtype="uint32")


@pytest.mark.parametrize("rows", [2, 8])
def test_a_branchs_token_budget_counts_what_the_parent_read(lab, rows):
    lab.run("p", tokens_budget=1280, save_every_steps=10, scheduler=None)
    settings = {"resume": True, "resume_exp_name": "p", "resume_step": 10, "batch_size": rows, "scheduler": None}
    lab.run(tokens_budget=2560, stop_at_step=12, **settings)
    lab.run(tokens_budget=2560, **settings)
    assert (lab.summary()["status"], lab.summary()["tokens"]) == ("finished", 2560)


def test_a_branchs_epochs_and_cooldown_ratio(lab, capsys):
    lab.run("p", save_every_steps=10, scheduler=None)
    settings = {"resume": True, "resume_exp_name": "p", "resume_step": 20, "scheduler": None}
    lab.run(trainset_path=write_tokens(lab.root / "b", random_ids(24 * 16 + 1, seed=3), 64), epochs=1, **settings)
    assert lab.summary()["step"] == 26
    lab.run("b", **settings | {"scheduler": "linear_cooldown"}, cooldown_ratio=0.2, batch_size=10)
    assert lab.summary("b")["tokens"] == 1280 / 0.8
    lab.run("cosine")
    lab.run("c", code=2, **COOLDOWN | {"resume_exp_name": "cosine", "resume_step": 20})
    assert "nothing to decay" in capsys.readouterr().err


def test_an_earlier_checkpoint_never_passes_for_a_finished_runs_weights(lab, kilnlm):
    lab.run(save_last_checkpoint=False, save_every_steps=15)
    assert str(lab.out / "a" / "ckpt_step_15") in kilnlm("eval", lab.out / "a", code=2)
    kilnlm("eval", lab.out / "a" / "ckpt_step_15", "micro_batch_size=2")
