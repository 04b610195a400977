"""What the user sets for an optimizer is applied, or refused by name."""

import pytest
import torch
from helpers import ROOT, tiny
from rounding import assert_close, in_float64

from engine import construct_optimizers
from kilnlm.config import read_sweep
from models import construct_model

ODD = {"plugins": ROOT / "tests" / "plugins" / "odd_optimizers.py"}
SHORT = {"steps_budget": 4}


def theirs(name):
    pytest.importorskip("pytorch_optimizer")
    return f"pytorch_optimizer.{name}"


def assert_same_weights(lab, name, other):
    weights = [{key: value for key, value in lab.tensors(run).items() if "model." in key} for run in (name, other)]
    assert_close(*weights)


@in_float64()
def test_an_installed_adam_decays_as_adamw_does(lab):
    lab.run("adamw", **SHORT)
    lab.run(optim="torch.optim.Adam", **SHORT, **{"optim_args.betas": "[[0.9,0.95]]"})
    assert_same_weights(lab, "a", "adamw")


@pytest.mark.parametrize(
    ("optim", "flag"),
    [
        ("torch.optim.RAdam", "decoupled_weight_decay"),
        ("pytorch_optimizer.AdEMAMix", "weight_decouple"),
        ("pytorch_optimizer.NovoGrad", "weight_decouple"),
        ("pytorch_optimizer.DAdaptAdam", "weight_decouple"),
    ],
)
def test_decay_is_decoupled_unless_the_arguments_say_otherwise(optim, flag):
    pytest.importorskip(optim.partition(".")[0])

    def is_decoupled(**changes):
        cfg = tiny(optim=optim, **changes)
        return construct_optimizers(construct_model(cfg), cfg)[0].param_groups[0][flag]

    assert is_decoupled() and not is_decoupled(optim_args={flag: False})


@pytest.mark.parametrize("optim", ["torch.optim.RMSprop", "l2_adam"])
def test_l2_decay_is_applied_only_if_the_user_sets_it(lab, capsys, optim):
    settings = ODD | SHORT | {"optim": optim}
    lab.run("zero", weight_decay=0, **settings)
    lab.run("set", weight_decay=0.1, **settings)
    lab.run(stop_at_step=2, **settings)
    lab.run(**settings)
    assert_same_weights(lab, "a", "zero")
    assert lab.column("train/loss", "set") != lab.column("train/loss")
    assert [lab.summary(run)["settings"]["weight_decay"] for run in ("a", "set")] == [0, 0.1]
    assert "warning" not in capsys.readouterr().err and "state" not in lab.tensors()


def test_a_class_that_fails_on_tiny_tensors_is_tried_at_the_models_width_or_refused(lab, monkeypatch, capsys):
    class NeedsRealShapes(torch.optim.Rprop):
        def step(self):
            assert all(len(param) >= 16 for group in self.param_groups for param in group["params"])
            super().step()

    monkeypatch.setattr(torch.optim, "NeedsRealShapes", NeedsRealShapes, raising=False)
    lab.run(code=2, optim="torch.optim.NeedsRealShapes")
    assert "ignores the learning rate after its first step" in capsys.readouterr().err
    lab.run(code=2, optim="torch.optim.NeedsRealShapes", scheduler=None, d_model=8)
    assert "failed in a trial of its settings" in capsys.readouterr().err
    lab.run(optim="torch.optim.NeedsRealShapes", scheduler=None, steps_budget=1)
    assert lab.summary()["settings"]["weight_decay"] == 0


def test_a_sweep_knows_its_finished_jobs_that_went_without_the_default_decay(lab, kilnlm):
    lab.write_config(optim=["adamw", "torch.optim.RMSprop"], steps_budget=1)
    for index in (0, 1):
        lab.run("s", f"--job_idx={index}")
    assert kilnlm("sweep", *lab.arguments("s", "--list")).count("finished") >= 2
    assert [lab.summary(f"s/job_idx_{index}")["settings"]["weight_decay"] for index in (0, 1)] == [0.1, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optim": "pytorch_optimizer.AdaFactor"}, "AdaFactor ignores the learning rate,"),
        ({"optim": "pytorch_optimizer.A2Grad"}, "A2Grad ignores the learning rate,"),
        ({"optim": "torch.optim.Rprop"}, "Rprop ignores the learning rate after its first step"),
        ({"optim": "pytorch_optimizer.Prodigy", "vector_lr": 0.5}, "so it can't take vector_lr"),
        ({"optim": "torch.optim.Rprop", "scheduler": None, "weight_decay": 0.1}, "Rprop ignores weight_decay"),
        ({"optim": "pytorch_optimizer.Lion", "optim_args.beta": "[[0.5,0.5]]"}, "optim_args.beta; did you mean betas"),
        ({"optim": "pytorch_optimizer.Lion", "optim_args.adanorm_r": 0.5}, "ignores optim_args.adanorm_r"),
        ({"optim": "torch.optim.AdamW", "optim_args.maximize": "'no'"}, "maximize takes true or false"),
        ({"optim": "muon", "rest_optim": "pytorch_optimizer.A2Grad"}, "A2Grad ignores the learning rate,"),
        (ODD | {"optim": "noisy", "weight_decay": 0.2}, "noisy ignores weight_decay"),
        (ODD | {"optim": "noisy", "optim_args.size": 2}, "noisy ignores optim_args.size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ignored_setting_is_refused_before_any_work(lab, capsys, changes, message):
    if "pytorch_optimizer" in str(changes):
        pytest.importorskip("pytorch_optimizer")
    lab.run(code=2, **changes)
    assert message in capsys.readouterr().err and not lab.metrics()


def test_check_refuses_it_too(lab, kilnlm):
    assert "ignores the learning rate" in kilnlm("check", *lab.arguments("a", optim="torch.optim.Rprop"), code=2)


def test_what_is_applied_is_accepted(lab, capsys):
    lab.run("rprop", optim="torch.optim.Rprop", scheduler=None, steps_budget=1)
    lab.run("prodigy", optim=theirs("Prodigy"), lr=1, weight_decay=0.1, steps_budget=1)
    for cautious in (True, False):  # Lion doesn't name it, and reads it from its groups.
        lab.run(f"lion_{cautious}", optim=theirs("Lion"), steps_budget=1, **{"optim_args.cautious": cautious})
    assert "note" not in capsys.readouterr().err
    lab.run(optim="torch.optim.SGD", steps_budget=1, **{"optim_args.dampening": 0.5})
    assert "optim_args.dampening changes nothing" in capsys.readouterr().err  # It has no momentum.


def test_an_argument_takes_every_spelling_of_true_and_false(lab):
    words = {"no": False, "Off": False, "false": False, "yes": True, "ON": True, "0": 0, "1": 1}
    for word, expected in words.items():
        found = read_sweep(str(lab.config), [f"optim_args={{maximize: {word}}}"]).chosen(None)["optim_args"]["maximize"]
        assert found == expected and type(found) is type(expected)


@pytest.mark.parametrize(
    ("optim", "same"), [("slow_embedding", {"embedding_lr": 1e-4}), ("tenth", {"lr": 1e-3}), ("forgets_lr", {})]
)
@in_float64()
def test_a_learning_rate_that_a_plugin_scales_is_kept_through_the_schedule(lab, optim, same):
    lab.run("adamw", warmup_steps=1, fused_optim=False, **SHORT | same)
    lab.run(optim=optim, warmup_steps=1, **ODD | SHORT)
    assert_same_weights(lab, "a", "adamw")


def test_an_axis_is_refused_only_if_no_job_applies_it(lab, kilnlm):
    kilnlm("sweep", *lab.arguments("s", "--list", muon_momentum=[0.8, 0.95], optim="[adamw,muon]"))
    for axis, values, other in [
        ("muon_momentum", [0.8, 0.95], {}),
        ("optim_args.eps", [1e-6, 1e-8], {}),
        ("beta2", [0.9, 0.99], {"optim": "torch.optim.AdamW"}),
        ("n_experts", [4, 16], {}),
        ("qk_norm", [False, True], {"model": "pythia-160m"}),
    ]:
        error = kilnlm("sweep", *lab.arguments("s", "--list", **other, **{axis: values}), code=2)
        assert f"{axis.partition('.')[0]} is swept, but has no effect" in error
