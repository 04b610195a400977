"""Runs a model on a few tokens, so that kilnlm/layers/uses.py can find the roles of its parameters."""

from typing import Any

import torch
from torch import Tensor

from kilnlm.layers.uses import elementwise_slots, roles_from_use
from kilnlm.probes.runner import MIN_LENGTH, ProbeSize, run_layers, scratch_copy, supported_size, without_zeros
from models import Transformer
from torch_utils import World


def find_roles(model: Any, probed: Any, world: World) -> None:
    """Record the roles in kilnlm's transformer or a whole model. `probed` is that model, or one with fewer blocks."""
    probed = without_zeros(probed.to(world.device))
    cfg = probed.cfg

    def forward(size: ProbeSize) -> Tensor:
        return run_layers(scratch_copy(probed).train(), torch.arange(size.length) % cfg.vocab_size, None, size)

    def output() -> Tensor:
        return forward(supported_size(forward, min(MIN_LENGTH, cfg.seq_len), cfg.seq_len, world))

    if isinstance(model, Transformer):
        model.elementwise = elementwise_slots(probed, output)
    else:
        with torch.compiler.set_stance("force_eager"):  # A compiled function is a single node in the graph.
            model.found_roles = roles_from_use(probed, output, cfg.vocab_size)
