"""Shift a tensor along the sequence, for layers that look a few tokens back. This also works while decoding."""

import torch
from torch import Tensor

from kilnlm.layers.context import Context


def earlier(x: Tensor, reach: int, context: Context) -> list[Tensor]:
    """Copies of x, which is [B, T, ...], delayed by 1 to `reach` tokens, with zeros before a document's start."""
    past = (context.cache or {}).get("past")
    padded = torch.cat([x.new_zeros(len(x), reach, *x.shape[2:]) if past is None else past, x], dim=1)
    if context.cache is not None:
        context.cache["past"] = padded[:, -reach:]
    positions = context.positions.view(*x.shape[:2], *[1] * (x.ndim - 2))
    return [padded[:, reach - back :][:, : x.size(1)] * (positions >= back) for back in range(1, reach + 1)]
