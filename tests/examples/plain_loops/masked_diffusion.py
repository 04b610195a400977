import hashlib

import plain
import torch

SEED, MASK = 5, 63
SETTINGS = plain.TRANSFORMER | {"objective": "diffusion", "mixers": "bidirectional", "mask_id": MASK, "seed": SEED}


def noise(row):
    """The share to mask and the mask itself, from the seed that kilnlm gives the row at this place in the stream."""
    seed = int.from_bytes(hashlib.sha256(repr((SEED, "row", row)).encode()).digest()[:8], "little")
    generator = torch.Generator().manual_seed(seed)
    share = torch.empty(1).uniform_(0.001, 1, generator=generator)
    return share, torch.rand(plain.SEQ_LEN, generator=generator) < share


def losses(weights, batches, folder):
    def loss_of(inputs, targets, step):
        total = 0
        for index, row in enumerate(inputs):
            share, masked = noise(step * plain.BATCH + index)
            logs = plain.logits(weights, torch.where(masked, MASK, row)[None], causal=False)[0].log_softmax(-1)
            total = total - logs[masked, row[masked]].sum() / share[0]
        return total / inputs.numel()

    return plain.train(weights, batches, loss_of)
