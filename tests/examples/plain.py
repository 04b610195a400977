"""The parts of the plain PyTorch loops in plain_loops/. Nothing here or there imports kilnlm.

Each file in plain_loops/ is named after the example that it checks, and has:

- `SETTINGS`, which select the example. They are added to `plugins=examples/<its name>.py` and to `COMMON`.
- `losses(weights, batches, folder)`, which trains and returns each update's loss. `weights` are kilnlm's initial
  parameters by name, and `batches` holds each update's inputs and targets, both [BATCH, SEQ_LEN].
- optionally `prepare(lab)`, which makes what the run needs, such as a teacher, and returns more settings.
  `folder` is that lab's root.
"""

import torch
import torch.nn.functional as F

STEPS, BATCH, SEQ_LEN, VOCAB, WIDTH, LAYERS, HEADS, LR = 8, 4, 16, 64, 16, 2, 2, 0.01
COMMON = {
    "steps_budget": STEPS,
    "batch_size": BATCH,
    "seq_len": SEQ_LEN,
    "lr": LR,
    "scheduler": None,
    "sampler": "sequential",
    "grad_clip": 1.0,
}
TRANSFORMER = {"d_model": WIDTH, "n_layers": LAYERS, "n_heads": HEADS}


def rms_norm(x, gain):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gain


def attention(weights, prefix, x, causal=True):
    """`prefix` is, for example, "layers.0.attn"."""
    q, k, v = ((x @ weights[f"{prefix}.{name}_proj.weight"].T).unflatten(-1, (HEADS, -1)) for name in "qkv")
    length, half = x.size(1), q.size(-1) // 2
    angles = torch.outer(torch.arange(length), 500_000.0 ** (-torch.arange(half) / half))[:, None]
    q, k = (torch.complex(part[..., :half], part[..., half:]) * torch.exp(1j * angles) for part in (q, k))
    scores = torch.einsum("bihk,bjhk->bhij", q, k.conj()).real / (2 * half) ** 0.5
    if causal:
        scores = scores + torch.full((length, length), -torch.inf).triu(1)
    return torch.einsum("bhij,bjhk->bihk", scores.softmax(-1), v).flatten(2) @ weights[f"{prefix}.o_proj.weight"].T


def mlp(weights, prefix, x):
    gate, up, down = (weights[f"{prefix}.{name}_proj.weight"] for name in ("gate", "up", "down"))
    return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T


def hidden_states(weights, inputs, causal=True):
    """The default transformer, up to the head's input."""
    x = weights["embed_tokens.weight"][inputs]
    for layer in (f"layers.{index}" for index in range(LAYERS)):
        x = x + attention(weights, f"{layer}.attn", rms_norm(x, weights[f"{layer}.attn_norm.weight"]), causal)
        x = x + mlp(weights, f"{layer}.mlp", rms_norm(x, weights[f"{layer}.mlp_norm.weight"]))
    return rms_norm(x, weights["norm.weight"])


def logits(weights, inputs, causal=True):
    return hidden_states(weights, inputs, causal) @ weights["lm_head.weight"].T


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def adamw(weights):
    """kilnlm's default optimizer."""
    matrices = [weight for weight in weights.values() if weight.ndim > 1]
    vectors = [weight for weight in weights.values() if weight.ndim < 2]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
    return torch.optim.AdamW(groups, LR, betas=(0.9, 0.95))


def train(weights, batches, loss_of, optimizer=None):
    """The usual loop. `loss_of(inputs, targets, step)` returns the mean loss."""
    optimizer = optimizer or adamw(weights)
    losses = []
    for step, (inputs, targets) in enumerate(batches):
        loss = loss_of(inputs, targets, step)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses
