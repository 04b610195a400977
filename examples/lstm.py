"""A whole model that is no transformer: residual LSTM layers, with one matrix as the embedding and the head.

kilnlm train plugins=examples/lstm.py model=lstm
"""

import torch
from torch import nn

import kilnlm

kilnlm.setting("lstm_width", 128, "the width of the embedding and of each layer", model=True, low=1)
kilnlm.setting("lstm_layers", 2, "the number of layers", model=True, low=1)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.lstm = nn.LSTM(width, width, batch_first=True)

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):  # Many CPUs have no LSTM kernel for bfloat16.
            return x + self.lstm(self.norm(x))[0]


@kilnlm.model("lstm")
class Model(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.embedding = nn.Embedding(cfg.vocab_size, cfg.lstm_width)
        # FSDP2 and activation checkpointing cut the model at the list that is named `blocks`.
        self.blocks = nn.ModuleList(Layer(cfg.lstm_width) for _ in range(cfg.lstm_layers))
        self.norm = nn.LayerNorm(cfg.lstm_width)
        self.head = nn.Linear(cfg.lstm_width, cfg.vocab_size, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, tokens, context):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
