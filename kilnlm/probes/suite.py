"""The full list of probes, which `kilnlm check` runs."""

from collections.abc import Callable
from typing import Any

import torch

from data import Batch
from engine import TorchEngine
from kilnlm.inference.decoding import cache_problem
from kilnlm.layers.language_model import LanguageModel
from kilnlm.probes.leaks import causality_probes, leak_probes
from kilnlm.probes.roles import find_roles
from kilnlm.probes.runner import MAX_LENGTH, Probe, ProbeSize, affordable_length, supported_size, without_zeros
from kilnlm.probes.updates import (
    depends_on_earlier_passes,
    depends_on_split,
    gradients,
    resumes_differently,
    without_gradient,
)
from kilnlm.resolve import Resolved
from torch_utils import World

ROWS = 4  # in each batch
BATCHES = 16
CPU_FLOPS = 1e10  # for the forward pass of one row, in the probes that train


def all_probes(
    build: Callable[[Resolved], LanguageModel], cfg: Resolved, world: World, batches: list[Batch]
) -> list[Probe]:
    """`build` makes a new model, and `batches` are BATCHES batches of ROWS rows."""
    model: Any = build(cfg.replace(dropout=0.0)).to(world.device)  # Dropout's noise would hide small differences.
    length = affordable_length(model, world, CPU_FLOPS)
    if hasattr(model, "looks_ahead"):  # It is a Hugging Face model.
        probes = causality_probes(model, model.looks_ahead, model.crosses_documents)
        harmless_because = "the architecture is built that way"
    else:
        model = without_zeros(model)
        probes = leak_probes(model, min(cfg.seq_len, MAX_LENGTH), world)
        harmless_because = ""
    model.step = cfg.steps_budget // 2  # A layer that follows context.step may be switched off at step 0.

    def forward_and_backward(size: ProbeSize) -> None:
        with size.autocast(world.device):
            gradients(model, [shortened(batches[0], size.length)])

    size = supported_size(forward_and_backward, length, cfg.seq_len, world)
    batches = [shortened(batch, size.length) for batch in batches]

    def cache() -> str | None:
        return cache_problem(model.eval(), min(cfg.seq_len, 4 * length))

    def all_get_gradients() -> str | None:
        with size.autocast(world.device):
            return without_gradient(model, batches)

    def batch_split() -> str | None:
        with size.autocast(world.device):
            return depends_on_earlier_passes(model, batches[0]) or depends_on_split(model, batches[0])

    def new_engine() -> TorchEngine:
        eager = cfg.replace(torch_compile=False)
        # In float16 the first updates are skipped while the loss scale settles, which would leave nothing to compare.
        fresh: Any = build(eager)
        if not hasattr(fresh, "looks_ahead"):
            find_roles(fresh, fresh, world)
        return TorchEngine(fresh, eager, World(world.device) if world.dtype == torch.float16 else world)

    if model.causal:
        probes.append(Probe("cache", cache, harmless_because="generate goes without it"))
    return [
        *probes,
        Probe("gradients", all_get_gradients, harmless_because=harmless_because),
        Probe("batch split", batch_split, harmless_because=harmless_because),
        # Not under autocast: even a disabled one would keep the engine's cast weights from one update to the next.
        Probe("resume", lambda: resumes_differently(new_engine, batches)),
    ]


def shortened(batch: Batch, length: int) -> Batch:
    positions = None if batch.positions is None else batch.positions[:, :length].contiguous()
    return Batch(batch.inputs[:, :length].contiguous(), batch.targets[:, :length].contiguous(), positions)
