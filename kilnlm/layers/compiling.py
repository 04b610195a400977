"""How the blocks of a transformer are divided into compiled graphs. Blocks of one kind always share their code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kilnlm.layers.context import Context
from kilnlm.resolve import Resolved

# Below this many tokens in a micro-batch times d_model squared, calling a block takes about as long as running it.
LITTLE_WORK = {"cuda": 1 << 33, "cpu": 1 << 20}
BLOCKS_PER_GROUP = 4


def suits_groups(cfg: Resolved, device: torch.device) -> bool:
    """They take a few seconds longer to compile than single blocks."""
    work = cfg.micro_batch_size * cfg.seq_len * cfg.d_model**2
    # DDP, FSDP2, checkpointing and a callback's hooks all act between the blocks.
    needs_separate_calls = torch.distributed.is_initialized() or cfg.activation_checkpointing or cfg.callbacks
    return work < LITTLE_WORK.get(device.type, 0) and cfg.n_layers > 1 and not needs_separate_calls


def compiled_in_halves(block: Any) -> Callable[[Tensor, Context], Tensor]:
    """In a graph of the whole block, torch's CUDA kernels for the norms' backward passes would move 60% more bytes."""
    add_mixer, add_mlp = (torch.compile(half, dynamic=False) for half in (block.add_mixer, block.add_mlp))
    return functools.wraps(block.forward)(lambda x, context: add_mlp(add_mixer(x, context), context))


def compiled_in_groups(run_blocks: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Several blocks in each call. A group that breaks the graph falls back to its blocks' own graphs.

    `torch.compiler.nested_compile_region` would need only one call, but in torch 2.13 it gives wrong gradients here.
    """
    compiled = torch.compile(run_blocks, dynamic=False)

    def run(blocks: list[Any], x: Tensor, context: Context, caches: Any) -> Tensor:
        if caches or not torch.is_grad_enabled():
            return run_blocks(blocks, x, context, caches)
        for first in range(0, len(blocks), BLOCKS_PER_GROUP):
            group_context = context.for_block(None)
            x = compiled(blocks[first : first + BLOCKS_PER_GROUP], x, group_context, None)
            context.take_metrics(group_context)
        return x

    return run
