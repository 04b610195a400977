"""log_norms: the size of each layer's weights, of their gradient before clipping, and of the step that they took."""

import re
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kilnlm.parallel.owners import owners_of
from kilnlm.resolve import Resolved
from torch_utils import is_sharded, local


class LogNorms:
    """A callback. It copies the weights before each update that will be logged."""

    def __init__(self, cfg: Resolved, model: nn.Module) -> None:
        self.cfg = cfg
        self.layers: dict[str, list[nn.Parameter]] = defaultdict(list)
        for name, param in model.named_parameters():
            if param.requires_grad:
                block = re.match(r".*?\.\d+(?=\.)", name)
                self.layers[block[0] if block else name.removesuffix(".weight")].append(param)
        self.before: dict[nn.Parameter, Tensor] = {}

    def before_update(self, step: int, optimizers: list[Optimizer]) -> dict[str, float]:
        if not self.cfg.is_due(step + 1, self.cfg.log_every_steps):
            return {}
        self.before = {param: local(param.detach()).clone() for params in self.layers.values() for param in params}
        grad_norms = self._norms("grad_norm", lambda p: local(p).new_zeros(()) if p.grad is None else local(p.grad))
        return grad_norms | self._norms("weight_norm", lambda p: self.before[p])

    def after_update(self, step: int, optimizers: list[Optimizer]) -> dict[str, float]:
        if not self.before:
            return {}
        return self._norms("update_norm", lambda p: local(p) - self.before.pop(p))

    @torch.no_grad()
    def _norms(self, prefix: str, tensor_of: Callable[[nn.Parameter], Tensor]) -> dict[str, float]:
        """Each layer's norm. `tensor_of` gives this rank's part of a parameter's tensor."""
        groups = list(self.layers.values())
        squares = torch.stack([torch.stack([tensor_of(p).float().square().sum() for p in g]).sum() for g in groups])
        if is_sharded(groups[0][0]):
            torch.distributed.all_reduce(squares, group=owners_of(groups[0][0]))
        return {f"{prefix}/{layer}": norm for layer, norm in zip(self.layers, squares.sqrt().tolist(), strict=True)}
