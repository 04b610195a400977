"""The optimizers, and the parameter groups that they are given."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from experiment.messages import import_extra
from experiment.settings import Settings
from layers.roles import Role, parameter_roles
from optim.muon import Muon

Groups = list[dict[str, Any]]
GROUP_STATE = ("k", "weight_sum", "lr_max")  # what schedulefree counts in its groups; checkpoints keep these too


def adamw(groups: Groups, cfg: Settings) -> Optimizer:
    return torch.optim.AdamW(groups, betas=(cfg.beta1, cfg.beta2), eps=cfg.eps, fused=cfg.fused_optim or None)


def nadamw(groups: Groups, cfg: Settings) -> Optimizer:
    return torch.optim.NAdam(groups, betas=(cfg.beta1, cfg.beta2), eps=cfg.eps, decoupled_weight_decay=True)


def sgd(groups: Groups, cfg: Settings) -> Optimizer:
    fused = cfg.fused_optim and cfg.parallel != "fsdp"  # Its fused kernel doesn't take sharded tensors.
    return torch.optim.SGD(groups, momentum=cfg.beta1, dampening=cfg.dampening, fused=fused or None)


def sfo_adamw(groups: Groups, cfg: Settings) -> Optimizer:
    schedulefree = import_extra("schedulefree", "optim=sfo_adamw", extra="schedulefree")
    optimizer = schedulefree.AdamWScheduleFree(groups, betas=(cfg.beta1, cfg.beta2), eps=cfg.eps)
    optimizer.train()
    return optimizer


class SignSGD(Optimizer):
    def __init__(self, groups: Groups, cfg: Settings) -> None:
        super().__init__(groups, {"momentum": cfg.beta1, "dampening": cfg.dampening})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                if not self.state[param]:
                    self.state[param]["momentum_buffer"] = torch.zeros_like(param)
                buffer = self.state[param]["momentum_buffer"]
                buffer.mul_(group["momentum"]).add_(param.grad, alpha=1 - group["dampening"])
                param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(buffer.sign(), alpha=group["lr"])


OPTIMIZERS: dict[str, Callable[[Groups, Settings], Optimizer]] = {
    "adamw": adamw,
    "nadamw": nadamw,
    "muon": lambda groups, cfg: Muon(groups, cfg.muon_momentum),
    "sgd": sgd,
    "signSGD": SignSGD,
    "adafactor": lambda groups, cfg: torch.optim.Adafactor(groups),
    "sfo_adamw": sfo_adamw,
}


def construct_optimizers(model: nn.Module, cfg: Settings) -> list[Optimizer]:
    """One group for each role. A group trains at its `lr_scale` times the schedule's rate."""
    own_rates = {Role.EMBEDDING: cfg.embedding_lr, Role.HEAD: cfg.head_lr, Role.VECTOR: cfg.vector_lr}
    groups: dict[str, Groups] = {}
    for (role, name, transposed), params in _sort_parameters(model, cfg).items():
        rate = own_rates.get(role, cfg.vector_lr if name != cfg.optim else None)
        scale = 1.0 if rate is None else rate / cfg.lr
        decay = 0.0 if role is Role.VECTOR else cfg.weight_decay
        # muP. Muon needs no factor: its step has the same spectral norm at every width.
        if role is Role.HIDDEN and name != "muon":
            scale, decay = scale / cfg.width_ratio, decay * cfg.width_ratio
        group = {"params": params, "lr_scale": scale, "weight_decay": decay, "transposed": transposed}
        groups.setdefault(name, []).append(group)
    return [OPTIMIZERS[name](groups[name], cfg) for name in groups]


def _sort_parameters(model: nn.Module, cfg: Settings) -> dict[tuple[Role, str, bool], list[nn.Parameter]]:
    """By role, optimizer, and whether a matrix is stored [in, out], as in GPT-2."""
    found: dict[tuple[Role, str, bool], list[nn.Parameter]] = {}
    for name, role in parameter_roles(model).items():
        param, owner = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
        # Convolutions and stacked experts are no matrices, and go with the vectors.
        optim = "adamw" if cfg.optim == "muon" and (role is not Role.HIDDEN or param.ndim > 2) else cfg.optim
        found.setdefault((role, optim, optim == "muon" and type(owner).__name__ == "Conv1D"), []).append(param)
    return found


@contextlib.contextmanager
def evaluation_weights(optimizer: Any) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
    """A schedule-free optimizer trains at one point and is evaluated at another. Yields the weights set aside."""
    if not hasattr(optimizer, "eval"):
        yield {}
        return
    kept = {param: param.detach().clone() for group in optimizer.param_groups for param in group["params"]}
    optimizer.eval()
    yield kept
    optimizer.train()
    with torch.no_grad():  # train() gets back only to within rounding, and evaluating must not change the run.
        for param, weight in kept.items():
            param.copy_(weight)
