"""Layer metrics: how `context.add_loss` and `context.log` reach the gradient and the log."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.layers.context import LayerMetric
from kilnlm.messages import UserError
from torch_utils import World, all_gather, all_sum

RESERVED_NAMES = ("loss", "ppl")  # kilnlm itself logs train/loss and train/ppl


class LayerMetrics:
    """One rank's running sums over the micro-batches of one update, or of one validation.

    The model adds to it during its forward pass. It can't be a dict, because DDP and FSDP2 copy dict arguments.
    """

    def __init__(self, observer: Callable[[Tensor, Tensor], None] | None = None) -> None:
        self.sums: dict[str, Tensor | float] = defaultdict(float)
        self.rows: dict[str, Tensor | float] = defaultdict(float)  # rows times layers, for context.log only
        # The caller puts the Batch here before each forward pass. Afterwards it has the targets that were scored.
        self.batch: Any = None
        self.observer = observer  # It is shown the logits of the scored tokens and their targets, a chunk at a time.

    def add(self, metric: LayerMetric, total: Tensor, real_rows: Tensor) -> None:
        self.sums[metric.name] += total.double() if total.is_cpu else total
        if metric.weight is None:
            self.rows[metric.name] += real_rows.sum()

    def means(self, n_rows: float, world: World) -> dict[str, float | None]:
        """Each metric's mean over all ranks. Every rank must call this, though they needn't have the same names."""
        scalars = [scalar for name, total in self.sums.items() for scalar in (total, self.rows.get(name, 0))]
        numbers = all_sum(scalars, World(world.device)) if scalars else []  # This rank's alone, with a single wait.
        own = dict(zip(self.sums, zip(numbers[::2], numbers[1::2], strict=True), strict=True))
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
    loss: Tensor, reported: list[LayerMetric], scored: Tensor, objective: nn.Module, metrics: LayerMetrics | None
) -> Tensor:
    """Add the layers' losses to `loss`, and record all that they reported in `metrics`. `scored` is a mask, [B, T].

    An auxiliary loss adds its gradient but not its value, so that train/loss stays the objective's. Validation
    ignores it.
    """
    real_rows = scored.any(dim=1)  # The others only fill up the micro-batch.
    # The engine divides by the update's scored targets, and this factor turns that into a mean over its rows.
    targets_per_row: Tensor | float = scored.size(1)
    if hasattr(objective, "prepare"):  # The update's count isn't known yet, so each row is weighted by its own.
        targets_per_row = scored.sum(dim=1)
    elif metrics and metrics.batch and metrics.batch.targets_per_row:
        targets_per_row = metrics.batch.targets_per_row

    only_logged = {metric.name for metric in reported if metric.weight is None}
    for metric in reported:
        if metric.name in RESERVED_NAMES:
            raise UserError(f"kilnlm itself logs train/{metric.name}: give the layer's metric another name")
        values = torch.where(real_rows, metric.values, 0)
        if metric.weight is not None:
            if metric.name in only_logged:
                raise UserError(f"{metric.name} is given to both context.add_loss and context.log: rename one")
            if not objective.training:
                continue
            loss = loss + (metric.weight * targets_per_row * (values - values.detach())).sum()
        if metrics:
            metrics.add(metric, values.detach().sum(), real_rows)
    return loss
