"""The default objective, the plain cross-entropy. It is fused with the head, and never holds all the logits.

Tokens go through in chunks. Each chunk's logits are turned, in place, into their own gradient, which at once gives
the gradients of the hidden states and of the head. The backward pass therefore only has to scale those.
N is the number of tokens and C that of one chunk; the other shape letters are in models.py.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from kilnlm.layers.context import Context
from kilnlm.settings import Settings

IGNORE = -100  # a target that is not scored

# The number of logits in one chunk. Each chunk reads the whole head three times, so small chunks are slow.
CHUNK_LOGITS = {"cuda": 1 << 28, "cpu": 1 << 25}
LARGE_CARD_BYTES = 64 << 30  # From this memory on, compiled code in bfloat16 takes chunks of four times that size.
# Tensor cores are several times slower on a vocabulary such as 50,257, so it is padded with ids of no probability.
VOCABULARY_MULTIPLE = {"cuda": 64}


class CrossEntropy(nn.Module):
    """The default objective. With the settings `logit_softcap` or `z_loss`, it is run as a user's objective is."""

    def __init__(self, cfg: Settings) -> None:
        super().__init__()
        self.z_loss = cfg.z_loss
        if cfg.logit_softcap:
            self.logits = functools.partial(soft_cap, cfg.logit_softcap)

    def forward(self, logits: Tensor, targets: Tensor, context: Context) -> Tensor:
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
        if self.z_loss:
            losses = losses + self.z_loss * logits.logsumexp(-1).square()
        return losses


def soft_cap(cap: float, logits: Tensor) -> Tensor:
    return cap * torch.tanh(logits / cap)


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matrix product with x would run here, under autocast or without it."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor, compiled: bool = False) -> Tensor:
    """The cross-entropy of `hidden @ weight.T`, summed over the scored targets, in float32."""
    device, dtype = hidden.device.type, product_dtype(hidden)
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    # In float32 on a CPU the compiled kernels are no faster, and would cost seconds to compile.
    compiled = compiled and not (device == "cpu" and dtype == torch.float32)
    chunk = _tokens_per_chunk(len(weight), hidden.device, dtype, compiled)
    if dtype == torch.float16:
        # float16 gradients underflow without the loss scale, which is only known in the backward pass.
        parts = zip(hidden.split(chunk), targets.split(chunk), strict=True)
        return torch.stack([checkpoint(_plain_loss, h, weight, t, use_reentrant=False) for h, t in parts]).sum()
    with torch.autocast(device, enabled=False):
        return _ChunkedLoss.apply(hidden.to(dtype), weight, targets, chunk, compiled, torch.is_grad_enabled())


def _tokens_per_chunk(vocab_size: int, device: torch.device, dtype: torch.dtype, compiled: bool) -> int:
    logits = CHUNK_LOGITS.get(device.type, CHUNK_LOGITS["cpu"])
    is_large_card = device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory >= LARGE_CARD_BYTES
    if is_large_card and compiled and dtype == torch.bfloat16:  # Otherwise each logit is held in float32 too.
        logits *= 4
    most = max(logits // vocab_size, 1)
    return 1 << (most.bit_length() - 1)  # A power of two usually divides N, so only one shape is compiled.


def _plain_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), targets, ignore_index=IGNORE, reduction="sum")


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int, compiled: bool, with_grad: bool
    ) -> Tensor:
        exponentiate_, row_sums, add_ = (_kernel(f, compiled) for f in (_exponentiate_, _row_sums, _add_))
        hidden, head = hidden.detach(), weight.detach().to(hidden.dtype)
        n_ids = len(head)
        padding = -n_ids % VOCABULARY_MULTIPLE.get(head.device.type, 1)
        if padding:
            head = F.pad(head, (0, 0, 0, padding))
        scored, targets = (targets != IGNORE)[:, None], targets.clamp(min=0)[:, None]
        buffer = hidden.new_empty(min(chunk, len(hidden)), len(head))
        losses = torch.empty_like(targets, dtype=torch.float32)
        if with_grad:
            grad_hidden, grad_weight = torch.empty_like(hidden), weight.new_zeros(head.shape)
            ctx.gradients = grad_hidden, grad_weight[:n_ids] if padding else grad_weight

        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            h = hidden[rows]
            # These are indices for index_put_, because scatter_ on a CPU makes a float32 copy of the whole chunk.
            target = torch.arange(len(h), device=h.device)[:, None], targets[rows]
            logits = torch.mm(h, head.T, out=buffer[: len(h)])
            logits[:, n_ids:] = -torch.inf
            target_logit = logits[target].float()
            top, total = exponentiate_(logits)
            if total is None:
                total = row_sums(logits)
            losses[rows] = (top - target_logit) + total.log()
            if not with_grad:
                continue
            # The gradient is (softmax - one-hot). This is `total` times that: dividing the
            # [C, D] operands instead saves a pass over the [C, V] one.
            grad = logits.index_put_(target, ((target_logit - top).exp() - total).to(logits.dtype))
            share = scored[rows] / total
            grad_hidden[rows] = (grad @ head) * share
            if grad.dtype == grad_weight.dtype:
                grad_weight.addmm_(grad.T, h * share)
            else:
                add_(grad_weight, grad.T @ (h * share).to(grad.dtype))
        return (losses * scored).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.gradients
        del ctx.gradients  # With no other owner, autograd takes grad_weight as it is, without a copy.
        return grad_hidden * grad_loss, grad_weight.mul_(grad_loss), None, None, None, None


# These three are functions of their own so that each can be compiled into one kernel.
def _exponentiate_(logits: Tensor) -> tuple[Tensor, Tensor | None]:
    """Replace logits by exp(logit - the row's largest). Returns each row's largest logit and its new sum.

    On a CPU it leaves out the sums, which are faster there in a kernel of their own.
    """
    values = logits.float()
    top = values.amax(dim=1, keepdim=True)
    logits.copy_(values.sub_(top).exp_())
    return top, None if logits.is_cpu else _row_sums(values)


def _row_sums(values: Tensor) -> Tensor:
    return values.sum(dim=1, keepdim=True, dtype=torch.float32)


def _add_(total: Tensor, part: Tensor) -> None:
    total.add_(part)


@functools.cache
def _kernel(function: Callable[..., Any], compiled: bool) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False) if compiled else function
