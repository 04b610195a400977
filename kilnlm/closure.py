"""The closure for an optimizer that evaluates the loss again during its step, as SAM and L-BFGS do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from data import Batch
from kilnlm.messages import UserError
from kilnlm.resolve import Resolved
from kilnlm.state import Snapshot
from torch_utils import World, derive_seed, reseed


class Closure:
    """Records an update's micro-batches, and replays them with the same seeds at the weights of the moment.

    Each replay finds the layers' own state, such as running means, as the first pass found it, and leaves no trace in
    that state or in the log.
    """

    def __init__(self, model: nn.Module, cfg: Resolved, world: World) -> None:
        if world.dtype == torch.float16:
            raise UserError(
                f"optim={cfg.optim} takes a closure, which doesn't work with dtype=float16: an overflow in the "
                "middle of its step couldn't be skipped. Set dtype to bfloat16 or float32."
            )
        self.model, self.cfg, self.world = model, cfg, world
        self.calls = 0  # in the latest update
        self._batches: list[Batch] = []

    def record(self, batch: Batch) -> None:
        """Call it before each micro-batch's forward pass."""
        if not self._batches:
            self._before_first_pass = Snapshot(self.model)
        self._batches.append(batch)

    def after_first_pass(self) -> None:
        """What changes from here on is the optimizer's or a callback's doing, and a replay must see that."""
        self._undo_first_pass = self._before_first_pass.undoing()

    def step_optimizer(self, optimizer: Any, step: int, replay: Callable[[list[Batch], int], float]) -> None:
        """`replay` computes the batches' gradients, averaged and clipped like the first, and returns the mean loss."""

        @torch.enable_grad()
        def closure() -> Tensor:
            self.model.zero_grad()
            with Snapshot(self.model):
                self._undo_first_pass()
                loss = replay(self._batches, step)
            self._copy_ddp_gradients()
            self.calls += 1
            reseed(derive_seed(self.cfg.seed, "update", step, self.calls))  # The micro-batches' seeds differ by rank.
            return torch.tensor(loss, device=self.world.device)

        self._copy_ddp_gradients()
        own = {param for group in optimizer.param_groups for param in group["params"]}
        others = {param: param.grad for param in self.model.parameters() if param not in own}
        self.calls = 0
        optimizer.step(closure)
        for param, grad in others.items():  # rest_optim steps with the gradients of the first pass.
            param.grad = grad
        self._batches = []

    def _copy_ddp_gradients(self) -> None:
        """DDP writes each backward pass into the same memory, which would change gradients that the optimizer kept."""
        if self.world.size > 1 and self.cfg.parallel == "ddp":
            for param in self.model.parameters():
                param.grad = None if param.grad is None else param.grad.clone()
