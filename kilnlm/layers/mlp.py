"""The dense MLPs without a gate. The default one, `GLU`, is in models.py."""

import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.layers.context import Context
from kilnlm.layers.roles import Linear, ResidualOutput
from kilnlm.settings import Settings
from models import mlp_width


class MLP(nn.Module):
    def __init__(self, cfg: Settings, layer_index: int = 0) -> None:
        super().__init__()
        self.up_proj = Linear(cfg.d_model, mlp_width(cfg))
        self.down_proj = ResidualOutput(mlp_width(cfg), cfg.d_model)

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        return self.down_proj(F.silu(self.up_proj(x)))


class ReluSquaredMLP(MLP):
    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        return self.down_proj(F.relu(self.up_proj(x)).square())
