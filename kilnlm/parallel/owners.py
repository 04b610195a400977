"""Share work on whole matrices among the ranks: each matrix goes to one owner, and its result comes back."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from torch_utils import is_sharded, local


def owners_of(param: Any) -> Any:
    """The ranks that share one copy of a sharded parameter, or else all."""
    return param.device_mesh.get_group(param.device_mesh.ndim - 1) if is_sharded(param) else dist.group.WORLD


def on_owners(work: Callable[[Tensor], Tensor], matrices: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """`work` maps a stack of whole matrices to one of `dtype`. Returns this rank's part of each result.

    Every rank must call it, with matrices of one shape. It takes one collective, or two if they are sharded.
    """
    group, (rows, columns) = owners_of(matrices[0]), matrices[0].shape
    ranks, each = group.size(), math.ceil(len(matrices) / group.size())
    own = range(len(matrices))[group.rank() * each :][:each]
    results = local(matrices[0]).new_zeros(each, rows, columns, dtype=dtype)
    if not is_sharded(matrices[0]):
        if own:
            results[: len(own)] = work(torch.stack([matrices[index] for index in own]))
        everything = results.new_empty(ranks * each, rows, columns)
        dist.all_gather(list(everything.split(each)), results, group)
        return list(everything[: len(matrices)])

    part = math.ceil(rows / ranks)  # FSDP2 gives each rank so many rows, and the last ranks what is left.
    pieces = local(matrices[0]).new_zeros(ranks * each, part, columns)
    for piece, matrix in zip(pieces, map(local, matrices), strict=False):
        piece[: len(matrix)] = matrix
    wholes = _exchange(pieces, group).unflatten(0, (ranks, each)).transpose(0, 1).flatten(1, 2)
    if own:
        results[: len(own)] = work(wholes[: len(own), :rows])
    pieces = F.pad(results, (0, 0, 0, ranks * part - rows)).unflatten(1, (ranks, part)).transpose(0, 1).flatten(0, 1)
    return list(_exchange(pieces.contiguous(), group)[: len(matrices), : len(local(matrices[0]))])


def _exchange(pieces: Tensor, group: Any) -> Tensor:
    received = torch.empty_like(pieces)
    dist.all_to_all_single(received, pieces, group=group)
    return received
