"""Finds the parameters that have several dimensions but aren't matrices, such as a table of biases or decay rates.

They are trained as vectors: without weight decay, and never by a matrix optimizer. A shape can't tell the two kinds
apart, so this looks at the autograd graph of a forward pass to see which parameters reach a matrix product.
"""

import re
from collections.abc import Callable
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.layers.roles import Slot, slot_of
from kilnlm.probes.runner import MIN_LENGTH, ProbeSize, scratch_copy, supported_size, without_zeros
from torch_utils import World

PRODUCT = re.compile(r"(Mm|Bmm|Addmm|Baddbmm|Addbmm|Mv|Addmv|Linear|Matmul|Conv|Grouped|Trilinear|ScaledDot|Cdist)")


def find_elementwise(model: Any, world: World) -> set[Slot]:
    """The value of `model.elementwise` for kilnlm's transformer."""
    model = without_zeros(model.to(world.device))
    cfg = model.cfg

    def forward(size: ProbeSize) -> Tensor:
        ids = torch.arange(size.length, device=world.device)[None] % cfg.vocab_size
        with size.autocast(world.device):
            return scratch_copy(model).train().hidden_states(model.new_context(ids))

    length = min(MIN_LENGTH, cfg.seq_len)
    return elementwise_slots(model, lambda: forward(supported_size(forward, length, cfg.seq_len, world)))


def elementwise_slots(model: nn.Module, forward: Callable[[], Tensor]) -> set[Slot]:
    """The parameters with several dimensions that `forward` uses only to scale or to shift."""
    candidates = {
        param: slot_of(module, name)
        for module in model.modules()
        if not isinstance(module, nn.Linear | nn.Embedding | nn.modules.conv._ConvNd)
        for name, param in module.named_parameters(recurse=False)
        if param.ndim > 1 and param.requires_grad
    }
    if not candidates:
        return set()
    with torch.enable_grad():
        graph = _autograd_graph(forward())

    used: set[Slot] = set()
    multiplied: set[Slot] = set()
    # The candidates that each node's value is computed from. Nodes that depend on the tokens have no entry.
    made_from: dict[Any, set[Slot]] = {}
    for node in TopologicalSorter(graph).static_order():
        if hasattr(node, "variable"):  # The node is a parameter.
            made_from[node] = {candidates[node.variable]} if node.variable in candidates else set()
            used |= made_from[node]
            continue
        slots = {slot for source in graph[node] for slot in made_from.get(source, ())}
        # We can't see what a custom autograd function does with a weight, so it counts as a product.
        if PRODUCT.match(type(node).__name__) or isinstance(node, torch.autograd.function.BackwardCFunction):
            multiplied |= slots
        if "Embedding" not in node.name() and all(source in made_from for source in graph[node]):
            made_from[node] = slots
    marked = {slot for param, slot in candidates.items() if getattr(param, "_no_weight_decay", False)}  # as Mamba does
    return (used - multiplied) | marked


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
