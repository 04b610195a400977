"""Callbacks and optimizers with a closure, for tests/optim/test_callbacks.py and test_closures.py."""

import json
from pathlib import Path

import torch

import kilnlm


@kilnlm.callback("slow_gradients")
class SlowGradients:
    """Adds a moving average of the gradient and some noise to it. Its state is in attributes, with no state_dict."""

    def __init__(self, cfg, model):
        self.params, self.means, self.calls = dict(model.named_parameters()), {}, 0

    def before_update(self, step, optimizers):
        self.calls += 1
        for name, param in self.params.items():
            self.means[name] = self.means.get(name, param.grad).lerp(param.grad, 0.1)
            param.grad.add_(self.means[name], alpha=2 + torch.rand(()).item())
        return {"calls": self.calls, "step_before": step}


@kilnlm.callback("pull_back")
class PullBack:
    """Pulls the weights towards those that the run began with."""

    def __init__(self, cfg, model):
        self.start = {param: param.detach().clone() for param in model.parameters()}

    @torch.no_grad()
    def after_update(self, step, optimizers):
        for param, start in self.start.items():
            param.lerp_(start, 0.1)
        return {"distance": sum((param - start).square().sum() for param, start in self.start.items())}


@kilnlm.callback("counter")
class Counter:
    def __init__(self, cfg, model):
        self.steps, self.path = [], Path(cfg.out_dir, cfg.exp_name, "rows.jsonl")

    def after_update(self, step, optimizers):
        self.steps.append(step)
        return {"sum_of_steps": sum(self.steps)}

    def on_log(self, row):
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        row.clear()

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@kilnlm.optimizer("replaying", closure=True, matrices_only=True)
class Replaying(torch.optim.AdamW):
    """AdamW, which at every second step also looks at other weights, and must then find its gradients again."""

    def __init__(self, groups, cfg):
        super().__init__(groups, betas=(cfg.beta1, cfg.beta2), fused=True)
        self.steps = 0

    @torch.no_grad()
    def step(self, closure):
        self.steps += 1
        if self.steps % 2 == 0:
            params = [param for group in self.param_groups for param in group["params"]]
            first, loss = [param.grad for param in params], closure()
            for param, grad in zip(params, first, strict=True):
                assert torch.equal(param.grad, grad)
                param.mul_(2)
            assert closure() != loss
            for param, grad in zip(params, first, strict=True):
                param.div_(2)
                param.grad = grad
        super().step()


@kilnlm.addon("watching", at="block")
class Watching(torch.nn.Module):
    """It counts its forward passes in a buffer, and logs the size of its input."""

    def __init__(self, cfg, layer_index):
        super().__init__()
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, x, context):
        self.passes += self.training
        context.log("size", x.detach().abs().mean((1, 2)))
        return x
