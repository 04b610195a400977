import plain
import torch

SETTINGS = plain.TRANSFORMER | {"block": "post_norm", "norm": "dynamic_tanh", "tanh_slope": 2.0}


def losses(weights, batches, folder):
    def dynamic_tanh(name, x):
        return torch.tanh(x * weights[f"{name}.slope"]) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def loss_of(inputs, targets, step):
        x = weights["embed_tokens.weight"][inputs]
        for layer in (f"layers.{index}" for index in range(plain.LAYERS)):
            x = dynamic_tanh(f"{layer}.attn_norm", x + plain.attention(weights, f"{layer}.attn", x))
            x = dynamic_tanh(f"{layer}.mlp_norm", x + plain.mlp(weights, f"{layer}.mlp", x))
        return plain.cross_entropy(dynamic_tanh("norm", x) @ weights["lm_head.weight"].T, targets)

    return plain.train(weights, batches, loss_of)
