import plain
import torch
import torch.nn.functional as F

HEAD = 8
SETTINGS = {"model": "track", "d_model": plain.WIDTH, "n_layers": plain.LAYERS, "track_head_dim": HEAD}
SETTINGS |= {"optim": "track_muon", "rest_optim": "track_adamw", "weight_decay": 0.05, "grad_clip": 0}
SETTINGS |= {"lr": 0.025, "embedding_lr": 0.7, "head_lr": 0.004, "vector_lr": 0.015}
# With 64 ids and 64 targets, some of the first gradients would be pure rounding error, which Adam blows up to a step.
SETTINGS |= {"vocab_size": 71}


def logits(weights, inputs):
    def linear(name, x):
        return x @ weights[f"lm.{name}.weight"].T + weights[f"lm.{name}.bias"]

    def norm(name, x):
        return F.rms_norm(x, x.shape[-1:]) * weights[f"lm.{name}.weight"]

    turns = torch.exp(-1j * torch.outer(torch.arange(plain.SEQ_LEN), torch.tensor([1, 1 / 1024, 0, 0])))[:, None]
    future = torch.full((plain.SEQ_LEN, plain.SEQ_LEN), -torch.inf).triu(1)
    x = norm("first_norm", weights["lm.embedding.weight"][inputs])
    for block in (f"blocks.{index}" for index in range(plain.LAYERS)):
        h = norm(f"{block}.attn_norm", x)
        q, k, v = (linear(f"{block}.{name}_proj", h).unflatten(-1, (-1, HEAD)) for name in "qkv")
        q, k = (torch.complex(*F.rms_norm(part, (HEAD,)).chunk(2, -1)) * turns for part in (q, k))
        scores = 0.12 * torch.einsum("bihk,bjhk->bhij", q, k.conj()).real + future
        x = x + linear(f"{block}.o_proj", torch.einsum("bhij,bjhk->bihk", scores.softmax(-1), v).flatten(2))
        x = x + linear(f"{block}.down_proj", linear(f"{block}.up_proj", norm(f"{block}.mlp_norm", x)).relu() ** 2)
    return 15 * (linear("head", norm("last_norm", x)) / 15).atan().sin()


def losses(weights, batches, folder):
    """Gradients are of the summed loss, and Newton-Schulz acts on the singular values."""
    matrices = {weight: 0 for name, weight in weights.items() if "blocks" in name and weight.ndim == 2}
    groups = [
        {"params": [weights["lm.embedding.weight"]], "lr": 0.7},
        {"params": [weights["lm.head.weight"]], "lr": 0.004},
    ]
    groups.append({"params": [weight for weight in weights.values() if weight.ndim == 1], "lr": 0.015})
    adamw = torch.optim.AdamW(groups, betas=(0.8, 0.95), eps=1e-10, weight_decay=0.001)
    found = []
    for inputs, targets in batches:
        loss = plain.cross_entropy(logits(weights, inputs), targets)
        (loss * targets.numel()).backward()
        adamw.step()
        for weight in matrices:
            matrices[weight] = 0.95 * matrices[weight] + 0.05 * weight.grad
            left, values, right = torch.linalg.svd(0.95 * matrices[weight] + 0.05 * weight.grad, full_matrices=False)
            values = values / (values.norm() + 1e-7)
            for _ in range(12):
                values = 2 * values - 1.5 * values**3 + 0.5 * values**5
            scale = max(1, weight.size(0) / weight.size(1)) ** 0.5
            weight.data = weight.data * (1 - 0.025 * 0.05) - 0.025 * scale * (left * values) @ right
        for weight in weights.values():
            weight.grad = None
        found.append(loss.item())
    return found
