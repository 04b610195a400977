"""The optimizers, and the parameter groups that they are given."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from experiment.settings import Settings
from layers.roles import Role, parameter_roles

Groups = list[dict[str, Any]]


def adamw(groups: Groups, cfg: Settings) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, betas=(cfg.beta1, cfg.beta2), eps=cfg.eps, fused=cfg.fused_optim or None)


def sgd(groups: Groups, cfg: Settings) -> torch.optim.Optimizer:
    return torch.optim.SGD(groups, momentum=cfg.beta1, dampening=cfg.dampening, fused=cfg.fused_optim or None)


OPTIMIZERS: dict[str, Callable[[Groups, Settings], torch.optim.Optimizer]] = {"adamw": adamw, "sgd": sgd}


def construct_optimizer(model: nn.Module, cfg: Settings) -> torch.optim.Optimizer:
    """One group for each role. A group trains at its `lr_scale` times the schedule's rate."""
    roles = parameter_roles(model)
    groups = [
        {"params": params, "lr_scale": 1.0, "weight_decay": 0.0 if role is Role.VECTOR else cfg.weight_decay}
        for role in Role
        if (params := [param for name, param in model.named_parameters() if roles[name] is role])
    ]
    return OPTIMIZERS[cfg.optim](groups, cfg)
