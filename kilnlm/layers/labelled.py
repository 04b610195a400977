"""The head and the loss for data with `labels`, where most tokens may not be scored."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm.layers.loss import IGNORE, head_loss
from torch_utils import World, all_sum

CHUNK = 1024  # tokens whose logits are held at a time


class LabelledHead:
    """A model's `loss_fn` that applies the head to the scored tokens only. In validation it also measures accuracy."""

    def __init__(self) -> None:
        self.hits: Tensor | int = 0
        self.scored: Tensor | int = 0

    def __call__(self, hidden: Tensor, weight: Tensor, targets: Tensor, compiled: bool = False) -> Tensor:
        hidden, targets = hidden[targets != IGNORE], targets[targets != IGNORE]
        if not torch.is_grad_enabled():
            for part, wanted in zip(hidden.split(CHUNK), targets.split(CHUNK), strict=True):
                self.count(F.linear(part, weight), wanted)
        return head_loss(hidden, weight, targets)  # Not compiled, since the shapes differ from batch to batch.

    def count(self, logits: Tensor, targets: Tensor) -> None:
        self.hits = self.hits + (logits.argmax(-1) == targets).sum()
        self.scored = self.scored + (targets != IGNORE).sum()

    def accuracy(self, world: World) -> float:
        """The share of scored targets that were the most likely token. Every rank must call this."""
        hits, scored = all_sum([int(self.hits), int(self.scored)], world)
        return hits / scored
