"""Two changes to the block, which can be used alone or together.

    kilnlm train plugins=examples/post_norm.py block=post_norm norm=dynamic_tanh

`post_norm` normalizes after each residual connection, as the first transformer did (Vaswani et al., 2017).
`dynamic_tanh` replaces every norm by a tanh with a learned slope (Zhu et al., 2025).
"""

import torch
from torch import nn

import kilnlm

kilnlm.setting("tanh_slope", 0.5, "the initial slope of Dynamic Tanh", low=0)


@kilnlm.block("post_norm")
class PostNorm(kilnlm.Block):
    def forward(self, x, context):
        x = self.attn_norm(x + self.dropout(self.attn(x, context)))
        return self.mlp_norm(x + self.dropout(self.mlp(x, context.for_part("mlp"))))


@kilnlm.norm("dynamic_tanh")
class DynamicTanh(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.slope = nn.Parameter(torch.full((1,), cfg.tanh_slope))  # FSDP2 can't shard a tensor with no dimensions.
        self.weight = nn.Parameter(torch.ones(cfg.d_model))
        self.bias = nn.Parameter(torch.zeros(cfg.d_model))

    def forward(self, x):
        return self.weight * torch.tanh(self.slope * x) + self.bias
