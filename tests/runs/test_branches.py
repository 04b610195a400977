import shutil

import pytest
from helpers import random_ids, snapshot, write_tokens

WSD = {"scheduler": "wsd", "warmup_steps": 4, "cooldown_steps": 10, "steps_budget": 40, "dropout": 0.1, "lr_end": 1e-4}
FROM_20 = {"resume": True, "resume_exp_name": "parent", "resume_step": 20}
COOLDOWN = WSD | FROM_20 | {"scheduler": "linear_cooldown", "cooldown_steps": 5}


@pytest.fixture
def lab(lab):
    lab.run("parent", save_every_steps=10, **WSD)
    return lab


@pytest.mark.parametrize("shape", ["linear", "sqrt"])
def test_a_cooldown_equals_a_shorter_wsd_run(lab, shape):
    before = snapshot(lab.out / "parent")
    lab.run("short", cooldown_shape=shape, **WSD | {"steps_budget": 25, "cooldown_steps": 5})
    lab.run("branch", cooldown_shape=shape, over_write=True, **COOLDOWN)
    assert lab.column("step", "branch") == [21, 22, 23, 24, 25]
    assert lab.summary("branch")["parent"] == {"exp_name": "parent", "step": 20}
    lab.assert_identical("branch", "short", first_step=21)
    assert snapshot(lab.out / "parent") == before


def test_a_preempted_cooldown_continues_its_ramp_without_its_parent(lab):
    lab.run("straight", **COOLDOWN)
    lab.run("preempted", stop_at_step=22, **COOLDOWN)
    shutil.rmtree(lab.out / "parent")
    lab.run("preempted", **COOLDOWN)
    lab.assert_identical("preempted", "straight")


def test_a_cooldown_that_died_before_its_first_checkpoint_starts_from_the_parent_again(lab):
    lab.run("straight", **COOLDOWN)
    lab.run("died", stop_at_step=22, **COOLDOWN)
    shutil.rmtree(lab.out / "died" / "ckpt_step_22")
    lab.run("died", **COOLDOWN)
    lab.assert_identical("died", "straight")


def test_a_cooldown_without_a_name_gets_a_subfolder(lab, capsys):
    before = snapshot(lab.out / "parent")
    ratio = {key: value for key, value in COOLDOWN.items() if key != "cooldown_steps"} | {"cooldown_ratio": 0.2}
    lab.run("parent", over_write=True, **COOLDOWN)
    lab.run("parent", **ratio | {"resume_exp_name": None})
    lab.assert_identical("parent/cooldown_from_20_for_5", "parent/cooldown_from_20_ratio_0.2")
    assert {k: v for k, v in snapshot(lab.out / "parent").items() if not k.startswith("cooldown_")} == before
    lab.config = lab.out / "parent" / "cooldown_from_20_for_5" / "config.yaml"
    lab.run("parent/cooldown_from_20_for_5")
    assert "already finished" in capsys.readouterr().err


def test_a_cooldown_starts_from_the_parents_rate_at_that_step(lab):
    lab.run("cosine", steps_budget=40, save_every_steps=20)
    lab.run("branch", **COOLDOWN | {"resume_exp_name": "cosine", "lr_end": 0})
    assert lab.column("lr", "branch") == pytest.approx([0.005, 0.004, 0.003, 0.002, 0.001])


def test_a_branch_applies_and_records_its_changes(lab):
    lab.run("same", **WSD | FROM_20)
    lab.assert_identical("same", "parent", first_step=21)
    for key, value in {"lr": 0.02, "weight_decay": 5.0, "beta2": 0.5, "batch_size": 8}.items():
        lab.run(key, stop_at_step=22, **WSD | FROM_20 | {key: value})
        assert lab.summary(key)["starts"][0]["changes"][key][1] == value
        assert lab.column("train/loss", key)[1] != lab.column("train/loss", "same")[1]


@pytest.mark.parametrize(
    "change", [{"d_model": 32}, {"optim": "sgd"}, {"seq_len": 8}, {"sampler_seed": 3}, {"lr": 0.1}]
)
def test_a_branch_refuses_what_it_could_not_apply(lab, capsys, change):
    lab.run("branch", code=2, **COOLDOWN | change)
    assert f"{next(iter(change))} (was" in capsys.readouterr().err
    assert not (lab.out / "branch").exists()


def test_a_branch_folder_belongs_to_one_parent_and_step(lab, capsys):
    lab.run("branch", stop_at_step=32, **WSD | FROM_20)
    lab.run("branch", code=2, **WSD | FROM_20 | {"resume_step": 30})
    assert "holds a run from parent at step 20" in capsys.readouterr().err


def test_annealing_reads_other_data_from_its_start(lab, capsys):
    # Its first update's rows are all one token. Anywhere else the loss would stay near log(64).
    ids = [7] * 65 + list(random_ids(5000, seed=3))
    anneal = COOLDOWN | {"trainset_path": write_tokens(lab.root / "anneal", ids, 64), "sampler": "sequential"}
    lab.run("straight", **anneal)
    lab.run("resumed", stop_at_step=22, **anneal)
    lab.run("resumed", **anneal)
    lab.assert_identical("resumed", "straight")
    assert '"rows_seen": 20' in (lab.out / "resumed" / "ckpt_step_25" / "checkpoint.json").read_text()
    foreign = write_tokens(lab.root / "foreign", ids, 64, name="another")
    lab.run("foreign", code=2, eval=False, **COOLDOWN | {"trainset_path": foreign})
    assert "tokenizer checksum (was test, now another)" in capsys.readouterr().err


def test_pruning_keeps_the_newest_and_what_a_branch_came_from(lab):
    settings = WSD | {"save_every_steps": 5, "keep_checkpoints": 2}
    lab.run(stop_at_step=20, **settings)
    assert lab.steps() == [15, 20]
    lab.run("elsewhere/branch", **COOLDOWN | {"resume_exp_name": "a", "resume_step": 15})
    lab.run(**COOLDOWN | {"resume_exp_name": "a"})
    lab.run(**settings)
    assert lab.steps() == [15, 20, 30, 35, 40]  # The decay starts at step 30.


def test_a_cooldowns_ratio_is_of_the_tokens_inside_a_batch_ramp(lab):
    lab.write_config(batch_size=8, batch_size_start=1, batch_ramp_steps=18)
    lab.run(stop_at_step=4)
    lab.run("b", resume=True, resume_exp_name="a", resume_step=4, scheduler="linear_cooldown", cooldown_ratio=0.5)
    assert lab.summary("b")["tokens"] == 2 * lab.summary()["tokens"]
