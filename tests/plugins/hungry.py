"""An MLP that takes much memory for each row and little time, and a callback that leaves a file."""

from pathlib import Path

import torch
from torch import nn

import kilnlm

ROW_BYTES = 8 << 20


class Hoard(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        # One large block would fragment the heap by chance, and so by more than a test can allow for.
        ctx.save_for_backward(*(x.new_ones(ROW_BYTES // 8 // x.element_size()) for _ in range(8 * len(x))))
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


@kilnlm.mlp("hungry")
class Hungry(nn.Linear):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg.d_model, cfg.d_model)

    def forward(self, x, context):
        return Hoard.apply(super().forward(x))


@kilnlm.callback("tally")
class Tally:
    def __init__(self, cfg, model):
        self.path = Path(cfg.out_dir).parent / f"{cfg.exp_name}.tally"

    def after_update(self, step, optimizers):
        with self.path.open("a") as file:
            file.write("|")
