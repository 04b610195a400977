"""Updates and evaluations with known answers. Under torchrun, rank 0 prints them for two ranks."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
from helpers import tiny

from data import Batch
from engine import TorchEngine
from kilnlm.layers.loss import IGNORE
from torch_utils import World, destroy_ddp, pytorch_setup


class Linear(torch.nn.Module):
    """Each scored token's loss is its input times the one weight, which starts at 1."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, inputs, targets, metrics=None):
        return (inputs * self.weight)[targets != IGNORE].sum()


def batch(*losses):
    padding = 10 - len(losses)
    return Batch(torch.tensor([[*losses] + [99] * padding]), torch.tensor([[0] * len(losses) + [IGNORE] * padding]))


def linear_engine(world=None, **changes):
    settings = {"optim": "sgd", "lr": 1.0, "beta1": 0.0, "scheduler": None, "grad_clip": None} | changes
    return TorchEngine(Linear(), tiny(**settings), world or World(torch.device("cpu")))


def update(engine, batches):
    """The logged loss, and the gradient that was applied."""
    for one in batches:
        engine.step(one, last=one is batches[-1])
    return engine.update(0).loss, 1 - engine.model.weight.item()


if __name__ == "__main__":
    world = pytorch_setup(tiny())
    rows = [batch(1), batch(1, 1, 1), batch(6)]
    results = {
        "uneven": update(linear_engine(world), [[batch(4)], [batch(*[2] * 9)]][world.rank]),
        "clipped": update(linear_engine(world, grad_clip=1.0), [[batch(20)], [batch(-18)]][world.rank]),
        "three_batches": linear_engine(world).evaluate(rows[world.rank :: 2]),
        "one_batch": linear_engine(world).evaluate([batch(1, 1, 1, 1, 6)][world.rank :: 2]),
    }
    if world.rank == 0:
        print(json.dumps(results))
    destroy_ddp()
