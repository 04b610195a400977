"""What a layer is told beside its input, and how it hands back losses and numbers. Shape letters are in models.py."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kilnlm.messages import UserError

TAKEN = ("loss", "ppl")  # train/loss and train/ppl


class LayerMetric(NamedTuple):
    name: str
    values: Tensor  # [B]
    weight: float | Tensor | None  # None is only logged


class KVCache(dict[str, Any]):
    """A block's state while decoding: its mixer's dict, its other layers', and room for attention's keys and values."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.of_parts: dict[str, dict[str, Any]] = {}

    def extend(self, k: Tensor, v: Tensor) -> Tensor:
        if not self.length:
            self.store = k.new_empty(2, *k.shape[:2], self.capacity, k.size(3))  # [2, B, H, T, K]
        self.store[..., self.length : self.length + k.size(2), :] = torch.stack((k, v))
        self.length += k.size(2)
        return self.store[..., : self.length, :]


class Context:
    """One block's, for one forward pass."""

    def __init__(self, tokens: Any, positions: Any, rope: tuple[Tensor, Tensor], mask: Any, cache: Any = None) -> None:
        self.tokens: Tensor = tokens  # [B, T]
        self.positions: Tensor = positions  # [B, T]; where it returns to 0, a document starts
        self.rope, self.mask = rope, mask  # as attention needs them
        self.cache = cache  # this layer's own dict while decoding, else None
        self.notes: list[LayerMetric] = []
        self.shared: dict[str, Tensor] = {}  # what the addons at the embedding have left for later layers
        self.head: Any = None  # [V, D], for the addons at the head

    def add_loss(self, name: str, values: Tensor, weight: float | Tensor) -> None:
        """Train on one value for each row. Summed over layers, their mean is logged as train/<name>."""
        self.notes.append(LayerMetric(name, self._checked(name, values), weight))

    def log(self, name: str, values: Tensor) -> None:
        """Log one value for each row. Averaged over layers, their mean is train/<name>."""
        self.notes.append(LayerMetric(name, self._checked(name, values).detach(), None))

    def for_block(self, cache: KVCache | None) -> "Context":
        """Each block has its own notes, so that one compiled graph serves them all."""
        other = copy.copy(self)
        other.cache, other.notes = cache, []
        return other

    def for_part(self, name: str) -> "Context":
        """The same, with the cache of another of the block's layers."""
        if self.cache is None:
            return self
        other = copy.copy(self)
        other.cache = self.cache.of_parts.setdefault(name, {})
        return other

    def _checked(self, name: str, values: Tensor) -> Tensor:
        if name in TAKEN:
            raise UserError(f"train/{name} is kilnlm's own: give the layer's number another name")
        if not isinstance(values, Tensor) or values.shape != self.tokens.shape[:1]:
            found = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise UserError(
                f"{name} needs one value for each row, [B], so that any split of a batch agrees; not {found}"
            )
        return values.float()


def or_rope_and_mask(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Lets `forward(x, context)` also be called as `forward(x, rope, mask, cache)`, without a model around it."""

    def either(self: Any, x: Tensor, rope: Any = None, mask: Any = None, cache: Any = None, context: Any = None) -> Any:
        if context is None:
            context = rope if isinstance(rope, Context) else Context(None, None, rope, mask, cache)
        return forward(self, x, context)

    return either
