"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024). Each head keeps a K by K state S, and at each token

    S <- exp(g) S;   S <- S + k (beta (v - S'k))';   output S'q

Training does this for N chunks of C tokens at once.
M counts the states of a head. The other shape letters are in models.py.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import kilnlm
from kilnlm.layers.attention import NORM_EPS
from kilnlm.layers.context import Context
from kilnlm.layers.roles import Linear, ResidualOutput, RMSNorm
from kilnlm.layers.shifts import earlier
from kilnlm.settings.keys import Settings

CHUNK, TAPS = 64, 4
FORGOTTEN = -30.0  # A decay below exp(FORGOTTEN) is taken as 0, which also avoids slow denormal numbers.


def one_token(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """One step of the rule above, for decoding. Returns the output and the new state."""
    state = state * g.exp()[..., None]
    state = state + k.mT @ (beta[..., None] * (v - k @ state))
    return q @ state, state


def in_chunks(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and the last state, starting from zeros. q, k and v are [..., T, K], and beta and g [..., T]."""
    length, size = q.size(-2), min(CHUNK, q.size(-2))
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


class Convolution(nn.Module):
    """Causal and depthwise, then SiLU. Tap i weighs the token i places back."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.taps = nn.ParameterList(torch.rand(width) - 0.5 for _ in range(TAPS))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        terms = [tap * past for tap, past in zip(self.taps, [x, *earlier(x, TAPS - 1, context)], strict=True)]
        return F.silu(sum(terms[1:], terms[0]))


class Writer(nn.Module):
    """The projections that update one state: keys, values, the write strength beta and the decay g."""

    def __init__(self, cfg: Settings) -> None:
        super().__init__()
        self.k_proj, self.v_proj = Linear(cfg.d_model, cfg.d_model), Linear(cfg.d_model, cfg.d_model)
        self.b_proj, self.a_proj = Linear(cfg.d_model, cfg.n_heads), Linear(cfg.d_model, cfg.n_heads)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.k_proj(x), self.v_proj(x), self.b_proj(x), self.a_proj(x)


@kilnlm.mixer("deltanet", reads="")  # It reads none of attention's settings.
class DeltaNet(nn.Module):
    reads_mask = False

    def __init__(self, cfg: Settings, layer_index: int = 0) -> None:
        super().__init__()
        width, self.head_dim = cfg.d_model, cfg.d_model // cfg.n_heads
        self.q_proj, self.z_proj, self.writer = Linear(width, width), Linear(width, width), Writer(cfg)
        self.q_conv, self.k_conv, self.v_conv = (Convolution(width) for _ in range(3))
        self.A_log = nn.Parameter(torch.empty(cfg.n_heads).uniform_(0.01, 16).log())
        dt = torch.empty(cfg.n_heads).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.dt_bias = nn.Parameter(dt.expm1().log())  # the inverse of softplus
        self.norm = RMSNorm(self.head_dim, NORM_EPS)
        self.o_proj = ResidualOutput(width, width)
        self.extra_flops = 6 * width * (5 * min(CHUNK, cfg.seq_len) + 4 * self.head_dim)  # the products of in_chunks

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.output(self.read(x, context, [self.writer]).squeeze(2), x)

    def read(self, x: Tensor, context: Context, writers: Sequence[nn.Module], routed: Tensor | None = None) -> Tensor:
        """[B, T, M, H, K], with a state for each writer. A token that isn't `routed` to one leaves it as it is."""
        k, v, b, a = (torch.stack(parts, dim=2) for parts in zip(*(writer(x) for writer in writers), strict=True))
        beta, g = b.float().sigmoid(), -self.A_log.exp() * F.softplus(a.float() + self.dt_bias)
        if routed is not None:
            beta, g = beta * routed[..., None], g * routed[..., None]
        # The state is erased where a document starts.
        g = g.masked_fill(context.positions[:, :, None, None] == 0, 2 * FORGOTTEN)
        q = self.q_conv(self.q_proj(x)[:, :, None], context.for_part("q"))
        k, v = self.k_conv(k, context.for_part("k")), self.v_conv(v, context.for_part("v"))
        with torch.autocast(x.device.type, enabled=False):
            q, k, v = (part.float().unflatten(-1, (-1, self.head_dim)) for part in (q, k, v))
            q, k = (part * (part.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt() for part in (q, k))
            q, k, v, beta, g = (part.movedim(1, 3) for part in (q * self.head_dim**-0.5, k, v, beta, g))
            past = (context.cache or {}).get("state")
            y, state = in_chunks(q, k, v, beta, g) if past is None else one_token(q, k, v, beta, g, past)
        if context.cache is not None:
            context.cache["state"] = state
        return y.movedim(3, 1)

    def output(self, y: Tensor, x: Tensor) -> Tensor:
        return self.o_proj(self.norm(y).flatten(2) * F.silu(self.z_proj(x)))
