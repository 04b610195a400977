"""The dense MLPs that `mlp_class` chooses from, and their width. The default one, `GLU`, is in models.py."""

import math
from collections.abc import Callable
from fractions import Fraction

import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.layers.context import Context
from kilnlm.layers.roles import Linear, ResidualOutput
from kilnlm.settings import Settings
from models import GLU


class MLP(nn.Module):
    def __init__(self, d_model: int, width: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.up_proj = Linear(d_model, width)
        self.down_proj = ResidualOutput(width, d_model)
        self.activation = activation

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        return self.down_proj(self.activation(self.up_proj(x)))


def relu_squared(x: Tensor) -> Tensor:
    return F.relu(x).square()


MLPS: dict[str, Callable[[int, int], nn.Module]] = {
    "glu": GLU,
    "mlp": lambda d_model, width: MLP(d_model, width, F.silu),
    "mlp_relu_sq": lambda d_model, width: MLP(d_model, width, relu_squared),
}


def feed_forward(name: str, cfg: Settings, layer_index: int) -> nn.Module:
    return MLPS[name](cfg.d_model, mlp_width(cfg))


def mlp_width(cfg: Settings) -> int:
    """`expand` times `d_model`, rounded up to a multiple of `mlp_multiple`."""
    width = int(Fraction(cfg.expand) * cfg.d_model)  # Rounding down first makes 2.6667 give the same width as 8/3.
    return cfg.mlp_multiple * math.ceil(width / cfg.mlp_multiple)
