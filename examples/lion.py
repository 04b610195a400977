"""An optimizer: Lion (Chen et al. 2023), which steps by the sign of an interpolated momentum.

kilnlm train plugins=examples/lion.py optim=lion lr=1e-3 exp_name=lion
"""

import torch

import kilnlm


@kilnlm.optimizer("lion", mup="adam", reads="beta1 beta2")
class Lion(torch.optim.Optimizer):
    def __init__(self, groups, cfg):
        super().__init__(groups, {"beta1": cfg.beta1, "beta2": cfg.beta2})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
                direction = param.grad.lerp(momentum, group["beta1"]).sign()
                param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                momentum.lerp_(param.grad, 1 - group["beta2"])
