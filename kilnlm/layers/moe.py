"""A mixture of SwiGLU experts. Each runs on the tokens that chose it and no others, and no token is dropped.

The experts run in a loop here. Where the card has a kernel for it, grouped_experts.py runs them all at once.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.layers.context import Context
from kilnlm.layers.grouped_experts import can_group, grouped_mixture
from kilnlm.layers.router import Router
from kilnlm.settings import Settings
from models import GLU, mlp_width

Z_WEIGHT = 0.001  # of the router's z-loss
ROW_MULTIPLE = 32  # In 16 bits a CPU builds a kernel for each new shape, so an expert's rows are rounded up.


class MixtureOfExperts(nn.Module):
    def __init__(self, cfg: Settings, layer_index: int = 0) -> None:
        super().__init__()
        width = cfg.expert_width or mlp_width(cfg)
        self.router = Router(cfg, "expert", cfg.n_experts, cfg.experts_per_token, cfg.n_layers, Z_WEIGHT)
        self.experts = nn.ModuleList(GLU(cfg, width=width) for _ in range(cfg.n_experts))
        self.idle_params = (cfg.n_experts - cfg.experts_per_token) * 3 * cfg.d_model * width

    def forward(self, x: Tensor, context: Context) -> Tensor:
        weights, chosen = self.router.choose(x, context)
        if can_group(self.experts, x):
            return grouped_mixture(self.experts, x.bfloat16(), weights, chosen)
        return (weights[..., None] * self.outputs(x, chosen)).sum(2)

    @torch.compiler.disable  # The shapes depend on the routing.
    def outputs(self, x: Tensor, chosen: Tensor) -> Tensor:
        """[B, T, experts_per_token, D]. An expert that no token chose runs on none, so its gradient is zeros."""
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
        parts = x.flatten(0, 1).index_select(0, order // chosen.size(2)).split(counts)
        if x.is_cpu and torch.is_autocast_enabled("cpu"):
            parts = tuple(F.pad(part, (0, 0, 0, -len(part) % ROW_MULTIPLE)) for part in parts)
        y = torch.cat([expert(part)[:n] for expert, part, n in zip(self.experts, parts, counts, strict=True)])
        return y.index_select(0, order.argsort()).unflatten(0, chosen.shape)
