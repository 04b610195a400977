"""What each parameter is for, read from the module that owns it. Init, rates and weight decay go by this."""

from enum import Enum
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


class Role(Enum):
    EMBEDDING = "embedding"
    HIDDEN = "hidden"
    HEAD = "head"
    VECTOR = "vector"


class Linear(nn.Linear):
    """A hidden matrix that kilnlm initialises, unless the layer's constructor writes values of its own into it."""

    def __init__(self, in_features: int, out_features: int, bias: bool = False, device: Any = None, dtype: Any = None):
        super().__init__(in_features, out_features, bias, device, dtype)
        self._first_sum = self._sum()

    @property
    def untouched(self) -> bool:
        return self._sum() == self._first_sum

    def _sum(self) -> float:
        return 0.0 if self.weight.is_meta else self.weight.detach().sum().item()


class ResidualOutput(Linear):
    """A hidden matrix that writes into the residual stream, and so starts smaller."""


class RMSNorm(nn.RMSNorm):
    """FSDP2 may gather its weight in bfloat16, and torch's fused kernel wants that in the input's dtype."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


def idle_params(model: nn.Module) -> int | None:
    """The matrix weights that a token doesn't use, such as those of the experts that it didn't choose.

    None if the model has experts that can't be counted.
    """
    counts: list[Any] = [getattr(module, "idle_params", 0) for module in model.modules()]
    return None if None in counts else sum(counts)


def slot_of(owner: nn.Module, leaf: str) -> tuple[str, str]:
    """What the same parameter of every layer has in common."""
    return type(owner).__name__.removeprefix("FSDP"), leaf


def parameter_roles(model: nn.Module) -> dict[str, Role]:
    roles = {}
    for name, param in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        if param.ndim < 2 or slot_of(owner, leaf) in getattr(model, "elementwise", ()):
            roles[name] = Role.VECTOR
        elif isinstance(owner, nn.Embedding):
            roles[name] = Role.EMBEDDING
        else:
            roles[name] = Role.HEAD if param is getattr(model, "head_weight", None) else Role.HIDDEN
    return roles
