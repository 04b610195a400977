"""Runs all experts at once with torch's grouped matrix product, so that the host never waits to learn the routing.

The shapes are then fixed, and torch.compile keeps the experts in their block's graph. Each expert still owns its
matrices, as checkpoints and Muon expect. They are stacked in the cast to bfloat16, which copies them anyway.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models import GLU

# The limits of torch's kernel. On other cards and in other dtypes, torch loops and makes the host wait in each product.
CAPABILITIES = (9, 10)  # Hopper and the data centre's Blackwell
MAX_EXPERTS = 1023
WIDTH_MULTIPLE = 8  # Rows must be a multiple of 16 bytes apart.


def can_group(experts: Any, x: Tensor) -> bool:
    if not has_kernel(x) or len(experts) > MAX_EXPERTS or not all(is_plain(expert) for expert in experts):
        return False
    first, *others = (expert.up_proj.out_features for expert in experts)
    return all(width == first for width in others) and first % WIDTH_MULTIPLE == x.size(-1) % WIDTH_MULTIPLE == 0


def has_kernel(x: Tensor) -> bool:
    in_bfloat16 = x.is_cuda and torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.bfloat16
    return in_bfloat16 and not torch.version.hip and torch.cuda.get_device_capability()[0] in CAPABILITIES


def is_plain(expert: nn.Module) -> bool:
    """The grouped product never calls an expert's modules, so it would skip whatever a user has added to them."""
    return (
        type(expert) is GLU
        and len(expert._modules) == 3
        and all(type(part).forward is nn.Linear.forward and part.bias is None for part in expert.children())
        and not any(part._forward_hooks or part._forward_pre_hooks or part._backward_hooks for part in expert.modules())
    )


def grouped_mixture(experts: Any, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
    """The weighted sum of the outputs of each token's chosen experts. The products are in the dtype of x."""
    expert_of_row, order = chosen.flatten().sort(stable=True)
    inverse = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    ends = torch.searchsorted(expert_of_row, torch.arange(len(experts), device=x.device), right=True, out_int32=True)
    rows = Permute.apply(x[:, :, None].expand(*chosen.shape, -1).flatten(0, 2), order, inverse)

    # GLU's own forward is run on the grouped projections, so that a change to it reaches the experts too.
    projections: Any = Projections(experts, ends, Permute.apply(weights.flatten(), order, inverse))
    outputs = Permute.apply(GLU.forward(projections, rows), inverse, order)
    return outputs.unflatten(0, chosen.shape).sum(2, dtype=weights.dtype)


class Projections:
    """Those of a GLU, for rows that are sorted by expert. Expert e has the rows from ends[e - 1] up to ends[e]."""

    def __init__(self, experts: Any, ends: Tensor, row_weights: Tensor) -> None:
        self.experts, self.ends, self.row_weights = experts, ends, row_weights

    def gate_proj(self, rows: Tensor) -> Tensor:
        return self._project("gate_proj", rows)

    def up_proj(self, rows: Tensor) -> Tensor:
        return self._project("up_proj", rows)

    def down_proj(self, rows: Tensor) -> Tensor:
        # Weighting the input gives the same sum as weighting the output, which would have to be saved as well.
        return self._project("down_proj", (rows * self.row_weights[:, None]).type_as(rows))

    def _project(self, name: str, rows: Tensor) -> Tensor:
        matrices = torch.stack([getattr(expert, name).weight.type_as(rows) for expert in self.experts])
        # On a B200 the kernel may give an empty group a wrong gradient (pytorch/pytorch#172439). This makes it zeros.
        has_rows = self.ends > F.pad(self.ends[:-1], (1, 0))
        return F.grouped_mm(rows, torch.where(has_rows[:, None, None], matrices, 0).mT, offs=self.ends)


class Permute(torch.autograd.Function):
    """x[order]. Its gradient is a lookup too, where autograd would add into zeros with slow atomic operations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None
