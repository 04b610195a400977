"""Mixture-of-Memories (Du et al., 2025): a DeltaNet whose tokens also write and read a few of n_memories more states.

The delta rule of a memory runs only on the tokens that chose it, in shapes that don't depend on the routing.
Its keys and values are projected for every token, because they are convolved along the whole row, where the paper's
code convolves each memory's own tokens. M counts the memories with the shared one.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from kilnlm.layers.context import Context
from kilnlm.layers.delta_rule import CHUNK, ERASE
from kilnlm.layers.deltanet import DeltaNet, Writer
from kilnlm.layers.router import Router
from kilnlm.settings import Settings, mixer_of_each_layer


class MixtureOfMemories(DeltaNet):
    def __init__(self, cfg: Settings, layer_index: int = 0) -> None:
        super().__init__(cfg, layer_index)  # Its own state is the shared memory.
        self.memories = nn.ModuleList(Writer(cfg) for _ in range(cfg.n_memories))
        n_routers = max(mixer_of_each_layer(cfg).count("mom"), 1)
        self.router = Router(cfg, "memory", cfg.n_memories, cfg.memories_per_token, n_routers)
        self.idle_params = (cfg.n_memories - cfg.memories_per_token) * sum(p.numel() for p in self.writer.parameters())
        self.extra_flops *= 1 + cfg.memories_per_token

    def forward(self, x: Tensor, context: Context) -> Tensor:
        weights, chosen = self.router.choose(x, context)
        # Memory 0 is the shared one, which every token uses in full.
        weights, chosen = F.pad(weights, (1, 0), value=1), F.pad(chosen + 1, (1, 0))
        routed = chosen.new_zeros(*x.shape[:2], 1 + len(self.memories)).scatter(-1, chosen, 1)  # [B, T, M]
        recall = self.recall_chosen if context.cache is None else self.recall_all

        def read(x: Tensor) -> Tensor:
            return recall(self.project(x, context, [self.writer, *self.memories]), chosen, routed, context)

        # The elementwise results are half of the layer's memory, and compiled GPU code computes them again cheaply.
        recompute = torch.compiler.is_compiling() and x.is_cuda and context.cache is None and not self.uses_kernels(x)
        y = checkpoint(read, x, use_reentrant=False, context_fn=saving_only_products) if recompute else read(x)
        return self.output((weights[..., None, None] * y).sum(2), x)

    def recall_all(self, inputs: Sequence[Tensor], chosen: Tensor, routed: Tensor, context: Context) -> Tensor:
        """What each token reads from each memory that it chose, as [B, T, choices, H, K].

        Decoding needs the last state of every memory. So each runs on every token, and ignores those not routed to it.
        """
        q, k, v, beta, g = inputs
        beta, g = beta * routed[..., None], g * routed[..., None]
        g = g.masked_fill(context.positions[..., None, None] == 0, ERASE)
        return take(self.recall(q, k, v, beta, g, context.cache), chosen, dim=2)

    def recall_chosen(self, inputs: Sequence[Tensor], chosen: Tensor, routed: Tensor, context: Context) -> Tensor:
        """The same, from one long sequence for each row: the tokens of memory 0, then those of memory 1, and so on."""
        rows, length, n_states = routed.shape
        chunk = min(CHUNK, length)
        places, total = places_by_memory(chosen, routed, chunk)

        def lined_up(values: Tensor) -> Tensor:
            """From a number for each choice to one for each place in the sequence. The padding gets 0."""
            return values.new_zeros(rows, total).scatter(1, places, values.flatten(1))

        # The padding repeats the row's first input. Nothing reads its outputs, and the state is erased after it.
        sources = lined_up(torch.arange(length, device=chosen.device)[:, None] * n_states + chosen)
        q, k, v, beta, g = (take(part.flatten(1, 2), sources, dim=1) for part in inputs)
        documents = 1 + (context.positions == 0).cumsum(1)
        owners = lined_up(documents[..., None] * n_states + chosen)  # one number for each memory in each document
        g = g.masked_fill((owners != owners.roll(1, dims=1))[..., None], ERASE)
        return take(self.recall(q, k, v, beta, g, None, chunk), places, dim=1).unflatten(1, (length, -1))


def saving_only_products() -> tuple[Any, Any]:
    aten = torch.ops.aten
    products = (aten.mm, aten.bmm, aten.linalg_solve_triangular, torch.ops.kilnlm.carry)
    return create_selective_checkpoint_contexts([product.default for product in products])


def places_by_memory(chosen: Tensor, routed: Tensor, chunk: int) -> tuple[Tensor, int]:
    """The place of each choice in its row's sequence, [B, T * choices], and a length that suffices for any routing.

    Each memory starts a new chunk. Otherwise later tokens would move the chunks' edges, and so change how the outputs
    of earlier tokens are rounded.
    """
    _, length, n_states = routed.shape
    so_far = routed.cumsum(1)
    room = (so_far[:, -1:] + chunk - 1) // chunk * chunk
    places = (room.cumsum(2) - room + so_far - 1).gather(2, chosen).flatten(1)
    n_chunks = min((places.size(1) + n_states * (chunk - 1)) // chunk, n_states * math.ceil(length / chunk))
    return places, n_chunks * chunk


def take(x: Tensor, index: Tensor, dim: int) -> Tensor:
    """`gather`, with an index that lacks the dimensions after `dim`."""
    trailing = x.shape[dim + 1 :]
    return x.gather(dim, index.view(*index.shape, *[1] * len(trailing)).expand(*index.shape, *trailing))
