"""Objectives and layers for tests/layers/test_objectives.py."""

import torch
import torch.nn.functional as F
from torch import nn

import kilnlm

kilnlm.setting("fault", "", "how the objective `broken` breaks its contract")
ROWS_SEEN = None


def token_losses(logits, targets):
    return F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")


class Plain(nn.Module):
    def __init__(self, cfg):
        super().__init__()

    def forward(self, logits, targets, context):
        return token_losses(logits, targets)


@kilnlm.addon("share_embedding", at="embedding")
class ShareEmbedding(nn.Module):
    def __init__(self, cfg, layer_index):
        super().__init__()

    def forward(self, x, context):
        context.shared["embedding"] = x
        context.log("first_token", context.tokens[:, 0])
        context.log("step", context.step.expand(len(x)))
        context.add_loss("size", x.square().mean((1, 2)), 50.0)
        return x


@kilnlm.objective("everything")
class Everything(Plain):
    """It takes a gradient through every tensor that an objective may use."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.proj = kilnlm.Linear(cfg.d_model, cfg.d_model)

    def logits(self, z):
        return 3 * z

    def forward(self, logits, targets, context):
        if ROWS_SEEN is not None:
            ROWS_SEEN.append(len(logits))
        second = F.linear(self.proj(context.hidden) + context.shared["embedding"], context.head)
        # A row without scored targets would make this factor infinite.
        factor = targets.size(1) / (targets != -100).sum(1, keepdim=True)
        return factor * token_losses(logits, targets) + second.logsumexp(-1) + context.tokens


@kilnlm.objective("even_targets")
class EvenTargets(Plain):
    def prepare(self, inputs, targets, context):
        targets[targets % 2 == 1] = -100
        return inputs, targets


@kilnlm.objective("no_forward")
class NoForward(nn.Module):
    def __init__(self, cfg):
        super().__init__()


@kilnlm.objective("broken")
class Broken(Plain):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.fault = cfg.fault
        self.loose = torch.ones((), requires_grad=True)

    def prepare(self, inputs, targets, context):
        if self.fault == "mask":
            context.mask = torch.ones(1, 1, 1, 1)
        results = {"single": inputs, "short": (inputs[:, 1:], targets), "float": (inputs.float(), targets)}
        return results.get(self.fault, (inputs, targets))

    def forward(self, logits, targets, context):
        losses = token_losses(logits, targets)
        results = {"mean": losses.mean(), "detached": losses.detach(), "loose": losses * self.loose}
        return results.get(self.fault, losses)


@kilnlm.mlp("named_in_forward")
class NamedInForward(nn.Module):
    def __init__(self, cfg, layer_index):
        super().__init__()
        self.index = layer_index

    def forward(self, x, context):
        context.log(f"layer_{self.index}/mean", x.mean((1, 2)) + context.step)
        return x


@kilnlm.mlp("named")
class Named(nn.Module):
    def __init__(self, cfg, layer_index):
        super().__init__()
        self.name = f"layer_{layer_index}/mean"

    def forward(self, x, context):
        context.log(self.name, x.mean((1, 2)) + context.step)
        return x
