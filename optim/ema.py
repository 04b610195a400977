"""An exponential moving average of the weights. It is validated beside them, and never trained on."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from optim.sharding import cut_like, local, whole


class Average:
    def __init__(self, params: dict[str, torch.nn.Parameter], decay: float) -> None:
        self.params, self.decay = params, decay
        self.values: dict[str, Tensor] = {}

    @torch.no_grad()
    def update(self) -> None:
        """The first update starts it, so that the random first weights have no part in it."""
        if not self.values:
            self.values = {name: param.detach().clone() for name, param in self.params.items()}
        torch._foreach_lerp_([*map(local, self.values.values())], [*map(local, self.params.values())], 1 - self.decay)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((f"ema.{name}", whole(value)) for name, value in self.values.items())

    def load(self, saved: dict[str, Tensor]) -> None:
        """A branch that switches the average on finds nothing saved, and starts one."""
        params = self.params
        self.values = {name: cut_like(saved[name], p).to(p.device, copy=True) for name, p in params.items() if saved}

    @torch.no_grad()
    def _swap(self) -> None:
        for name, value in self.values.items():
            ours, theirs = local(value), local(self.params[name])
            kept = theirs.clone()
            theirs.copy_(ours)
            ours.copy_(kept)
