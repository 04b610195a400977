"""The state of a model and its optimizers as one flat dict of full tensors, the same for any number of ranks.

`model.<name>` is a weight or buffer, and `optim.<parameter>.<slot>` a tensor of its state. Whatever else an
optimizer's state_dict() has is JSON, as bytes, in `rest.<its first parameter>`, with its tensors in `rest.<same>.<n>`.
`buffer.<name>` is a buffer that the model's own state_dict() leaves out, if training has changed it.
"""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kilnlm.messages import UserError
from kilnlm.optim.optimizers import evaluation_weights, trained_group_keys
from kilnlm.optim.packing import Unpackable, pack, unpack
from torch_utils import full_tensor, shard_like

TRAIN_WEIGHT = "train_weight"  # `model.` holds the weights to evaluate; this slot, where they differ, those in training


class Unsavable(UserError):
    """An optimizer or a layer has state that a checkpoint can't hold."""


def own_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with a tied weight once, under its first name."""
    names: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            raise UserError(f"{name} is a {type(tensor).__name__}, and a layer's state must be tensors: use a buffer")
        names.setdefault(tensor, name)
    return {name: tensor.detach() for tensor, name in names.items()}


def read_state(model: nn.Module, optimizers: list[Optimizer], with_optimizer: bool) -> Iterator[tuple[str, Tensor]]:
    """Yields one tensor at a time, so that a sharded model is never gathered at once. Copy each before the next."""
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    with evaluation_weights(optimizers) as train_weights:
        yield from ((f"model.{name}", full_tensor(tensor)) for name, tensor in own_tensors(model).items())
    if not with_optimizer:
        return
    yield from (
        (f"optim.{names[param]}.{TRAIN_WEIGHT}", full_tensor(weight)) for param, weight in train_weights.items()
    )
    for optimizer in optimizers:
        yield from ((key, full_tensor(tensor.detach())) for key, tensor in optimizer_tensors(optimizer, names).items())


def optimizer_tensors(optimizer: Optimizer, names: dict[Tensor, str]) -> dict[str, Tensor]:
    """Nothing is copied or gathered. Raises a UserError that names what can't be saved."""
    order = [names[param] for group in optimizer.param_groups for param in group["params"]]
    content, nested = dict(optimizer.state_dict()), []
    tensors: dict[str, Tensor] = {}

    def keep(tensor: Tensor) -> Any:
        if tensor in names:
            return {"parameter": names[tensor]}
        nested.append(tensor)
        # Products round differently in another memory layout, such as that of a QR decomposition's result.
        return {"number": len(nested) - 1, "layout": None if tensor.is_contiguous() else tensor.dim_order()}

    if _is_standard(content):
        state, content["state"] = content["state"], {}
        for index, slots in state.items():
            if type(index) is not int or not 0 <= index < len(order) or not isinstance(slots, dict):
                content["state"][index] = slots
                continue
            flat = {slot for slot, value in slots.items() if type(slot) is str and slot != TRAIN_WEIGHT}
            flat = {slot for slot in flat if isinstance(slots[slot], Tensor) and slots[slot] not in names}
            flat = {slot for slot in flat if slots[slot].is_contiguous()}
            tensors |= {f"optim.{order[index]}.{slot}": value for slot, value in slots.items() if slot in flat}
            if others := {slot: value for slot, value in slots.items() if slot not in flat}:
                content["state"][index] = others
        # Only what training has changed, so that a branch's own learning rate, betas and decay apply.
        changed = zip(content["param_groups"], trained_group_keys(optimizer), strict=True)
        content["param_groups"] = [{key: group[key] for key in keys if key in group} for group, keys in changed]
        if len(content) == 2 and not content["state"] and not any(content["param_groups"]):
            return tensors
    try:
        text = json.dumps({"parameters": order, "content": pack(content, "state_dict()", keep)})
    except Unpackable as error:
        raise Unsavable(
            f"the optimizer {type(optimizer).__name__} can't be saved: {error}. Keep its state in tensors, numbers, "
            "text, lists and dicts."
        ) from None
    tensors[f"rest.{order[0]}"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return tensors | {f"rest.{order[0]}.{number}": tensor for number, tensor in enumerate(nested)}


def write_state(model: nn.Module, optimizers: list[Optimizer], state: dict[str, Tensor]) -> None:
    """The inverse of read_state."""
    with torch.no_grad():
        for name, tensor in own_tensors(model).items():
            tensor.copy_(shard_like(state.get(f"optim.{name}.{TRAIN_WEIGHT}", state[f"model.{name}"]), tensor))
    for optimizer in optimizers:
        load_optimizer(optimizer, dict(model.named_parameters()), state)


def load_optimizer(optimizer: Optimizer, params: dict[str, Any], state: dict[str, Tensor]) -> None:
    names = {param: name for name, param in params.items()}
    order = [param for group in optimizer.param_groups for param in group["params"]]
    first = names[order[0]]

    def place(tensor: Tensor, like: Tensor) -> Tensor:
        # A copy, because `state` may be mapped to a file that is later pruned.
        return shard_like(tensor, like).to(like.device, copy=True)

    def fetch(like: Tensor, found: dict[str, Any]) -> Tensor:
        if "parameter" in found:
            return params[found["parameter"]]
        tensor = state[f"rest.{first}.{found['number']}"]
        if found["layout"]:
            tensor = torch.empty_permuted(tensor.shape, found["layout"], dtype=tensor.dtype).copy_(tensor)
        return place(tensor, like)

    def restore(packed: Any, like: Tensor) -> Any:
        return unpack(packed, functools.partial(fetch, like))

    content: dict[str, Any] = {"state": {}, "param_groups": [{} for _ in optimizer.param_groups]}
    if f"rest.{first}" in state:
        saved = json.loads(state[f"rest.{first}"].numpy().tobytes())
        if saved["parameters"] != [names[param] for param in order]:
            raise UserError(
                f"the optimizer {type(optimizer).__name__} was saved with other groups of parameters than it has now"
            )
        content = restore(saved["content"], order[0].new_empty(0))
        for index, slots in dict(saved["content"]["dict"]).get("state", {}).get("dict", []):
            if type(index) is int and 0 <= index < len(order):  # Again, and now sharded like their parameter.
                content["state"][index] = restore(slots, order[index])
    if _is_standard(content):
        for index, param in enumerate(order):
            slots = under(state, f"optim.{names[param]}.")
            if slots := {slot: place(value, param) for slot, value in slots.items() if slot != TRAIN_WEIGHT}:
                content["state"][index] = content["state"].get(index, {}) | slots
        configured = zip(optimizer.state_dict()["param_groups"], content["param_groups"], strict=True)
        content["param_groups"] = [group | saved_group for group, saved_group in configured]
    with _without_casts(optimizer, order):
        optimizer.load_state_dict(content)


@contextlib.contextmanager
def _without_casts(optimizer: Optimizer, order: list[Tensor]) -> Iterator[None]:
    """torch's loader gives all state its parameter's dtype and mangles text, so that is put back right after it."""
    given: dict[Any, Any] = {}

    def put_back(_: Optimizer) -> None:
        for index, param in enumerate(order):
            for slot, value in given.get(index, {}).items():
                optimizer.state[param][slot] = value.cpu() if slot == "step" and _counts_on_cpu(optimizer) else value

    with contextlib.ExitStack() as hooks:
        if hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks"):  # A wrapper may never have run torch's __init__.
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(lambda _, sd: given.update(sd["state"])))
            hooks.enter_context(optimizer.register_load_state_dict_post_hook(put_back, prepend=True))
        yield


def _counts_on_cpu(optimizer: Optimizer) -> bool:
    fused = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
    return type(optimizer).__module__.startswith("torch.") and not fused


def _is_standard(content: dict[str, Any]) -> bool:
    return isinstance(content.get("state"), dict) and isinstance(content.get("param_groups"), list)


def under(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
