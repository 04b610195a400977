"""How the blocks of a transformer are divided into compiled graphs. Blocks of one kind always share their code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kilnlm.layers.context import Context

# From this width on, a block's arithmetic hides the time that Python takes to call it. Separate graphs then do better,
# since each block's gradients are released as soon as they are computed.
NARROW_BELOW = 512


def compiled_in_halves(block: Any) -> Callable[[Tensor, Context], Tensor]:
    """In a graph of the whole block, torch's CUDA kernels for the norms' backward passes would move 60% more bytes."""
    add_mixer, add_mlp = (torch.compile(half, dynamic=False) for half in (block.add_mixer, block.add_mlp))
    return functools.wraps(block.forward)(lambda x, context: add_mlp(add_mixer(x, context), context))


def compiled_in_one_graph(run_blocks: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """One call for all blocks, in which each is a region that is compiled only once.

    A region can't break the graph or change Python objects. If a block does, each one is called by itself.
    """
    call_as_region = torch.compiler.nested_compile_region(lambda block, x, context: block(x, context))
    in_one_graph = torch.compile(functools.partial(run_blocks, call=call_as_region), dynamic=False, fullgraph=True)

    def run(x: Tensor, context: Context, caches: Any) -> Tensor:
        nonlocal in_one_graph
        if torch.is_grad_enabled():
            try:
                return in_one_graph(x, context, caches)
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit):
                in_one_graph = run_blocks  # These are raised while tracing, so nothing has run yet.
        return run_blocks(x, context, caches)

    return run
