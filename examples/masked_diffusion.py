"""Masked diffusion: mask a random share of each row, and predict the masked tokens from those on both sides.

The loss is an upper bound on the cross-entropy. The mask needs an id of its own, so make the vocabulary larger:

kilnlm train plugins=examples/masked_diffusion.py objective=diffusion mixers=bidirectional vocab_size=320 mask_id=319
"""

import torch
import torch.nn.functional as F
from torch import nn

import kilnlm

kilnlm.setting("mask_id", None, "an id below vocab_size that the tokenizer doesn't use", type=int, low=0, model=True)


@kilnlm.mixer("bidirectional")
class Bidirectional(kilnlm.Attention):
    def attend(self, q, k, v, context):
        document = (context.positions == 0).cumsum(1)
        same_document = document[:, None, :, None] == document[:, None, None, :]
        return F.scaled_dot_product_attention(q, k, v, same_document, enable_gqa=True)


@kilnlm.objective("diffusion", causal=False, check=lambda cfg: cfg.mask_id is None and "diffusion needs mask_id")
class MaskedDiffusion(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.mask_id = cfg.mask_id

    def prepare(self, inputs, targets, context):
        # kilnlm seeds these draws for each row, so they don't depend on the micro-batch or the number of ranks.
        share = torch.empty(len(inputs), 1, device=inputs.device).uniform_(0.001, 1)
        is_scored = targets != -100
        masked = (torch.rand(inputs.shape, device=inputs.device) < share) & is_scored
        context.shared["token_weight"] = masked / share
        return inputs.masked_fill(masked, self.mask_id), inputs.masked_fill(~is_scored, -100)

    def forward(self, logits, targets, context):
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
        return losses * context.shared["token_weight"]
