"""The order of plainLM's random samplers, so that a branch of its run replays no row."""

import functools
from typing import Any

import torch


@functools.lru_cache(1)
def plainlm_order(n_rows: int, seed: int, ranks: int) -> Any:
    """With several ranks, each has a contiguous range of the rows, and all shuffle theirs in the same way."""
    each = n_rows // ranks
    order = torch.randperm(each, generator=torch.Generator().manual_seed(seed))
    dealt = (order[:, None] + each * torch.arange(ranks)).flatten()
    return torch.cat([dealt, torch.arange(each * ranks, n_rows)])
