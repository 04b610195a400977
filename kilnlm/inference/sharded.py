"""Scoring in float32 under FSDP2, which in bfloat16 rounds a block's weights as it gathers them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from kilnlm.parallel.sharding import reshard
from torch_utils import full_tensor


@contextlib.contextmanager
def unrounded_weights(model: Any) -> Iterator[None]:
    """While a block runs, it has weights that were gathered from its shards as they are. Every rank must enter."""
    with contextlib.ExitStack() as hooks:
        if hasattr(model, "reshard"):
            reshard(model)  # Now its parameters are the shards.
            for block in model.layers:
                _add_hooks(block, hooks)
        yield


def _add_hooks(block: nn.Module, hooks: contextlib.ExitStack) -> None:
    shards = {
        (owner, name): shard for owner in block.modules() for name, shard in owner.named_parameters(recurse=False)
    }
    rounded = {}

    def replace(*_: Any) -> None:
        for (owner, name), shard in shards.items():
            if getattr(owner, name).dtype != shard.dtype:
                rounded[owner, name] = getattr(owner, name)
                setattr(owner, name, nn.Parameter(full_tensor(shard), requires_grad=False))

    def put_back(*_: Any) -> None:
        while rounded:
            (owner, name), param = rounded.popitem()
            setattr(owner, name, param)

    # Both run between FSDP2's own hooks, so it never sees the exchange.
    hooks.enter_context(block.register_forward_pre_hook(replace))
    hooks.enter_context(block.register_forward_hook(put_back, prepend=True, always_call=True))
