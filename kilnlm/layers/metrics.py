"""Layer metrics: how `context.add_loss` and `context.log` reach the gradient and the log."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from kilnlm.layers.context import LayerMetric
from kilnlm.layers.loss import IGNORE
from kilnlm.messages import UserError
from torch_utils import World, all_gather


class LayerMetrics:
    """One rank's running sums over the micro-batches of one update.

    The model adds to it during its forward pass. It can't be a dict, because DDP and FSDP2 copy dict arguments.
    """

    def __init__(self) -> None:
        self.sums: dict[str, Tensor | float] = defaultdict(float)
        self.rows: dict[str, Tensor | float] = defaultdict(float)  # rows times layers, for context.log only
        self.targets_per_row: float | None = None  # the update's mean, if labels leave some tokens unscored

    def add(self, metric: LayerMetric, total: Tensor, real_rows: Tensor) -> None:
        self.sums[metric.name] += total.double() if total.is_cpu else total
        if metric.weight is None:
            self.rows[metric.name] += real_rows.sum()

    def means(self, n_rows: float, world: World) -> dict[str, float | None]:
        """Each metric's mean over all ranks. Every rank must call this, though they needn't have the same names."""
        own = {name: (float(total), float(self.rows.get(name, 0))) for name, total in self.sums.items()}
        by_name = defaultdict(list)
        for of_rank in all_gather(own, world):
            for name, total_and_count in of_rank.items():
                by_name[name].append(total_and_count)
        means = {}
        for name, parts in by_name.items():
            totals, counts = zip(*parts, strict=True)
            mean = sum(totals) / (sum(counts) or n_rows)
            means[name] = mean if math.isfinite(mean) else None  # JSON has no NaN.
        return means


def add_auxiliary_losses(
    loss: Tensor, reported: list[LayerMetric], targets: Tensor, metrics: LayerMetrics | None
) -> Tensor:
    """Add the layers' losses to `loss`, and record all that they reported in `metrics`.

    An auxiliary loss adds its gradient but not its value, so that train/loss stays the cross-entropy.
    """
    real_rows = (targets != IGNORE).any(dim=1)  # The others only fill up the micro-batch.
    targets_per_row = (metrics.targets_per_row if metrics else None) or targets.size(1)
    only_logged = {metric.name for metric in reported if metric.weight is None}
    for metric in reported:
        total = torch.where(real_rows, metric.values, 0).sum()
        if metric.weight is not None:
            if metric.name in only_logged:
                raise UserError(f"{metric.name} is given to both context.add_loss and context.log: rename one")
            # The engine divides by the update's targets, and this factor turns that into a mean over its rows.
            loss = loss + metric.weight * targets_per_row * (total - total.detach())
        if metrics:
            metrics.add(metric, total.detach(), real_rows)
    return loss
