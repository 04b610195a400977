"""Distillation: train on a mixture of the cross-entropy and the KL divergence from a teacher's predictions.

kilnlm train exp_name=teacher
kilnlm train plugins=examples/distillation.py objective=distillation teacher=runs/teacher exp_name=student
"""

import torch.nn.functional as F
from torch import nn

import kilnlm

kilnlm.setting("teacher", None, "a run, a checkpoint or a Hugging Face model with the same vocabulary", type=str)
kilnlm.setting("teacher_weight", 0.5, "share of the KL divergence in the loss", low=0, high=1)


@kilnlm.objective("distillation")
class Distillation(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.teacher = kilnlm.frozen(cfg.teacher, plugins=cfg.plugins)
        self.weight = cfg.teacher_weight
        self.packed = cfg.intra_doc_masking

    def forward(self, logits, targets, context):
        log_probs = logits.log_softmax(-1)
        teacher_logits = self.teacher.logits(context.tokens, context.positions if self.packed else None)
        # Either vocabulary may be padded with ids that never occur, as 50,257 often is to 50,304.
        n_ids = min(logits.size(-1), teacher_logits.size(-1))
        student = log_probs if n_ids == logits.size(-1) else logits[..., :n_ids].log_softmax(-1)
        teacher = teacher_logits[..., :n_ids].log_softmax(-1)
        divergence = (teacher.exp() * (teacher - student)).sum(-1)
        cross_entropy = F.nll_loss(log_probs.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
        scored = targets != -100
        context.log("kl", (divergence * scored).sum(1) / scored.sum(1))
        return (1 - self.weight) * cross_entropy + self.weight * divergence
