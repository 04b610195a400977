"""parallel=fsdp: sharding a model's weights, gradients and optimizer state among the ranks with FSDP2."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from kilnlm.layers.roles import Linear, RMSNorm
from kilnlm.messages import UserError, first_line
from torch_utils import COLLECTIVE_TIMEOUT, World


def shard(model: nn.Module, blocks: Iterable[nn.Module], world: World, within_node: bool, keep: bool = False) -> int:
    """Each block is sharded before the next is asked for. Returns how many consecutive ranks share one copy."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    size = int(os.environ.get("LOCAL_WORLD_SIZE", world.size)) if within_node else world.size
    mesh = init_device_mesh(world.device.type, (world.size // size, size), mesh_dim_names=("replicate", "shard"))
    for group in mesh.get_all_groups():  # They would have the backend's default, which is 10 minutes under NCCL.
        torch.distributed.distributed_c10d._set_pg_timeout(COLLECTIVE_TIMEOUT, group)
    separate = (block for block, alone in zip(blocks, _can_stand_alone(model), strict=True) if alone)
    for module in itertools.chain(separate, [model]):
        if hasattr(module, "reshard"):  # This block runs several times, and has been sharded already.
            continue
        # Casting the inputs too would make the residual stream bfloat16.
        half = world.dtype == torch.bfloat16 and module is not model and _has_only_products_and_norms(module)
        policy = MixedPrecisionPolicy(torch.bfloat16 if half else None, torch.float32, cast_forward_inputs=False)
        options: dict[str, Any] = {"mp_policy": policy} | ({"reshard_after_forward": False} if keep else {})
        try:
            fully_shard(module, mesh=mesh if size < world.size else mesh["shard"], **options)
        except (ValueError, NotImplementedError) as error:
            raise UserError(f"parallel=fsdp can't shard this model: {first_line(error)}") from None
    return size


def _has_only_products_and_norms(block: nn.Module) -> bool:
    """Autocast rounds those matrices anyway. Any other parameter, such as a decay rate, may need its precision."""
    owners = (module for module in block.modules() if list(module.parameters(recurse=False)))
    return all(isinstance(module, Linear | RMSNorm) and not hasattr(module, "needs_float32") for module in owners)


def _can_stand_alone(model: Any) -> list[bool]:
    """For each block, whether no other part of the model has one of its parameters. Those are sharded separately."""
    places = Counter(param for _, param in model.named_parameters(remove_duplicate=False))
    repeats = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    alone = []
    for block in model.layers:
        own = Counter(param for _, param in block.named_parameters(remove_duplicate=False))
        alone.append(all(places[param] == count * repeats[block] for param, count in own.items()))
    return alone


def reshard(model: Any) -> None:
    """Free the weights that a forward pass has gathered."""
    for module in (*model.layers, model):
        if hasattr(module, "reshard"):
            module.reshard()
