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
    overlaps = ((k @ k.mT) * (beta * between)).tril(-1)
    identity = torch.eye(size, device=q.device)
    inverse = torch.linalg.solve_triangular(overlaps.detach(), identity, upper=False, unitriangular=True)
    reads, writes, kept = -beta * since_start * k, between[..., -1:, :].mT * k, since_start[..., -1:, :]
    written, states = _carry(overlaps, inverse, beta * v, reads, writes, kept, None, False)
    y = (since_start * q) @ states[:-1] + ((q @ k.mT) * between) @ written
    return y.movedim(0, -3).flatten(-3, -2)[..., :length, :], states[-1]


def _decay(g: Tensor) -> Tensor:
    return torch.where(g > FORGOTTEN, g.clamp(min=FORGOTTEN).exp(), 0)


@torch.library.custom_op("kilnlm::carry", mutates_args=())  # Otherwise the compiler would unroll the loop.
def _carry(
    overlaps: Tensor,
    inverse: Tensor,
    values: Tensor,
    reads: Tensor,
    writes: Tensor,
    kept: Tensor,
    added: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    """Carry the state through the chunks. Returns what each token writes, and the N + 1 states at the chunks' edges.

        written = inverse (values + reads S);   S <- kept S + writes' written

    `inverse` is that of the identity plus `overlaps`, which is passed only to receive the gradient. The backward pass
    is the same loop in `reverse`, with a gradient `added` to the state at each edge.
    """
    written, states = _empty_results(overlaps, inverse, values)
    states.zero_() if added is None else states.copy_(added)
    flat = (x.flatten(1, -3) for x in (inverse, values, reads, writes, kept, written, *_sides(states, reverse)))
    chunks = list(zip(*flat, strict=True))
    for inverse, values, reads, writes, kept, out, before, after in reversed(chunks) if reverse else chunks:
        torch.bmm(inverse, values.baddbmm(reads, before), out=out)
        after.addcmul_(kept, before).baddbmm_(writes.mT, out)
    return written, states


@_carry.register_fake
def _empty_results(overlaps: Tensor, inverse: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    n_chunks, *batch, _size, width = values.shape
    return values.new_empty(values.shape), values.new_empty(n_chunks + 1, *batch, width, width)


def _sides(states: Tensor, reverse: bool) -> tuple[Tensor, Tensor]:
    """The states before and after each chunk."""
    return (states[1:], states[:-1]) if reverse else (states[:-1], states[1:])


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    overlaps, inverse, _, reads, writes, kept, added, ctx.reverse = inputs
    ctx.has_added = added is not None
    ctx.save_for_backward(overlaps, inverse, reads, writes, kept, *output)


def _carry_backward(ctx: Any, d_written: Tensor, d_states: Tensor) -> tuple[Tensor | None, ...]:
    overlaps, inverse, reads, writes, kept, written, states = ctx.saved_tensors
    d_values, d_states = _carry(overlaps.mT, inverse.mT, d_written, writes, reads, kept, d_states, not ctx.reverse)
    before, d_after = _sides(states, ctx.reverse)[0], _sides(d_states, ctx.reverse)[1]
    d_overlaps, d_reads, d_writes = -(d_values @ written.mT), d_values @ before.mT, written @ d_after.mT
    d_kept = (d_after * before).sum((-2, -1), keepdim=True)
    return d_overlaps, None, d_values, d_reads, d_writes, d_kept, d_states if ctx.has_added else None, None


_carry.register_autograd(_carry_backward, setup_context=_save_for_backward)
