"""The second argument of every layer: what it may read, and where it reports losses and numbers to log.

The shape letters are explained in models.py.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from kilnlm.messages import UserError

Rotation = tuple[Tensor, Tensor]  # RoPE's cosines and sines, [B or 1, T, 1, K / 2]
Mask = Tensor | BlockMask | None  # None means plain causal attention


class LayerMetric(NamedTuple):
    """What a layer passed to `context.add_loss` or `context.log`.

    The tensor must come first. torch.compile reads a tuple up to its first tensor, and would make a graph per name.
    """

    values: Tensor  # [B]
    name: str
    weight: float | Tensor | None  # None if it is only logged


class KVCache(dict[str, Any]):
    """One block's state while decoding. A mixer uses it as a dict, and attention appends its keys and values."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.of_parts: dict[str, KVCache] = {}  # a cache each for the MLP and the addons

    def extend(self, k: Tensor, v: Tensor) -> Tensor:
        """Append keys and values, and return all so far as [2, B, H, T, K]."""
        if not self.length:
            self.store = k.new_empty(2, *k.shape[:2], self.capacity, k.size(3))
        self.store[..., self.length : self.length + k.size(2), :] = torch.stack((k, v))
        self.length += k.size(2)
        return self.store[..., : self.length, :]


class Context:
    """It lasts for one forward pass. docs/hacking.md describes it for the authors of layers."""

    def __init__(self, tokens: Tensor, positions: Tensor, rope: Any, mask: Mask, step: int = 0) -> None:
        self.tokens = tokens  # [B, T]
        self.positions = positions  # [B, T]; a document starts wherever they return to 0
        self.rope: Rotation = rope  # None in a Hugging Face model
        self.mask = mask
        self.packed = False  # whether a Hugging Face model is to be given the positions
        # The number of updates that are done. It is a tensor, so that compiled code needn't be compiled again.
        self.step = torch.full((), step, device=tokens.device)
        self.cache: Any = None  # while decoding, this layer's own dict
        self.shared: dict[str, Tensor] = {}  # tensors that layers leave for later layers
        self.head: Any = None  # the head's matrix, [V, D], for the addons at the head and the objective
        self.head_weight: Any = None  # the same without muP's scale
        self.hidden: Any = None  # the head's input, [B, T, D], for the objective
        self.metrics: list[LayerMetric] = []

    def add_loss(self, name: str, values: Tensor, weight: float | Tensor) -> None:
        """Train on one value for each row. Their mean, summed over the layers, is logged as train/<name>."""
        self.metrics.append(LayerMetric(self._checked(name, values), name, weight))

    def log(self, name: str, values: Tensor) -> None:
        """Log one value for each row. Their mean over the rows and the layers is logged as train/<name>.

        During validation it is logged as valid/<name>.
        """
        self.metrics.append(LayerMetric(self._checked(name, values).detach(), name, None))

    def for_block(self, cache: KVCache | None) -> "Context":
        """A copy for one block. Its metrics start empty, so that one compiled graph serves every block."""
        other = copy.copy(self)
        other.cache = cache
        other.metrics = []
        return other

    def take_metrics(self, block_context: "Context") -> None:
        """Move a block's metrics into this context."""
        self.metrics += block_context.metrics
        block_context.metrics.clear()

    def for_part(self, name: str) -> "Context":
        """The context for a block's MLP or an addon. It differs only while decoding, in having a cache of its own."""
        if self.cache is None:
            return self
        other = copy.copy(self)
        other.cache = self.cache.of_parts.setdefault(name, KVCache(self.cache.capacity))
        return other

    def _checked(self, name: str, values: Tensor) -> Tensor:
        # This must not look at the name, or torch.compile would make one graph for each name.
        if not isinstance(values, Tensor) or values.shape != self.tokens.shape[:1]:
            raise UserError(
                f"{name} needs one value for each row, [B], so that the micro-batch size can't change it; "
                f"it got {describe_value(values)}"
            )
        return values.float()


def describe_value(value: Any) -> str:
    """Say what a layer handed over in place of the tensor that was expected."""
    return f"the shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
