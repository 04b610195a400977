import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess

import pytest
import torch
from helpers import ROOT, call, python, wait_for
from hypothesis import HealthCheck, given, settings, strategies as st

import train
from kilnlm.cli import parse_train_command, run_command
from kilnlm.commands import sweep as command
from kilnlm.config import Sweep, read_sweep
from kilnlm.jobs.numbering import number_jobs
from kilnlm.jobs.parents import Parents
from kilnlm.jobs.states import check_jobs
from kilnlm.messages import RunError, UserError
from kilnlm.run_folder import attempt, failure_cause
from kilnlm.settings import Settings
from kilnlm.source_code import kilnlm_checksum
from kilnlm.sweep import JobPool, Launch, freeze, run_locally, start_unfinished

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
    jobs = [sweep.job(index) for index in range(len(sweep.places))]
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


def test_an_axis_that_no_job_applies_is_refused_unless_its_jobs_have_begun(lab, sweep):
    idle = "muon_momentum=[0.8,0.95]"
    lab.write_config(lr=[0.01, 0.02], exp_name="s", steps_budget=2)
    assert "muon_momentum" in sweep("--local", idle, code=2) and not lab.out.exists()
    assert sweep("--list", idle, "optim=[adamw,muon]") == ["pending"] * 8
    lab.run("s", "--job_idx=0")
    assert "muon_momentum" in sweep("--list", idle, code=2)
    lab.run("begun", "--job_idx=0", idle)
    assert sweep("--list", idle, "exp_name=begun") == ["finished", "pending", "pending", "pending"]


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


PATCHES_GELU = "import torch\ntorch.nn.functional.silu = torch.nn.functional.gelu\n"


@pytest.mark.slow
def test_forked_jobs_have_the_losses_of_separate_runs_and_share_no_plugin(lab):
    (lab.root / "gelu.py").write_text(PATCHES_GELU)
    lab.write_config(plugins=[str(lab.root / "gelu.py"), None], dropout=0.1, exp_name="s")
    one_worker = "import os; os.sched_getaffinity = lambda _: {0}; from kilnlm.__main__ import main; main()"
    result = call("-c", one_worker, "sweep", "--config", lab.config, "--local", cwd=ROOT)
    assert result.returncode == 0, result.stderr
    lab.launch("alone", plugins=None)
    lab.assert_identical("s/job_idx_1", "alone")
    assert lab.summary("s/job_idx_0")["train/loss"] != lab.summary("alone")["train/loss"]


@pytest.mark.slow
def test_what_a_plugin_does_to_the_environment_reaches_no_other_job(lab):
    (lab.root / "sets.py").write_text("import os\nos.environ['LEAKED'] = 'yes'\n")
    (lab.root / "reads.py").write_text("import os\nprint('leaked:', os.environ.get('LEAKED'))\n")
    lab.write_config(plugins=[str(lab.root / "sets.py"), str(lab.root / "reads.py")], exp_name="s", steps_budget=1)
    one_worker = "import os; os.sched_getaffinity = lambda _: {0}; from kilnlm.__main__ import main; main()"
    assert call("-c", one_worker, "sweep", "--config", lab.config, "--local", cwd=ROOT).returncode == 0
    assert "leaked: None" in next(lab.out.glob("sweeps/s/*/job_1.log")).read_text()


@pytest.mark.slow
def test_jobs_run_the_source_as_it_was_at_the_launch(lab):
    checkout = shutil.copytree(ROOT / "kilnlm", lab.root / "checkout" / "kilnlm").parent
    for path in ROOT.glob("*.py"):
        shutil.copy(path, checkout)
    breaks = (
        f"import os\nif 'job_idx' in str(os.sys.argv): open({str(checkout / 'kilnlm/optim/muon.py')!r}, 'w').write('!')"
    )
    (lab.root / "edits.py").write_text(breaks)
    lab.write_config(plugins=str(lab.root / "edits.py"), optim="muon", seed=[0, 1], exp_name="s", steps_budget=1)
    result = call(checkout, "sweep", "--config", lab.config, "--local")
    assert result.returncode == 0, result.stderr
    assert (checkout / "kilnlm/optim/muon.py").read_text() == "!"
    assert lab.summary("s/job_idx_1")["kilnlm"] == kilnlm_checksum()


@pytest.mark.parametrize(
    ("gigabytes", "mfu", "together"), [(1, 0.01, 8), (1, 0.09, 3), (20, 0.01, 2), (1, 0.4, 1), (60, 0.01, 1)]
)
def test_as_many_jobs_share_a_gpu_as_fit_and_pay(lab, monkeypatch, gigabytes, mfu, together):
    """The worker is made up: it has one GPU of 80 GB, and its jobs end at once."""
    lab.run("first", steps_budget=1)
    for name, changes in (("summary.json", {"peak_memory": gigabytes << 30}), ("metrics.jsonl", {"mfu": mfu})):
        path = lab.out / "first" / name
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    started = []

    def answer(pool, job):
        started.extend([job["environment"]] if job else [])
        return len(started) if job else [1, 0]

    monkeypatch.setattr(JobPool, "_start_worker", lambda pool: setattr(pool, "_gpus", [("5", 80 << 30)]))
    monkeypatch.setattr(JobPool, "_ask", answer)
    monkeypatch.setattr("kilnlm.sweep.usable_cores", lambda: 16)
    names = ["first", *"abcdefghij"]
    first, *others = (
        Launch(Settings(out_dir=str(lab.out), exp_name=name, seed=len(name)), 0, lab.config) for name in names
    )
    pool = JobPool([first.cfg])
    assert pool.start(first) and not pool.start(others[0]) and pool.wait() == (first, 0)
    assert sum(map(pool.start, others)) == together
    assert [(job["CUDA_VISIBLE_DEVICES"], "KILNLM_SHARES_DEVICE" in job) for job in started[:2]] == [
        ("5", False),
        ("5", together > 1),
    ]


LEAVES_WORK_FOR_THE_EXIT = """
import atexit, ctypes, os
print("pid", os.getpid())
never_closed = open(f"{__file__}.{os.getpid()}", "w")
never_closed.write("buffered")
atexit.register(print, "from atexit")
ctypes.CDLL(None).printf(b"from C")
"""


@pytest.mark.slow
def test_a_forked_job_loses_no_output_at_its_exit(lab):
    (lab.root / "late.py").write_text(LEAVES_WORK_FOR_THE_EXIT)
    lab.write_config(plugins=str(lab.root / "late.py"), seed=[0, 1], exp_name="s")
    assert call(ROOT, "sweep", "--config", lab.config, "--local").returncode == 0
    log = next(lab.out.glob("sweeps/s/*/job_0.log")).read_text()
    assert "from atexit" in log and "from C" in log
    assert (lab.root / f"late.py.{re.search(r'pid ([0-9]+)', log)[1]}").read_text() == "buffered"


PRINTS_ITS_SHARE = """
import os, torch
print("share:", os.environ.get("CUDA_VISIBLE_DEVICES"), torch.get_num_threads(), flush=True)
"""


def shares_of_two_jobs(lab, sweep, device):
    """The GPU and the number of threads that each job's own process saw."""
    (lab.root / "share.py").write_text(PRINTS_ITS_SHARE)
    lab.write_config(plugins=str(lab.root / "share.py"), seed=[0, 1], exp_name="s", device=device)
    sweep("--local")
    logs = sorted(lab.out.glob("sweeps/s/*/job_*.log"))
    return [re.search(r"share: (\S+) (\d+)", log.read_text()).groups() for log in logs]


@pytest.mark.slow
def test_forked_jobs_share_the_cores(lab, sweep, monkeypatch):
    monkeypatch.setattr("kilnlm.sweep.usable_cores", lambda: 4)
    assert [threads for _, threads in shares_of_two_jobs(lab, sweep, "cpu")] == ["2", "2"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")
def test_forked_jobs_take_different_gpus(lab, sweep):
    gpus = {gpu for gpu, _ in shares_of_two_jobs(lab, sweep, "cuda")}
    assert "None" not in gpus and len(gpus) == min(torch.cuda.device_count(), 2)
    assert lab.summary("s/job_idx_1")["status"] == "finished"


HUNGRY_IN_COMPANY = """
import os, torch, kilnlm

@kilnlm.callback("hungry")
class Hungry:
    def __init__(self, cfg, model):
        if cfg.seed == 1 and "KILNLM_SHARES_DEVICE" in os.environ:
            raise torch.OutOfMemoryError("CUDA out of memory")
        if cfg.seed == 2 and "KILNLM_SHARES_DEVICE" in os.environ:
            raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable")

    def after_update(self, step, optimizers):
        pass
"""


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")
def test_jobs_that_share_a_gpu_have_the_losses_of_separate_ones_and_run_alone_if_they_must(lab, sweep, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    (lab.root / "hungry.py").write_text(HUNGRY_IN_COMPANY)
    plugin = {"plugins": str(lab.root / "hungry.py"), "callbacks": "hungry"}
    lab.write_config(seed=[0, 1, 2], device="cuda", deterministic=True, dropout=0.1, **plugin)
    assert "job_idx_1 failed beside other jobs" in sweep("--local", "--jobs_per_gpu=3", "exp_name=shared")
    sweep("--local", "--jobs_per_gpu=1", "exp_name=alone")
    for number in range(3):
        lab.assert_identical(f"shared/job_idx_{number}", f"alone/job_idx_{number}")
        assert lab.summary(f"shared/job_idx_{number}")["starts"][-1]["shared_device"] == (number == 0)


@pytest.mark.slow
def test_two_local_sweeps_at_once_share_the_jobs(lab):
    lab.write_config(lr=[0.01, 0.02], exp_name="s", steps_budget=200, log_every_steps=50)
    both = [
        subprocess.Popen(python(ROOT, "sweep", "--config", lab.config, "--local"), stderr=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    messages = [process.communicate(timeout=300)[1] for process in both]
    assert [process.returncode for process in both] == [0, 0], messages
    summaries = [lab.summary(f"s/job_idx_{number}") for number in range(2)]
    assert [(one["status"], len(one["starts"])) for one in summaries] == [("finished", 1)] * 2


def test_a_job_that_another_process_has_is_skipped(lab, capsys):
    lab.write_config(lr=[0.01, 0.02], exp_name="s")
    cfg = read_sweep(str(lab.config), []).job(0)
    with attempt(lab.out / "s" / "job_idx_0"):
        run_locally([Launch(cfg, 0, lab.config)])
        lab.run("s", "--job_idx=0", code=2)
    messages = capsys.readouterr().err
    assert "job 0 is skipped" in messages and "job_idx_0 is in use" in messages
    assert failure_cause(lab.out / "s" / "job_idx_0", None) is None


FAULTY = """
import os, signal, torch, kilnlm
kilnlm.setting("fault", "none", "what goes wrong")

@kilnlm.mlp("faulty")
class Faulty(torch.nn.Linear):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg.d_model, cfg.d_model)
        if cfg.fault == "bug":
            {}["width"]
        if cfg.fault == "memory":
            torch.empty(1 << 60, dtype=torch.uint8, device="cpu")
        if cfg.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)

    def forward(self, x, context):
        return super().forward(x)
"""


def test_the_list_says_why_each_job_died(lab, kilnlm):
    (lab.root / "faulty.py").write_text(FAULTY)
    faults = ["bug", "memory", "kill", "unstarted"]
    lab.write_config(plugins=str(lab.root / "faulty.py"), mlp_class="faulty", fault=faults, exp_name="s")
    for number in range(2):
        with pytest.raises((KeyError, RuntimeError, RunError, UserError)):
            train.main(lab.arguments("s", f"--job_idx={number}"))
    assert call(ROOT / "train.py", *lab.arguments("s", "--job_idx=2")).returncode == -signal.SIGKILL
    rows = kilnlm("sweep", "--config", lab.config, "--list").splitlines()[1:]
    assert [row.split()[1] for row in rows] == ["failed", "failed", "failed", "pending"]
    assert "KeyError: 'width'" in rows[0] and "memory" in rows[1].split("fault=memory")[1] and "SIGKILL" in rows[2]


def test_a_cause_lasts_only_until_the_next_start(lab, sweep):
    lab.write_config(lr=[0.01, 0.02], exp_name="s")
    lab.run("s", "--job_idx=0", code=2, trainset_path=lab.root / "missing")
    assert sweep("--list") == ["failed", "pending"]
    lab.run("s", "--job_idx=0", stop_at_step=1)
    assert sweep("--list") == ["stopped", "pending"]


def test_a_small_file_of_many_jobs_freezes_to_a_file_that_they_can_read(lab):
    inside = {"lr": [n / 1000 for n in range(1, 21)], "beta1": [n / 100 for n in range(20)], "seed": list(range(12))}
    shared = {"weight_decay": 0.01, "warmup_steps": 2, "grad_clip": 0.5, "qk_norm": True, "tie_embeddings": True}
    lab.write_config(variants=[{"optim": optim} | inside | shared for optim in ("adamw", "nadamw")], exp_name="s")
    written = number_jobs(read_sweep(str(lab.config), [])).record()
    frozen = freeze(written)
    cfg, _ = parse_train_command([f"--config={frozen}", "--job_idx=9599"])
    assert (cfg.optim, cfg.lr, cfg.beta1, cfg.seed, cfg.exp_name) == ("nadamw", 0.02, 0.19, 11, "s/job_idx_9599")
    assert frozen.stat().st_size < 100_000


VARIANT = st.fixed_dictionaries(
    {},
    optional={
        "lr": st.lists(st.sampled_from([0.1, 1e-5]), min_size=1, max_size=3),
        "reinit": st.lists(st.sampled_from([[], ["a"], ["a", "b"]]), min_size=1, max_size=2),
        "optim_args.betas": st.lists(st.sampled_from([[0.9, 0.95], [0.5, 0.5]]), min_size=1, max_size=2),
    },
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(VARIANT, min_size=1, max_size=4))
def test_freezing_keeps_any_variants_and_their_order(tmp_path, variants):
    (tmp_path / "s.yaml").write_text(json.dumps({"variants": variants}))
    written = read_sweep(str(tmp_path / "s.yaml"), [])
    (tmp_path / "frozen.yaml").write_text(written.to_yaml())
    assert read_sweep(str(tmp_path / "frozen.yaml"), []).to_yaml() == written.to_yaml()
    assert list(map(read_sweep(str(tmp_path / "frozen.yaml"), []).chosen, written.places)) == list(
        map(written.chosen, written.places)
    )


def test_any_list_of_settings_gets_its_numbers(lab, monkeypatch):
    started = []
    monkeypatch.setattr("kilnlm.sweep.run_locally", lambda jobs, _: started.append([job.number for job in jobs]))
    lab.write_config(exp_name="s", steps_budget=1)
    base = read_sweep(str(lab.config), [])

    def start(*jobs):
        written = Sweep("rounds", base.config | {"variants": list(jobs)})
        start_unfinished(written)
        return number_jobs(written).sweep.numbers

    assert start({"lr": 0.1}, {"lr": 0.2}) == (0, 1)
    lab.run("s", "--job_idx=1", lr=0.2)
    assert start({"lr": 0.4, "seed": 1}, {"lr": 0.2, "seed": 0}) == (2, 1)
    assert started == [[0, 1], [2]]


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


def test_cooldowns_take_the_parents_that_the_sweep_now_has(lab, parents):
    lab.run("s", "--job_idx=5", weight_decay=0.2)
    lab.run("s", "--job_idx=2", *COOLDOWN, weight_decay=0.2)
    lab.run("s", "--job_idx=2", *COOLDOWN, weight_decay=0.1)
    assert sorted(path.parent.name for path in lab.out.glob("s/*/cooldown*")) == ["job_idx_1", "job_idx_5"]


def test_finding_a_parent_does_not_go_through_them_all(lab, parents):
    class Counted(dict):
        reads = 0

        def __getitem__(self, key):
            Counted.reads += 1
            return super().__getitem__(key)

    found, cfg = Parents(lab.out / "s"), read_sweep(str(lab.config), []).job(0)
    one = found.candidates[0]
    found.candidates = [
        dataclasses.replace(one, name=str(seed), written=Counted(one.written | {"seed": seed})) for seed in range(500)
    ]
    assert all(found.matching(cfg, {"lr": 0.01, "seed": seed}) == [str(seed)] for seed in range(500))
    assert Counted.reads <= 2 * 500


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
    sweep.config["variants"] = Counted(sweep.config["variants"])
    assert len(check_jobs(sweep)) == 100 and Counted.passes < 10
