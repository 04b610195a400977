"""nanoGPT's recipe for a CPU, written from its description: python nanogpt_recipe.py TEXT SEED

A character-level GPT-2 without biases. The last tenth of the text is held out, and the only output is its loss.
The periodic evaluations and checkpoints of the original are left out, in its favour.
"""

import math
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

LAYERS, HEADS, WIDTH, CONTEXT, ROWS, STEPS, WARM_UP = 4, 4, 128, 64, 12, 2000, 100


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv, self.mix_out = nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.widen, self.mlp_out = nn.Linear(WIDTH, 4 * WIDTH, False), nn.Linear(4 * WIDTH, WIDTH, False)

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix_out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.widen(self.norms[1](x))))


class Model(nn.Module):
    def __init__(self, n_symbols):
        super().__init__()
        self.symbols, self.places = nn.Embedding(n_symbols, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.body = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        for name, param in self.named_parameters():
            if param.ndim == 2:
                nn.init.normal_(param, std=0.02 / math.sqrt(2 * LAYERS) if "_out" in name else 0.02)

    def forward(self, rows):
        logits = self.body(self.symbols(rows[:, :-1]) + self.places.weight) @ self.symbols.weight.T
        return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def main(path, seed):
    torch.manual_seed(int(seed))
    symbols, ids = np.unique(np.fromfile(path, np.uint8), return_inverse=True)
    train, valid = torch.from_numpy(ids).tensor_split([len(ids) * 9 // 10])
    model = Model(len(symbols))
    groups = [
        {"params": [param for param in model.parameters() if param.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer, windows = torch.optim.AdamW(groups, betas=(0.9, 0.99)), train.unfold(0, CONTEXT + 1, 1)
    for step in range(STEPS):
        cosine = (1 + math.cos(math.pi * (step - WARM_UP) / (STEPS - WARM_UP))) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / WARM_UP if step < WARM_UP else 1e-4 + 9e-4 * cosine
        model(windows[torch.randint(len(windows), (ROWS,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    rows = valid.unfold(0, CONTEXT + 1, CONTEXT)
    with torch.no_grad():
        print(sum(model(part).item() * len(part) for part in rows.split(64)) / len(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
