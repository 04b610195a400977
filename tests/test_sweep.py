import json
import signal
import subprocess

import pytest
from experiment.config_file import read_sweep
from experiment.messages import UserError
from helpers import ROOT, python, wait_for

from commands import sweep as command
from experiment.cli import run_command

WSD = {"scheduler": "wsd", "cooldown_steps": 2, "steps_budget": 8, "save_every_steps": 2}
COOLDOWN = ["scheduler=linear_cooldown", "resume=true", "resume_step=[2,4]"]


@pytest.fixture
def sweep(lab, capsys):
    def sweep(*arguments, code=0):
        capsys.readouterr()
        assert run_command(command.main, ["--config", str(lab.config), *arguments]) == code
        out, err = capsys.readouterr()
        return [line.split()[1] for line in out.splitlines()[1:]] if "--list" in arguments and not code else err

    return sweep


def test_variants_pair_values_and_survive_freezing(lab):
    variants = [{"optim": "muon", "lr": [0.01, 0.02], "epochs": 1}, {"optim": "sgd", "exp_name": "none"}]
    lab.write_config(variants=variants, seed=[0, 1], wandb_run_name="$(x): 'é' #")
    sweep = read_sweep(str(lab.config), [])
    jobs = [sweep.job(index) for index in range(sweep.n_jobs)]
    expected = [("muon", 0.01, None), ("muon", 0.02, None), ("sgd", 0.01, 20)]
    assert [(job.optim, job.lr, job.steps_budget) for job in jobs[::2]] == expected
    assert [job.seed for job in jobs] == [0, 1] * 3
    (lab.root / "frozen.yaml").write_text(sweep.to_yaml(), "utf-8")
    assert [read_sweep(str(lab.root / "frozen.yaml"), []).job(index) for index in range(6)] == jobs
    assert read_sweep(str(lab.config), ["optim=adamw"]).job(0).optim == "adamw"
    lab.write_config(variants=variants, lr=[1, 2])
    with pytest.raises(UserError, match="lr is swept"):
        read_sweep(str(lab.config), [])


def test_every_job_is_checked_before_any_starts(lab, sweep):
    assert "job 2: d_model (15)" in sweep("--local", "d_model=[16,32,15]", code=2)
    assert not lab.out.exists()


@pytest.mark.slow
def test_local_runs_what_is_unfinished_past_a_failure(lab, sweep):
    lab.write_config(lr=[0.01, 1e30, 0.02, 0.03], exp_name="s", over_write=True)
    lab.run("s", "--job_idx=2", stop_at_step=5)
    lab.run("s", "--job_idx=3")
    assert sweep("--list") == ["pending", "pending", "stopped", "finished"]
    assert "job 1 failed with exit code 1: error: diverged" in sweep("--local", code=1)
    assert sweep("--list") == ["finished", "diverged", "finished", "finished"]
    assert [[start["step"] for start in lab.summary(f"s/job_idx_{i}")["starts"]] for i in (2, 3)] == [[0, 5], [0]]
    assert "nothing to start" in sweep("--local")


@pytest.mark.slow
def test_a_signal_stops_the_jobs_cleanly(lab, sweep):
    lab.write_config(lr=[0.01, 0.02], exp_name="s", steps_budget=10**6)
    process = subprocess.Popen(python(ROOT, "sweep", "--config", lab.config, "--local"), stderr=subprocess.PIPE)
    try:
        wait_for(lambda: lab.metrics("s/job_idx_0"), process)
        assert sweep("--list")[0] == "running"
    finally:
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=60)
    assert sweep("--list")[0] == "stopped" and lab.steps("s/job_idx_0")


def test_each_gpu_gets_one_job(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in command.local_slots([command.Settings()] * 3)] == ["5", "7"]


def test_an_index_that_means_other_values_is_refused(lab, sweep, capsys):
    lab.write_config(steps_budget=[4, 8], scheduler=None, exp_name="s")
    lab.run("s", "--job_idx=0")
    assert sweep("--list", "steps_budget=[4,8,12]") == ["finished", "pending", "pending"]
    assert "steps_budget (was 4, now 8)" in sweep("--list", "steps_budget=[8,4]", code=2)
    assert "weight_decay (was 0.1, now 0.2)" in sweep("--local", "weight_decay=0.2", code=2)
    lab.run("s", "--job_idx=0", code=2, steps_budget="[8,4]", over_write=True)
    assert "has come to mean" in capsys.readouterr().err


@pytest.fixture
def parents(lab):
    lab.write_config(**WSD, lr=[0.01, 0.02], seed=[0, 1], exp_name="s")
    for index in range(4):
        lab.run("s", f"--job_idx={index}")


def test_cooldowns_find_their_parents_by_value(lab, parents, sweep):
    own = [*COOLDOWN, "lr=[0.02,0.01]", "resume_exp_name=s"]
    lab.run("cool", "--job_idx=3", *own)
    assert lab.summary("cool/job_idx_3")["parent"] == {"exp_name": "s/job_idx_3", "step": 4}
    lab.run("cool", "--job_idx=4", *own)
    assert lab.summary("cool/job_idx_4")["parent"] == {"exp_name": "s/job_idx_0", "step": 2}
    lab.run("s", "--job_idx=7", *COOLDOWN)
    lab.assert_identical("s/job_idx_3/cooldown_from_4_for_2", "cool/job_idx_3")
    assert sweep("--list", *COOLDOWN) == ["pending"] * 7 + ["finished"]


def test_no_parent_or_two_is_an_error_before_anything_starts(lab, parents, sweep):
    assert "no job of s has the values of lr=0.03" in sweep("--local", *COOLDOWN, "lr=[0.01,0.03]", code=2)
    assert "no checkpoint at step 5" in sweep("--local", *COOLDOWN[:2], "resume_step=[2,5]", code=2)
    assert "share a folder" in sweep("--local", *COOLDOWN, "cooldown_shape=[linear,sqrt]", code=2)
    lab.config.write_text(json.dumps({k: v for k, v in json.loads(lab.config.read_text()).items() if k != "seed"}))
    assert "2 jobs of s" in sweep("--local", *COOLDOWN, code=2)
    assert not list(lab.out.glob("s/*/cooldown*"))


def test_in_wandb_a_sweep_is_a_group_and_a_cooldown_names_its_parent(lab, parents, monkeypatch):
    import wandb

    runs, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **options: runs.append(init(**options)) or runs[-1])
    monkeypatch.setattr(wandb.Run, "log", lambda run, row: runs.append((run.group, run.notes)))
    lab.run("s", "--job_idx=2", *COOLDOWN, use_wandb=True)
    assert runs[-1] == ("s", "from s/job_idx_1 at step 2")


def test_a_long_list_in_a_variant_is_not_read_again_for_each_job(lab, monkeypatch):
    class Counted(list):
        passes = 0

        def __iter__(self):
            Counted.passes += 1
            return super().__iter__()

    lab.write_config(variants=[{"optim": "adamw", "lr": [index / 1000 for index in range(1, 101)]}])
    sweep = read_sweep(str(lab.config), [])
    sweep.values["variants"] = Counted(sweep.values["variants"])
    assert len(command.check_jobs(sweep)[0]) == 100 and Counted.passes < 5
