"""A causal depthwise convolution on the input of each mixer and MLP. It starts as the identity."""

import torch
from torch import Tensor, nn

from kilnlm.layers.context import Context
from kilnlm.layers.shifts import earlier
from kilnlm.settings import Settings

REACH = 2  # how many earlier tokens it sees


class ShortConv(nn.Module):
    def __init__(self, cfg: Settings, layer_index: int) -> None:
        super().__init__()
        self.taps = nn.ParameterList(torch.zeros(cfg.d_model) for _ in range(REACH))
        self.extra_flops = 6 * REACH * cfg.d_model

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return x + sum(tap * past for tap, past in zip(self.taps, earlier(x, REACH, context), strict=True))
