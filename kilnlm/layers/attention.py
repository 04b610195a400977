"""Causal self-attention with rotary positions and grouped KV heads. Shape letters are in models.py."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from kilnlm.layers.addons import Addons
from kilnlm.layers.banded import BAND as BAND, MAX_BANDED_LENGTH, banded_attention
from kilnlm.layers.context import Context, KVCache as KVCache, or_rope_and_mask
from kilnlm.layers.roles import Linear, ResidualOutput, RMSNorm
from kilnlm.settings.keys import Settings

NORM_EPS = 1e-6
Rotation = tuple[Tensor, Tensor]  # cosines and sines, [B or 1, T, 1, K / 2]
Mask = Tensor | BlockMask | None  # None is plain causal attention


def rotation(positions: Tensor, head_dim: int, theta: float) -> Rotation:
    frequencies = 1 / theta ** (torch.arange(0, head_dim, 2, device=positions.device) / head_dim)
    angles = positions[:, :, None, None] * frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, rope: Rotation) -> Tensor:
    """Channel i pairs with channel i + K / 2, as in Hugging Face's Llama."""
    cos, sin = rope
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)


def document_mask(positions: Tensor, block_sparse: bool) -> Mask:
    """Each token sees back to its document's start. Only values change between batches, so nothing recompiles."""
    rows, length = positions.shape

    def allowed(row: Tensor, head: Any, query: Tensor, key: Tensor) -> Tensor:
        # flex_attention rounds T up to whole blocks, and asks about those indices too.
        return (key <= query) & (key >= query - positions[row, query.clamp(max=length - 1)])

    if block_sparse:
        return create_block_mask(allowed, rows, None, length, length, positions.device)
    row, index = torch.arange(rows, device=positions.device), torch.arange(length, device=positions.device)
    return allowed(row.view(-1, 1, 1, 1), None, index[:, None], index)  # [B, 1, T, T]


def has_grouped_kernel(q: Tensor, mask: Mask) -> bool:
    """On CUDA only flash attention takes grouped heads. Without it SDPA would keep every score."""
    return not q.is_cuda or (mask is None and q.dtype != torch.float32 and torch.cuda.get_device_capability()[0] >= 8)


class Attention(nn.Module):
    def __init__(self, cfg: Settings, layer_index: int = 0) -> None:
        super().__init__()
        self.head_dim = cfg.d_model // cfg.n_heads
        kv_width = (cfg.n_kv_heads or cfg.n_heads) * self.head_dim
        self.extra_flops = 12 * cfg.d_model * cfg.seq_len
        self.grouped = kv_width != cfg.d_model
        self.q_proj = Linear(cfg.d_model, cfg.d_model)
        self.k_proj = Linear(cfg.d_model, kv_width)
        self.v_proj = Linear(cfg.d_model, kv_width)
        self.o_proj = ResidualOutput(cfg.d_model, cfg.d_model)
        self.at_keys, self.at_values = (Addons(place, cfg, layer_index) for place in ("keys", "values"))
        self.q_norm = RMSNorm(self.head_dim, NORM_EPS) if cfg.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(self.head_dim, NORM_EPS) if cfg.qk_norm else nn.Identity()

    @or_rope_and_mask
    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = self.q_proj(x), self.at_keys(self.k_proj(x), context), self.at_values(self.v_proj(x), context)
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in (q, k, v))
        q = rotate(self.q_norm(q.float()), context.rope).type_as(v)
        k = rotate(self.k_norm(k.float()), context.rope).type_as(v)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))  # [B, T, H, K] -> [B, H, T, K]
        return self.o_proj(self.attend(q, k, v, context).transpose(1, 2).flatten(2))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        if context.cache is not None:  # Either a whole prompt, or one token that sees all before it.
            k, v = context.cache.extend(k, v)
            return F.scaled_dot_product_attention(q, k, v, is_causal=q.size(2) > 1, enable_gqa=self.grouped)
        if isinstance(mask := context.mask, BlockMask):
            return flex_attention(q, k, v, block_mask=mask, enable_gqa=self.grouped)
        if q.is_cpu and q.dtype == torch.bfloat16 and q.size(2) <= MAX_BANDED_LENGTH:
            return banded_attention(q, k, v, mask)
        if self.grouped and not has_grouped_kernel(q, mask):
            k, v = (part.repeat_interleave(q.size(1) // part.size(1), dim=1) for part in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=k.size(1) != q.size(1))
