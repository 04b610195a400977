"""Causal self-attention with rotary positions and grouped KV heads. Shape letters are in models.py."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from experiment.settings import Settings
from layers.roles import ResidualOutput

NORM_EPS = 1e-6
Rotation = tuple[Tensor, Tensor]  # cosines and sines, [B or 1, T, 1, K / 2]


def rotation(positions: Tensor, head_dim: int, theta: float) -> Rotation:
    frequencies = 1 / theta ** (torch.arange(0, head_dim, 2, device=positions.device) / head_dim)
    angles = positions[:, :, None, None] * frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, rope: Rotation) -> Tensor:
    """Channel i pairs with channel i + K / 2, as in Hugging Face's Llama."""
    cos, sin = rope
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)


class Attention(nn.Module):
    def __init__(self, cfg: Settings) -> None:
        super().__init__()
        self.head_dim = cfg.d_model // cfg.n_heads
        kv_width = (cfg.n_kv_heads or cfg.n_heads) * self.head_dim
        self.grouped = kv_width != cfg.d_model
        self.q_proj = nn.Linear(cfg.d_model, cfg.d_model, bias=False)
        self.k_proj = nn.Linear(cfg.d_model, kv_width, bias=False)
        self.v_proj = nn.Linear(cfg.d_model, kv_width, bias=False)
        self.o_proj = ResidualOutput(cfg.d_model, cfg.d_model, bias=False)
        self.q_norm = nn.RMSNorm(self.head_dim, NORM_EPS) if cfg.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(self.head_dim, NORM_EPS) if cfg.qk_norm else nn.Identity()

    def forward(self, x: Tensor, rope: Rotation) -> Tensor:
        q, k, v = (proj(x).unflatten(-1, (-1, self.head_dim)) for proj in (self.q_proj, self.k_proj, self.v_proj))
        q = rotate(self.q_norm(q.float()), rope).type_as(v)
        k = rotate(self.k_norm(k.float()), rope).type_as(v)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))  # [B, T, H, K] -> [B, H, T, K]
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=self.grouped)
        return self.o_proj(y.transpose(1, 2).flatten(2))
