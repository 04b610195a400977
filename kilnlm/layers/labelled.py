"""The head and the loss for data with `labels`, where most tokens may not be scored."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm.layers.loss import IGNORE, head_loss
from torch_utils import World, all_sum

CHUNK = 1024


class LabelledHead:
    """Stands in for head_loss. It runs on the scored tokens alone, and in validation counts the right guesses."""

    def __init__(self) -> None:
        self.hits: Tensor | int = 0
        self.scored: Tensor | int = 0

    def __call__(self, hidden: Tensor, weight: Tensor, targets: Tensor, compiled: bool = False) -> Tensor:
        hidden, targets = hidden[targets != IGNORE], targets[targets != IGNORE]
        if not torch.is_grad_enabled():
            for part, wanted in zip(hidden.split(CHUNK), targets.split(CHUNK), strict=True):
                self.count(F.linear(part, weight), wanted)
        return head_loss(hidden, weight, targets)  # not compiled, since every batch has another shape

    def count(self, logits: Tensor, targets: Tensor) -> None:
        self.hits = self.hits + (logits.argmax(-1) == targets).sum()
        self.scored = self.scored + (targets != IGNORE).sum()

    def accuracy(self, world: World) -> float:
        """Every rank must call it."""
        hits, scored = all_sum([int(self.hits), int(self.scored)], world)
        return hits / scored
