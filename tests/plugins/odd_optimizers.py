"""Optimizers and schedules as people write them, right and wrong."""

import random

import numpy as np
import torch

import kilnlm
from kilnlm.optim.muon import Muon


class Base(torch.optim.Optimizer):
    def __init__(self, groups, cfg):
        super().__init__(groups, {})
        self.t = 0

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                param.sub_(self.direction(param.grad, self.state[param]), alpha=group["lr"])


@kilnlm.optimizer("every_type")
class EveryType(Base):
    def direction(self, grad, state):
        if not state:
            state |= {"t": 0, "name": "text", "pair": (1.0, [torch.zeros_like(grad)]), "kind": torch.bfloat16}
            state |= {"moment": torch.zeros_like(grad, dtype=torch.bfloat16), "count": torch.tensor(2**24 + 1)}
        assert (state["name"], state["moment"].dtype, type(state["pair"])) == ("text", state["kind"], tuple)
        assert state["count"].dtype == torch.int64 and int(state["count"]) == 2**24 + 1 + state["t"]
        state["t"], state["count"] = state["t"] + 1, state["count"] + 1
        return (state["moment"].mul_(0.9).add_(grad) + state["pair"][1][0].add_(grad)) / state["t"]


@kilnlm.optimizer("counts_in_self")
class CountsInSelf(Base):
    def direction(self, grad, state):
        self.t += 1
        return grad / self.t


@kilnlm.optimizer("counts_in_data")
class CountsInData(Base):
    def __init__(self, groups, cfg):
        super().__init__(groups, cfg)
        self.count = torch.zeros(1)

    def direction(self, grad, state):
        return grad / self.count.data.add_(1)


@kilnlm.optimizer("noisy")
class Noisy(Base):
    def direction(self, grad, state):
        return grad + 0.1 * torch.randn_like(grad) * np.random.rand() * random.random()


@kilnlm.optimizer("keeps_an_object")
class KeepsAnObject(Base):
    def direction(self, grad, state):
        state["projector"] = object()
        return grad


@kilnlm.optimizer("local_norm")
class LocalNorm(Base):
    def direction(self, grad, state):
        return grad / getattr(grad, "_local_tensor", grad).norm().item()


@kilnlm.optimizer("keeps_a_generator")
class KeepsAGenerator(Base):
    def __init__(self, groups, cfg):
        super().__init__(groups, cfg)
        self.generator = torch.Generator().manual_seed(0)

    def direction(self, grad, state):
        return grad * torch.rand(grad.shape, generator=self.generator)


@kilnlm.optimizer("keyed_by_id")
class KeyedById(Base):
    def direction(self, grad, state):
        self.seen = {id(param): True for group in self.param_groups for param in group["params"]}
        return grad


@kilnlm.optimizer("slow_embedding")
def slow_embedding(groups, cfg):
    for group in groups:
        if group["role"] == "embedding":
            group["lr"] *= 0.01
    return torch.optim.AdamW(groups, betas=(cfg.beta1, cfg.beta2))


def regrouped(groups):
    return [{"params": group["params"], "weight_decay": group["weight_decay"]} for group in groups]


# In the second, a tenth of lr=0.01 is also the class's default.
kilnlm.optimizer("forgets_lr")(lambda groups, cfg: torch.optim.AdamW(regrouped(groups), betas=(0.9, 0.95)))
kilnlm.optimizer("tenth")(lambda groups, cfg: torch.optim.AdamW(regrouped(groups), cfg.lr / 10, (0.9, 0.95)))
kilnlm.optimizer("l2_adam")(lambda groups, cfg: torch.optim.Adam(groups))
kilnlm.optimizer("muon2", matrices_only=True, mup="spectral")(lambda groups, cfg: Muon(groups, cfg.muon_momentum))
kilnlm.schedule("halving")(lambda cfg, step: cfg.lr / 2**step)
kilnlm.schedule("warm_halving", warm_up=True)(lambda cfg, step: cfg.lr / 2**step)
kilnlm.schedule("sinking")(lambda cfg, step: cfg.lr * (2.5 - step))
