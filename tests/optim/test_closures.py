"""Optimizers that take a closure."""

import pytest
import torch
from helpers import ROOT

PLUGIN = ROOT / "tests" / "plugins" / "callbacks.py"
REPLAYING = {"plugins": PLUGIN, "optim": "replaying", "steps_budget": 4}


def test_a_replay_has_the_same_dropout_leaves_no_trace_and_counts_as_flops(lab):
    settings = REPLAYING | {"dropout": 0.2, "addons": "watching", "batch_size": 4, "micro_batch_size": 2}
    settings |= {"activation_checkpointing": True}
    lab.run("plain", **settings | {"optim": "adamw"})
    for stop in (3, None):
        lab.run(**settings, stop_at_step=stop)
    for key in ("train/loss", "train/size", "grad_norm", "tokens"):
        assert lab.column(key) == lab.column(key, "plain")
    for key, tensor in lab.tensors("plain").items():
        assert key == "state" or torch.equal(lab.tensors()[key], tensor), key
    of_one_pass = lab.column("flops", "plain")[0]
    assert lab.column("flops") == [passes * of_one_pass for passes in (1, 4, 5, 8)]


def test_lbfgs_lowers_the_loss_and_resumes_exactly(lab):
    plugin = lab.root / "lbfgs.py"
    plugin.write_text(
        "import kilnlm, torch\n"
        "@kilnlm.optimizer('lbfgs', closure=True)\n"
        "def lbfgs(groups, cfg):\n"
        "    return torch.optim.LBFGS([p for group in groups for p in group['params']], max_iter=2, history_size=3)\n"
    )
    settings = {"plugins": plugin, "optim": "lbfgs", "steps_budget": 4, "lr": 0.1, "weight_decay": 0}
    settings |= {"batch_size": 40, "micro_batch_size": 40, "grad_clip": None}
    lab.run("straight", **settings)
    for stop in (2, None):
        lab.run(**settings, stop_at_step=stop)
    lab.assert_identical("a", "straight")
    assert lab.column("train/loss")[-1] < lab.column("train/loss")[0]


def test_what_a_closure_cannot_do_is_refused_by_name(lab, capsys):
    lab.run(code=2, **REPLAYING, dtype="float16")
    assert "optim=replaying takes a closure, which doesn't work with dtype=float16" in capsys.readouterr().err
    lab.run(code=2, **REPLAYING, callbacks="slow_gradients")
    assert "callbacks=slow_gradients changes the gradients" in capsys.readouterr().err

    for closure, step, expected in ((True, "self", "needs step(self, closure)"), (False, "self, f", "closure=True")):
        plugin = lab.root / f"mine_{closure}.py"
        plugin.write_text(
            f"import kilnlm, torch\n@kilnlm.optimizer('mine', closure={closure})\nclass Mine(torch.optim.SGD):\n"
            f"    def __init__(self, groups, cfg): super().__init__(groups)\n    def step({step}): pass\n"
        )
        lab.run("b", code=2, plugins=plugin, optim="mine")
        message = capsys.readouterr().err
        assert expected in message and str(plugin) in message


@pytest.mark.slow
def test_a_closure_a_callback_and_a_plugins_block_train_alike_when_compiled(lab, monkeypatch):
    compile = torch.compile  # This backend traces both passes as the default one does, but generates no C++.
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend="aot_eager", **options))
    examples = [ROOT / "examples" / name for name in ("sam.py", "post_norm.py")]
    settings = {"plugins": ",".join(map(str, [PLUGIN, *examples])), "optim": "sam", "callbacks": "pull_back"}
    settings |= {"block": "post_norm", "n_layers": 2, "steps_budget": 3, "validset_path": None}
    lab.run("eager", **settings)
    lab.run(**settings, torch_compile=True)
    torch.compiler.reset()
    assert lab.summary()["hardware"]["compiled"] and lab.column("flops") == lab.column("flops", "eager")
    for key in ("train/loss", "train/distance", "grad_norm"):
        assert lab.column(key) == pytest.approx(lab.column(key, "eager"), rel=1e-3)
