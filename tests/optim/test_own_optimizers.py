"""A user's own optimizers and schedules, and installed ones by their class's name."""

import json
import os
import sys

import pytest
import torch
from helpers import ROOT, call, random_ids, tiny
from rounding import assert_close, close, in_float64, launch_in_float64

import train
from data import Batch
from engine import TorchEngine
from kilnlm.cli import run_command
from kilnlm.config import read_sweep
from models import construct_model
from torch_utils import World

ODD = {"plugins": ROOT / "tests" / "plugins" / "odd_optimizers.py"}
TWELVE = "Lion Shampoo Adan AdEMAMix Lamb Prodigy SOAP AdaFactor StableAdamW MADGRAD ScheduleFreeAdamW StableSPAM"
MORE = "AdaBelief SPlus Ranger21"
# One class for each reason to refuse it, and those with the most unusual state. The fifteen above have their own tests.
REFUSED = "A2Grad AdaHessian AliG ApolloDQN Conda LBFGS LOMO Lookahead Muon SAM SpectralSphere"
UNUSUAL = "AdamS AdaShift DAdaptAdam Magma SaRA SPAM"
SHORT = {"steps_budget": 14, "eval_every_steps": 4, "lr": 3e-3, "print_progress": False}
slow = pytest.mark.slow


def named(name):
    own = {
        "Prodigy": {"lr": 1},
        "AdamS": {"weight_decay": 0},  # It divides the decay by the size of the gradients, and diverges here.
        "Ranger21": {"optim_args.num_iterations": 14},
        "AdaFactor": {"optim_args.relative_step": False},
    }.get(name, {})
    return SHORT | {"optim": f"pytorch_optimizer.{name}"} | own


def straight_and_resumed(lab, name="", **settings):
    lab.run(f"{name}straight", **settings)
    lab.run(f"{name}a", stop_at_step=5, **settings)
    lab.run(f"{name}a", **settings)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("Lion", "SOAP") else slow) for name in f"{TWELVE} {MORE}".split()]
)
def test_an_installed_optimizer_resumes_exactly(lab, capsys, name):
    pytest.importorskip("pytorch_optimizer")
    straight_and_resumed(lab, **named(name))
    lab.assert_identical("a", "straight")
    assert len(set(lab.column("valid/loss"))) > 1
    assert "warning" not in capsys.readouterr().err


@slow
def test_the_twelve_resume_exactly_on_two_ranks(lab):
    runs = [(f"{name}/{run}", named(name) | more) for name in TWELVE.split() for run, more in STOPS]
    (lab.root / "runs.json").write_text(json.dumps([lab.arguments(name, **settings) for name, settings in runs]))
    result = call(ROOT / "tests" / "many_runs.py", lab.root / "runs.json", ranks=2)
    assert result.returncode == 0, result.stderr
    for name in TWELVE.split():
        assert [(s["step"], s["hardware"]["processes"]) for s in lab.summary(f"{name}/a")["starts"]] == [(0, 2), (5, 2)]
        lab.assert_identical(f"{name}/a", f"{name}/straight")


STOPS = [("straight", {}), ("a", {"stop_at_step": 5}), ("a", {})]


@slow
def test_no_class_of_pytorch_optimizer_resumes_differently_in_silence(lab, capsys):
    package = pytest.importorskip("pytorch_optimizer")
    classes = {name for name, kind in vars(package).items() if isinstance(kind, type)}
    classes = sorted(name for name in classes if issubclass(getattr(package, name), torch.optim.Optimizer))
    everything = "KILNLM_TEST_ALL_OPTIMIZERS" in os.environ  # That takes five minutes.
    if not everything:
        classes = f"{REFUSED} {UNUSUAL}".split()
    outcomes = {"same": [], "refused": [], "silent": []}
    for name in classes:
        capsys.readouterr()
        commands = (lab.arguments(f"{name}/{run}", **named(name) | {"lr": 1e-3} | more) for run, more in STOPS)
        code = next(filter(None, (run_command(train.main, arguments) for arguments in commands)), 0)
        told = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
        try:
            assert not code
            lab.assert_identical(f"{name}/a", f"{name}/straight")
            outcomes["same"].append(name)
        except AssertionError:
            by_name = any(getattr(package, name).__name__ in line or name in line for line in told)
            outcomes["refused" if by_name and code else "silent"].append(name)
    with capsys.disabled():
        print(f"\nof {len(classes)}: {len(outcomes['same'])} the same;", outcomes | {"same": "..."})
    assert not outcomes["silent"]
    assert len(outcomes["same"]) >= 100 if everything else outcomes["same"] == UNUSUAL.split()


def test_an_installed_class_gets_the_rate_the_decay_and_its_arguments(lab):
    ours = {"beta1": 0.8, "beta2": 0.9, "eps": 1e-6, "fused_optim": False}
    lab.run("ours", embedding_lr=0.03, **ours)
    lab.write_config(optim="torch.optim.AdamW", optim_args={"betas": [0.8, 0.9], "eps": 1})
    lab.run(embedding_lr=0.03, **{"optim_args.eps": "1e-6"})
    lab.assert_identical("a", "ours")
    assert lab.summary()["settings"]["optim_args"] == {"betas": [0.8, 0.9], "eps": 1e-6}
    assert run_command(train.main, ["--config", str(lab.out / "a" / "config.yaml")]) == 0
    lab.run(code=2, embedding_lr=0.03)


def test_an_argument_is_an_axis_and_survives_freezing(lab, kilnlm):
    lab.write_config(**{"optim": "torch.optim.AdamW", "optim_args.betas": [[0.5, 0.9]], "optim_args.eps": [1e-8, 1e-3]})
    sweep = read_sweep(str(lab.config), [])
    (lab.root / "tiny2.yaml").write_text(sweep.to_yaml())
    assert read_sweep(str(lab.root / "tiny2.yaml"), []).job(1) == sweep.job(1)
    assert sweep.job(1).optim_args == {"betas": [0.5, 0.9], "eps": 1e-3}
    for index in (0, 1):
        lab.run("s", f"--job_idx={index}", steps_budget=2)
    assert kilnlm("report", lab.out).split()[:3] == ["rank", "optim_args.eps", "valid/loss"]


def test_rest_optim_keeps_a_class_to_the_hidden_matrices(lab):
    lab.run(optim="torch.optim.Muon", rest_optim="adamw", steps_budget=2)
    slots = {key.removeprefix("optim.") for key in lab.tensors()}
    assert {"layers.0.mlp.up_proj.weight.momentum_buffer", "lm_head.weight.exp_avg", "norm.weight.exp_avg"} <= slots
    assert "layers.0.mlp.up_proj.weight.exp_avg" not in slots


@pytest.mark.parametrize(
    ("changes", "code", "message"),
    [
        ({"optim": "torch.optim.AdammW"}, 2, "did you mean AdamW"),
        ({"optim": "no_such_package.Lion"}, 2, "there is no module no_such_package"),
        ({"optim": "torch.optim.AdamW", "optim_args.beta": 1}, 2, "did you mean betas"),
        ({"optim": "torch.optim.AdamW", "optim_args.lr": 1}, 2, "can't hold lr"),
        ({"optim": "torch.optim.AdamW", "mup_base_width": 8}, 2, "no muP rule for optim=torch.optim.AdamW"),
        ({"optim": "torch.optim.Muon"}, 2, "optim=torch.optim.Muon failed in its constructor"),
        ({"optim": "torch.optim.AdamW", "beta2": 0.9}, 0, "beta2 has no effect with optim=torch.optim.AdamW"),
        ({"optim_args.eps": 1}, 0, "optim_args has no effect with optim=adamw"),
        ({"rest_optim": "muon"}, 2, "takes only matrices"),
        (ODD | {"optim": "noisy", "mup_base_width": 8}, 2, "no muP rule for optim=noisy"),
        (ODD | {"scheduler": "halving", "warmup_steps": 2}, 0, "warmup_steps has no effect with scheduler=halving"),
        (ODD | {"scheduler": "sinking"}, 2, "scheduler=sinking gives the learning rate -0.005 at step 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_said(lab, capsys, changes, code, message):
    lab.run(code=code, steps_budget=4, **changes)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "optim", ["every_type", "noisy", "counts_in_self", "counts_in_data", "keeps_a_generator", "keyed_by_id"]
)
def test_any_state_and_any_noise_resume_exactly(lab, optim):
    straight_and_resumed(lab, optim=optim, **SHORT | ODD)
    lab.assert_identical("a", "straight")


@slow
@in_float64()
def test_noise_is_new_at_each_step_and_alike_on_all_ranks(lab):
    settings = ODD | {"optim": "noisy", "batch_size": 4, "steps_budget": 3, "save_every_steps": 1, "scheduler": None}
    lab.run("one", **settings)
    launch_in_float64(lab, ranks=2, **settings)
    assert_close(lab.tensors(), lab.tensors("one"))
    assert lab.column("train/loss") == close(lab.column("train/loss", "one"))
    steps = torch.stack([lab.tensors(step=step)["model.lm_head.weight"].flatten() for step in (1, 2, 3)]).diff(dim=0)
    assert abs(torch.corrcoef(steps)[0, 1]) < 0.5


def test_what_cannot_be_saved_is_refused_after_the_first_update(lab, capsys):
    lab.run(code=2, optim="keeps_an_object", **ODD)
    assert "optimizers.keeps_an_object" in (error := capsys.readouterr().err) and "projector" in error
    assert not lab.metrics()


def test_a_branchs_own_betas_and_decay_win_over_the_saved_groups():
    pytest.importorskip("pytorch_optimizer")

    def engine(**changes):
        cfg = tiny(optim="pytorch_optimizer.Adan", **changes)
        return TorchEngine(construct_model(cfg), cfg, World(torch.device("cpu")))

    first, second = engine(), engine(weight_decay=0.3, optim_args={"betas": [0.5, 0.6, 0.7]})
    for step, ids in enumerate(torch.tensor(random_ids(128)).view(2, 4, 16)):
        first.step(Batch(ids, ids))
        first.update(step)
    second.load_state_dict(first.state_dict())
    group = second.optimizers[0].param_groups[0]
    assert (group["step"], group["weight_decay"], group["betas"]) == (2, 0.3, (0.5, 0.6, 0.7))


def test_muon_is_the_same_under_a_second_name(lab, capsys):
    settings = ODD | {"d_model": 64, "mup_base_width": 16, "muon_momentum": 0.8, "steps_budget": 4}
    lab.run("first", optim="muon", **settings)
    lab.run(optim="muon2", **settings)
    lab.assert_identical("a", "first")
    assert "no effect" not in capsys.readouterr().err


def test_a_schedule_gives_the_rate(lab):
    lab.run(scheduler="halving", steps_budget=4, **ODD)
    lab.run("warm", scheduler="warm_halving", steps_budget=4, warmup_steps=2, **ODD)
    assert lab.column("lr") == [0.01, 0.005, 0.0025, 0.00125]
    assert lab.column("lr", "warm") == [0, 0.005, 0.0025, 0.00125]


@slow
def test_on_shards_an_optimizer_is_right_or_refused_by_name(lab):
    settings = SHORT | {"batch_size": 4, "steps_budget": 6}
    right = {"every_type": ODD | {"optim": "every_type"}} | {
        n: named(n) for n in ("Lamb", "AdEMAMix", "Prodigy", "SOAP")
    }
    wrong = {name: ODD | {"optim": name} for name in ("local_norm", "noisy")}
    commands = [
        lab.arguments(f"{name}/a", **own | settings | {"parallel": "fsdp", "stop_at_step": stop})
        for name, own in (right | wrong).items()
        for stop in (3, None)
    ]
    (lab.root / "runs.json").write_text(json.dumps(commands))
    result = call(ROOT / "tests" / "many_runs.py", lab.root / "runs.json", ranks=2)
    assert result.returncode == 0, result.stderr
    ran = {name for name in right | wrong if (lab.out / name).exists()}
    assert {"every_type", "AdEMAMix"} <= ran and not ran & set(wrong), result.stderr
    for name, own in (right | wrong).items():
        if name in ran:
            lab.run(f"{name}/one", **own | settings)
            assert lab.column("train/loss", f"{name}/a") == close(lab.column("train/loss", f"{name}/one"))
        else:
            assert any(own["optim"] in line and "parallel=ddp" in line for line in result.stderr.splitlines())


def test_a_class_named_in_a_checkpoint_is_never_imported(lab, kilnlm, monkeypatch):
    (lab.root / "my_optimizers.py").write_text("from torch.optim import SGD as Mine")
    monkeypatch.syspath_prepend(lab.root)
    lab.run(optim="my_optimizers.Mine", steps_budget=1)
    del sys.modules["my_optimizers"]
    kilnlm("eval", lab.out / "a")
    kilnlm("report", lab.out)
    lab.run("b", init_from=lab.out / "a", steps_budget=1)
    lab.run(code=2, steps_budget=1)
    assert "my_optimizers" not in sys.modules
