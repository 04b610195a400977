"""A model's and its optimizers' state as one flat dict of whole tensors, the same for every layout.

Keys are `model.<parameter>`, `optim.<parameter>.<slot>` and `group.<its first parameter>.<counter>`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optim.optimizers import GROUP_STATE, evaluation_weights
from optim.sharding import cut_like, whole

TRAIN_WEIGHT = "train_weight"  # `model.` holds the weights to evaluate; this slot, where they differ, those in training


def own_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with a tied weight once, under its first name."""
    names: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, name)
    return {name: tensor.detach() for tensor, name in names.items()}


def read_state(model: nn.Module, optimizers: list[Optimizer], with_optimizer: bool) -> Iterator[tuple[str, Tensor]]:
    """One at a time, so that a sharded model is never whole on a device. Copy each before taking the next."""
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    with evaluation_weights(optimizers[0]) as train_weights:
        yield from ((f"model.{name}", whole(tensor)) for name, tensor in own_tensors(model).items())
    if not with_optimizer:
        return
    yield from ((f"optim.{names[param]}.{TRAIN_WEIGHT}", whole(weight)) for param, weight in train_weights.items())
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for key in (key for key in GROUP_STATE if key in group):
                yield f"group.{names[group['params'][0]]}.{key}", torch.tensor(group[key], dtype=torch.float64)
            for param in group["params"]:
                slots = optimizer.state.get(param, {}).items()
                yield from (
                    (f"optim.{names[param]}.{slot}", whole(value)) for slot, value in slots if value is not None
                )


def write_state(model: nn.Module, optimizers: list[Optimizer], state: dict[str, Tensor]) -> None:
    """Only moments and counters come from `state`. Rates, betas and decay stay as configured."""
    names = {param: name for name, param in model.named_parameters()}
    with torch.no_grad():
        for name, tensor in own_tensors(model).items():
            tensor.copy_(cut_like(state.get(f"optim.{name}.{TRAIN_WEIGHT}", state[f"model.{name}"]), tensor))
    for optimizer in optimizers:
        moments = {}
        for index, param in enumerate(param for group in optimizer.param_groups for param in group["params"]):
            # Copies, because `state` may be mapped to a file that is later pruned.
            slots = under(state, f"optim.{names[param]}.")
            if slots := {slot: cut_like(value, param).clone() for slot, value in slots.items() if slot != TRAIN_WEIGHT}:
                moments[index] = slots
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        for group in optimizer.param_groups:
            group |= {key: value.item() for key, value in under(state, f"group.{names[group['params'][0]]}.").items()}


def under(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
