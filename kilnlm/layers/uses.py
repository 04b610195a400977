"""Having two dimensions doesn't make a parameter a matrix: its use does. This finds the uses in a forward pass."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.layers.roles import slot_of

PRODUCT = re.compile(r"(Mm|Bmm|Addmm|Baddbmm|Addbmm|Mv|Addmv|Linear|Matmul|Conv|Grouped|Trilinear|ScaledDot|Cdist)")


def elementwise_slots(model: nn.Module, forward: Callable[[], Tensor]) -> set[tuple[str, str]]:
    """Of the parameters with several dimensions, those that only ever scale or shift: a decay, a table of biases."""
    doubtful = {
        param: slot_of(module, leaf)
        for module in model.modules()
        if not isinstance(module, nn.Linear | nn.Embedding | nn.modules.conv._ConvNd)
        for leaf, param in module.named_parameters(recurse=False)
        if param.ndim > 1 and param.requires_grad
    }
    if not doubtful:
        return set()
    with torch.enable_grad():
        root = forward().grad_fn
    reached, multiplied = set(), set()
    sources: dict[Any, set[tuple[str, str]] | None] = {}  # None where a node's value depends on the tokens
    for node in _inputs_first(root):
        found = [sources[child] for child, _ in node.next_functions if child]
        if hasattr(node, "variable"):
            sources[node] = {doubtful[node.variable]} if node.variable in doubtful else set()
            reached |= sources[node] or set()
            continue
        own = set().union(*filter(None, found))
        # What a layer's own kernel does with a weight can't be seen, so that stays a matrix.
        if PRODUCT.match(type(node).__name__) or isinstance(node, torch.autograd.function.BackwardCFunction):
            multiplied |= own
        sources[node] = None if None in found or "Embedding" in node.name() else own
    exempt = {slot for param, slot in doubtful.items() if getattr(param, "_no_weight_decay", False)}  # Mamba's own mark
    return reached - multiplied | exempt


def _inputs_first(root: Any) -> list[Any]:
    order, seen, stack = [], set(), [(root, False)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node and node not in seen:
            seen.add(node)
            stack += [(node, True), *((child, False) for child, _ in node.next_functions)]
    return order
