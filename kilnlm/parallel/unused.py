"""Parameters that a batch doesn't reach, such as an idle expert's, on several ranks.

DDP and FSDP2 wait for a gradient of every parameter from every rank. So an unused parameter gets a gradient of
zeros. If no rank used it, that gradient is dropped again before the update, which then matches a single process's.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class UnusedParameters:
    def __init__(self, model: nn.Module, sharded_blocks: Iterable[nn.Module] | None) -> None:
        self.params = dict(model.named_parameters())
        self.model, self.sharded = model, sharded_blocks is not None
        self._watched: dict[str, Tensor] = {}
        self._reached: set[str] = set()
        prefixes = {module: name for name, module in model.named_modules()}
        # These two are the largest parameters outside the blocks, and every batch uses them.
        self._outside_blocks = self.params.keys() - {"embed_tokens.weight", "lm_head.weight"}
        for block in {block for block in sharded_blocks or () if hasattr(block, "reshard")}:
            block.register_forward_pre_hook(lambda block, args: self._before_block(block, prefixes[block], args))
            self._outside_blocks -= dict(block.named_parameters(prefixes[block])).keys()

    def touch_all(self, loss: Tensor) -> Tensor:
        """The same loss, whose backward visits every parameter. DDP takes a visit without a gradient for zeros."""
        if not self.sharded:
            return _Visit.apply(loss, *self.params.values())
        # FSDP2 keeps these gathered from the forward pass to the end of the backward pass.
        self._give_zeros_at(loss, {name: self.model.get_parameter(name) for name in self._outside_blocks})
        return loss

    def reset(self) -> None:
        """Call it before an update's first micro-batch."""
        self._reached.clear()
        if not self.sharded:
            self._watch(self.params)

    def count(self) -> int:
        """How many parameters this rank has not used since the last update."""
        return len(self._watched.keys() - self._reached)

    def drop_zero_grads(self, any_rank_has_some: bool, device: torch.device) -> None:
        """Remove the gradients of parameters that no rank used. Every rank must call it."""
        if any_rank_has_some:
            names = sorted(self._watched)
            reached = torch.tensor([name in self._reached for name in names], dtype=torch.int32, device=device)
            dist.all_reduce(reached)
            for name, count in zip(names, reached.tolist(), strict=True):
                if not count:
                    self.params[name].grad = None
        self._reached.clear()

    def _watch(self, params: dict[str, Any]) -> None:
        for name, param in params.items():
            if param.requires_grad and self._watched.get(name) is not param:
                self._watched[name] = param
                param.register_hook(lambda grad, name=name: None if grad is None else self._reached.add(name))

    def _before_block(self, block: nn.Module, prefix: str, arguments: tuple[Any, ...]) -> None:
        """FSDP2 has just gathered the block's parameters, and will scatter their gradients right after its input's."""
        if arguments and torch.is_grad_enabled() and getattr(arguments[0], "requires_grad", False):
            whole = dict(block.named_parameters(prefix))
            self._give_zeros_at(arguments[0], whole)

    def _give_zeros_at(self, tensor: Tensor, whole: dict[str, Any]) -> None:
        """When the backward pass reaches `tensor`, the parameters that have no gradient yet get one of zeros."""
        self._watch(whole)

        def fill(_: Tensor) -> None:
            for param in whole.values():
                if param.requires_grad and param.grad is None:
                    param.grad = torch.zeros_like(param)

        tensor.register_hook(fill)


class _Visit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, *params: Tensor) -> Tensor:
        ctx.n_params = len(params)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * ctx.n_params
