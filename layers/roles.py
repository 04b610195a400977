"""What each parameter is for, read from the module that owns it. Init and weight decay go by this."""

from enum import Enum

from torch import nn


class Role(Enum):
    EMBEDDING = "embedding"
    HIDDEN = "hidden"
    HEAD = "head"
    VECTOR = "vector"


class ResidualOutput(nn.Linear):
    """A hidden matrix that writes into the residual stream, and so starts smaller."""


def parameter_roles(model: nn.Module) -> dict[str, Role]:
    roles = {}
    for name, param in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if param.ndim < 2:
            roles[name] = Role.VECTOR
        elif isinstance(owner, nn.Embedding):
            roles[name] = Role.EMBEDDING
        else:
            roles[name] = Role.HEAD if param is getattr(model, "head_weight", None) else Role.HIDDEN
    return roles
