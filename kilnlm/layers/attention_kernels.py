"""The special cases of `models.Attention`: packed documents, grouped heads on CUDA, and short rows on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

from kilnlm.layers.context import Mask

BAND = 128  # queries that banded_attention takes at a time
MAX_BANDED_LENGTH = 512
FLEX_MIN_HEAD_DIM = 16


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
    """A mask of floats, such as ALiBi's biases, or one for keys that a subclass has added, is left to SDPA."""
    length = q.size(2)
    plain_mask = mask is None or (mask.dtype == torch.bool and mask.shape[-2:] == (length, length))
    is_faster = q.dtype == torch.bfloat16 or (q.dtype == torch.float32 and length > BAND)
    return plain_mask and is_faster and q.is_cpu and length <= MAX_BANDED_LENGTH


def banded_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Attention on one band of queries at a time, which skips the keys after the band's end.

    On a CPU, SDPA skips keys only in blocks of 512, so in a short row it computes every score that the mask hides.
    """
    length = q.size(2)
    if mask is None:
        mask = torch.ones(length, length, dtype=torch.bool).tril()
    group = q.size(1) // k.size(1)
    if group > 1:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    attend = plain_attention if q.dtype == torch.bfloat16 else F.scaled_dot_product_attention
    bands = []
    for start in range(0, length, BAND):
        end = start + BAND
        bands.append(attend(q[:, :, start:end], k[:, :, :end], v[:, :, :end], mask[..., start:end, :end]))
    return torch.cat(bands, dim=2)


def plain_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """On a CPU in bfloat16 this is faster than SDPA. It keeps its scores, so it only suits short rows."""
    scores = (q * q.size(3) ** -0.5) @ k.mT
    return scores.masked_fill_(~mask, -torch.inf).softmax(-1) @ v
