"""Sliding-window attention: a token sees itself and the attention_window - 1 tokens before it.

Compiled on CUDA it uses flex_attention, which skips the masked keys. Elsewhere the row is cut into N blocks of W
tokens, and each block attends to itself and to the few before it that the window reaches, so nothing is T by T.
The other shape letters are in models.py.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

from kilnlm.layers.attention_kernels import FLEX_MIN_HEAD_DIM, document_mask
from kilnlm.layers.context import Context
from kilnlm.settings import Settings
from models import Attention

BLOCKS_PER_WINDOW = 4  # With more, fewer masked keys are computed, but each key is copied more often.
MIN_BLOCK = 64


class Window(Attention):
    reads_mask = False

    def __init__(self, cfg: Settings, layer_index: int = 0) -> None:
        super().__init__(cfg, layer_index)
        self.window = cfg.attention_window
        self.extra_flops = 12 * cfg.d_model * min(self.window, cfg.seq_len)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        cache = context.cache
        if cache is not None:  # Decoding keeps only the last window of keys and values.
            past, seen = cache.get("seen"), torch.stack((k, v))
            cache["seen"] = (seen if past is None else torch.cat((past, seen), dim=3))[:, :, :, -self.window :]
            if past is not None:
                k, v = cache["seen"]
                return F.scaled_dot_product_attention(q, k, v, enable_gqa=self.grouped)

        rows, heads, length, _ = q.shape
        index = torch.arange(length, device=q.device)
        reach = context.positions.minimum(index).clamp(max=self.window - 1)  # how far back each query may look
        if q.is_cuda and torch.compiler.is_compiling() and self.head_dim >= FLEX_MIN_HEAD_DIM:
            mask: Any = document_mask(reach, block_sparse=True)
            return flex_attention(q, k, v, block_mask=mask, enable_gqa=self.grouped)

        window = min(self.window, length)
        size = max(math.ceil(window / BLOCKS_PER_WINDOW), min(window, MIN_BLOCK))
        padding = -length % size

        def blocks(x: Tensor) -> Tensor:
            x = x.repeat_interleave(heads // x.size(1), dim=1) if x.size(1) < heads else x
            return F.pad(x, (0, 0, 0, padding)).unflatten(2, (-1, size)).transpose(1, 2)  # [B, N, H, W, K]

        q, k, v = map(blocks, (q, k, v))
        n_earlier = min(math.ceil((window - 1) / size), q.size(1) - 1)
        k, v = (torch.cat([x.roll(shift, dims=1) for shift in range(n_earlier, -1, -1)], dim=3) for x in (k, v))

        # `back` is how far a key lies before its query.
        reach = F.pad(reach, (0, padding)).view(-1, 1, size, 1)
        back = index[:size, None] + torch.arange(k.size(3) - size, -size, -1, device=q.device)
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, (back >= 0) & (back <= reach))
        return y.unflatten(0, (rows, -1)).transpose(1, 2).flatten(2, 3)[:, :, :length]
