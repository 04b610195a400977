"""An exponential moving average of the weights. It is validated beside them, and never trained on."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from kilnlm.settings import Settings
from torch_utils import full_tensor, local, shard_like

TOTAL_WEIGHT = "ema_total_weight"


class EMA:
    """A callback. The weights of k updates ago count in proportion to decay^k, and the proportions add up to 1.

    That is Adam's bias correction, applied at each update, so `values` and a checkpoint hold the average itself.
    """

    def __init__(self, cfg: Settings, model: torch.nn.Module) -> None:
        self.params, self.decay = dict(model.named_parameters()), cfg.ema_decay or 0.0
        self.values: dict[str, Tensor] = {}
        self.total_weight = 0.0  # 1 - decay^updates

    @torch.no_grad()
    def after_update(self, step: int, optimizers: list[torch.optim.Optimizer]) -> None:
        if not self.values:
            self.values = {name: param.detach().clone() for name, param in self.params.items()}
        self.total_weight = self.decay * self.total_weight + (1 - self.decay)
        share = (1 - self.decay) / self.total_weight
        torch._foreach_lerp_([*map(local, self.values.values())], [*map(local, self.params.values())], share)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from ((f"ema.{name}", full_tensor(value)) for name, value in self.values.items())
        yield TOTAL_WEIGHT, torch.tensor(self.total_weight, dtype=torch.float64)

    def load(self, state: dict[str, Tensor]) -> None:
        """A branch that switches the average on finds none in its checkpoint, and starts a new one."""
        if not any(key.startswith("ema.") for key in state):
            return
        for name, param in self.params.items():
            self.values[name] = shard_like(state[f"ema.{name}"], param).to(param.device, copy=True)
        self.total_weight = state[TOTAL_WEIGHT].item()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, value in self.values.items():
            ours, theirs = local(value), local(self.params[name])
            kept = theirs.clone()
            theirs.copy_(ours)
            ours.copy_(kept)
