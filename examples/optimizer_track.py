"""The baseline of modded-nanogpt's optimizer track: a whole model and its two optimizers.

kilnlm train --config examples/optimizer_track.yaml

It has not been run at full size. docs/hacking.md says how to compare your own optimizer with the track's results.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

import kilnlm

kilnlm.setting("track_head_dim", 128, "size of an attention head in the optimizer track's model", model=True, low=4)

# The track's gradients are summed over a batch's tokens, and kilnlm's are their mean, so each epsilon is divided.
TOKENS = 512 * 1024


def linear(n_in, n_out, zero=False):
    layer = nn.Linear(n_in, n_out)
    nn.init.normal_(layer.weight, std=0 if zero else math.sqrt(0.33 / n_in))
    nn.init.zeros_(layer.bias)
    return layer


class Norm(nn.RMSNorm):
    def forward(self, x):
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype))


def normalize_and_rotate(x):
    """x is [B, H, T, K]. Channel i pairs with channel i + K / 2, and only the first half of those pairs rotate."""
    length, size = x.shape[-2:]
    frequencies = F.pad(1024 ** -torch.linspace(0, 1, size // 4, device=x.device), (0, size // 4))
    angles = -torch.arange(length, device=x.device)[:, None] * frequencies
    first, second = F.rms_norm(x, (size,)).float().chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, width, head_dim):
        super().__init__()
        self.head_dim = head_dim
        self.attn_norm, self.mlp_norm = Norm(width), Norm(width)
        self.q_proj, self.k_proj, self.v_proj = (linear(width, width) for _ in range(3))
        self.o_proj = linear(width, width, zero=True)
        self.up_proj, self.down_proj = linear(width, 4 * width), linear(4 * width, width, zero=True)

    def forward(self, x):
        h = self.attn_norm(x)
        projections = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (proj(h).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for proj in projections)
        q, k = normalize_and_rotate(q), normalize_and_rotate(k)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.12)
        x = x + self.o_proj(y.transpose(1, 2).flatten(2))
        return x + self.down_proj(F.relu(self.up_proj(self.mlp_norm(x))).square())


def check_shape(cfg):
    if cfg.track_head_dim % 4 or cfg.d_model % cfg.track_head_dim:
        return f"track_head_dim ({cfg.track_head_dim}) must be a multiple of 4 that divides d_model ({cfg.d_model})"
    return None


@kilnlm.model("track", check=check_shape)
class TrackModel(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.embedding = nn.Embedding(cfg.vocab_size, cfg.d_model)
        self.first_norm, self.last_norm = Norm(cfg.d_model), Norm(cfg.d_model)
        self.blocks = nn.ModuleList(Block(cfg.d_model, cfg.track_head_dim) for _ in range(cfg.n_layers))
        self.head = linear(cfg.d_model, cfg.vocab_size, zero=True)

    def forward(self, tokens, context):
        x = self.embedding(tokens)
        if torch.is_autocast_enabled(x.device.type):  # The track keeps the residual stream in 16 bits too.
            x = x.to(torch.get_autocast_dtype(x.device.type))
        x = self.first_norm(x)
        for block in self.blocks:
            x = block(x)
        z = self.head(self.last_norm(x)).float()
        return 15 * z / torch.sqrt(z.square() + 225)


@kilnlm.optimizer("track_adamw", reads="")
def track_adamw(groups, cfg):
    """Its values stay fixed while you tune those of the matrices' optimizer. Only weight_decay=0 applies to both."""
    groups = [group | {"weight_decay": 0.001 if cfg.weight_decay else 0} for group in groups]
    return torch.optim.AdamW(groups, betas=(0.8, 0.95), eps=1e-10 / TOKENS)


@kilnlm.optimizer("track_muon", matrices_only=True, reads="muon_momentum")
class TrackMuon(torch.optim.Optimizer):
    """Unlike kilnlm's Muon, it takes 12 Newton-Schulz steps, with coefficients that converge."""

    def __init__(self, groups, cfg):
        super().__init__(groups, {"momentum": cfg.muon_momentum})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                average = self.state[param].setdefault("average", torch.zeros_like(param))
                average.lerp_(param.grad, 1 - group["momentum"])
                direction = orthogonalize(param.grad.lerp(average, group["momentum"]))
                rows, columns = param.shape
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.sub_(direction, alpha=group["lr"] * math.sqrt(max(1, rows / columns)))


def orthogonalize(matrix):
    if matrix.size(0) > matrix.size(1):
        return orthogonalize(matrix.T).T
    x = matrix / (matrix.norm() + 1e-7 / TOKENS)
    if x.is_cuda:
        x = x.bfloat16()
    for _ in range(12):
        gram = x @ x.T
        x = 2 * x + (0.5 * gram @ gram - 1.5 * gram) @ x
    return x
