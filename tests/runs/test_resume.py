"""Repeating a command: exact resume, going back, extending, and what is refused."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import ROOT, random_ids, snapshot, write_tokens
from rounding import close

WSD = {"scheduler": "wsd", "warmup_steps": 0.1, "cooldown_steps": 10, "steps_budget": 40}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"stop_at_step": 7, "tie_embeddings": True, "grad_accumulation_steps": 3},
        {"optim": "sgd", "dampening": 0.5, "sampler": "stateful_sequential"},
        {"dtype": "float16"},
        {"dtype": "bfloat16", "fused_optim": False},
    ],
    ids=str,
)
def test_resume_is_exact(lab, changes):
    settings = {"dropout": 0.2, "eval_every_steps": 5} | changes | {"stop_at_step": None}
    lab.run("straight", **settings)
    lab.run("resumed", **settings | {"stop_at_step": changes.get("stop_at_step", 10)})
    assert lab.summary("resumed")["status"] == "stopped"
    lab.run("resumed", **settings)
    assert [start["step"] for start in lab.summary("resumed")["starts"]] == [0, changes.get("stop_at_step", 10)]
    lab.assert_identical("resumed", "straight")


@pytest.mark.parametrize(
    ("ranks", "compiled"),
    [(1, False), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(2, False), (3, False), (2, True)])],
)
def test_resume_is_exact_across_processes(lab, ranks, compiled):
    settings = {"ranks": ranks, "dropout": 0.2, "batch_size": 4, "torch_compile": compiled}
    lab.launch("straight", **settings)
    lab.launch("resumed", stop_at_step=10, **settings)
    lab.launch("resumed", **settings)
    lab.assert_identical("resumed", "straight")


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_another_process_count_keeps_the_batch_and_the_rows(lab, compiled):
    lab.run("straight", batch_size=8)
    lab.launch(ranks=2, stop_at_step=6, torch_compile=compiled)
    assert "keeping the run's global batch of 8 rows" in lab.launch(stop_at_step=13).stderr
    lab.launch(ranks=2, micro_batch_size=3, torch_compile=compiled)
    assert lab.column("tokens") == lab.column("tokens", "straight")
    assert lab.column("train/loss") == close(lab.column("train/loss", "straight"))
    assert lab.tensors().keys() == lab.tensors("straight").keys()
    assert not [key for key in lab.tensors() if "module." in key or "_orig_mod." in key]
    assert lab.summary()["starts"][-1]["changes"]["micro_batch_size"] == [4, 3]


def test_a_cosine_goes_on_where_it_was(lab):
    settings = {"steps_budget": 100, "lr": 1e-3, "lr_end": 1e-4}
    lab.run(stop_at_step=50, **settings)
    lab.run(resume=True, **settings)
    assert (lab.column("lr")[50], lab.column("lr")[75]) == pytest.approx((5.5e-4, 2.318e-4), abs=1e-7)


@pytest.mark.parametrize("save", [True, False])
def test_a_finished_run_says_so_and_is_left_alone(lab, capsys, save):
    lab.run(save_last_checkpoint=save)
    before = snapshot(lab.out)
    lab.run(save_last_checkpoint=save)
    assert "already finished" in capsys.readouterr().err
    assert snapshot(lab.out) == before


def test_repeating_stop_at_step_trains_no_further(lab):
    lab.run(stop_at_step=5)
    lab.run(stop_at_step=5)
    lab.run(stop_at_step=3)
    assert (lab.summary()["status"], lab.summary()["step"], lab.steps()) == ("stopped", 5, [5])


@pytest.mark.parametrize("resume", [False, True])
def test_other_settings_are_refused_by_name(lab, capsys, resume):
    lab.run(stop_at_step=5)
    before = snapshot(lab.out)
    other = write_tokens(lab.root / "other", random_ids(40 * 16 + 5, seed=5), 64)
    changes = {"lr": 0.02, "weight_decay": 0, "d_model": 32, "trainset_path": other, "seed": 1, "batch_size": 8}
    for key, value in (changes | {"steps_budget": 30, "dropout": 0.1, "sampler": "sequential"}).items():
        capsys.readouterr()
        lab.run(code=2, resume=resume, **{key: value})
        assert f"{key} (was" in capsys.readouterr().err
    lab.run(code=2, resume=resume, grad_accumulation_steps=2)
    assert "batch_size (was 4, now 8)" in capsys.readouterr().err
    assert snapshot(lab.out) == before


def test_data_is_known_by_its_contents(lab):
    lab.run("straight")
    lab.run(stop_at_step=5)
    (lab.root / "train").rename(lab.root / "moved")
    write_tokens(lab.root / "train", random_ids(40 * 16 + 5, seed=5), 64)
    lab.run(code=2)
    lab.run(trainset_path=lab.root / "moved")
    lab.assert_identical("a", "straight")


def test_resume_needs_a_run_and_a_step_that_is_there(lab, capsys):
    lab.run(code=2, resume=True)
    assert "there is no run in" in capsys.readouterr().err
    assert not lab.out.exists()
    lab.run(save_every_steps=10)
    lab.run(code=2, resume=True, resume_step=7)
    assert "no checkpoint at step 7; it has 10, 20" in capsys.readouterr().err


def test_going_back_destroys_nothing_and_is_safe_to_repeat(lab):
    lab.run("straight")
    lab.run(save_every_steps=5)
    later = snapshot(lab.out / "a" / "ckpt_step_20")
    lab.run(resume=True, resume_step=5, stop_at_step=12, keep_checkpoints=1)
    assert lab.column("step") == list(range(1, 13))
    lab.run(resume=True, resume_step=5)
    assert [start["step"] for start in lab.summary()["starts"]] == [0, 5, 12]
    assert lab.steps("a/superseded/1") == [10, 15, 20]
    assert snapshot(lab.out / "a" / "superseded" / "1" / "ckpt_step_20") == later
    lab.assert_identical("a", "straight")


def test_a_longer_budget_extends_wsd_from_before_its_decay(lab):
    lab.run("straight", **WSD | {"steps_budget": 60, "warmup_steps": 4})
    lab.run(save_every_steps=7, **WSD)
    lab.run(stop_at_step=45, **WSD | {"steps_budget": 60})
    lab.run(**WSD | {"steps_budget": 60})
    assert [start["step"] for start in lab.summary()["starts"]] == [0, 30, 45]
    assert lab.steps("a/superseded/1") == [35, 40]
    assert lab.summary("a/superseded/1")["status"] == "finished"
    lab.assert_identical("a", "straight")


def test_a_longer_budget_extends_a_constant_run(lab):
    lab.run("straight", scheduler="warmup_constant", steps_budget=30, eval=False)
    lab.run(scheduler="warmup_constant", eval=False)
    lab.run(scheduler="warmup_constant", steps_budget=30, eval=False)
    lab.assert_identical("a", "straight")


@pytest.mark.parametrize("saving", [{}, {"save_every_steps": 4, "keep_checkpoints": 2}, {"save_optim": False}], ids=str)
def test_the_checkpoint_at_the_start_of_the_decay_is_kept_for_a_longer_budget(lab, saving):
    lab.run("straight", **WSD | {"steps_budget": 60, "warmup_steps": 4} | saving)
    lab.run(**WSD | saving)
    lab.run(**WSD | {"steps_budget": 60} | saving)
    assert lab.summary()["starts"][-1]["step"] == 30
    lab.assert_identical("a", "straight")


@pytest.mark.parametrize("key", ["save_last_checkpoint", "save_intermediate_checkpoints"])
def test_an_extension_without_a_checkpoint_before_the_decay_says_why(lab, capsys, key):
    lab.run(**WSD | {key: False})
    lab.run(code=2, **WSD | {"steps_budget": 60})
    assert "at or before step 30" in capsys.readouterr().err
    assert lab.summary()["status"] == "finished"


def test_over_write_numbers_the_old_runs_and_deletes_none(lab):
    for lr in (0.01, 0.02, 0.03):
        lab.run(over_write=True, lr=lr, steps_budget=2)
    assert sorted(path.name for path in lab.out.iterdir()) == ["a", "a.2.previous", "a.previous"]
    for name, lr in {"a.previous": 0.01, "a.2.previous": 0.02, "a": 0.03}.items():
        assert (lab.column("lr", name)[0], lab.steps(name)) == (lr, [2])


@pytest.mark.parametrize(
    "mistake", [{"n_heads": 3}, {"trainset_path": "nothing"}, {"vocab_size": 5}, {"seq_len": 5000}, {"resume_step": 1}]
)
def test_over_write_waits_for_every_check(lab, mistake):
    lab.run(steps_budget=2)
    before = snapshot(lab.out)
    lab.run(code=2, over_write=True, **mistake)
    assert snapshot(lab.out) == before


@pytest.mark.parametrize("how", ["resume", "SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT", "job_cluster"])
def test_over_write_never_acts_on_a_resume_or_a_requeue(lab, monkeypatch, how):
    lab.run("a", "--job_cluster=7", over_write=True, stop_at_step=5)
    if how.isupper():
        monkeypatch.setenv(how, "1")
    changes = {"resume": True, "resume_exp_name": "a"} if how == "resume" else {}
    lab.run("a", f"--job_cluster={7 if how == 'job_cluster' else 8}", over_write=True, **changes)
    assert [path.name for path in lab.out.iterdir()] == ["a"]
    assert (lab.steps(), lab.summary()["starts"][-1]["step"]) == ([5, 20], 5)


@pytest.mark.parametrize("name", ["thesis.tex", "summary.json", "metrics.jsonl"])
def test_a_folder_that_is_not_a_run_is_never_touched(lab, capsys, name):
    (lab.out / "a").mkdir(parents=True)
    (lab.out / "a" / name).write_text('{"mine": 1}')
    lab.run(code=2, over_write=True)
    assert "not a run folder" in capsys.readouterr().err
    assert snapshot(lab.out) == {f"a/{name}": b'{"mine": 1}'}


def test_over_write_spares_other_runs_in_the_folder(lab):
    lab.run(steps_budget=2)
    lab.run("a", "--job_idx=0", steps_budget=2)
    before = snapshot(lab.out)
    lab.run(code=2, over_write=True)
    assert snapshot(lab.out) == before


def test_a_start_that_got_nowhere_does_not_displace_the_previous_run(lab, monkeypatch):
    lab.run(steps_budget=2)
    with monkeypatch.context() as patch:
        patch.setattr("engine.TorchEngine.step", lambda *_, **__: torch.empty(1 << 50))
        lab.run(code=1, over_write=True)
    lab.run(over_write=True, d_model=8)
    assert lab.steps("a.previous") == [2]


@pytest.mark.parametrize("damage", ["cut", "flip", "json", "missing"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(lab, capsys, damage):
    lab.run("straight")
    lab.run(save_every_steps=10)
    path = lab.out / "a" / "ckpt_step_20" / ("checkpoint.json" if damage == "json" else "state.safetensors")
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) if damage == "flip" else content[: len(content) // 2])
    if damage == "missing":
        path.unlink()
    lab.run(save_every_steps=10)
    assert f"warning: {path.parent} is damaged" in capsys.readouterr().err
    assert lab.summary()["starts"][-1]["step"] == 10
    lab.assert_identical("a", "straight")


def test_a_checkpoint_of_a_newer_format_is_refused_and_kept(lab, capsys):
    lab.run(stop_at_step=10, save_every_steps=5)
    path = lab.out / "a" / "ckpt_step_10" / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    lab.run(code=2)
    assert "Upgrade kilnlm" in capsys.readouterr().err
    assert lab.steps() == [5, 10]


def test_a_checkpoint_without_moments_is_not_resumed(lab, capsys):
    lab.run(save_optim=False, save_every_steps=5, stop_at_step=7)
    assert all(key.startswith("model.") for key in lab.tensors(step=5))
    lab.run(code=2, resume=True, resume_step=5)
    assert "save_optim=false" in capsys.readouterr().err
    lab.run()
    assert lab.summary()["starts"][-1]["step"] == 7


def test_a_checkpoint_alone_is_enough_to_go_on(lab):
    lab.run("straight", save_every_steps=10)
    shutil.copytree(lab.out / "straight" / "ckpt_step_10", lab.out / "a" / "ckpt_step_10")
    lab.run()
    lab.assert_identical("a", "straight", first_step=11)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_distributed_checkpoint_reads_a_checkpoint(lab):
    lab.run(steps_budget=2)
    state = {key: torch.zeros_like(tensor) for key, tensor in lab.tensors().items()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(lab.out / "a" / "ckpt_step_2")), no_dist=True)
    torch.testing.assert_close(state, lab.tensors(), rtol=0, atol=0)


def test_format_version_1_still_opens(lab, monkeypatch):
    """Never regenerate this fixture: it stands for what users have on their disks."""
    shutil.copytree(ROOT / "tests" / "fixtures" / "v1", lab.root / "v1")
    monkeypatch.chdir(lab.root / "v1")
    lab.out, lab.config = lab.root / "v1" / "runs", lab.root / "v1" / "runs" / "v1" / "config.yaml"
    lab.run("v1", stop_at_step=None)
    expected = json.loads((lab.root / "v1" / "expected.json").read_text())
    assert lab.summary("v1")["starts"][-1]["step"] == 4
    for key, values in expected.items():
        assert lab.column(key, "v1") == close(values)


def test_going_back_to_a_step_starts_another_curve_in_wandb(lab):
    ids = []
    for changes in ({"stop_at_step": 2}, {"stop_at_step": 4}, {"resume": True, "resume_step": 2, "stop_at_step": 3}):
        lab.run(**changes)
        ids.append(lab.summary()["wandb_id"])
    assert ids[0] == ids[1] != ids[2]
