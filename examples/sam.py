"""An optimizer with a closure: sharpness-aware minimization (Foret et al. 2021) on top of AdamW.

It climbs `sam_radius` along the gradient, and steps from the old weights with the gradient found up there.
That is a second forward and backward pass in each update, which the logged FLOPs include.

kilnlm train plugins=examples/sam.py optim=sam sam_radius=0.05 exp_name=sam
"""

import torch

import kilnlm

kilnlm.setting("sam_radius", 0.05, "how far SAM climbs before it takes the gradient", low=0)


@kilnlm.optimizer("sam", closure=True, mup="adam", reads="beta1 beta2 eps")
class SAM(torch.optim.AdamW):
    def __init__(self, groups, cfg):
        super().__init__(groups, betas=(cfg.beta1, cfg.beta2), eps=cfg.eps)
        self.radius = cfg.sam_radius

    @torch.no_grad()
    def step(self, closure):
        # The gradients at the current weights are already there.
        params = [param for group in self.param_groups for param in group["params"] if param.grad is not None]
        norm = torch.nn.utils.get_total_norm([param.grad for param in params])
        weights = [param.clone() for param in params]
        for param in params:
            param.add_(param.grad * (self.radius / (norm + 1e-12)))

        closure()  # This replaces them with the gradients at the new weights.
        for param, weight in zip(params, weights, strict=True):
            param.copy_(weight)
        super().step()
