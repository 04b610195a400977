"""Checks that an optimizer takes the same steps on FSDP2's shards as on full tensors, unless it declares that."""

from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.messages import UserError, first_line
from kilnlm.optim.optimizers import build_optimizer, parameter_groups
from kilnlm.optim.state import load_optimizer, optimizer_tensors
from kilnlm.optim.trials import step_on_stand_ins
from kilnlm.plugins import find
from kilnlm.settings import Settings
from torch_utils import full_tensor, seeded, shard_like

STEPS = 12
TOLERANCE = 0.02  # of the distance that a parameter has moved; matrix optimizers may round to bfloat16


def refuse_wrong_on_shards(model: nn.Module, cfg: Settings) -> None:
    """Every rank must call this. The optimizers are tried on one small tensor for each group of parameters."""
    for name, groups in parameter_groups(model, cfg).items():
        if find("optimizer", name).sharded:
            continue
        start, expected = _train(name, groups, cfg, sharded=False)
        try:
            found = _train(name, groups, cfg, sharded=True)[1]
        except Exception as error:
            raise UserError(f"optim={name} fails on FSDP2's shards: use parallel=ddp ({first_line(error)})") from None
        if any((a - b).norm() > TOLERANCE * (b - c).norm() for a, b, c in zip(found, expected, start, strict=True)):
            raise UserError(f"optim={name} takes other steps on FSDP2's shards than on whole tensors: use parallel=ddp")


def _train(name: str, groups: list[dict[str, Any]], cfg: Settings, sharded: bool) -> tuple[list[Tensor], list[Tensor]]:
    """Return the tensors before and after training. Halfway, the optimizer's state is saved and loaded again."""
    from torch.distributed.tensor import distribute_tensor

    generator, likes = torch.Generator().manual_seed(0), [group["params"][0] for group in groups]
    mesh, placements = likes[0].device_mesh, likes[0].placements
    shapes = [(4 * mesh.size() + 1, *[6] * (like.ndim - 1)) for like in likes]

    def draw(shape: tuple[int, ...]) -> Tensor:
        """The rows differ in scale, so that a shard's statistics differ from the full tensor's."""
        sizes = torch.logspace(-2, -1, shape[0]).view(-1, *[1] * (len(shape) - 1))
        return (torch.randn(shape, generator=generator) * sizes).to(likes[0].device)

    start = [draw(shape) for shape in shapes]
    placed = [
        distribute_tensor(t.clone(), mesh, placements, src_data_rank=None) if sharded else t.clone() for t in start
    ]
    params = {f"stand_in_{index}": nn.Parameter(tensor) for index, tensor in enumerate(placed)}
    small_groups = [
        group | {"params": [param], "names": group["names"][:1]}
        for group, param in zip(groups, params.values(), strict=True)
    ]
    optimizer = build_optimizer(name, small_groups, cfg)
    for step in range(STEPS):
        for param, shape in zip(params.values(), shapes, strict=True):
            param.grad = shard_like(draw(shape), param)
        with seeded(step):
            step_on_stand_ins(optimizer, list(params.values()))
        if step == STEPS // 2:
            state = optimizer_tensors(optimizer, {param: key for key, param in params.items()})
            load_optimizer(
                optimizer, params, {key: full_tensor(tensor.detach()).cpu() for key, tensor in state.items()}
            )
    return start, [full_tensor(param.detach()) for param in params.values()]
