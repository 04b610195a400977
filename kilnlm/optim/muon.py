"""Muon: Nesterov momentum, with each matrix's update made nearly orthogonal.

This computes what torch.optim.Muon does. That one drifts on FSDP2's shards, and insists on
bfloat16, which is many times slower on hardware without it.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from kilnlm.parallel.owners import on_owners, owners_of
from torch_utils import best_dtype, full_tensor, local, shard_like

COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Keller Jordan's, for five iterations
BATCH_ELEMENTS = 1 << 24


def orthogonalize(matrices: Tensor) -> Tensor:
    """Newton-Schulz iterations, which bring the singular values of each of a stack of matrices near 1."""
    if matrices.size(1) > matrices.size(2):
        return orthogonalize(matrices.mT).mT
    a, b, c = COEFFICIENTS
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(best_dtype(matrices.device))
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], momentum: float, together: bool = False) -> None:
        """With `together`, all ranks step at once with the same gradients, and share the work."""
        super().__init__(groups, {"momentum": momentum, "transposed": False})
        self.together = together

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)
            for param in group["params"]:
                if param.grad is not None:
                    alike[param.shape].append(param)
            for shape, params in alike.items():
                size = max(BATCH_ELEMENTS // shape.numel(), 1) * (owners_of(params[0]).size() if self.together else 1)
                for start in range(0, len(params), size):
                    self._update(params[start : start + size], group)

    def _update(self, params: list[Any], group: dict[str, Any]) -> None:
        directions = []
        for param in params:
            if not self.state[param]:
                self.state[param]["momentum_buffer"] = torch.zeros_like(param)
            buffer = self.state[param]["momentum_buffer"].lerp_(param.grad, 1 - group["momentum"])
            directions.append(param.grad.lerp(buffer, group["momentum"]))
        rows, columns = params[0].shape[:: -1 if group["transposed"] else 1]
        if self.together:
            updates = on_owners(orthogonalize, directions, best_dtype(params[0].device))
        else:
            wholes = zip(orthogonalize(torch.stack([*map(full_tensor, directions)])), params, strict=True)
            updates = [local(shard_like(update, param)) for update, param in wholes]
        for param, update in zip(map(local, params), updates, strict=True):
            param.mul_(1 - group["lr"] * group["weight_decay"])
            param.sub_(update, alpha=group["lr"] * max(1, rows / columns) ** 0.5)
