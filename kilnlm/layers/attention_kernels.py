"""The special cases of `models.Attention`: packed documents, grouped heads on CUDA, and bfloat16 on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

from kilnlm.layers.context import Mask

BAND = 128  # queries that banded_attention takes at a time
MAX_BANDED_LENGTH = 512


def document_mask(positions: Tensor, block_sparse: bool) -> Mask:
    """Let each token see back to the start of its document.

    Only the mask's values change from batch to batch, so nothing is compiled again.
    """
    rows, length = positions.shape

    def allowed(row: Tensor, head: Any, query: Tensor, key: Tensor) -> Tensor:
        # flex_attention rounds T up to whole blocks, and asks about those indices too.
        return (key <= query) & (key >= query - positions[row, query.clamp(max=length - 1)])

    if block_sparse:
        return create_block_mask(allowed, rows, None, length, length, positions.device)
    row = torch.arange(rows, device=positions.device)
    index = torch.arange(length, device=positions.device)
    return allowed(row.view(-1, 1, 1, 1), None, index[:, None], index)  # [B, 1, T, T]


def has_grouped_kernel(q: Tensor, mask: Mask) -> bool:
    """Whether SDPA has a fast kernel for grouped heads. Without one it would keep every score in memory.

    On CUDA only flash attention takes them, which needs 16 bits, no mask and an Ampere GPU or later.
    """
    return not q.is_cuda or (mask is None and q.dtype != torch.float32 and torch.cuda.get_device_capability()[0] >= 8)


def suits_bands(q: Tensor, mask: Tensor | None) -> bool:
    """A mask of floats, such as ALiBi's biases, is added to the scores, which only SDPA does."""
    plain_mask = mask is None or mask.dtype == torch.bool
    return plain_mask and q.is_cpu and q.dtype == torch.bfloat16 and q.size(2) <= MAX_BANDED_LENGTH


def banded_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Plain attention on one band of queries at a time, which skips the keys after the band's end.

    On a CPU in bfloat16 this takes half the time of SDPA. It keeps its scores, so it only suits short rows.
    """
    length = q.size(2)
    q = q * q.size(3) ** -0.5
    if mask is None:
        mask = torch.ones(length, length, dtype=torch.bool).tril()
    group = q.size(1) // k.size(1)
    if group > 1:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    bands = []
    for start in range(0, length, BAND):
        end = start + BAND
        scores = q[:, :, start:end] @ k[:, :, :end].mT
        scores.masked_fill_(~mask[..., start:end, :end], -torch.inf)
        bands.append(scores.softmax(-1) @ v[:, :, :end])
    return torch.cat(bands, dim=2)
