"""The role of each parameter, which decides its initial values, its learning rate and its weight decay.

A role is mostly read from the module that owns the parameter, so the modules that mark one are here too.
"""

from enum import Enum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.messages import UserError

Slot = tuple[str, str]  # a module's class and a parameter's name, which identify that parameter in every layer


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
        """Whether the weight is still the one that torch drew."""
        return self._sum() == self._first_sum

    def _sum(self) -> float:
        return 0.0 if self.weight.is_meta else self.weight.detach().sum().item()


class ResidualOutput(Linear):
    """A hidden matrix that writes into the residual stream, and therefore starts with smaller values."""


class RMSNorm(nn.RMSNorm):
    """Casts its input and its weight to the wider of their dtypes, since torch's fused kernel needs them alike."""

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, self.weight.dtype)
        return F.rms_norm(x.to(dtype), self.normalized_shape, self.weight.to(dtype), self.eps)


def idle_params(model: nn.Module) -> int | None:
    """The number of matrix weights that a token doesn't use, such as those of the experts that it didn't choose.

    It is None if the model has experts that can't be counted.
    """
    counts: list[Any] = [getattr(module, "idle_params", 0) for module in model.modules()]
    return None if None in counts else sum(counts)


def slot_of(owner: nn.Module, name: str) -> Slot:
    return type(owner).__name__.removeprefix("FSDP"), name  # FSDP2 renames the class of a module that it shards.


def parameter_roles(model: nn.Module) -> dict[str, Role]:
    """A parameter with one dimension is a vector. For any other, a module's `role` comes first, and then its use."""
    declared, found = _declared_roles(model), getattr(model, "found_roles", {})
    roles = {}
    for name, param in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        if param.ndim < 2:
            roles[name] = Role.VECTOR
        elif param in declared:
            roles[name] = declared[param]
        elif name in found:
            roles[name] = found[name]
        elif slot_of(owner, leaf) in getattr(model, "elementwise", ()):
            roles[name] = Role.VECTOR
        elif isinstance(owner, nn.Embedding):
            roles[name] = Role.EMBEDDING
        elif param is getattr(model, "head_weight", None):
            roles[name] = Role.HEAD
        else:
            roles[name] = Role.HIDDEN
    return roles


def _declared_roles(model: nn.Module) -> dict[Tensor, Role]:
    """A module's `role` attribute covers its submodules too, unless they have their own."""
    declared: dict[Tensor, Role] = {}
    choices = [role.value for role in Role]
    for module in model.modules():
        role = getattr(module, "role", None)
        if not isinstance(role, str):
            continue
        if role not in choices:
            raise UserError(f"a {type(module).__name__} has role={role!r}, and the roles are {', '.join(choices)}")
        declared |= dict.fromkeys(module.parameters(), Role(role))
    return declared
