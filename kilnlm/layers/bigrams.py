"""A table with a row for each hash of two neighbouring tokens, added to the input of every block."""

import torch
from torch import Tensor, nn

from kilnlm.layers.context import Context
from kilnlm.layers.shifts import earlier
from kilnlm.settings import Settings


class BigramTable(nn.Module):
    def __init__(self, cfg: Settings, layer_index: int) -> None:
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.zeros(cfg.bigram_rows, cfg.d_model), freeze=False)
        self.table.peak_lr = cfg.table_lr

    def forward(self, x: Tensor, context: Context) -> Tensor:
        (before,) = earlier(context.tokens + 1, 1, context)  # 0 stands for a document's start.
        context.shared["bigrams"] = self.table((36313 * context.tokens ^ 27191 * before) % self.table.num_embeddings)
        return x


class AddBigrams(nn.Module):
    def __init__(self, cfg: Settings, layer_index: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((1,), 0.1))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return x + self.weight * context.shared["bigrams"]
