"""peak_memory, the estimates of `kilnlm check`, micro_batch_size=auto, and running out of memory."""

import itertools
import json
import math
import sys
import time

import pytest
import torch
from helpers import ROOT, TINY, call, tiny

from data import Layout
from engine import TorchEngine
from kilnlm import capacity
from kilnlm.overview import memory_advice
from kilnlm.settings import Settings
from torch_utils import World

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's accounts of memory")
MIB = 1 << 20
ROW_BYTES = 8 * MIB  # what the hungry MLP holds for each row
HUNGRY = {"plugins": ROOT / "tests" / "plugins" / "hungry.py", "mlp_class": "hungry", "steps_budget": 2}
AUTO = {"micro_batch_size": "auto", "batch_size": 32}


CLOCK = """
import os, time, engine
forward = getattr(engine, "real_forward", engine.TorchEngine._forward)
engine.real_forward = forward
os.environ["CLOCK"] = "0"
def counting_forward(self, batch, metrics):
    os.environ["CLOCK"] = str(int(os.environ["CLOCK"]) + len(batch.inputs))
    return forward(self, batch, metrics)
engine.TorchEngine._forward, time.perf_counter = counting_forward, lambda: float(os.environ["CLOCK"])
"""


def limited(lab, mib, command, name="a", ranks=1, **changes):
    script = ROOT / "tests" / "cost" / "limited_train.py"
    flags = ["--json"] if command == "check" else []
    return call(script, mib, command, *lab.arguments(name, *flags, **HUNGRY | changes), ranks=ranks)


def chosen(lab, name="a"):
    return lab.summary(name)["settings"]["micro_batch_size"]


def test_peak_memory_follows_the_micro_batch_and_forgets_an_earlier_run(lab):
    lab.run("large", **HUNGRY, micro_batch_size=24)
    lab.run("small", **HUNGRY, micro_batch_size=4)
    large, small = (lab.column("peak_memory", name)[-1] for name in ("large", "small"))
    assert large - small == pytest.approx(20 * ROW_BYTES, rel=0.3)


def test_the_estimated_time_adds_up_accumulation_a_ramp_and_a_closure(lab, kilnlm, monkeypatch):
    """The plugin's clock advances by one second for each row that goes through the model."""
    (lab.root / "clock.py").write_text(CLOCK)
    monkeypatch.setattr(TorchEngine, "_forward", TorchEngine._forward)  # These two undo the plugin afterwards.
    monkeypatch.setattr(time, "perf_counter", time.perf_counter)
    changes = {"plugins": f"{ROOT / 'examples' / 'sam.py'},{lab.root / 'clock.py'}", "optim": "sam", "steps_budget": 6}
    changes |= {"batch_size": 11, "batch_size_start": 2, "batch_ramp_steps": 3}
    predicted = json.loads(kilnlm("check", *lab.arguments("a", "--json", **changes)))
    lab.run(**changes)
    summary = lab.summary()
    assert predicted["seconds"] == pytest.approx(summary["seconds"]) == 2 * (2 + 4 + 8 + 3 * 12)
    assert predicted["n_params"] == summary["n_params"]
    assert {probe["outcome"] for probe in predicted["probes"].values()} == {"ok"}


def test_check_works_before_the_data_exists(lab, kilnlm):
    lab.config.write_text(json.dumps(TINY | {"out_dir": str(lab.out)}))
    later = {"trainset_path": lab.root / "tokens" / "train", "validset_path": lab.root / "tokens" / "valid"}
    assert "Given vocab_size" in kilnlm("check", *lab.arguments("a", **later), code=2)

    arguments = lab.arguments("a", "--json", **later, vocab_size=100, epochs=1, intra_doc_masking=True)
    found = json.loads(kilnlm("check", *arguments))
    assert found["peak_memory"] > 0 and found["seconds"] is None and "random tokens" in kilnlm.err
    assert json.loads(kilnlm("check", *lab.arguments("a", "--json", vocab_size=100)))["seconds"] > 0
    assert not lab.out.exists()


def test_auto_leaves_no_trace(lab):
    changes = HUNGRY | {"batch_size": 5, "dropout": 0.3, "callbacks": "tally", "ema_decay": 0.5, "steps_budget": 3}
    lab.run("auto", **changes, micro_batch_size="Auto", stop_at_step=1)
    lab.run("auto", **changes, micro_batch_size="auto")
    lab.run("given", **changes, micro_batch_size=5)
    lab.assert_identical("auto", "given")
    assert chosen(lab, "auto") == 5 and "micro_batch_size" not in lab.summary("auto")["starts"][-1]["changes"]
    assert (lab.root / "auto.tally").read_text() == "|||"


def test_with_auto_a_run_that_diverges_is_recorded_as_such(lab):
    lab.run(code=1, micro_batch_size="auto", batch_size=4, lr=1e30, grad_clip=None)
    assert lab.summary()["status"] == "diverged"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"micro_batch_size": "auto"}, "auto needs batch_size"),
        ({"micro_batch_size": "auto", "grad_accumulation_steps": 2}, "auto needs batch_size"),
        ({"micro_batch_size": "largest"}, "micro_batch_size can't be 'largest'"),
        (AUTO | {"mode": "amortize", "base": "other"}, "micro_batch_size=auto"),
    ],
)
def test_auto_is_refused_where_it_cannot_work(lab, capsys, changes, message):
    lab.run(code=2, **changes)
    assert message in capsys.readouterr().err


def test_eval_refuses_auto(lab, kilnlm):
    lab.run(steps_budget=1)
    assert "auto is for training" in kilnlm("eval", lab.out / "a", "micro_batch_size=Auto", code=2)


def test_auto_chooses_among_all_sizes_that_the_loader_can_use():
    for batch_size, ranks in itertools.product((1, 7, 24, 100), (1, 3)):
        cfg, world = tiny(batch_size=batch_size), World(torch.device("cpu"), size=ranks)
        used = {Layout(cfg.replace(micro_batch_size=rows), world).micro_batch_size for rows in range(1, 101)}
        assert capacity.micro_batch_sizes(cfg, world) == sorted(used)


def test_the_limits_of_cgroups_and_slurm(tmp_path, monkeypatch):
    files = {
        "membership": "5:cpu:/elsewhere\n4:memory:/slurm/job\n0::/user/session\n",
        "memory/slurm/job/memory.limit_in_bytes": "1000\n",
        "memory/slurm/job/memory.usage_in_bytes": "900\n",
        "memory/slurm/job/memory.stat": "total_rss 400\ntotal_inactive_file 300\ntotal_active_file 200\n",
        "user/session/memory.max": "max\n",
        "user/memory.max": "500\n",
        "user/memory.current": "100\n",
        "user/memory.stat": "anon 90\ninactive_file 10\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(capacity.free_in_cgroups(tmp_path / "membership", tmp_path)) == [600, 410]

    monkeypatch.delenv("SLURM_MEM_PER_NODE", raising=False)
    for name, value in (("SLURM_MEM_PER_CPU", "30"), ("SLURM_CPUS_ON_NODE", "4"), ("LOCAL_WORLD_SIZE", "2")):
        monkeypatch.setenv(name, value)
    assert capacity.usable_memory(tiny(), World(torch.device("cpu"))) == 60 * MIB


@pytest.mark.parametrize(
    ("changes", "said", "unsaid"),
    [
        ({"micro_batch_size": 8}, "from 8, or set it to auto (with batch_size=8,", "already"),
        ({"micro_batch_size": 8, "batch_size": 4}, "from 8 to below 4", "with batch_size"),
        ({"micro_batch_size": 1}, "already 1 row, so set activation_checkpointing=true", "lower micro"),
        ({"micro_batch_size": 1, "activation_checkpointing": True}, "seq_len=1024, d_model=768", "activation"),
    ],
)
def test_the_advice_names_what_is_left_to_lower(changes, said, unsaid):
    advice = memory_advice(Settings(**changes))
    assert said in advice and unsaid not in advice


@pytest.mark.slow
def test_under_a_memory_limit_the_advice_works_and_auto_resumes_exactly(lab):
    failed = limited(lab, 200, "train", batch_size=32, micro_batch_size=32)
    assert failed.returncode == 1 and "error: out of memory: lower micro_batch_size from 32" in failed.stderr

    changes = AUTO | {"dropout": 0.2, "steps_budget": 3}
    # The first limit lies halfway between what 16 and 32 rows need, and the second has room for all 32.
    for mib, step, rows in ((310, 1, 16), (2000, 2, 16)):
        result = limited(lab, mib, "train", "b", **changes, stop_at_step=step)
        assert result.returncode == 0 and chosen(lab, "b") == rows, result.stderr
    lab.run("given", **HUNGRY | changes | {"micro_batch_size": 16}, stop_at_step=2)
    lab.assert_identical("b", "given")

    result = limited(lab, 120, "train", "b", **changes)
    assert result.returncode == 0 and "no longer fit" in result.stderr, result.stderr
    assert lab.summary("b")["starts"][-1]["changes"]["micro_batch_size"] == [16, chosen(lab, "b")]
    assert lab.column("tokens", "b") == [32 * 16 * step for step in (1, 2, 3)]


@pytest.mark.slow
def test_check_says_what_does_not_fit(lab):
    result = limited(lab, 300, "check", micro_batch_size=1024)
    assert result.returncode == 0 and "does not fit: lower micro_batch_size from 1024" in result.stderr, result.stderr
    assert json.loads(result.stdout)["peak_memory"] is None

    result = limited(lab, 300, "check", mlp_class="glu", d_model=512, n_layers=200)
    assert result.returncode == 1 and "the probes need more than" in result.stderr, result.stderr
    found = json.loads(result.stdout)
    assert found["flops_per_token"] == pytest.approx(6 * found["n_params"], rel=0.01)


@pytest.mark.slow
def test_a_trial_is_ended_before_it_takes_more_than_the_job_has(lab, kilnlm, monkeypatch):
    """Such a limit refuses no allocation. Linux, or SLURM, would kill some process later."""
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1500")
    kilnlm("check", *lab.arguments("a", **HUNGRY, micro_batch_size=1024))
    assert "does not fit: lower micro_batch_size from 1024" in kilnlm.out


def test_the_trials_of_auto_leave_nothing_in_an_optimizers_module(lab):
    (lab.root / "counting.py").write_text(
        "import kilnlm, torch\nCOUNTS = {'updates': 0}\n"
        "@kilnlm.optimizer('counting')\nclass Counting(torch.optim.SGD):\n"
        " def __init__(self, groups, cfg): super().__init__(groups)\n"
        " def step(self):\n  COUNTS['updates'] += 1\n"
        "  for group in self.param_groups: group['lr'] /= COUNTS['updates']\n  super().step()\n"
    )
    changes = {"plugins": lab.root / "counting.py", "optim": "counting", "batch_size": 4, "steps_budget": 4, "lr": 1}
    lab.run("auto", **changes, micro_batch_size="auto")
    lab.run("given", **changes, micro_batch_size=4)
    lab.assert_identical("auto", "given")
    assert json.loads(lab.tensors("auto")["state"].numpy().tobytes())["objects"]["plugins.counting.COUNTS"] == {
        "entries": [["updates", 4]]
    }


@pytest.mark.slow
def test_all_ranks_take_the_same_size(lab):
    changes = AUTO | {"batch_size": 63, "parallel": "fsdp"}
    result = limited(lab, 400, "train", ranks=2, **changes, n_layers=2)
    assert result.returncode == 0, result.stderr
    assert 1 < chosen(lab) < math.ceil(63 / 2)
    lab.run("alone", **HUNGRY, batch_size=63, n_layers=2)
    assert lab.column("train/loss") == pytest.approx(lab.column("train/loss", "alone"), rel=1e-4)


@pytest.mark.slow
def test_the_jobs_of_a_sweep_choose_their_own_sizes_and_log_their_own_peaks(lab, kilnlm):
    lab.write_config(**HUNGRY | {"plugins": str(HUNGRY["plugins"])}, micro_batch_size="auto", batch_size=[24, 2])
    kilnlm("sweep", *lab.arguments("a", "--local", stop_at_step=1))
    kilnlm("sweep", *lab.arguments("a", "--local"))
    jobs = [lab.summary(f"a/job_idx_{number}") for number in range(2)]
    assert [(job["status"], job["settings"]["micro_batch_size"]) for job in jobs] == [("finished", 24), ("finished", 2)]
    assert jobs[0]["peak_memory"] - jobs[1]["peak_memory"] == pytest.approx(22 * ROW_BYTES, rel=0.3)
