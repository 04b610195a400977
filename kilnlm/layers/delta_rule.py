"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024). Each head keeps a K by K state S, and at each token

    S <- exp(g) S;   S <- S + k (beta (v - S'k))';   output S'q

Training does this for N chunks of C tokens at once. The other shape letters are in models.py.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64
FORGOTTEN = -30.0  # A decay below exp(FORGOTTEN) is taken as 0, which also avoids slow denormal numbers.
ERASE = 2 * FORGOTTEN  # the g of a token that starts from an empty state


def one_token(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """One step of the rule above, for decoding. Returns the output and the new state."""
    state = state * g.exp()[..., None]
    state = state + k.mT @ (beta[..., None] * (v - k @ state))
    return q @ state, state


def in_chunks(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor, chunk: int = CHUNK) -> tuple[Tensor, Tensor]:
    """The outputs and the last state, starting from zeros. q, k and v are [..., T, K], and beta and g [..., T]."""
    length, size = q.size(-2), min(chunk, q.size(-2))
    q, k, v, beta, g = (
        F.pad(x, (0, 0, 0, -length % size)).unflatten(-2, (-1, size)).movedim(-3, 0).contiguous()  # [N, ..., C, K]
        for x in (q, k, v, beta[..., None], g[..., None])
    )
    # Each span is summed by itself: a difference of running sums would lose small decays beside a large one.
    between = _decay(g.expand(*g.shape[:-1], size).tril(-1).cumsum(-2)).tril()
    since_start = _decay(g.cumsum(-2))
    # What a token writes is `fresh - recalled @ S`, with the S of its chunk's start.
    overlaps, identity = (k @ k.mT) * (beta * between), torch.eye(size, device=q.device)
    inverse = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)
    fresh, recalled = inverse @ (beta * v), inverse @ (beta * since_start * k)
    lasting = (between[..., -1:, :].mT * k).mT
    kept = since_start[..., -1:, :] * torch.eye(k.size(-1), device=q.device) - lasting @ recalled
    states = _carry(kept, lasting @ fresh)
    y = (since_start * q) @ states[:-1] + ((q @ k.mT) * between) @ (fresh - recalled @ states[:-1])
    return y.movedim(0, -3).flatten(-3, -2)[..., :length, :], states[-1]


def _decay(g: Tensor) -> Tensor:
    return torch.where(g > FORGOTTEN, g.clamp(min=FORGOTTEN).exp(), 0)


@torch.library.custom_op("kilnlm::carry", mutates_args=())  # Otherwise the compiler would unroll the loop.
def _carry(kept: Tensor, added: Tensor) -> Tensor:
    """The N + 1 values of S <- kept[n] @ S + added[n], from 0."""
    states = torch.cat((torch.zeros_like(added[:1]), added)).contiguous()
    flat = states.flatten(1, -3)
    for n, matrices in enumerate(kept.flatten(1, -3)[1:], start=1):
        flat[n + 1].baddbmm_(matrices, flat[n])
    return states


def _carry_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    kept, states = ctx.saved_tensors
    grad = _carry(kept.roll(-1, 0).flip(0).mT, grad[1:].flip(0))[1:].flip(0)  # the same rule, from the end
    return grad @ states[:-1].mT, grad


_carry.register_fake(lambda kept, added: added.new_empty(len(added) + 1, *added.shape[1:]))
_carry.register_autograd(
    _carry_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0], output)
)
