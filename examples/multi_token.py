"""Multi-token prediction: besides the next token, predict the one after it, through the same head.

kilnlm train plugins=examples/multi_token.py objective=multi_token exp_name=multi_token
"""

import torch.nn.functional as F
from torch import nn

import kilnlm

kilnlm.setting("second_token_weight", 0.3, "weight of the loss on the token after the next", low=0)


@kilnlm.objective("multi_token")
class MultiToken(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.weight = cfg.second_token_weight
        self.proj = kilnlm.Linear(cfg.d_model, cfg.d_model)  # It is trained and saved with the model.

    def forward(self, logits, targets, context):
        # The second target is the next position's, unless a new document starts there. The last position has none.
        second_targets = targets[:, 1:].masked_fill(context.positions[:, 1:] == 0, -100)
        second_logits = F.linear(self.proj(context.hidden[:, :-1]), context.head).float()
        second_loss = F.pad(cross_entropy(second_logits, second_targets), (0, 1))
        return cross_entropy(logits, targets) + self.weight * second_loss


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
