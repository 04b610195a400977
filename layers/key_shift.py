"""Half of each key comes from the token before, so that one layer can find what followed a token last time."""

import torch
from torch import Tensor, nn

from layers.context import Context
from layers.shifts import earlier
from settings.keys import Settings


class KeyShift(nn.Module):
    def __init__(self, cfg: Settings, layer_index: int) -> None:
        super().__init__()
        half = cfg.d_model // cfg.n_heads // 2
        slow = torch.arange(half) >= half // 2  # the channels that the rotary positions hardly turn
        self.register_buffer("shifted", slow.repeat(2 * (cfg.n_kv_heads or cfg.n_heads)), persistent=False)

    def forward(self, keys: Tensor, context: Context) -> Tensor:
        return torch.where(self.get_buffer("shifted"), earlier(keys, 1, context)[0], keys)
