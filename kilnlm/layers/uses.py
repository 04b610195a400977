"""Finds out what kind of parameter each one is, from the autograd graph of a forward pass.

A shape can't tell a matrix from a table of biases or of decay rates, which must be trained as a vector: without weight
decay, and never by a matrix optimizer. Nor can it tell the embedding or the head of a plugin's whole model.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.layers.roles import Role, Slot, slot_of

PRODUCT = re.compile(r"(Mm|Bmm|Addmm|Baddbmm|Addbmm|Mv|Addmv|Linear|Matmul|Conv|Grouped|Trilinear|ScaledDot|Cdist)")
LOOKUP = re.compile(r"Embedding|IndexBackward|IndexSelect")


@dataclass
class Uses:
    """Sets of parameters, by what a forward pass does with them."""

    used: set[Tensor] = field(default_factory=set)
    multiplied: set[Tensor] = field(default_factory=set)  # in a matrix product
    multiplied_last: set[Tensor] = field(default_factory=set)  # with no other weight's product on the way to the output
    looked_up: set[Tensor] = field(default_factory=set)


def used_parameters(forward: Callable[[], Tensor]) -> set[Tensor]:
    return _find_uses(forward).used


def elementwise_slots(model: Any, forward: Callable[[], Tensor]) -> set[Slot]:
    """The parameters with several dimensions that `forward` uses only to scale or to shift."""
    has_matrices = nn.Linear | nn.Embedding | nn.modules.conv._ConvNd | nn.RNNBase
    candidates = {
        param: slot_of(module, name)
        for module in model.modules()
        if not isinstance(module, has_matrices)
        for name, param in module.named_parameters(recurse=False)
        if param.ndim > 1 and param.requires_grad
    }
    if not candidates:
        return set()
    uses = _find_uses(forward)
    used = {slot for param, slot in candidates.items() if param in uses.used}
    multiplied = {slot for param, slot in candidates.items() if param in uses.multiplied}
    marked = {slot for param, slot in candidates.items() if getattr(param, "_no_weight_decay", False)}  # as Mamba does
    return (used - multiplied) | marked


def roles_from_use(model: nn.Module, logits: Callable[[], Tensor], vocab_size: int) -> dict[str, Role]:
    """By name, the parameters of a whole model that its forward pass uses as an embedding, a head or a vector.

    A matrix that is both the embedding and the head counts as the embedding, as in kilnlm's transformer.
    """
    uses = _find_uses(logits, LOOKUP)
    # An nn.Embedding is one even if it is only sliced, and torch runs an nn.LSTM as one operation that hides products.
    never_vectors = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.RNNBase))
    known = {param for module in never_vectors for param in module.parameters()}
    roles = {}
    for name, param in model.named_parameters():
        if param in uses.looked_up:
            roles[name] = Role.EMBEDDING
        elif param in uses.multiplied_last and max(param.shape, default=0) >= vocab_size:
            roles[name] = Role.HEAD
        elif param in uses.used and param not in uses.multiplied and param not in known:
            roles[name] = Role.VECTOR
    return roles


def _find_uses(forward: Callable[[], Tensor], lookup: re.Pattern[str] = re.compile("Embedding")) -> Uses:
    with torch.enable_grad():
        output = forward()
    graph, uses = _autograd_graph(output), Uses()
    # The parameters that each node's value is computed from. Nodes that depend on the tokens have no entry.
    made_from: dict[Any, set[Tensor]] = {}
    last_products: dict[Any, set[Tensor]] = {}  # for each node, the weights of the nearest products before it
    for node in TopologicalSorter(graph).static_order():
        last_products[node] = {param for source in graph[node] for param in last_products[source]}
        if hasattr(node, "variable"):  # The node is a parameter.
            made_from[node] = {node.variable}
            uses.used.add(node.variable)
            continue
        params = {param for source in graph[node] for param in made_from.get(source, ())}
        # We can't see what a custom autograd function does with a weight, so it counts as a product.
        if PRODUCT.match(type(node).__name__) or isinstance(node, torch.autograd.function.BackwardCFunction):
            uses.multiplied |= params
            last_products[node] = params or last_products[node]
        # Indexing a stack of matrices chooses among experts, and is no lookup of a token's row.
        if lookup.search(node.name()) and ("Embedding" in node.name() or all(param.ndim < 3 for param in params)):
            uses.looked_up |= params
        elif all(source in made_from for source in graph[node]):
            made_from[node] = params
    uses.multiplied_last = last_products.get(output.grad_fn, set())
    return uses


def _autograd_graph(output: Tensor) -> dict[Any, list[Any]]:
    """Each node that leads to `output`, with the nodes that are its inputs."""
    graph: dict[Any, list[Any]] = {}
    pending = [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in graph:
            graph[node] = [source for source, _ in node.next_functions if source is not None]
            pending += graph[node]
    return graph
