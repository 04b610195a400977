"""Sends each token to a few of E experts or memories, and keeps their loads even."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm.layers.context import Context
from kilnlm.layers.roles import Linear
from kilnlm.settings import Settings


class Router(Linear):
    """Its losses are computed for each row, so that they don't depend on how a batch is split into micro-batches.

    They are divided by `n_routers`, the number of layers with such a router, to give a mean over those layers.
    """

    needs_float32 = True

    def __init__(self, cfg: Settings, name: str, n_choices: int, n_chosen: int, n_routers: int, z_weight: float = 0):
        super().__init__(cfg.d_model, n_choices)
        self.name, self.n_chosen, self.n_routers = name, n_chosen, n_routers
        self.balance_weight, self.z_weight = cfg.balance_weight, z_weight

    def choose(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The weights and the indices of each token's choices, both [B, T, n_chosen]."""
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x.float(), self.weight)
        probabilities, n = logits.softmax(-1), self.out_features
        weights, chosen = probabilities.topk(self.n_chosen)
        if self.training:
            load = torch.zeros_like(logits).scatter(-1, chosen, n / self.n_chosen).mean(1)  # [B, E]; 1 is even
            balance = (load * probabilities.mean(1)).sum(-1)
            context.add_loss(f"{self.name}_balance", balance / self.n_routers, self.balance_weight)
            if self.z_weight:
                z = logits.logsumexp(-1).square().mean(1)
                context.add_loss(f"{self.name}_z", z / self.n_routers, self.z_weight)
            context.log(f"{self.name}_load_max", load.amax(-1))
            context.log(f"{self.name}_load_min", load.amin(-1))
        # A single weight would be normalized to 1, and the router would get no gradient from the task.
        if self.n_chosen > 1:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights, chosen
