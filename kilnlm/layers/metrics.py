"""Layers' own losses and numbers on their way into the gradient and the log."""

import math
from collections import Counter, defaultdict

import torch
from torch import Tensor

from kilnlm.layers.context import LayerMetric
from kilnlm.layers.loss import IGNORE
from kilnlm.messages import UserError
from torch_utils import World, all_gather


class LayerMetrics:
    """The sums of one update on one rank. It is no dict, because DDP and FSDP2 copy those on their way in."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor | float] = defaultdict(float)
        self.rows: dict[str, Tensor | float] = defaultdict(float)  # for numbers that are only logged
        self.targets_per_row: float | None = None  # the update's mean, where labels leave tokens out

    def means(self, n_rows: float, world: World) -> dict[str, float | None]:
        """Every rank must call it. They needn't have the same names."""
        own = {name: (float(total), float(self.rows.get(name, 0))) for name, total in self.sums.items()}
        ranks = all_gather(own, world)
        parts = {name: [rank[name] for rank in ranks if name in rank] for rank in ranks for name in rank}
        means = {name: sum(s for s, _ in one) / (sum(n for _, n in one) or n_rows) for name, one in parts.items()}
        return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}  # JSON has no NaN.


def with_notes(loss: Tensor, notes: list[LayerMetric], targets: Tensor, tally: LayerMetrics | None) -> Tensor:
    """The losses add their gradients and not their values, so that train/loss stays the cross-entropy."""
    real = (targets != IGNORE).any(dim=1)  # Filler rows have no say.
    targets_per_row = (tally.targets_per_row if tally else None) or targets.size(1)
    layers = Counter(name for name, _, weight in notes if weight is None)
    for name, values, weight in notes:
        total = torch.where(real, values, 0).sum()
        if weight is not None:
            if name in layers:
                raise UserError(f"{name} is given to both context.add_loss and context.log: rename one")
            # The engine divides the sum by the update's tokens, and this is a mean over its rows.
            loss = loss + weight * targets_per_row * (total - total.detach())
        if tally is not None:
            tally.sums[name] += total.detach().double() if total.is_cpu else total.detach()
            if weight is None:
                tally.rows[name] += real.sum()
    return loss
