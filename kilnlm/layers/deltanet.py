"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024): the projections and gates around the rule in delta_rule.py.

M counts the states of a head. The other shape letters are in models.py.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.layers import delta_kernels
from kilnlm.layers.context import Context, KVCache
from kilnlm.layers.delta_rule import CHUNK, ERASE, in_chunks, one_token
from kilnlm.layers.roles import Linear, ResidualOutput, RMSNorm
from kilnlm.layers.shifts import earlier
from kilnlm.settings import Settings
from models import NORM_EPS

TAPS = 4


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
        # These are the nine products of the chunked rule in its usual form, whichever code runs it.
        self.extra_flops = 6 * width * (5 * min(CHUNK, cfg.seq_len) + 4 * self.head_dim)
        self.has_kernels = delta_kernels.are_installed()

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v, beta, g = (part.squeeze(2) for part in self.project(x, context, [self.writer]))
        g = g.masked_fill(context.positions[..., None] == 0, ERASE)  # where a document starts
        return self.output(self.recall(q, k, v, beta, g, context.cache), x)

    def project(self, x: Tensor, context: Context, writers: Sequence[nn.Module]) -> tuple[Tensor, ...]:
        """The rule's inputs for each writer's state. q, k and v are [B, T, M, H, K], and beta and g [B, T, M, H]."""
        k, v, b, a = (torch.stack(parts, dim=2) for parts in zip(*(writer(x) for writer in writers), strict=True))
        beta, g = b.float().sigmoid(), -self.A_log.exp() * F.softplus(a.float() + self.dt_bias)
        q = self.q_conv(self.q_proj(x)[:, :, None], context.for_part("q"))
        k, v = self.k_conv(k, context.for_part("k")), self.v_conv(v, context.for_part("v"))
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in (q.expand_as(k), k, v))
        return q, k, v, beta, g

    def recall(
        self, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor, cache: KVCache | None, chunk: int = CHUNK
    ) -> Tensor:
        """Normalize q and k, and apply the delta rule along the second dimension. The result has the shape of v."""
        q, k, v = q.float(), k.float(), v.float()
        q, k = (part * (part.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt() for part in (q, k))
        q = q * self.head_dim**-0.5
        if cache is None and self.uses_kernels(q):
            dtype = torch.get_autocast_dtype(q.device.type)
            return delta_kernels.outputs(q.to(dtype), k.to(dtype), v.to(dtype), beta, g).float()

        inputs = (q.movedim(1, -2), k.movedim(1, -2), v.movedim(1, -2), beta.movedim(1, -1), g.movedim(1, -1))
        past = None if cache is None else cache.get("state")
        with torch.autocast(q.device.type, enabled=False):
            y, state = in_chunks(*inputs, chunk) if past is None else one_token(*inputs, past)
        if cache is not None:
            cache["state"] = state
        return y.movedim(-2, 1)

    def uses_kernels(self, x: Tensor) -> bool:
        return self.has_kernels and delta_kernels.suit(x.device, len(self.A_log), self.head_dim)

    def output(self, y: Tensor, x: Tensor) -> Tensor:
        return self.o_proj(self.norm(y).flatten(2) * F.silu(self.z_proj(x)))
