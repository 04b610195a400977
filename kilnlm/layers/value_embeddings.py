"""A second embedding of the tokens, which is added to the values of every attention layer."""

import torch
from torch import Tensor, nn

from kilnlm.layers.context import Context
from kilnlm.settings import Settings


class ValueTable(nn.Module):
    def __init__(self, cfg: Settings, layer_index: int) -> None:
        super().__init__()
        assert cfg.vocab_size
        self.table = nn.Embedding(cfg.vocab_size, (cfg.n_kv_heads or cfg.n_heads) * cfg.d_model // cfg.n_heads)
        self.table.peak_lr = cfg.table_lr  # type: ignore[assignment]

    def forward(self, x: Tensor, context: Context) -> Tensor:
        context.shared["values"] = self.table(context.tokens)
        return x


class AddValues(nn.Module):
    def __init__(self, cfg: Settings, layer_index: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((1,), 0.5))

    def forward(self, values: Tensor, context: Context) -> Tensor:
        return (values + self.weight * context.shared["values"]).type_as(values)
