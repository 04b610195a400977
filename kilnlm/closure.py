"""The closure for an optimizer that evaluates the loss again during its step, as SAM and L-BFGS do."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from data import Batch
from kilnlm.layers.snapshot import Snapshot
from kilnlm.messages import UserError
from torch_utils import derive_seed, reseed

if TYPE_CHECKING:
    from engine import TorchEngine


class Closure:
    """Records an update's micro-batches, and replays them with the same seeds at the weights of the moment.

    Each replay finds the layers' own state, such as running means, as the first pass found it, and leaves no trace in
    that state or in the log.
    """

    def __init__(self, engine: TorchEngine) -> None:
        if engine.scaler.is_enabled():
            raise UserError(
                f"optim={engine.cfg.optim} takes a closure, which doesn't work with dtype=float16: an overflow in the "
                "middle of its step couldn't be skipped. Set dtype to bfloat16 or float32."
            )
        self.engine = engine
        self.optimizer: Any = engine.optimizers[0]  # It steps first, while rest_optim's weights are still the old ones.
        self._batches: list[Batch] = []
        self._replaying = False
        self.calls = 0  # in the latest update

    def record(self, batch: Batch) -> None:
        """Call it before each micro-batch's forward pass."""
        if self._replaying:
            return
        if not self._batches:
            self._layers_before = Snapshot(self.engine.model.modules())
        self._batches.append(batch)

    def step_optimizer(self, step: int) -> None:
        self._copy_ddp_gradients()
        own = {param for group in self.optimizer.param_groups for param in group["params"]}
        others = {param: param.grad for param in self.engine.params.values() if param not in own}
        self.calls = 0
        self.optimizer.step(functools.partial(self._replay, step))
        for param, grad in others.items():  # rest_optim steps with the gradients of the first pass.
            param.grad = grad
        self._batches = []

    @torch.enable_grad()
    def _replay(self, step: int) -> Tensor:
        """Replace the gradients with new ones, averaged and clipped like the first, and return the mean loss."""
        engine = self.engine
        layers_after = Snapshot(engine.model.modules())
        self._layers_before.restore()
        engine.model.zero_grad()
        self._replaying = True
        for index, batch in enumerate(self._batches, 1):
            engine.step(batch, last=index == len(self._batches))
        self._replaying = False
        stats = engine.average_gradients(step)
        engine.clip(stats.grad_norm or 0.0)
        self._copy_ddp_gradients()
        layers_after.restore()

        self.calls += 1
        reseed(derive_seed(engine.cfg.seed, "update", step, self.calls))  # The micro-batches' seeds differ by rank.
        return torch.tensor(stats.loss, device=engine.world.device)

    def _copy_ddp_gradients(self) -> None:
        """DDP writes each backward pass into the same memory, which would change gradients that the optimizer kept."""
        if self.engine.world.size > 1 and not self.engine.sharded:
            for param in self.engine.params.values():
                param.grad = None if param.grad is None else param.grad.clone()
