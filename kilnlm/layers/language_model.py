"""The interface through which training, scoring and generation use a model, kilnlm's own or Hugging Face's."""

from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.layers.metrics import LayerMetrics
from kilnlm.layers.roles import Slot
from kilnlm.plugins import find
from kilnlm.resolve import Resolved


class LanguageModel(nn.Module):
    layers: Any  # the blocks, in an nn.ModuleList; FSDP2 shards them one by one
    objective: nn.Module  # from build_objective; its parameters are the model's

    def __init__(self, cfg: Resolved) -> None:
        super().__init__()
        self.cfg = cfg
        self.compiled = False
        self.causal: bool = find("objective", cfg.objective).causal
        self.step = 0  # the number of updates that are done, for context.step
        # Parameters that have several dimensions but are trained as vectors. uses.py finds them.
        self.elementwise: set[Slot] = set()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def head_weight(self) -> Tensor:
        """The matrix that turns hidden states into logits, [V, D]."""
        raise NotImplementedError

    def forward(
        self, inputs: Tensor, targets: Tensor, positions: Tensor | None = None, metrics: LayerMetrics | None = None
    ) -> Tensor:
        """The loss, summed over the scored targets. What the layers log is added to `metrics`.

        With `positions`, a document starts wherever they return to 0, and no token sees an earlier document.
        """
        raise NotImplementedError

    def logits(self, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
        """From ids, [B, T], to logits, [B, T, V]."""
        raise NotImplementedError

    def next_logits(self, ids: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        """The logits after the last id, [B, V], and a cache for the next call. With a cache, only that id is run."""
        raise NotImplementedError

    def compile_parts(self, device: torch.device | None = None) -> None:
        """Compile the model for the device that it will run on."""
        raise NotImplementedError
