"""Saves and restores the state that a forward pass may change, such as a layer's counters and running means.

Validation uses this to leave no trace in training, and activation checkpointing to run a block twice alike.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from kilnlm.layers.context import Context
from kilnlm.messages import UserError

TORCH_ATTRIBUTES = frozenset(vars(nn.Module())) | {"_flat_weights", "_flat_weight_refs"}  # nn.RNN has the last two.


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """A module's attributes, except torch's: parameters, hooks, a compiled forward and FSDP2's bookkeeping."""
    return {
        key: value
        for key, value in vars(module).items()
        if key not in TORCH_ATTRIBUTES and key != "forward" and not key.startswith("__composable_api")
    }


class Snapshot:
    """The attributes and buffers of some modules as they are now, and the contents of a block's context."""

    def __init__(self, modules: Iterable[nn.Module], context: Context | None = None) -> None:
        self._containers: dict[int, tuple[Any, Any]] = {}  # by id: a list, dict or set, and a shallow copy
        self._tensors: list[tuple[Tensor, Tensor]] = []  # a tensor and a copy
        self._versions: list[tuple[Tensor, int]] = []  # a tensor and its count of changes in place
        for module in modules:
            self._containers[id(module)] = vars(module), dict(vars(module))
            for value in (*own_attributes(module).values(), module._buffers):
                self._keep(value, clone=True)
        if context:  # Its tensors are as large as activations, so copying them would defeat checkpointing.
            self._keep(vars(context), clone=False)

    def restore(self) -> None:
        """Put the old contents back in place, since other objects may refer to the same lists and tensors."""
        if any(tensor._version != version for tensor, version in self._versions):
            raise UserError(
                "a layer changes a tensor of context.shared in place, so activation_checkpointing can't run its "
                "block again. Assign a new tensor, as in shared[name] = shared[name] + x."
            )
        for container, contents in self._containers.values():
            container.clear()
            if isinstance(container, dict | set):
                container.update(contents)
            else:
                container.extend(contents)
        for tensor, values in self._tensors:
            if not torch.equal(tensor, values):
                tensor.data.copy_(values)

    def _keep(self, value: Any, clone: bool) -> None:
        """Remember a value and all that it contains. Without `clone`, a tensor is only watched for changes."""
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            if clone:
                self._tensors.append((value, value.detach().clone()))
            else:
                self._versions.append((value, value._version))
        if not isinstance(value, dict | list | set | deque | tuple) or id(value) in self._containers:
            return
        if not isinstance(value, tuple):
            self._containers[id(value)] = value, copy.copy(value)
        for item in value.values() if isinstance(value, dict) else value:
            self._keep(item, clone)


def checkpointed(block: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call `forward`, which runs `block`, with activation checkpointing.

    The backward pass runs it again, and it must then find context.shared and its own state as they were the first time.
    """
    context = next((value for value in (*arguments, *options.values()) if isinstance(value, Context)), None)
    before = Snapshot(block.modules(), context)
    has_run = False

    def run(*arguments: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return forward(*arguments, **options)
        latest = Snapshot(block.modules(), context)
        before.restore()
        try:
            return forward(*arguments, **options)
        finally:
            latest.restore()

    return checkpoint(run, *arguments, use_reentrant=False)
