"""Callbacks: what they see, what they may change, how they resume, and how a broken one is refused."""

import json

import pytest
import torch
from helpers import ROOT, call, load_plugins, tiny
from rounding import assert_close, close

import kilnlm
from data import Batch
from engine import TorchEngine
from models import construct_model
from torch_utils import World

PLUGIN = ROOT / "tests" / "plugins" / "callbacks.py"
ALL = {"plugins": PLUGIN, "callbacks": "slow_gradients,pull_back,counter", "steps_budget": 4, "ema_decay": 0.5}


def write_callback(folder, body):
    path = folder / "mine.py"
    head = "import kilnlm, torch\n@kilnlm.callback('mine')\nclass Mine:\n"
    init = "" if "__init__" in body else " def __init__(self, cfg, model): self.params = list(model.parameters())\n"
    path.write_text(head + init + "".join(f" {line}\n" for line in body.split("\n")))
    return {"plugins": str(path), "callbacks": "mine"}


def test_callbacks_log_and_resume_exactly_with_or_without_a_state_dict(lab):
    lab.run("straight", **ALL, log_norms=True)
    for stop in (1, 3, None):
        lab.run(**ALL, log_norms=True, stop_at_step=stop)
    lab.assert_identical("a", "straight")
    assert lab.column("train/calls") == [1, 2, 3, 4] and lab.column("train/step_before") == [0, 1, 2, 3]
    assert lab.column("train/sum_of_steps") == [0, 1, 3, 6]
    assert [json.loads(line) for line in (lab.out / "a" / "rows.jsonl").read_text().splitlines()] == lab.metrics()

    cooldown = {"resume": True, "scheduler": "linear_cooldown", "resume_step": 3, "cooldown_steps": 1}
    lab.run(**ALL, **cooldown)
    assert lab.column("train/calls", "a/cooldown_from_3_for_1")[-1] == 4


def test_a_callback_keeps_the_weights_of_init_from_across_a_resume(lab):
    lab.run("source", steps_budget=3)
    settings = {"plugins": PLUGIN, "callbacks": "pull_back", "steps_budget": 2, "init_from": lab.out / "source"}
    for stop in (1, None):
        lab.run(**settings, stop_at_step=stop)
    source, final = lab.tensors("source"), lab.tensors()
    distance = sum((final[key] - source[key]).square().sum() for key in source if key.startswith("model."))
    assert lab.column("train/distance")[-1] == close(distance.item())


def test_before_update_sees_the_mean_gradient_and_what_it_leaves_is_clipped(tmp_path):
    body = """def before_update(self, step, optimizers):
  self.seen = [param.grad.clone() for param in self.params]
  self.params[0].grad *= 100"""
    settings = write_callback(tmp_path, body)
    load_plugins(settings["plugins"])
    cfg = tiny(**settings, optim="sgd", beta1=0.0, weight_decay=0.0, lr=1.0, scheduler=None, grad_clip=0.1)
    engine, model = TorchEngine(construct_model(cfg), cfg, World(torch.device("cpu"))), construct_model(cfg)
    ids = torch.randint(64, (3, 17), generator=torch.Generator().manual_seed(0))  # less than a full batch
    engine.step(Batch(ids[:, :-1], ids[:, 1:]))
    engine.update(0)

    (model(ids[:, :-1], ids[:, 1:]) / 48).backward()
    params = list(model.parameters())
    assert_close(engine.callbacks.of_plugins["mine"].seen, [param.grad for param in params])
    params[0].grad *= 100
    torch.nn.utils.clip_grad_norm_(params, 0.1)
    assert_close([p.detach() for p in engine.params.values()], [(p - p.grad).detach() for p in params])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("def __init__(self, cfg): pass", "needs __init__(self, cfg, model)"),
        ("def on_step(self): pass", "needs at least one of before_update(self, step, optimizers)"),
        ("def after_update(self, step): pass", "it needs after_update(self, step, optimizers)"),
        ("def on_log(self, row): pass\ndef after_updates(self, step, optimizers): pass", "did you mean after_update"),
        ("def on_log(self, row): pass\ndef state_dict(self): return {}", "load_state_dict"),
        ("def after_update(self, step, optimizers): return 1.0", "None or a dict of numbers"),
        ("def after_update(self, step, optimizers): return {'x': torch.ones(2)}", "x is not one number"),
        ("def after_update(self, step, optimizers): return {'loss': 0}", "train/loss is logged already"),
    ],
)
def test_a_callback_that_breaks_the_contract_is_named_with_its_file(tmp_path, body, expected):
    settings = write_callback(tmp_path, body)
    load_plugins(settings["plugins"])
    cfg = tiny(**settings)
    ids = torch.zeros(1, 16, dtype=torch.long)
    with pytest.raises(kilnlm.UserError) as refusal:
        engine = TorchEngine(construct_model(cfg), cfg, World(torch.device("cpu")))
        engine.step(Batch(ids, ids))
        engine.update(0)
    assert expected in str(refusal.value) and settings["plugins"] in str(refusal.value)


def test_the_logged_learning_rate_is_the_one_that_a_callback_leaves(lab):
    body = """def before_update(self, step, optimizers):
  for group in optimizers[0].param_groups: group['lr'] *= 0.1 if step else 1"""
    lab.run(steps_budget=2, scheduler=None, lr=0.003, head_lr=0.5, **write_callback(lab.root, body))
    assert lab.column("lr") == pytest.approx([0.003, 0.0003], rel=1e-12)


def test_an_error_before_an_update_saves_the_last_one_and_on_log_may_keep_what_cannot_be_saved(lab):
    body = """def before_update(self, step, optimizers):
  if step == 2: raise kilnlm.RunError('enough')
def on_log(self, row): self.writer = object()"""
    lab.run(code=1, **write_callback(lab.root, body))
    assert lab.steps() == [2]


def test_state_that_turns_unsavable_later_does_not_cost_the_weights(lab):
    body = "def after_update(self, step, optimizers):\n  if step == 1: self.thing = object()"
    lab.run(code=2, save_every_steps=3, **write_callback(lab.root, body))
    assert lab.steps() == [3] and not [key for key in lab.tensors() if not key.startswith("model.")]


@pytest.mark.slow
def test_callbacks_and_closures_on_two_ranks_match_one_and_move_between_layouts(lab):
    cases = {
        "callbacks": ALL | {"log_norms": True, "batch_size": 4, "micro_batch_size": 1},
        "closure": {"plugins": PLUGIN, "optim": "replaying", "steps_budget": 4, "batch_size": 4, "micro_batch_size": 1},
    }
    runs = [("ddp", "ddp", None), ("fsdp", "fsdp", None), ("resumed", "fsdp", 2), ("resumed", "fsdp", None)]
    runs += [("moved", "ddp", 1), ("moved", "fsdp", 3), ("moved", "ddp", None)]
    commands = [
        lab.arguments(f"{case}_{name}", **settings, parallel=parallel, stop_at_step=stop)
        for case, settings in cases.items()
        for name, parallel, stop in runs
    ]
    (lab.root / "commands.json").write_text(json.dumps(commands))
    result = call(ROOT / "tests" / "many_runs.py", lab.root / "commands.json", ranks=2)
    assert result.returncode == 0 and "error: " not in result.stderr, result.stderr
    for case, settings in cases.items():
        lab.run(case, **settings)
        lab.assert_identical(f"{case}_resumed", f"{case}_fsdp")
        for key in (key for key in lab.metrics(case)[-1] if key.startswith(("train/", "valid/", "flops"))):
            for name in ("ddp", "fsdp", "moved"):
                assert lab.column(key, f"{case}_{name}") == pytest.approx(lab.column(key, case), rel=1e-3), (name, key)
    assert len((lab.out / "callbacks_ddp" / "rows.jsonl").read_text().splitlines()) == 4
