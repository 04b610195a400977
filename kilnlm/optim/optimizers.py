"""The built-in optimizers besides AdamW, which is in engine.py. kilnlm/plugins.py names them for `optim`."""

import torch
from torch.optim import Optimizer

from kilnlm.messages import import_extra
from kilnlm.optim.building import Groups
from kilnlm.settings import Settings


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


def muon(groups: Groups, cfg: Settings) -> Optimizer:
    from kilnlm.optim.muon import Muon

    return Muon(groups, cfg.muon_momentum, together=torch.distributed.is_initialized())


def adafactor(groups: Groups, cfg: Settings) -> Optimizer:
    return torch.optim.Adafactor(groups)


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
