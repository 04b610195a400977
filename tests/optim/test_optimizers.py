import copy
import json

import pytest
import torch
from helpers import random_ids, tiny
from rounding import assert_close, close, in_float64

from data import Batch
from engine import TorchEngine
from kilnlm.optim import optimizers
from kilnlm.optim.muon import Muon
from models import construct_model
from torch_utils import World

ROWS = torch.tensor(random_ids(4 * 4 * 17)).view(4, 4, 17)


def engine_for(**changes):
    cfg = tiny(**{"scheduler": None, "grad_clip": None} | changes)
    return TorchEngine(construct_model(cfg), cfg, World(torch.device("cpu")))


def train(engine, rows=ROWS):
    for step, batch in enumerate(rows):
        engine.step(Batch(batch[:, :-1], batch[:, 1:]))
        engine.update(step)


@pytest.mark.parametrize("optim", ["adamw", "nadamw", "sgd", "signSGD", "sfo_adamw", "muon", "adafactor"])
def test_every_optimizer_resumes_exactly_however_often_it_is_evaluated(lab, optim):
    settings = {"optim": optim, "warmup_steps": 3, "steps_budget": 12, "embedding_lr": 0.02}
    lab.run("straight", **settings)
    lab.run(stop_at_step=5, eval_every_steps=2, save_every_steps=3, **settings)
    lab.run(**settings)
    assert lab.column("train/loss") == lab.column("train/loss", "straight")
    lab.assert_identical("a", "straight", first_step=6)


def test_muon_matches_torchs():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(0.1 * torch.randn(shape)) for shape in [(32, 64), (96, 32), (32, 64)]]
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    pair = Muon([{"params": ours, "lr": 0.02, "weight_decay": 2.0}], 0.8), torch.optim.Muon(theirs, 0.02, 2.0, 0.8)
    for _ in range(4):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer in pair:
            optimizer.step()
    for a, b, first in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.02 * (b - first).norm()  # Theirs rounds to bfloat16.


def test_each_role_moves_at_its_own_rate():
    rates = {"embed_tokens": 0.03, "lm_head": 0.002, "norm": 0.005}
    engine = engine_for(optim="muon", embedding_lr=0.03, head_lr=0.002, vector_lr=0.005, weight_decay=0)
    before = engine.state_dict()
    train(engine, ROWS[:1])
    moved = {key: engine.state_dict()[key] - weight for key, weight in before.items()}
    for name, rate in rates.items():  # Adam's first step is the rate times a sign.
        assert moved[f"model.{name}.weight"].abs().max().item() == pytest.approx(rate, rel=1e-3)
    assert 0.65 < torch.linalg.svdvals(moved["model.layers.0.mlp.down_proj.weight"]).median() / 0.01 < 1.25


def test_sign_sgd_steps_by_the_sign_of_the_momentum():
    param = torch.nn.Parameter(torch.tensor([1.0, 1.0]))
    optimizer = optimizers.SignSGD([{"params": [param], "lr": 0.1, "weight_decay": 0.5}], tiny(beta1=0.9))
    for grad in ([5.0, 1.0], [-4.0, -1.0]):
        param.grad = torch.tensor(grad)
        optimizer.step()
    assert param.tolist() == pytest.approx([0.85 * 0.95 - 0.1, 0.85 * 0.95 + 0.1])


@in_float64()
def test_schedule_free_is_evaluated_and_saved_at_its_average():
    schedulefree = pytest.importorskip("schedulefree")
    engine, model = engine_for(optim="sfo_adamw", weight_decay=0), construct_model(tiny())
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.01, betas=(0.9, 0.95))
    optimizer.train()
    train(engine)
    for batch in ROWS:
        (model(batch[:, :-1], batch[:, 1:]) / 64).backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.eval()
    batch = Batch(ROWS[0, :, :-1], ROWS[0, :, 1:])
    assert engine.evaluate([batch]) == close(model(batch.inputs, batch.targets).item() / 64)
    expected = {f"model.{name}": weight for name, weight in model.state_dict().items()}
    assert_close(engine.state_dict(with_optimizer=False), expected)


def test_activation_checkpointing_changes_nothing_and_keeps_less(lab):
    lab.run("plain", dropout=0.2, steps_budget=4)
    lab.run(dropout=0.2, steps_budget=4, activation_checkpointing=True)
    lab.assert_identical("a", "plain")
    kept = {False: [], True: []}
    for on, sizes in kept.items():
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.numel()), lambda t: t):
            construct_model(tiny(activation_checkpointing=on))(ROWS[0], ROWS[0])
    assert sum(kept[True]) < sum(kept[False]) / 10


def test_the_profiler_traces_the_steps_asked_for(lab):
    lab.run(profile_steps=2, steps_budget=8)
    events = json.loads((lab.out / "a" / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "aten::embedding" for event in events) == 2
