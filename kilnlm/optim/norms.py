"""log_norms: the size of each layer's weights, of their gradient before clipping, and of the step that they took."""

import re
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from torch_utils import World, all_sum, local


class Norms:
    """Create it just before an update, and read it afterwards. Only ranks with the model's first copy are `counted`."""

    def __init__(self, params: dict[str, nn.Parameter], grad_scale: float, counted: bool) -> None:
        self.layers: dict[str, list[nn.Parameter]] = defaultdict(list)
        for name, param in params.items():
            if param.requires_grad:
                block = re.match(r".*?\.\d+(?=\.)", name)
                self.layers[block[0] if block else name.removesuffix(".weight")].append(param)
        self.counted = counted
        self.before = {p: local(p.detach()).clone() for group in self.layers.values() for p in group}
        self.squares = {
            f"grad_norm/{layer}": grad_scale**2 * _squares(local(p.grad) for p in group if p.grad is not None)
            for layer, group in self.layers.items()
        }

    def read(self, world: World) -> dict[str, float | None]:
        """Every rank must call it."""
        for layer, group in self.layers.items():
            self.squares[f"weight_norm/{layer}"] = _squares(self.before[p] for p in group)
            self.squares[f"update_norm/{layer}"] = _squares(local(p.detach()) - self.before[p] for p in group)
        totals = all_sum([square if self.counted else 0 for square in self.squares.values()], world)
        return {
            name: total**0.5 if total < torch.inf else None for name, total in zip(self.squares, totals, strict=True)
        }


def _squares(tensors: Iterable[Tensor]) -> Tensor | float:
    return sum((tensor.float().square().sum() for tensor in tensors), 0.0)
